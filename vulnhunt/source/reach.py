"""Which code a change concerns. Calls are known only by their last name, so this is an estimate."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from vulnhunt.method.survey import Range, Survey, Symbol

_NAMESAKES_MAX = 3
_NEIGHBOURS_MAX = 20
_CONSTRUCTORS = {"__init__", "__new__", "__call__", "__post_init__", "constructor", "initialize", "__construct"}
# Methods of the languages' own types: a call of that name is seldom a call of the target's function.
_COMMON = re.compile(
    "(?i)get|set|add|put|pop|push|append|extend|update|remove|delete|insert|clear|copy|items|keys|values|find|index"
    "|count|join|split|strip|replace|format|encode|decode|read|write|open|close|send|run|start|stop|next|map|filter"
    "|sort|then|log|info|debug|error|warn|warning|len|str|list|print|string"
)


def _last_name(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _overlap(one: Range, other: Range) -> bool:
    return one.path == other.path and one.first <= other.last and other.first <= one.last


def _within(inner: Range, outer: Range) -> bool:
    return inner.path == outer.path and outer.first <= inner.first and inner.last <= outer.last


class _Calls:
    def __init__(self, survey: Survey) -> None:
        self.by_path: dict[str, list[Symbol]] = defaultdict(list)
        self._callers: dict[str, list[Symbol]] = defaultdict(list)
        self._namesakes = Counter(_last_name(symbol.name) for symbol in survey.symbols)
        self._named = {(symbol.range.path, symbol.name): symbol for symbol in survey.symbols}
        self._asked: set[tuple[str, str, str]] = set()
        for symbol in survey.symbols:
            self.by_path[symbol.range.path].append(symbol)
            for name in symbol.calls:
                self._callers[name].append(symbol)

    def new_callers(self, symbol: Symbol) -> Iterator[Symbol]:
        """Leaves out those that an earlier answer gave for the same reason."""
        path, (owner, _, name) = symbol.range.path, symbol.name.rpartition(".")
        if (outer := self._named.get((path, owner))) and outer.kind == "function":
            yield outer  # it may hand the inner function on without calling it
        if name in _CONSTRUCTORS and owner:
            name = _last_name(owner)
        is_vague = self._namesakes[name] > _NAMESAKES_MAX or _COMMON.fullmatch(name)
        if (question := (name, path, owner) if is_vague else (name, "", "")) in self._asked:
            return
        self._asked.add(question)
        callers = self._callers.get(name, [])
        if not is_vague or len(callers) <= _NAMESAKES_MAX:
            yield from callers
            return
        # A common name counts only from nearby, or from a caller that also makes an object of the same class.
        folder = path.rpartition("/")[0]
        neighbours = [caller for caller in callers if caller.range.path.rpartition("/")[0] == folder]
        yield from (caller for caller in neighbours if len(neighbours) <= _NEIGHBOURS_MAX or caller.range.path == path)
        yield from (caller for caller in self._callers.get(_last_name(owner), []) if name in caller.calls)


def _touched(change: Range, symbols: list[Symbol]) -> list[Symbol]:
    """The innermost symbols that a change touches. A class counts only for a change outside its methods."""
    touched = [symbol for symbol in symbols if _overlap(symbol.range, change)]
    holders = [symbol for symbol in touched if _within(change, symbol.range)]
    return holders[-1:] + [
        symbol for symbol in touched if not _within(change, symbol.range) and symbol.kind == "function"
    ]


def reaching(survey: Survey, changed: Sequence[Range]) -> tuple[Range, ...]:
    """The changed lines widened to their symbols, and the entry points that call, declare or are guarded by them.

    Sorted. A symbol's or an entry point's range is given as the survey has it; a change inside one is not repeated.
    """
    calls = _Calls(survey)
    found: set[Range] = set()
    changes: dict[str, list[Range]] = defaultdict(list)
    reached: set[Symbol] = set()
    for change in changed:
        touched = _touched(change, calls.by_path.get(change.path, []))
        changes[change.path].append(change)
        reached.update(touched)
        found.update(symbol.range for symbol in touched)
        if not any(_within(change, symbol.range) for symbol in touched):
            found.add(change)
    for symbol in list(reached):
        if symbol.kind == "class":  # its attributes, such as its permissions, hold for all of its methods
            changes[symbol.range.path].append(symbol.range)
    pending = list(reached)
    while pending:
        for caller in calls.new_callers(pending.pop()):
            if caller not in reached:
                reached.add(caller)
                pending.append(caller)
    names = {_last_name(symbol.name) for symbol in reached}
    reached_ranges: dict[str, list[Range]] = defaultdict(list)
    for symbol in reached:
        reached_ranges[symbol.range.path].append(symbol.range)
    for entry in survey.entry_points:
        if (
            any(_overlap(change, place) for place in (entry.range, *entry.declared) for change in changes[place.path])
            or any(_within(inner, entry.range) for inner in reached_ranges[entry.range.path])
            or not names.isdisjoint(map(_last_name, entry.guards))
        ):
            found.add(entry.range)
    return tuple(sorted(found))
