"""Where the files and lines that an earlier record cites are today."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.formats.records import Evidence, Record, Step
from vulnhunt.formats.run import Anchor, Detail, FileCoverage
from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.fingerprints import MODULE, line_of, name_at
from vulnhunt.method.target.lines import Texts
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.survey import Manifest, TargetFile


def hashes_of(files: Iterable[FileCoverage | TargetFile]) -> dict[str, str]:
    return {file.path: file.sha256 for file in files if file.sha256}


def hashes_at_base(manifest: Manifest) -> dict[str, str]:
    """Those of a diff's base; with no diff, today's."""
    now = hashes_of(manifest.files)
    if (diff := manifest.diff) is None:
        return now
    return {path: sha256 for path, sha256 in {**now, **hashes_of(diff.kept), **dict(diff.before)}.items() if sha256}


def cited_files(record: Record) -> list[str]:
    return sorted({step.file for step in record.trace} | {each.file for each in record.evidence})


class Contents:
    """Compares the files of two moments by their hashes."""

    def __init__(self, then: Mapping[str, str], now: Mapping[str, str]) -> None:
        self._then, self._now = then, now
        self.arrived = frozenset(now.keys() - then.keys())
        by_hash = grouped((now[path], path) for path in self.arrived)
        left = (path for path in then if path not in now)
        self.renames = {path: new[0] for path in left if len(new := by_hash.get(then[path], [])) == 1}

    def is_gone(self, path: str) -> bool:
        return path not in self._now

    def same(self, paths: Iterable[str]) -> bool:
        return all(path in self.renames or self._then.get(path, "?") == self._now.get(path) for path in paths)


def moves(record: Record, detail: Detail | None, target: Target, renames: Mapping[str, str]) -> dict[str, str]:
    """The new names of a record's files. One that was edited too is known by being the only home of its symbol."""
    moved = {path: renames[path] for path in cited_files(record) if path in renames}
    symbols = [(step.file, step.scope) for step in reversed(record.trace)]
    for path, name in [(detail.anchor.file, detail.anchor.symbol), *symbols] if detail else ():
        if path not in moved and not target.has(path, name) and len(homes := target.homes.get(name, ())) == 1:
            moved[path] = homes[0]
    return moved


def root_cause_now(anchor: Anchor, lines: Sequence[str], target: Target) -> int | None:
    """Its line in `anchor.file`, if its statement still stands: in its symbol, or in another if that one is gone."""
    symbols = target.symbols(anchor.file)
    names = [anchor.symbol] if target.has(anchor.file, anchor.symbol) else [MODULE, *(each.name for each in symbols)]
    return next(filter(None, (line_of(anchor, lines, symbols, name) for name in dict.fromkeys(names))), None)


def places_now(cause: Record, detail: Detail, renamed: Mapping[str, str], text: Texts) -> Iterator[Evidence]:
    """Its other places, each on the nearest line that reads as its own did. Twins keep a line each."""
    taken = {(renamed.get(each.file, each.file), each.line) for each in cause.evidence[:1]}
    for place in cause.evidence[1:]:
        path = renamed.get(place.file, place.file)
        alike = _alike(place, detail, text.get(path, ()))
        if line := min(alike, key=lambda n: ((path, n) in taken, abs(n - place.line)), default=None):
            taken.add((path, line))
            yield replace(place, file=path, line=line)


def _alike(cited: Step | Evidence, detail: Detail, lines: Sequence[str]) -> list[int]:
    """The lines that read as the cited one did, as far as its excerpt shows it."""
    own = (each for each in detail.excerpts if (each.file, each.line) == (cited.file, cited.line))
    old = [line.strip() for each in own for line in each.lines[each.line - each.first :][:1]]
    return [number for number, line in enumerate(lines, 1) if line.strip() in old]


def step_now(step: Step, path: str, detail: Detail, lines: Sequence[str], target: Target) -> Step | None:
    """The step on the nearest line of `path` that reads as its own did."""
    symbols, alike = target.symbols(path), _alike(step, detail, lines)
    line = min(alike, key=lambda n: (name_at(symbols, n) != step.scope, abs(n - step.line)), default=None)
    return replace(step, file=path, line=line) if line else None
