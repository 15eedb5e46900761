"""How slow a backtracking matcher can be on a regular expression, from the automaton of its positions.

A position is one item that matches a character. Matching is exponential if a text leads from a position back to it in
two ways, and quadratic if one repeated character can be shared out between two loops. The search for a place to start
is such a loop. Either counts only where the match can still fail, since success ends the backtracking.
"""

import functools
import re
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any, Literal, NamedTuple, TypeVar

Growth = Literal["", "quadratic", "exponential"]
Item = TypeVar("Item")
POSITIONS_MAX = 300  # a longer pattern is not judged
_BOUND_MAX = 50  # a repetition that is allowed more often than this is as good as endless
_ALPHABET = "".join(map(chr, range(128))) + "é\u2003€"
EVERY = frozenset(_ALPHABET)
_CATEGORIES = {"DIGIT": r"\d", "SPACE": r"\s", "WORD": r"\w"}
_START = 0


class _Piece(NamedTuple):
    first: Counter[int]  # the positions that it can start with, and in how many ways
    last: Counter[int]
    empty: bool


_NOTHING = _Piece(Counter(), Counter(), True)


class _Automaton:
    def __init__(self, items: Iterable[Any]) -> None:
        self.characters: list[frozenset[str]] = [EVERY]
        self.after: list[Counter[int]] = [Counter()]
        whole = self._sequence(items)
        self.after[_START], self.ends = whole.first, frozenset(whole.last)
        if not whole.empty:
            self.after[_START][_START] = 1

    def _link(self, last: Counter[int], first: Counter[int]) -> None:
        for position, ways in last.items():
            self.after[position].update({each: ways * more for each, more in first.items()})

    def _sequence(self, items: Iterable[Any]) -> _Piece:
        whole = _NOTHING
        for piece in (self._item(str(kind), value) for kind, value in items):
            self._link(whole.last, piece.first)
            whole = _Piece(
                whole.first + piece.first if whole.empty else whole.first,
                whole.last + piece.last if piece.empty else piece.last,
                whole.empty and piece.empty,
            )
        return whole

    def _item(self, kind: str, value: Any) -> _Piece:
        match kind:
            case "SUBPATTERN":
                return self._sequence(value[3])
            case "BRANCH":
                first, last, empty = zip(*map(self._sequence, value[1]), strict=True)
                return _Piece(sum(first, Counter()), sum(last, Counter()), any(empty))
            case "MAX_REPEAT" | "MIN_REPEAT":
                least, most, items = value
                piece = self._sequence(items)
                if most > _BOUND_MAX:
                    self._link(piece.last, piece.first)
                return piece if least else piece._replace(empty=True)
        if len(self.characters) > POSITIONS_MAX:
            raise OverflowError
        here = Counter([len(self.characters)])
        self.characters.append(matched(kind, value))
        self.after.append(Counter())
        return _Piece(here, here, False)

    def is_exponential(self) -> bool:
        def onward(position: int) -> list[int]:
            return [each for each in self.after[position] if each not in self.ends and each != _START]

        looping = {each: found for each in range(1, len(self.after)) if each in (found := _reached(onward, each))}
        for home, reached in looping.items():
            loop = {each for each in reached if home in looping.get(each, ())}

            def together(pair: tuple[int, int], loop: set[int] = loop) -> list[tuple[int, int]]:
                one, other = (loop.intersection(self.after[each]) for each in pair)
                return [(a, b) for a in one for b in other if not self.characters[a].isdisjoint(self.characters[b])]

            if any(self.after[home][each] > 1 for each in loop):
                return True
            pairs = _reached(together, (home, home)) if home == min(loop) else ()
            if any(a != b and any(c == d for c, d in together((a, b))) for a, b in pairs):
                return True
        return False

    def is_quadratic(self) -> bool:
        kinds = {frozenset(at for at, each in enumerate(self.characters) if letter in each) for letter in _ALPHABET}
        for matching in kinds:
            loops = {each for each in matching if each in self.after[each]}
            for outer in loops:
                reached = _reached(lambda each, matching=matching: matching.intersection(self.after[each]), outer)  # type: ignore[misc]
                if self.ends.isdisjoint(reached) and (reached & loops) - {outer}:
                    return True
        return False


def _reached(onward: Callable[[Item], Iterable[Item]], start: Item) -> set[Item]:
    """In one step or more."""
    found: set[Item] = set()
    pending = [start]
    while pending:
        new = set(onward(pending.pop())) - found
        found |= new
        pending += new
    return found


def matched(kind: str, value: Any) -> frozenset[str]:
    match kind:
        case "LITERAL":
            return frozenset(chr(value))
        case "NOT_LITERAL":
            return EVERY - {chr(value)}
        case "ANY":
            return EVERY - {"\n"}
        case "RANGE":
            return frozenset(each for each in _ALPHABET if value[0] <= ord(each) <= value[1])
        case "CATEGORY":
            listed = frozenset(re.findall(_CATEGORIES[str(value).rpartition("_")[2]], _ALPHABET))
            return EVERY - listed if "NOT" in str(value) else listed
        case "IN":
            listed = frozenset().union(*(matched(str(each), inner) for each, inner in value))
            return EVERY - listed if str(value[0][0]) == "NEGATE" else listed
    return frozenset()  # an anchor, a look ahead or the like, which is taken to settle which way to go


def parsed(pattern: str) -> Sequence[Any] | None:
    """The items of a pattern in Python's or JavaScript's spelling, if it can be read."""
    as_python = re.sub(r"\(\?<(?=\w)", "(?P<", pattern).replace("[^]", r"[\s\S]")
    try:
        with warnings.catch_warnings(action="ignore"):
            return list(_parser.parse(as_python))
    except (re.error, OverflowError, RecursionError):
        return None


@functools.lru_cache(5000)
def growth(pattern: str) -> Growth:
    """Nothing for a pattern that is linear, and for one that cannot be read."""
    if not re.search(r"[*+}]", pattern) or (items := parsed(pattern)) is None:
        return ""
    try:
        automaton = _Automaton(items)
    except (OverflowError, RecursionError):
        return ""
    return "exponential" if automaton.is_exponential() else "quadratic" if automaton.is_quadratic() else ""
