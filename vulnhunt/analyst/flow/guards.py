"""What a branch's condition proves of the input in it."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import TypeAlias

from msgspec import Struct

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.admitted import after_match, after_refusal
from vulnhunt.analyst.flow.library import Library, pattern_in
from vulnhunt.analyst.flow.strings import WITHOUT, safe_after
from vulnhunt.analyst.flow.values import ANY, DOTS, HOLE, REFUSED, UNKNOWN, Value
from vulnhunt.source.lowering import tree

# The weaknesses that are ruled out: for a variable, by its name; or for an input wherever it is held, by its identity.
Facts: TypeAlias = dict[object, frozenset[str]]
# For a variable that holds the outcome of a check: what follows if it is false, and if it is true.
Remembered: TypeAlias = dict[str, tuple[Facts, Facts]]


class Proved(Struct, frozen=True):
    """What a function of the target has checked: when it returns a false value, a true one, or at all."""

    facts: tuple[Facts, Facts, Facts]
    consults: bool  # as `Effects.consults`


_ALL = frozenset({ANY})
_JUDGED = rulebook.GRAVEST | {"path", "xss"}
_DESTINATIONS = frozenset({"ssrf", "redirect"})
_RECASING = ("lower", "upper", "strip", "toLowerCase", "toUpperCase", "trim")
_FORBIDDEN_CHARACTERS = re.compile(r"\[.+\][+]?")
_ANYTHING = re.compile(r"(?<!\\)\.[*+]")
_ANCHORED = re.compile(r"\$|\\Z")
_OWN_PATH = re.compile(r"\^?\\?/(?:\[[a-zA-Z0-9_-]+\]|\w|\\w)(?![*?{])[^|]*$")  # it admits no second slash at its start
_TESTS = frozenset({tree.Name, tree.Member, tree.Not, tree.Operation, tree.Call, tree.Assign})
_VALIDATIONS = ("is_valid", "validate_on_submit", "success")
_MEMBERSHIP = ("includes", "has", "hasOwnProperty")


def both(one: Facts, other: Facts) -> Facts:
    if not (one and other):
        return one or other
    return one | {key: listed | one.get(key, frozenset()) for key, listed in other.items()}


def either(one: Facts, other: Facts) -> Facts:
    def common(a: frozenset[str], b: frozenset[str]) -> frozenset[str]:
        return b if ANY in a else a if ANY in b else a & b

    return {key: common(listed, other[key]) for key, listed in one.items() if key in other} if one else one


def trusted(promised: Iterable[str], consults: bool) -> frozenset[str]:
    """How far the name of a target's own function counts. If all that it does was seen, it is judged by that."""
    listed = frozenset(promised)
    return listed if consults else (frozenset(rulebook.weaknesses()) if ANY in listed else listed) - _JUDGED


class Guards(Struct):
    _library: Library
    _seen: dict[int, Value]  # the value of each node of the condition, by its id
    _remembered: Remembered
    _calls: dict[int, Proved]

    def outcomes(self, test: tree.Node) -> tuple[Facts, Facts]:
        """What follows if it is false, and if it is true."""
        return (self.facts(test, False), self.facts(test, True)) if type(test) in _TESTS else ({}, {})

    def facts(self, test: tree.Node, holds: bool, *, alternative: bool = False) -> Facts:
        """As one `alternative` to a check, an empty value counts as harmless: `if name and not valid(name)`."""
        if type(test) is tree.Name and test.name in self._remembered:
            return self._remembered[test.name][holds]
        if not holds and tree.last_name(test.callee if type(test) is tree.Call else test) in _VALIDATIONS:
            return {REFUSED: frozenset({REFUSED})}
        if type(test) is tree.Name or type(test) is tree.Member:
            return both(self._about_input(test, _ALL), {test.name: _ALL}) if alternative and not holds else {}
        if type(test) is tree.Call:
            if type(test.callee) is tree.Member and test.callee.name in _MEMBERSHIP and len(test.arguments) == 1:
                return self._contains(test.callee.owner, test.arguments[0], holds)
            return self._of_call(test, "" if holds else "!")
        if type(test) not in _TESTS:
            return {}
        match test:  # which is slow, so the usual kinds come before it
            case tree.Not():
                return self.facts(test.operand, not holds, alternative=alternative)
            case tree.Operation(operator="and" | "or"):
                all_hold = (test.operator == "and") == holds
                sides = [
                    self.facts(each, holds, alternative=alternative or not all_hold) for each in (test.left, test.right)
                ]
                return both(*sides) if all_hold else either(*sides)
            case tree.Operation(operator="==", right=tree.Literal(value=None | False)):
                return self.facts(test.left, not holds)
            case tree.Operation(operator="==", left=tree.Call(callee=tree.Name(name="typeof"), arguments=(subject,))):
                return self._about_input(subject, frozenset({"nosql"})) if holds else {}
            case tree.Operation(operator="==") if holds:
                return both(self._one_of(test.left, test.right), self._one_of(test.right, test.left))
            case tree.Operation(operator="in"):
                return self._contains(test.right, test.left, holds)
            case tree.Assign():
                return self.facts(test.value, holds)
        return {}

    def of_statement(self, call: tree.Call) -> Facts:
        """What is known once a call has returned and not raised."""
        return self._of_call(call, ";")

    def _of_call(self, call: tree.Call, mark: str) -> Facts:
        """By what a function of the target checks, and by name: `x.isdigit()`, `is_safe_url(x)`, or `!isNaN(x)`."""
        callee, own = call.callee, self._calls.get(id(call))
        name = tree.last_name(callee)
        if name in ("bool", "Boolean") and call.arguments and mark != ";":
            return self.facts(call.arguments[0], not mark)
        listed = self._library.guards(mark + name)
        if listed and own:
            listed = trusted(listed, own.consults)
        elif listed and isinstance(callee, tree.Member) and call.arguments:
            listed = _as_strong_as(name, mark, listed, self._value_of(callee.owner), self._value_of(call.arguments[0]))
        if not listed:
            return own.facts[("!", "", ";").index(mark)] if own else {}
        subjects = [*call.arguments, *(value for _, value in call.keywords)]
        if isinstance(callee, tree.Member):
            subjects.append(callee.owner)
        by_name = {key: listed for subject in subjects for key in self._about_input(subject, listed)}
        return both(by_name, own.facts[("!", "", ";").index(mark)]) if own else by_name

    def _contains(self, container: tree.Node, part: tree.Node, holds: bool) -> Facts:
        if holds and tree.last_name(container) == "parents" and _is_resolved(self._value_of(container)):
            return self._about_input(container, frozenset({"path"}))
        if holds:
            return self._one_of(part, container)
        if isinstance(part, tree.Literal) and part.value in WITHOUT:
            return self._about_input(container, frozenset(WITHOUT[str(part.value)]))
        return {}

    def _one_of(self, subject: tree.Node, allowed: tree.Node) -> Facts:
        """The subject is a value that the program chose. If it is part of an address, that fixes the destination."""
        if not self._value_of(subject).tainted:
            return {}
        if listed := [each.cleared for each in self._value_of(allowed).all_taints()]:  # it can do only what they can
            harmless = frozenset.intersection(*listed) & _JUDGED
            return {subject.name: harmless} if harmless and isinstance(subject, tree.Name) else {}
        if (
            isinstance(subject, tree.Call)
            and isinstance(subject.callee, tree.Member)
            and subject.callee.name in _RECASING
        ):
            subject = subject.callee.owner
        name = tree.last_name(subject)
        if any(word in name.lower() for word in ("host", "netloc", "origin", "domain")):
            return both(
                self._about_input(subject, _DESTINATIONS), {name: _ALL} if isinstance(subject, tree.Name) else {}
            )
        if isinstance(subject, tree.Name):
            return {name: _ALL}
        if isinstance(subject, tree.Call) and "commonp" in tree.last_name(subject.callee):
            return self._about_input(subject, frozenset({"path"})) if _is_resolved(self._value_of(subject)) else {}
        # `query.kind` or `args["kind"]` is the input itself; `kind.split()[0]` is only a part of it.
        key = subject.key if isinstance(subject, tree.Index) else None
        if isinstance(subject, tree.Call) and subject.arguments:
            key = subject.arguments[0]
        name = str(key.value) if isinstance(key, tree.Literal) else name
        taints = self._value_of(subject).taints if name else ()
        return {each.identity: _ALL for each in taints if name == (each.stored[-1] if each.stored else each.input.name)}

    def _value_of(self, node: tree.Node) -> Value:
        return self._seen.get(id(node), UNKNOWN)

    def _about_input(self, subject: tree.Node, listed: frozenset[str]) -> Facts:
        return {taint.identity: listed for taint in self._value_of(subject).all_taints()}


def _is_resolved(path: Value) -> bool:
    return all(DOTS in taint.cleared for taint in path.all_taints())


def _as_strong_as(name: str, mark: str, listed: frozenset[str], receiver: Value, first: Value) -> frozenset[str]:
    """A check against a prefix or a pattern that is written out proves only as much as that text allows."""
    if name.lower() == "startswith" and mark == "!":
        return listed if first.text == "-" else frozenset()
    if name.lower() == "startswith" and HOLE not in first.text:
        return safe_after(first.text) | ({"path"} if _is_resolved(receiver) else set())
    if name.lower() in ("startswith", "is_relative_to", "relative_to") and not _is_resolved(receiver):
        return listed - {"path"}
    if name in ("match", "fullmatch", "test", "search"):
        written = (receiver.made_with if first.tainted else first.made_with or first.text).strip(HOLE)
        exact = pattern_in(receiver if first.tainted else first)
        if mark == "!":
            is_a_class = _FORBIDDEN_CHARACTERS.fullmatch(exact or written)
            return _without(listed, after_refusal(exact or written)) if is_a_class else frozenset()
        if _OWN_PATH.match(exact) and (exact[0] == "^" or (name.endswith("match") and not receiver.tainted)):
            return _DESTINATIONS | _without(listed, after_match(exact, from_start=True, to_end=name == "fullmatch"))
        if written and (_ANYTHING.search(written) or not (name == "fullmatch" or _ANCHORED.search(written))):
            return frozenset()
        if exact:  # Python's `match` starts at the beginning, and a script's is a method of the text
            from_start = name.endswith("match") and not receiver.tainted
            return _without(listed, after_match(exact, from_start=from_start, to_end=name == "fullmatch"))
    return listed


def _without(listed: frozenset[str], possible: frozenset[str] | None) -> frozenset[str]:
    if possible is None:
        return frozenset()
    return (frozenset(rulebook.weaknesses()) if possible and ANY in listed else listed) - possible
