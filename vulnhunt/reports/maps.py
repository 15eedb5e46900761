"""The page's two pictures of coverage: surfaces by attack class, and the tree of files by share read."""

from collections import defaultdict, deque
from collections.abc import Mapping, Sequence

from msgspec import Struct

from vulnhunt.formats.run import FileCoverage
from vulnhunt.formats.units import Unit
from vulnhunt.method.target.classes import OF_CODE, OF_ENTRY_POINTS, ORDINARY
from vulnhunt.reports.coverage import Outcome, why_left
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.entries import Entry
from vulnhunt.reports.wording import EARLIER, cut, sentence

NOTE_CHARACTERS_MAX = 500
TREE_ROWS_MAX = 4000
FOLDER_ROWS_MAX = 300
TREE_DEPTH_MAX = 12

_COLUMNS = {attack.partition("#")[2]: place for place, attack in enumerate((*OF_ENTRY_POINTS, *OF_CODE))}
_URGENCY: dict[Outcome, int] = {"confirmed": 0, "lead": 1, "unchecked": 1, "missed": 2, "blocked": 2, "nothing": 3}


class Mark:
    """One unit."""

    def __init__(self, unit: Unit, outcome: Outcome, entries: Mapping[str, Entry]) -> None:
        found = [entries[fingerprint] for fingerprint in unit.result_fingerprints if fingerprint in entries]
        note, earlier = cut(_note(unit, found), NOTE_CHARACTERS_MAX), sentence(EARLIER[unit.prior_status])
        self.outcome = outcome
        self.note = f"{note} Trust boundary: {sentence(unit.boundary)} {earlier}".strip()
        self.labels = " ".join(entry.label for entry in found)  # of its findings and leads


class Row(Struct, frozen=True):
    name: str
    place: str
    cells: tuple[tuple[Mark, ...], ...]  # a cell is empty where no unit was planned


class Grid:
    def __init__(self, domain: str, surfaces: Mapping[str, Mapping[str, Sequence[Mark]]]) -> None:
        self.title = "" if domain == ORDINARY else domain.removesuffix(".md").replace("-", " ").capitalize()
        names = {name for cells in surfaces.values() for name in cells}
        self.classes = tuple(sorted(names, key=lambda name: (_COLUMNS.get(name, len(_COLUMNS)), name)))
        self.rows: list[Row] = []
        for surface, marks in sorted(surfaces.items(), key=lambda each: (_urgency(each[1]), each[0])):
            name, bracket, place = surface.partition(" (")
            cells = tuple(tuple(marks.get(each, ())) for each in self.classes)
            self.rows.append(Row(name, f"({place}" if bracket else "", cells))


class Folder(Struct):
    name: str
    lines: int = 0
    lines_read: int = 0
    folders: dict[str, "Folder"] = {}
    files: list[tuple[str, FileCoverage]] = []
    unlisted: int = 0  # entries that are counted in the lines, but have no row


def grids(ledger: Sequence[Unit], report: Digest) -> tuple[Grid, ...]:
    """One grid for each domain, because their classes together would make too many columns."""
    domains: dict[str, dict[str, dict[str, list[Mark]]]] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
    for unit, outcome in zip(ledger, report.coverage.outcomes, strict=True):
        file, found, _ = unit.canonical_refs.attack_class.partition("#")
        surface = f"{unit.surface}, during {unit.lifecycle}" if unit.lifecycle else unit.surface
        domains[file if found else ORDINARY][surface][unit.attack_class].append(Mark(unit, outcome, report.entries))
    return tuple(Grid(name, domains[name]) for name in sorted(domains, key=lambda name: (name != ORDINARY, name)))


def file_tree(files: Sequence[FileCoverage]) -> Folder:
    root = Folder("")
    for file in files:
        *parents, name = file.path.removesuffix("/").split("/", TREE_DEPTH_MAX)
        chain = [root]
        for parent in parents:
            chain.append(chain[-1].folders.setdefault(parent, Folder(parent)))
        chain[-1].files.append((name + "/" * file.path.endswith("/"), file))
        for folder in chain:
            folder.lines += file.lines
            folder.lines_read += file.lines_read
    # Rows go to the shallowest folders first, so that a huge target still shows its whole outline.
    rows, waiting = TREE_ROWS_MAX, deque([root])
    while waiting:
        folder = waiting.popleft()
        entries = len(folder.folders) + len(folder.files)
        listed = min(entries, rows, FOLDER_ROWS_MAX)
        folder.folders = dict(sorted(folder.folders.items())[:listed])
        folder.files = folder.files[: listed - len(folder.folders)]
        folder.unlisted = entries - listed
        rows -= listed
        waiting.extend(folder.folders.values())
    return root


def _urgency(cells: Mapping[str, Sequence[Mark]]) -> int:
    return min(_URGENCY.get(mark.outcome, 4) for marks in cells.values() for mark in marks)


def _note(unit: Unit, found: Sequence[Entry]) -> str:
    if unit.status == "covered":
        return " ".join(sentence(check.result) for check in unit.local_checks[:3])
    if unit.status != "candidate":
        return why_left(unit)
    parts = [why_left(unit)] if unit.unresolved else []
    if len(found) < len(unit.result_fingerprints):
        parts.append("A candidate from here has no independent verdict.")
    for entry in found:
        state = " (disproved)" if entry.record.verdict == "rejected" else " (suppressed)" * entry.suppressed
        parts.append(f"{entry.label}{state}: {sentence(entry.record.title)}")
    return " ".join(parts)
