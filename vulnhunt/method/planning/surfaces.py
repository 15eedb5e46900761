"""Dividing a target's source into surfaces, by the survey alone, so that the same source gives the same ids."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.relevance import SIGN_OF, Relevance
from vulnhunt.method.target import classes
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lines import Lines, paths_of
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.survey import EntryKind, EntryPoint, Range

CHUNK_BYTES = 24_000  # what a model with a context of 32,000 tokens can still read whole
_FOLDER_BYTES_MIN = 8_000
_CHUNK_FILES_MAX = 900  # a list in the ledger holds 1,000
_EXPOSURE: tuple[EntryKind, ...] = ("http", "message", "command", "library")

# Least trusted first.
BOUNDARIES = {
    "anonymous": "the network, with no guard seen",
    "guarded": "the network, behind a guard",
    "message": "a message's producer",
    "command": "a local user or their files",
    "library": "a caller's data",
    "internal": "other code of the target",
}


class Surface(Struct, frozen=True, kw_only=True):
    ref: str
    label: str
    boundary: str = "internal"  # a key of BOUNDARIES
    ranges: tuple[Range, ...]
    classes: tuple[str, ...]
    cluster: str = ""


class Grain(Struct, frozen=True, kw_only=True):
    """How coarsely source is grouped."""

    entries_by: str = "entry"  # or "file", or "folder"
    depth: int = 99  # folders deeper than this are merged into their parent
    chunk_bytes: int = CHUNK_BYTES


def top_folder(path: str) -> str:
    """That of its subsystem, looking through one that only wraps the source."""
    folders = path.split("/")[:-1]
    depth = 2 if folders[:1] in (["src"], ["lib"], ["packages"], ["apps"], ["services"], ["cmd"]) else 1
    return "/".join(folders[:depth])


def boundary_of(entries: Iterable[EntryPoint]) -> str:
    entry = min(entries, key=lambda each: (_EXPOSURE.index(each.kind), bool(each.guards)))
    return ("guarded" if entry.guards else "anonymous") if entry.kind == "http" else entry.kind


def of_entry(entry: EntryPoint) -> Surface:
    place = f"{entry.range.path}: {entry.symbol}"
    route = " ".join(filter(None, ("|".join(entry.methods), entry.route)))
    return Surface(
        ref=f"entry/{entry.range.path}#{entry.symbol}",
        label=f"{route} ({place})" if route else place,
        boundary=boundary_of([entry]),
        ranges=(entry.range,),
        classes=classes.OF_ENTRY_POINTS,
    )


def as_one_unit(surfaces: Iterable[Surface]) -> list[Surface]:
    """One surface with one class for each cluster. The last of a cluster is the one that holds all its source."""
    return [replace(each, classes=(classes.WILDCARD,)) for each in {each.cluster: each for each in surfaces}.values()]


class Divider:
    """`idle` holds the lines on which no input is handled, so that most classes cannot apply."""

    def __init__(self, target: Target, idle: Lines) -> None:
        self._files = target.files
        self._symbols = target.symbols
        self._relevance = Relevance(target.survey)
        self._idle = idle

    def size(self, lines: Range) -> int:
        file = self._files[lines.path]
        return file.size * lines.lines // file.lines

    def divide(
        self,
        ranges: Sequence[Range],
        entries: Sequence[EntryPoint],
        units_max: int,
        part: str = "",
        units_of: Callable[[Surface], int] = lambda surface: len(surface.classes),
    ) -> list[Surface]:
        """The finest division whose surfaces make at most `units_max` units in all, or else the coarsest.

        `part` tells groups that hold only some of their source from those of another division.
        """
        total = sum(map(self.size, ranges))
        for grain in _grains(max((each.path.count("/") for each in ranges), default=0)):
            surfaces = list(self._surfaces(ranges, entries, grain, part))
            coarsest = not grain.depth and grain.chunk_bytes > 2 * total
            if coarsest or sum(map(units_of, surfaces)) <= units_max:
                break
        return surfaces

    def _surfaces(
        self, ranges: Sequence[Range], entries: Sequence[EntryPoint], grain: Grain, part: str
    ) -> Iterator[Surface]:
        groups = self._by_folder(ranges, grain.depth)
        entries_of = grouped((entry.range.path, entry) for entry in entries)
        entered = Lines(entry.range for entry in entries)

        for (folder, language, purpose), members in sorted(groups.items()):
            chunks = list(self._chunks(members, grain.chunk_bytes))
            for number, chunk in enumerate(chunks, 1):
                kind = language if purpose == "code" else f"{language} {purpose}"
                which = f", part {number} of {len(chunks)}" * (len(chunks) > 1)
                name = f"{folder} ({kind}{which}{part and f', {part}'})"
                # The first line is in the ref, so a chunk that now holds other source is another surface.
                start = f"#{chunk[0].path}:{chunk[0].first}-{chunk[-1].path}:{chunk[-1].last}" * (len(chunks) > 1)
                ref = f"{folder}#{kind}{start}{part and f'#{part}'}"
                held = Lines(chunk)
                nearby = (entry for path in paths_of(chunk) for entry in entries_of[path])
                own = [entry for entry in nearby if held.has(entry.range.path, entry.range.first)]
                yield from self._by_relevance(list(_of_entries(own, grain, ref, name, part)), own, name)
                for some, lines in _classes_by_lines(purpose, chunk, entered, self._idle):
                    yield Surface(ref=f"folder/{ref}", label=f"folder {name}", ranges=lines, classes=some, cluster=ref)

    def _by_folder(self, ranges: Iterable[Range], depth: int) -> dict[tuple[str, str, str], list[Range]]:
        """By folder, language and purpose. A folder with little of a kind joins its parent, within its subsystem."""
        groups: dict[tuple[str, str, str], list[Range]] = defaultdict(list)
        for each in ranges:
            file = self._files[each.path]
            folder = "".join(f"{name}/" for name in each.path.split("/")[:-1][:depth]) or "./"
            groups[folder, file.language or "text", file.purpose].append(each)
        for level in range(max((folder.count("/") for folder, _, _ in groups), default=0), 1, -1):
            for key in [key for key in groups if key[0].count("/") == level and key[0] != f"{top_folder(key[0])}/"]:
                if sum(map(self.size, groups[key])) < _FOLDER_BYTES_MIN:
                    groups[f"{key[0].rsplit('/', 2)[0]}/", key[1], key[2]] += groups.pop(key)
        return {key: sorted(members) for key, members in groups.items()}

    def _by_relevance(self, surfaces: list[Surface], entries: Sequence[EntryPoint], name: str) -> list[Surface]:
        """Entry points that show no sign of a class share one unit of it."""
        single = {of_entry(entry).ref: entry for entry in entries}
        shared = []
        for attack_class in SIGN_OF:
            alone = (each for each in surfaces if each.ref in single)
            plain = {each.ref: each for each in alone if not self._relevance.is_likely(single[each.ref], attack_class)}
            if len(plain) < 2:
                continue
            surfaces = [
                replace(each, classes=tuple(c for c in each.classes if c != attack_class or each.ref not in plain))
                for each in surfaces
            ]
            cluster = next(iter(plain.values())).cluster
            shared.append(
                Surface(
                    # With other members it is another surface, of which no earlier run can have covered all.
                    ref=f"entries/{cluster}#{digest(*plain)[:8]}",
                    label=f"{len(plain)} entry points of {name}",
                    boundary=boundary_of(single[ref] for ref in plain),
                    ranges=Lines(single[ref].range for ref in plain).ranges(),
                    classes=(attack_class,),
                    cluster=cluster,
                )
            )
        return surfaces + shared

    def _chunks(self, ranges: Iterable[Range], chunk_bytes: int) -> Iterator[tuple[Range, ...]]:
        chunk: list[Range] = []
        size = 0
        for piece in (piece for each in ranges for piece in self._pieces(each, chunk_bytes)):
            if chunk and (size + self.size(piece) > chunk_bytes or len(chunk) >= _CHUNK_FILES_MAX):
                yield tuple(chunk)
                chunk, size = [], 0
            chunk.append(piece)
            size += self.size(piece)
        yield tuple(chunk)

    def _pieces(self, lines: Range, chunk_bytes: int) -> Iterator[Range]:
        """A long file is cut where a definition starts, if one is near."""
        if (size := self.size(lines)) > chunk_bytes:
            step = max(1, lines.lines * chunk_bytes // size)
            starts = {symbol.range.first for symbol in self._symbols(lines.path)}
            while lines.lines > step:
                end = lines.first + step
                cut = next((line for line in range(end, lines.first + step // 2, -1) if line in starts), end)
                yield Range(lines.path, lines.first, cut - 1)
                lines = Range(lines.path, cut, lines.last)
        yield lines


def _grains(depth: int) -> Iterator[Grain]:
    yield from (Grain(entries_by=by) for by in ("entry", "file", "folder"))
    for doublings in count():
        depth = min(depth, 4) - 1 if depth else 0
        yield Grain(entries_by="folder", depth=depth, chunk_bytes=CHUNK_BYTES << doublings)


def _classes_by_lines(
    purpose: str, chunk: tuple[Range, ...], entered: Lines, idle: Lines
) -> Iterator[tuple[tuple[str, ...], tuple[Range, ...]]]:
    if purpose == "code" and all(map(idle.covers, chunk)):
        yield classes.OF_CONFIGURATION, chunk  # a comment can still hold a key
    elif purpose == "code":
        if rest := tuple(each for each in entered.lacks(chunk) if not idle.covers(each)):
            yield classes.OF_ENTRY_POINTS, rest
        yield classes.OF_CODE, chunk
    else:
        by_purpose = {"template": classes.OF_TEMPLATES, "config": classes.OF_CONFIGURATION}
        yield by_purpose.get(purpose, (classes.INJECTION, classes.WILDCARD)), chunk


def _of_entries(entries: Sequence[EntryPoint], grain: Grain, chunk: str, name: str, part: str) -> Iterator[Surface]:
    groups: dict[tuple[str, str], list[EntryPoint]] = defaultdict(list)
    for entry in entries:
        if grain.entries_by == "folder":
            groups[f"entries/{chunk}", f"entry points of {name}"].append(entry)
        elif grain.entries_by == "file" or entry.kind == "library":
            # A library's functions are many and small, and share one boundary.
            groups[f"entries/{chunk}#{entry.range.path}", f"entry points of {entry.range.path}"].append(entry)
        else:
            single = of_entry(entry)
            groups[single.ref, single.label].append(entry)
    for (ref, label), members in groups.items():
        if ref.startswith("entries/") and grain.entries_by != "folder" and (part or "part " in name):
            label += f" from {members[0].symbol}{part and f' ({part})'}"
        yield Surface(
            ref=ref,
            label=label,
            boundary=boundary_of(members),
            ranges=Lines(entry.range for entry in members).ranges(),
            classes=classes.OF_ENTRY_POINTS,
            cluster=chunk,
        )
