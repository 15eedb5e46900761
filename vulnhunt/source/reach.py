"""Which code a change concerns. Calls are known only by their last name, so this is an estimate."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence

from vulnhunt.method.target.survey import Range, Survey, Symbol

NAMESAKES_MAX = 3
_NEIGHBOURS_MAX = 20
_PAGE_LINES = 32
CONSTRUCTORS = {"__init__", "__new__", "__call__", "__post_init__", "constructor", "initialize", "__construct"}
# Methods of the languages' own types: a call of that name is seldom a call of the target's function.
COMMON = re.compile(
    "(?i)get|set|add|put|pop|push|append|extend|update|remove|delete|insert|clear|copy|items|keys|values|find|index"
    "|count|join|split|strip|replace|format|encode|decode|read|write|open|close|send|run|start|stop|next|map|filter"
    "|sort|then|log|info|debug|error|warn|warning|len|str|list|print|string"
)


def _last_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]


class _Ranges:
    """Finds the ranges that overlap another without going through all of a long file's."""

    def __init__(self, ranges: Iterable[Range]) -> None:
        self._by_page: dict[tuple[str, int], list[Range]] = defaultdict(list)
        for each in ranges:
            for page in self._pages(each):
                self._by_page[page].append(each)

    @staticmethod
    def _pages(lines: Range) -> Iterator[tuple[str, int]]:
        return ((lines.path, page) for page in range(lines.first // _PAGE_LINES, lines.last // _PAGE_LINES + 1))

    def overlapping(self, lines: Range) -> set[Range]:
        near = (each for page in self._pages(lines) for each in self._by_page.get(page, ()))
        return {each for each in near if each.first <= lines.last and lines.first <= each.last}


def _within(inner: Range, outer: Range) -> bool:
    return inner.path == outer.path and outer.first <= inner.first and inner.last <= outer.last


class _Calls:
    def __init__(self, survey: Survey) -> None:
        self._callers: dict[str, list[Symbol]] = defaultdict(list)
        self._namesakes = Counter(_last_name(symbol.name) for symbol in survey.symbols)
        self._named = {(symbol.range.path, symbol.name): symbol for symbol in survey.symbols}
        self._asked: set[tuple[str, str, str]] = set()
        for symbol in survey.symbols:
            for name in symbol.calls:
                self._callers[name].append(symbol)

    def new_callers(self, symbol: Symbol) -> Iterator[Symbol]:
        """Leaves out those that an earlier answer gave for the same reason."""
        path, (owner, _, name) = symbol.range.path, symbol.name.rpartition(".")
        if (outer := self._named.get((path, owner))) and outer.kind == "function":
            yield outer  # it may hand the inner function on without calling it
        if name in CONSTRUCTORS and owner:
            name = _last_name(owner)
        is_vague = self._namesakes[name] > NAMESAKES_MAX or COMMON.fullmatch(name)
        if (question := (name, path, owner) if is_vague else (name, "", "")) in self._asked:
            return
        self._asked.add(question)
        callers = self._callers.get(name, [])
        if not is_vague or len(callers) <= NAMESAKES_MAX:
            yield from callers
            return
        # A common name counts only from nearby, or from a caller that also makes an object of the same class.
        folder = path.rpartition("/")[0]
        neighbours = [caller for caller in callers if caller.range.path.rpartition("/")[0] == folder]
        yield from (caller for caller in neighbours if len(neighbours) <= _NEIGHBOURS_MAX or caller.range.path == path)
        yield from (caller for caller in self._callers.get(_last_name(owner), []) if name in caller.calls)


def _touched(change: Range, symbols: list[Symbol]) -> list[Symbol]:
    """The innermost of the symbols that overlap a change. A class counts only for a change outside its methods."""
    holders = [symbol for symbol in symbols if _within(change, symbol.range)]
    crossed = [symbol for symbol in symbols if not _within(change, symbol.range) and symbol.kind == "function"]
    return sorted(holders, key=lambda symbol: (symbol.range.lines, -len(symbol.name)))[:1] + crossed


def reaching(survey: Survey, changed: Sequence[Range]) -> tuple[Range, ...]:
    """The changed lines widened to their symbols, and the entry points that call, declare or are guarded by them.

    Sorted. A symbol's or an entry point's range is given as the survey has it; a change inside one is not repeated.
    """
    by_range: dict[Range, list[Symbol]] = defaultdict(list)
    for symbol in survey.symbols:
        by_range[symbol.range].append(symbol)
    defined = _Ranges(by_range)
    found: set[Range] = set()
    reached: set[Symbol] = set()
    for change in changed:
        touched = _touched(change, [symbol for lines in defined.overlapping(change) for symbol in by_range[lines]])
        reached.update(touched)
        if not any(_within(change, symbol.range) for symbol in touched):
            found.add(change)
    found.update(symbol.range for symbol in reached)
    # A class's attributes, such as its permissions, hold for all of its methods.
    changes = _Ranges((*changed, *(symbol.range for symbol in reached if symbol.kind == "class")))
    calls, pending = _Calls(survey), list(reached)
    while pending:
        for caller in calls.new_callers(pending.pop()):
            if caller not in reached:
                reached.add(caller)
                pending.append(caller)
    names = {_last_name(symbol.name) for symbol in reached}
    callers = _Ranges(symbol.range for symbol in reached)
    for entry in survey.entry_points:
        if (
            any(map(changes.overlapping, (entry.range, *entry.declared)))
            or any(_within(inner, entry.range) for inner in callers.overlapping(entry.range))
            or not names.isdisjoint(map(_last_name, entry.guards))
        ):
            found.add(entry.range)
    return tuple(sorted(found))
