"""What a bundle's source map says: the files that it was built from, and where a place in it came from.

A map is the target's word like any other file, so one that is malformed or too slow to read counts as none.
"""

import posixpath
import re
import string
from collections.abc import Iterator, Sequence
from pathlib import Path
from urllib.parse import unquote

import msgspec
from msgspec import Struct, field

from vulnhunt.source.interface import Source
from vulnhunt.source.text import read_text, split_lines
from vulnhunt.source.worker import WorkerFailed, isolated

_TIMEOUT_S = 20.0
_NAMED = re.compile(r"//[#@] sourceMappingURL=([^\s:?]{1,300})(?:\?\S*)?\s*$")
_OTHERS = re.compile(r"(^|/)(node_modules|bower_components|webpack|\(webpack\))/")
_PREFIX = re.compile(r"^(?:[\w-]+://[^/]*)?(?:\.{0,2}/)*")
_DIGITS = {each: at for at, each in enumerate(f"{string.ascii_uppercase}{string.ascii_lowercase}{string.digits}+/")}
_SEGMENT_CHARS_MAX = 40


class _Map(Struct):
    sources: list[str | None]
    mappings: str
    contents: list[str | None] = field(default_factory=list, name="sourcesContent")

    @property
    def names(self) -> list[str]:
        return [_PREFIX.sub("", (each or "")[:300]) for each in self.sources]

    def lines(self, index: int) -> tuple[str, ...]:
        text = self.contents[index] if index < len(self.contents) else None
        return split_lines((text or "").replace("\r\n", "\n"))


class Origin(Struct, frozen=True):
    name: str
    line: int
    text: str  # empty if the map holds no text of that file


async def map_of(source: Source, path: str) -> str | None:
    """The path of a script's map: the one that its last lines name, or else the one beside it."""
    if path not in source.files or source.files[path].language != "javascript":
        return None
    named = (_NAMED.search(line[-1000:]) for line in (await source.lines(path))[-2:])
    paths = [posixpath.normpath(posixpath.join(path, "..", unquote(each[1]))) for each in named if each]
    return next((each for each in (*paths, f"{path}.map") if each in source.files), None)


async def origins(source: Source, path: str, places: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Origin]:
    """Of places given as a line, counted from 1, and an offset in it."""
    if not places or (mapped := await map_of(source, path)) is None:
        return {}
    lines = await source.lines(path)
    # A map counts columns in UTF-16.
    wanted = [(line, len(lines[line - 1][:at].encode("utf-16-le", "replace")) // 2) for line, at in places]
    try:
        found = await isolated(_origins, source.root / mapped, wanted, timeout_s=_TIMEOUT_S)
    except (WorkerFailed, OSError):
        return {}
    return {place: found[key] for place, key in zip(places, wanted, strict=True) if key in found}


async def originals(source: Source, path: str) -> dict[str, tuple[str, ...]]:
    """The lines of each file in a bundle that its map holds, less those of installed packages."""
    if (mapped := await map_of(source, path)) is None:
        return {}
    try:
        return await isolated(_originals, source.root / mapped, timeout_s=_TIMEOUT_S)
    except (WorkerFailed, OSError):
        return {}


def _read(path: Path) -> _Map:
    try:
        return msgspec.json.decode(read_text(path).removeprefix(")]}'"), type=_Map)
    except (msgspec.DecodeError, RecursionError, UnicodeError):
        return _Map([], "")


def _originals(path: Path) -> dict[str, tuple[str, ...]]:
    found = _read(path)
    own = ((name, found.lines(index)) for index, name in enumerate(found.names) if not _OTHERS.search(name))
    return {name: lines for name, lines in own if name and lines}


def _origins(path: Path, places: Sequence[tuple[int, int]]) -> dict[tuple[int, int], Origin]:
    found, nearest = _read(path), dict[tuple[int, int], tuple[int, int] | None]()
    index = line = 0
    for number, row in enumerate(found.mappings.split(";")[: max(places)[0]], 1):
        column, here = 0, [place for place in places if place[0] == number]
        for segment in filter(None, row.split(",")):
            if len(segment) > _SEGMENT_CHARS_MAX or not set(segment) <= _DIGITS.keys():
                return {}
            step, *rest = [*_numbers(segment)] or [0]
            column += step
            if len(rest) >= 3:
                index, line = index + rest[0], line + rest[1]
            for place in here:
                if column <= place[1]:
                    nearest[place] = (index, line) if len(rest) >= 3 else None
    names = found.names
    return {
        place: Origin(names[at[0]], at[1] + 1, "".join(found.lines(at[0])[at[1] : at[1] + 1]))
        for place, at in nearest.items()
        if at and 0 <= at[0] < len(names) and at[1] >= 0
    }


def _numbers(segment: str) -> Iterator[int]:
    """Base 64 VLQ: five bits a digit, lowest first, with the sign in the lowest bit of all."""
    value = shift = 0
    for digit in map(_DIGITS.__getitem__, segment):
        value |= (digit & 31) << shift
        shift += 5
        if digit < 32:
            yield -(value >> 1) if value & 1 else value >> 1
            value = shift = 0
