"""What the interpreter knows of a value. Values never change: a write makes a new one."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from types import EllipsisType
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst.interface import Input, Place
from vulnhunt.source.imports import Package
from vulnhunt.source.lowering.tree import Constant

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.program import Scope

HOLE = "\0"  # in a value's text, a part that is not known
ANY = "*"  # as a field's key, one that is not known; as a weakness, all of them
DOTS = "dots"  # among the weaknesses that are ruled out: as a path, it has been resolved, and holds no ".."
DOTLESS = "dotless"  # likewise: it was cut from between dots, so after a name it cannot lead out of a folder
# Kept there too, for a caller's data: it stands among other words; it follows the name of a folder.
IN_TEXT, IN_FOLDER = "in text", "in folder"
PARSED = "parsed"  # and for what a schema returned, which has only the keys that it declares
REFUSED = "<refused>"  # and for what is used after the request failed its schema
JSON = "json"  # and for text that is written as JSON
_TELLING = frozenset({"sql", "command", "code", "template", "deserialisation", "path", "xss", PARSED})
TEXT_CHARS_MAX = 240
TAINTS_MAX = 24  # with more, a value keeps fewer ways for each input
INPUTS_MAX = 120
REFERENTS_MAX = 200
SIZE_MAX = 120
ANYONE = ("", "")  # as the record and field of stored input: no request was seen to store it
SPREAD = "..."  # how the unknown keys were made that a mapping took from another object


class Taint(Struct, frozen=True, cache_hash=True, gc=False):
    """Outside input within a value."""

    origin: Place | tuple[int, int]  # a pair stands for an argument's taint while a summary is computed
    input: Input
    whole: bool = False  # a whole channel, so the next key taken from it names the input
    steps: tuple[Place, ...] = ()
    cleared: frozenset[str] = frozenset()  # the weaknesses that it can no longer cause
    assembled: Place | None = None  # where it first joined literal words
    markup: Place | None = None  # where it first joined literal HTML
    source: str = ""  # the dotted name that it was read from
    guessed: Place | None = None  # the first call on its way whose callee is only one of several that it may be
    part: tuple[str, ...] = ()  # the keys that were taken from a named input; ANY for several ways
    unsure: bool = False  # it was read by a computed key from among other values, so it may not be the one
    stored: tuple[str, ...] = ()  # the record and the field in which an earlier request stored it

    @property
    def identity(self) -> object:
        if self.stored:  # one input may fill many fields, and a check of one says nothing of another
            return self.stored
        return self.input if self.input.name else (self.origin, self.input)

    @property
    def key(self) -> object:
        return self.identity, self.cleared, self.assembled, self.markup, not self.guessed, self.part, self.unsure

    def through(self, step: Place) -> Taint:
        return replace(self, steps=(*self.steps, step))


class Defined(Struct, frozen=True, cache_hash=True):
    """A function or class of the target, with the scope that it closes over."""

    scope: Scope
    index: int


class Instance(Struct, frozen=True):
    of: Defined


# A string is the dotted name of something outside the target; it starts with "?" if only its variable is known.
Referent: TypeAlias = str | Package | Defined | Instance


class Value(Struct, frozen=True, cache_hash=True):
    taints: tuple[Taint, ...] = ()
    referents: tuple[Referent, ...] = ()
    constant: Constant | EllipsisType = ...  # certain enough to decide a branch
    text: str = HOLE
    made_with: str = ""  # the arguments of the library call that returned it
    shape: str = ""  # "list" or "mapping"
    fields: tuple[tuple[Constant, Value], ...] = ()
    size: int = 1
    tainted_inside: bool = False

    @property
    def tainted(self) -> bool:
        return bool(self.taints) or self.tainted_inside

    @property
    def key(self) -> Constant:
        """What it selects when used as an index."""
        if self.constant is not ...:
            return self.constant
        return ANY if HOLE in self.text or self.text.isdigit() else self.text

    def field(self, key: Constant) -> Value | None:
        for name, value in self.fields:
            if name == key:
                return value
        return None

    def all_taints(self) -> tuple[Taint, ...]:
        if not self.tainted_inside:
            return self.taints
        return merged(self.taints, *(value.all_taints() for _, value in self.fields))

    def flat(self) -> Value:
        """Only its taints."""
        return Value(self.all_taints()) if self.taints or self.tainted_inside else UNKNOWN

    def loose(self) -> Value:
        """As it is when other code may have changed it."""
        return self if self.constant is ... else replace(self, constant=...)

    def holding(self, fields: Iterable[tuple[Constant, Value]]) -> Value:
        held, size, tainted = tuple(fields), 1, False
        for _, value in held:
            size, tainted = size + value.size, tainted or value.tainted_inside or bool(value.taints)
        if size > SIZE_MAX:
            held = tuple((key, Value(value.all_taints(), value.referents, text=value.text)) for key, value in held)
            if len(held) >= SIZE_MAX:
                held = (*held[: SIZE_MAX // 2], (ANY, join_all(value for _, value in held[SIZE_MAX // 2 :])))
            size = 1 + len(held)
        return replace(self, fields=held, size=size, tainted_inside=tainted)

    def storing(self, key: Constant, value: Value) -> Value:
        if key == ANY and (before := self.field(ANY)):
            value = join(before, value)
        return self.loose().holding((dict(self.fields) | {key: value}).items())

    def changing(self, change: Callable[[Taint], Taint | None]) -> Value:
        """With each taint in it, however deep, replaced or dropped."""
        changed = self
        if self.taints and (taints := tuple(filter(None, map(change, self.taints)))) != self.taints:
            changed = replace(self, taints=taints)
        if not self.tainted_inside:
            return changed
        return changed.holding(
            [(key, each.changing(change) if each.taints or each.tainted_inside else each) for key, each in self.fields]
        )

    def clearing(self, weaknesses: Iterable[str]) -> Value:
        if not ((self.taints or self.tainted_inside) and (listed := frozenset(weaknesses))):
            return self
        return self.changing(lambda taint: cleared(taint, listed))

    def shown(self) -> str:
        """The text that a rule's `when` and `unless` are matched against."""
        if self is UNKNOWN:
            return ""
        if not (self.fields or self.referents or self.made_with):
            return self.text.strip(HOLE) and self.text
        names = [] if self.tainted else [each for each in self.referents if isinstance(each, str)]
        inside = [value.shown() if self.shape == "list" else f"{key}={value.shown()}" for key, value in self.fields]
        return " ".join(filter(None, [self.text.strip(HOLE) and self.text, self.made_with, *inside, *names[:2]]))


UNKNOWN = Value()


@functools.lru_cache(10_000, typed=True)
def literal(constant: Constant) -> Value:
    return Value(constant=constant, text=shortened(str(constant)))


def shortened(text: str) -> str:
    half = TEXT_CHARS_MAX // 2
    return text if len(text) <= TEXT_CHARS_MAX + 1 else text[:half] + HOLE + text[-half:]


def cleared(taint: Taint, weaknesses: frozenset[str]) -> Taint | None:
    if ANY in weaknesses:
        return None
    return taint if weaknesses <= taint.cleared else replace(taint, cleared=taint.cleared | weaknesses)


def by_kind(value: Value) -> tuple[list[str], list[Defined], list[Instance]]:
    """The outside names, the target's functions or classes, and the objects of the target that it may be."""
    names, defined, instances = [], [], []
    for each in value.referents:
        if isinstance(each, str):
            names.append(each)
        elif isinstance(each, Defined):
            defined.append(each)
        elif isinstance(each, Instance):
            instances.append(each)
    return names, defined, instances


def functions_in(value: Value) -> list[Defined]:
    """The functions or classes that it, or one of its fields, may be."""
    referents = [*value.referents]
    for _, each in value.fields:
        referents += each.referents
    return [each for each in referents if isinstance(each, Defined)] if referents else []


def merged(*groups: tuple[Taint, ...]) -> tuple[Taint, ...]:
    filled = [*filter(None, groups)]
    if len(filled) < 2 or (len(filled[0]) == 1 and filled.count(filled[0]) == len(filled)):
        return filled[0] if filled else ()
    kept: dict[object, Taint] = {}
    for group in filled:
        for taint in group:
            kept.setdefault(taint.key, taint)
    if len(kept) > TAINTS_MAX:  # several parts of one input can stand as the whole of it
        wholes: dict[object, Taint] = {}
        for taint in kept.values():
            whole = replace(taint, part=(), unsure=False)
            other = wholes.setdefault(whole.key, taint)
            if other is not taint:
                part = taint.part if taint.part == other.part else (ANY,)
                wholes[whole.key] = replace(whole, part=part, unsure=taint.unsure and other.unsure)
        kept = wholes
    ranked = sorted(kept.values(), key=lambda taint: (bool(taint.guessed), len(taint.cleared)))
    return tuple(ranked if len(ranked) <= TAINTS_MAX else _varied(ranked))


def _varied(ranked: list[Taint]) -> list[Taint]:
    """Some must go. One stays for each input and what it can still do, and one for each line that joins input."""
    first: dict[object, Taint] = {}
    for taint in ranked:
        first.setdefault((taint.identity, taint.part, taint.cleared & _TELLING, not taint.guessed), taint)
        first.setdefault(taint.assembled, taint)
    return list(dict.fromkeys(first.values()))[:INPUTS_MAX]


def join(one: Value, other: Value) -> Value:
    """A value that may be either."""
    if one is other or one == other:
        return one
    text, referents = one.text, one.referents + other.referents
    if text != other.text:
        is_other = (other.tainted, len(other.text)) > (one.tainted, len(text))
        text = (other.text if is_other else text).removesuffix(HOLE) + HOLE
    joined = Value(
        merged(one.taints, other.taints) if one.taints and other.taints else one.taints or other.taints,
        tuple(dict.fromkeys(referents))[:REFERENTS_MAX] if len(referents) > 1 else referents,
        one.constant if one.constant == other.constant else ...,
        text,
        one.made_with or other.made_with,
        one.shape or other.shape,
    )
    if not (one.fields or other.fields):
        return joined
    fields = dict(one.fields)
    for key, value in other.fields:
        if (known := fields.setdefault(key, value)) is not value:
            fields[key] = join(known, value)
    return joined.holding(fields.items())


def join_all(values: Iterable[Value]) -> Value:
    result = None
    for value in values:
        result = value if result is None else join(result, value)
    return result or UNKNOWN


class Arguments(Struct, frozen=True):
    positional: tuple[Value, ...] = ()
    keywords: tuple[tuple[str, Value], ...] = ()
    receiver: Value = UNKNOWN

    @property
    def given(self) -> tuple[Value, ...]:
        return (*self.positional, *[value for _, value in self.keywords]) if self.keywords else self.positional

    @property
    def tainted(self) -> bool:
        for each in (self.receiver, *self.given):  # noqa: SIM110 (a generator would take twice as long)
            if each.taints or each.tainted_inside:
                return True
        return False

    def pick(self, which: int | str) -> Value:
        """By position or keyword; or `self` for the receiver, `keywords`, or `all`."""
        if isinstance(which, int):
            return self.positional[which] if which < len(self.positional) else UNKNOWN
        if which in ("all", "keywords"):
            return UNKNOWN.holding([*enumerate(self.positional if which == "all" else ()), *self.keywords])
        return self.receiver if which == "self" else dict(self.keywords).get(which, UNKNOWN)

    def changing(self, change: Callable[[Value], Value]) -> Arguments:
        keywords = tuple([(name, change(value)) for name, value in self.keywords]) if self.keywords else ()
        return Arguments(tuple(map(change, self.positional)), keywords, change(self.receiver))
