"""Which units one hunter owns. Units that share source go together, so that the source is paid for once."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial

from vulnhunt.method.contract.assignments import UnitBrief
from vulnhunt.method.grouping import grouped
from vulnhunt.method.state.rows import STRIKES, Work
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import TargetFile

_FILLING_MAX = 8  # how many of the latest assignments are tried for room


def _priority(work: Work) -> tuple[tuple[int, ...], str]:
    return work.rank, work.unit.coverage_id


class _Pack:
    def __init__(self, files: Mapping[str, TargetFile], units_max: int, bytes_max: int) -> None:
        self.works: list[Work] = []
        self._files, self._units_max, self._bytes_left = files, units_max, bytes_max
        self._shown = Lines()

    def has_room(self, works: Sequence[Work]) -> bool:
        if len(self.works) + len(works) > self._units_max:
            return False
        return not (more := self._added(works)) or more <= self._bytes_left

    def add(self, works: Sequence[Work]) -> None:
        self._bytes_left -= self._added(works)
        self.works += works
        for lines in {each for work in works for each in work.ranges}:
            self._shown.add(lines)

    def _added(self, works: Sequence[Work]) -> int:
        new = self._shown.lacks(Lines({each for work in works for each in work.ranges}).ranges())
        return sum(self._files[each.path].size * each.lines // self._files[each.path].lines for each in new)


def pack(
    works: Iterable[Work], files: Mapping[str, TargetFile], units_max: int, source_bytes_max: int
) -> list[tuple[Work, ...]]:
    """Assignments, the most urgent first. Each failure halves a unit's next, in case its size was the cause.

    A cluster is split only if it is too much for one hunter, and a surface only if it has more units than one takes.
    """
    packs: list[_Pack] = []
    by_failures = grouped((work.strikes // STRIKES["failed"], work) for work in sorted(works, key=_priority))
    for halvings, alike in sorted(by_failures.items()):
        empty = partial(_Pack, files, max(1, units_max >> halvings), source_bytes_max >> halvings)
        filling: list[_Pack] = []
        for surfaces in _clusters(alike):
            whole = [work for surface in surfaces for work in surface]
            is_whole = empty().has_room(whole) and not any(work.apart for work in whole)
            parts = (each[at : at + units_max] for each in surfaces for at in range(0, len(each), units_max))
            for part in [whole] if is_whole else parts:
                is_apart = any(work.apart for work in part)
                # The parts of a cluster go on in one pack, which holds their source already.
                choices = () if is_apart else filling[-_FILLING_MAX:] if is_whole else filling[-1:]
                if (chosen := next((each for each in choices if each.has_room(part)), None)) is None:
                    packs.append(chosen := empty())
                    filling += [] if is_apart else [chosen]
                chosen.add(part)
    return sorted((tuple(each.works) for each in packs), key=lambda each: min(map(_priority, each)))


def _clusters(works: Sequence[Work]) -> Iterator[list[list[Work]]]:
    """The surfaces of each, in the order of their first units."""
    cluster_of = {path: work.cluster for work in works if work.cluster for path in work.unit.starting_paths}

    def cluster(surface: Sequence[Work]) -> str:
        first = surface[0].unit.starting_paths[0]
        return next((work.cluster for work in surface if work.cluster), cluster_of.get(first, first))

    surfaces = grouped((work.unit.canonical_refs.surface, work) for work in works).values()
    yield from grouped((cluster(surface), surface) for surface in surfaces).values()


def brief(work: Work, notes: tuple[str, ...] | None = None) -> UnitBrief:
    unit = work.unit
    return UnitBrief(
        handle=work.handle or unit.coverage_id,
        surface=unit.surface,
        boundary=unit.boundary,
        attack_class=unit.canonical_refs.attack_class,
        lifecycle=unit.lifecycle,
        ranges=work.ranges,
        status=unit.status,
        notes=work.notes if notes is None else notes,
    )
