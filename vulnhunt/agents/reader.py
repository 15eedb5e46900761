"""Shows source to a model. A line is asked of `Tools.read`, and so counts as served, only if all of it is shown."""

import re
from collections.abc import Iterable, Mapping, Sequence

from vulnhunt.agents.interface import ToolError, Tools
from vulnhunt.agents.texts import span
from vulnhunt.errors import suggestion
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.method.target.fingerprints import enclosing
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Range
from vulnhunt.models.pricing import size
from vulnhunt.source import bundles
from vulnhunt.source.interface import LINE_CHARS_MAX, Hit, Source
from vulnhunt.source.searching import EXCERPTS_MAX

HITS_MAX = 100

_BEFORE_MATCH_CHARS = 120
_AFTER_MATCH_CHARS = 240
_NUMBER_BYTES = 8  # "12345| " and the line's end
_HEADER_BYTES = 60
_BREAKS = re.compile("[\r\v\f\x1c-\x1e\x85\u2028\u2029]")  # within a line, these could pass for the start of another


def merged(ranges: Iterable[Range], gap: int = 3) -> list[Range]:
    """Each line once, in order. A gap of a few lines costs less to show than a second header."""
    result: list[Range] = []
    for each in sorted(ranges):
        if result and result[-1].path == each.path and each.first <= result[-1].last + gap + 1:
            result[-1] = Range(each.path, result[-1].first, max(result[-1].last, each.last))
        else:
            result.append(each)
    return result


def plain_path(path: str) -> str:
    """A path as the snapshot spells it. Models often write the sandbox's spelling, or a leading dot."""
    path = "" if path in ("/", "/target") else path.removeprefix("/target/").removeprefix("./").rstrip("/")
    return "" if path == "." else path


def no_such_path(source: Source, path: str) -> ToolError:
    for each in source.manifest.files:
        if each.skipped and (path == each.path or (each.path.endswith("/") and f"{path}/".startswith(each.path))):
            return ToolError(f"{visible(path)} was left out of the snapshot: {each.skipped}")
    if any(name.startswith(f"{path}/") for name in source.files):
        return ToolError(f"{visible(path)} is a folder. Use list_files.")
    leaf = path.rpartition("/")[2]
    near = [name for name in source.files if name.rpartition("/")[2] == leaf][:200] or list(source.files)[:200]
    return ToolError(f"The target has no {path[:300]!r}. Paths are relative to its root.{suggestion(path, near)}")


def folder_or_file(source: Source, path: str) -> str:
    path = plain_path(path)
    if path and path not in source.files and not any(name.startswith(f"{path}/") for name in source.files):
        raise no_such_path(source, path)
    return path


class Reader:
    def __init__(self, tools: Tools) -> None:
        self.shown = Lines()  # as whole ranges; search hits and pieces aside
        self._tools = tools
        self._source = tools.source

    async def hand(self, choices: Sequence[Sequence[Range]], bytes_max: int) -> str:
        """The first of `choices` that fits whole, else as much of the last as does."""
        for choice in choices:
            if await self.fits(choice, bytes_max):
                break
        parts: list[str] = []
        for each in merged(filter(None, map(self._clipped, choice))):
            last = await self._last_that_fits(each, bytes_max)
            if last >= each.first:
                parts.append(await self.serve(Range(each.path, each.first, last)))
                bytes_max -= size(parts[-1])
        return "\n".join(parts)

    async def read_file(self, path: str, first: int, last: int | None, column: int, bytes_max: int) -> str:
        path = plain_path(path)
        if path not in self._source.files:
            bundle, mark, name = path.partition("#")
            if mark and bundle in self._source.files:
                return await self._original(bundle, name, first, last, bytes_max)
            raise no_such_path(self._source, path)
        total = self._source.files[path].lines
        if total == 0:
            return f"{visible(path)} is empty."
        wanted = self._clipped(Range(path, first, last or total))
        if wanted is None:
            raise ToolError(f"{visible(path)} has lines 1-{total}, and `last` cannot be before `first`.")
        end = await self._last_that_fits(wanted, bytes_max)
        if end < first or column > 1:
            return await self._piece(path, first, column, bytes_max)
        text = await self.serve(Range(path, first, end))
        return text if end == wanted.last else f"{text}\n[Output limit. Continue with first={end + 1}.]"

    async def search(self, pattern: str, under: str, bytes_max: int) -> str:
        hits = await self._source.search(pattern, folder_or_file(self._source, under), HITS_MAX + 1)
        parts: list[str] = []
        origins: dict[str, dict[tuple[int, int], bundles.Origin]] = {}
        place, shown = "", 0
        for hit in hits[:HITS_MAX]:
            symbol = enclosing(self._source.symbols(hit.path), hit.line)
            here = f"== {span(symbol.range)} {visible(symbol.name)}" if symbol else f"== {visible(hit.path)}"
            line = (await self._source.lines(hit.path))[hit.line - 1]
            if hit.starts and hit.path not in origins:
                places = [(each.line, at) for each in hits if each.path == hit.path for at in each.starts]
                origins[hit.path] = await bundles.origins(self._source, hit.path, places[:HITS_MAX])
            bytes_max -= size(here) if here != place else 0
            excerpts = self._excerpts(hit, line, origins.get(hit.path, {}), bytes_max)
            bytes_max -= size(excerpts or line) + _NUMBER_BYTES * (not excerpts)
            if bytes_max < 0 and not excerpts:
                break
            if here != place:
                parts.append(place := here)
            parts.append(excerpts or _numbered(hit.line, await self._tools.read(Range(hit.path, hit.line, hit.line))))
            shown += 1
        if shown < len(hits):
            parts.append(f"[More matches, from {visible(hits[shown].path)} on. Narrow the pattern or the path.]")
        return "\n".join(parts) or "No line matches."

    def _excerpts(self, hit: Hit, line: str, origins: Mapping[tuple[int, int], bundles.Origin], bytes_max: int) -> str:
        """The text around each match in a long line, as far as there is room. It may be cited."""
        parts: list[str] = []
        for at in hit.starts[:EXCERPTS_MAX]:
            start, end = max(0, at - _BEFORE_MATCH_CHARS), min(len(line), at + _AFTER_MATCH_CHARS)
            text = _numbered(hit.line, [f"[characters {start + 1}-{end} of {len(line)}] {line[start:end]}"])
            if origin := origins.get((hit.line, at)):
                name = origin.name if origin.name in self._source.files else f"{hit.path}#{origin.name}"
                text += f"\n  [built from {visible(name)}:{origin.line}] {one_line(origin.text[:LINE_CHARS_MAX])}"
            if (bytes_max := bytes_max - size(text) - 1) < 0:
                break
            self._tools.pieces.add(hit.path, hit.line, start, end)
            parts.append(text)
        if parts and len(parts) < len(hit.starts):
            parts.append(f"[More matches in this line, from column={hit.starts[len(parts)] + 1} on.]")
        return "\n".join(parts)

    async def _original(self, bundle: str, name: str, first: int, last: int | None, bytes_max: int) -> str:
        """A file that only a bundle's source map holds. Its lines are not the target's, so none is served."""
        originals = await bundles.originals(self._source, bundle)
        if not originals:
            raise ToolError(f"{visible(bundle)} has no source map that holds the text of first-party files.")
        parts = [f"From the source map of {visible(bundle)}. To cite this code, search the bundle for it."]
        if name in originals:
            lines = [_BREAKS.sub(" ", f"{n}: {text}") for n, text in enumerate(originals[name], 1)][first - 1 : last]
        else:
            lines = [f"{visible(f'{bundle}#{each}')} ({len(text)} lines)" for each, text in originals.items()]
        for line in lines:
            if (bytes_max := bytes_max - size(line) - 1) < _HEADER_BYTES + size(parts[0]):
                return "\n".join([*parts, f"[Output limit: {len(lines) - len(parts) + 1} more lines.]"])
            parts.append(line)
        return "\n".join(parts)

    async def _piece(self, path: str, number: int, column: int, bytes_max: int) -> str:
        line = (await self._source.lines(path))[number - 1]
        start = column - 1
        piece = line[start : start + bytes_max].encode(errors="replace")[:bytes_max].decode(errors="ignore")
        end = start + len(piece)
        if not piece:
            raise ToolError(f"Line {number} has {len(line)} characters.")
        self._tools.pieces.add(path, number, start, end)
        seen = next((last for first, last in self._tools.pieces.of(path, number) if first == 0), 0)
        text = f"== {visible(path)}, line {number}, characters {column}-{end} of {len(line)}\n"
        text += _numbered(number, [piece])
        if seen < len(line):
            return f"{text}\n[Not yet read in full. Continue with first={number}, column={seen + 1}.]"
        await self._tools.read(Range(path, number, number))
        return text

    async def serve(self, lines: Range) -> str:
        self.shown.add(lines)
        header = f"== {span(lines)} of {self._source.files[lines.path].lines}"
        return f"{header}\n{_numbered(lines.first, await self._tools.read(lines))}"

    def _clipped(self, lines: Range) -> Range | None:
        file = self._source.files.get(lines.path)
        first, last = max(lines.first, 1), min(lines.last, file.lines if file else 0)
        return Range(lines.path, first, last) if first <= last else None

    async def fits(self, ranges: Iterable[Range], bytes_max: int) -> bool:
        for each in merged(filter(None, map(self._clipped, ranges))):
            if (bytes_max := bytes_max - await self.cost([each])) < 0:
                return False
        return True

    async def cost(self, ranges: Iterable[Range]) -> int:
        """In bytes, to show them."""
        total = 0
        for each in ranges:
            lines = (await self._source.lines(each.path))[each.first - 1 : each.last]
            total += sum(map(size, lines)) + _NUMBER_BYTES * len(lines) + _HEADER_BYTES + size(each.path)
        return total

    async def _last_that_fits(self, wanted: Range, bytes_max: int) -> int:
        bytes_max -= _HEADER_BYTES + size(wanted.path)
        if bytes_max <= 0:
            return wanted.first - 1
        lines = await self._source.lines(wanted.path)
        for number in range(wanted.first, wanted.last + 1):
            bytes_max -= size(lines[number - 1]) + _NUMBER_BYTES
            if bytes_max < 0:
                return number - 1
        return wanted.last


def _numbered(first: int, lines: Iterable[str]) -> str:
    return _BREAKS.sub(" ", "\n".join(f"{number}| {line}" for number, line in enumerate(lines, first)))
