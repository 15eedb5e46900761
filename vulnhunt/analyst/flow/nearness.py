"""Which functions are a few calls from a sink, by the names that they call."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping

from vulnhunt.analyst.flow.program import Lowered

CALLS_AWAY_MAX = 2  # from a function that names a sink; twice as many if it runs a command, code or a statement
NAMESAKES_MAX = 3  # a call of a name that more functions have says little of which is meant


class CallsByName:
    def __init__(self, lowered: Mapping[str, Lowered]) -> None:
        self._lowered = lowered
        self._names = {(path, index): name for path, each in lowered.items() for name, index, _ in each.functions}
        self._callers: dict[str, set[tuple[str, int]]] = defaultdict(set)
        for path, each in lowered.items():
            for name, index in each.calls:
                self._callers[name].add((path, index))

    def is_called(self, path: str, index: int) -> bool:
        return self._names.get((path, index)) in self._callers

    def near_sinks(self, paths: Collection[str], *, markup: bool = False) -> list[tuple[str, int]]:
        """Those near a sink in `paths`, which with `markup` may also be one that marks text as HTML."""
        own, namesakes = [(path, self._lowered[path]) for path in paths], Counter(self._names.values())
        near = {(path, index) for path, each in own for index in each.dangerous if index in each.near_sinks}
        for calls_away in range(2 * CALLS_AWAY_MAX, 0, -1):
            if calls_away == CALLS_AWAY_MAX:
                near |= {(path, index) for path, each in own for index in each.near_sinks + each.near_markup * markup}
            called = {name for each in near if (name := self._names.get(each)) and namesakes[name] <= NAMESAKES_MAX}
            near |= {each for name in called for each in self._callers.get(name, ())}
        return sorted(near)
