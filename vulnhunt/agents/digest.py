"""Units as an agent reads them: grouped by surface, and for a critic shortened until the ledger fits."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from vulnhunt.agents.listings import capped, fits, folders_of
from vulnhunt.agents.reader import merged
from vulnhunt.agents.texts import span
from vulnhunt.formats.terms import one_line, some, visible
from vulnhunt.method.contract.assignments import UnitBrief
from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.lines import paths_of

_SPANS_MAX = 6
_NOTE_CHARS_MAX = 600


def by_surface(units: Iterable[UnitBrief]) -> list[list[UnitBrief]]:
    """Units that differ in their class alone, in order of first appearance."""
    groups = grouped(((unit.surface, unit.boundary, unit.lifecycle, unit.ranges), unit) for unit in units)
    return list(groups.values())


def class_name(unit: UnitBrief) -> str:
    return unit.attack_class.partition("#")[2]


def surface(unit: UnitBrief) -> str:
    lifecycle = f"; lifecycle: {unit.lifecycle}" if unit.lifecycle else ""
    return one_line(f"{unit.surface}; boundary: {unit.boundary}{lifecycle}")


def peers(units: Sequence[UnitBrief], bytes_max: int) -> str:
    lines = [
        f"- {one_line(group[0].surface)}: {', '.join(f'{unit.handle} {class_name(unit)}' for unit in group)}"
        for group in by_surface(units)
    ]
    return capped(lines, bytes_max, "They are left out for room.")


def ledger(units: Sequence[UnitBrief], bytes_max: int) -> tuple[str, bool]:
    """The fullest form that fits, and whether it leaves anything out. Tests and vendored files are a line each."""
    apart = grouped((unit.notes[:1], unit) for unit in units if unit.status == "not_applicable")
    lines = []
    for why, alike in apart.items():
        paths = paths_of(each for unit in alike for each in unit.ranges)
        lines.append(f"Not audited: {len(paths)} files in {folders_of(paths)}. {_said(why)}")
    audited = [unit for unit in units if unit.status != "not_applicable"]
    text, shortened = _audited(audited, bytes_max - sum(map(len, lines)))
    return "\n".join([text, *lines]), shortened


def _audited(units: Sequence[UnitBrief], bytes_max: int) -> tuple[str, bool]:
    groups = by_surface(units)
    for notes in (True, False):
        if fits((line for group in groups for line in _in_full(group, notes)), bytes_max):
            return "\n".join(line for group in groups for line in _in_full(group, notes)), not notes
    for depth in (None, 3, 2, 1):
        totals = _totals(units, depth)
        if fits(totals, bytes_max * 2 // 3):
            break
    examined = [unit for status in ("blocked", "candidate", "covered") for unit in units if unit.status == status]
    samples = [f"{_unit(unit, notes=True)} [{_where(unit)}]" for unit in examined[: bytes_max // 100]]
    parts = [
        capped(totals, bytes_max * 2 // 3, "They are left out for room."),
        f"Of the {len(examined)} examined units, blocked ones first:",
        capped(samples, bytes_max // 3, "They are left out for room."),
    ]
    return "\n".join(parts), True


def _where(unit: UnitBrief) -> str:
    return some([span(each) for each in merged(unit.ranges)], _SPANS_MAX)


def _said(notes: Iterable[str]) -> str:
    text = one_line("; ".join(notes))
    return text if len(text) <= _NOTE_CHARS_MAX else f"{text[:_NOTE_CHARS_MAX].rpartition(' ')[0]} [cut]"


def _unit(unit: UnitBrief, notes: bool) -> str:
    text = _said(unit.notes) if notes or unit.status != "covered" else ""
    return f"- {unit.handle} {class_name(unit)}: {unit.status}{f'. {text}' if text else ''}"


def _in_full(group: Sequence[UnitBrief], notes: bool) -> list[str]:
    lines = [f"Surface: {surface(group[0])} [{_where(group[0])}]"]
    alike = grouped(((unit.status, unit.notes if notes or unit.status == "blocked" else ()), unit) for unit in group)
    for (status, said), same in alike.items():
        names = ", ".join(f"{unit.handle} {class_name(unit)}" for unit in same)
        lines.append(f"- {names}: {status}. {_said(said)}".rstrip(". "))
    return lines


def _totals(units: Sequence[UnitBrief], depth: int | None) -> list[str]:
    """A line for each file, or with a `depth` for each folder."""
    places: dict[str, list[UnitBrief]] = defaultdict(list)
    for unit in units:
        paths = {each.path for each in unit.ranges} or {"(no source)"}
        for place in paths if depth is None else {"/".join(path.split("/")[:-1][:depth]) + "/" for path in paths}:
            places[place].append(unit)
    return [
        f"{visible(place)}: {', '.join(f'{n} {status}' for status, n in Counter(u.status for u in held).items())}"
        f"; classes: {', '.join(dict.fromkeys(map(class_name, held)))}"
        for place, held in sorted(places.items())
    ]
