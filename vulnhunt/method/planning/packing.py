"""Which units one hunter owns. Units that share source go together, so that the source is paid for once."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from vulnhunt.method.contract.assignments import UnitBrief
from vulnhunt.method.state.rows import STRIKES, Work
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import TargetFile


def _priority(work: Work) -> tuple[tuple[int, ...], str]:
    return work.rank, work.unit.coverage_id


def pack(
    works: Iterable[Work], files: Mapping[str, TargetFile], units_max: int, source_bytes_max: int
) -> list[tuple[Work, ...]]:
    """Assignments, the most urgent first. Each failure halves a unit's next, in case its size was the cause."""
    packs: list[list[Work]] = []
    shown, size, failures = Lines(), 0, -1

    def added(work: Work) -> int:
        return sum(files[each.path].size * each.lines // files[each.path].lines for each in shown.lacks(work.ranges))

    for work in _side_by_side(sorted(works, key=_priority)):
        halvings = work.strikes // STRIKES["failed"]
        more = added(work)
        full = halvings != failures or len(packs[-1]) >= max(1, units_max >> halvings)
        if full or _kept_apart(packs[-1][-1], work) or (more and size + more > source_bytes_max >> halvings):
            packs.append([])
            shown, size, failures = Lines(), 0, halvings
            more = added(work)
        packs[-1].append(work)
        size += more
        for each in work.ranges:
            shown.add(each)
    return sorted(map(tuple, packs), key=lambda each: min(map(_priority, each)))


def _kept_apart(one: Work, other: Work) -> bool:
    same = one.unit.canonical_refs.surface == other.unit.canonical_refs.surface
    return one.apart != other.apart or (one.apart and not same)


def _side_by_side(works: Sequence[Work]) -> Iterable[Work]:
    """In their order, except that a cluster stays together, and within it a surface."""
    cluster_of = {path: work.cluster for work in works if work.cluster for path in work.unit.starting_paths}
    clusters: dict[tuple[int, str], dict[str, list[Work]]] = defaultdict(lambda: defaultdict(list))
    for work in works:
        first = work.unit.starting_paths[0]
        cluster = work.cluster or cluster_of.get(first, first)
        clusters[work.strikes // STRIKES["failed"], cluster][work.unit.canonical_refs.surface].append(work)
    ordered = sorted(clusters.items(), key=lambda item: item[0][0])
    return (work for _, surfaces in ordered for same in surfaces.values() for work in same)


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
