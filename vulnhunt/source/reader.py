"""A surveyed snapshot, open for reading."""

from collections import OrderedDict
from collections.abc import Mapping
from itertools import groupby
from pathlib import Path
from threading import Lock
from types import MappingProxyType
from typing import Any

import anyio

from vulnhunt.errors import suggestion
from vulnhunt.method.target.survey import Manifest, Survey, Symbol, TargetFile
from vulnhunt.source.cache import Cache
from vulnhunt.source.integrity import check_snapshot
from vulnhunt.source.interface import Hit, Source, SourceError
from vulnhunt.source.readings import Reading
from vulnhunt.source.searching import search_files
from vulnhunt.source.snapshot import read_manifest
from vulnhunt.source.surveying.whole import take_survey
from vulnhunt.source.text import read_lines
from vulnhunt.source.worker import WorkerFailed, in_order, isolated

CACHE_BYTES_MAX = 48 * 2**20
SEARCH_TIMEOUT_S = 5.0  # and a second for each 5 MB searched
PATTERN_LENGTH_MAX = 2000
_LINE_OVERHEAD_BYTES = 64


class _LineCache:
    """The lines read last, by content hash, so that audits of the same source share them."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._entries: OrderedDict[str, tuple[tuple[str, ...], int]] = OrderedDict()
        self._lock = Lock()

    def get(self, file: TargetFile) -> tuple[str, ...] | None:
        with self._lock:
            if file.sha256 not in self._entries:
                return None
            self._entries.move_to_end(file.sha256)
            return self._entries[file.sha256][0]

    def load(self, root: Path, file: TargetFile) -> tuple[str, ...]:
        lines = read_lines(root / file.path)
        cost = sum(len(line) * (1 if line.isascii() else 4) + _LINE_OVERHEAD_BYTES for line in lines) + 256
        with self._lock:
            if file.sha256 not in self._entries and cost <= CACHE_BYTES_MAX:
                self._entries[file.sha256] = (lines, cost)
                self.size_bytes += cost
                while self.size_bytes > CACHE_BYTES_MAX:
                    self.size_bytes -= self._entries.popitem(last=False)[1][1]
        return lines


line_cache = _LineCache()
_surveys = Cache("survey", Survey)


class _Snapshot:
    def __init__(self, root: Path, manifest: Manifest, survey: Survey) -> None:
        self.root, self.manifest, self.survey = root, manifest, survey
        self.files: Mapping[str, TargetFile] = MappingProxyType({f.path: f for f in manifest.files if not f.skipped})
        self._symbols = {path: tuple(found) for path, found in groupby(survey.symbols, lambda s: s.range.path)}

    def symbols(self, path: str) -> tuple[Symbol, ...]:
        return self._symbols.get(path, ())

    async def lines(self, path: str) -> tuple[str, ...]:
        if (file := self.files.get(path)) is None:
            raise SourceError(self._why_not(path))
        if (lines := line_cache.get(file)) is not None:
            return lines
        try:
            return await anyio.to_thread.run_sync(line_cache.load, self.root, file)
        except OSError as error:
            raise SourceError(f"The snapshot's copy of {path!r} cannot be read: {error.strerror}.") from error

    async def search(self, pattern: str, under: str, hits_max: int) -> tuple[Hit, ...]:
        if len(pattern) > PATTERN_LENGTH_MAX:
            raise SourceError(f"The pattern is longer than {PATTERN_LENGTH_MAX} characters.")
        under = under.removeprefix("./").rstrip("/")
        start = "" if under in ("", ".") else f"{under}/"
        paths = [under] if under in self.files else [path for path in self.files if path.startswith(start)]
        if start and not paths:
            raise SourceError(self._why_not(under))
        if hits_max < 1:
            return ()
        # One library could otherwise take all the hits, and a map repeats what its bundle has.
        paths.sort(key=lambda path: (path.endswith(".map"), self.files[path].purpose == "vendored"))
        timeout_s = SEARCH_TIMEOUT_S + sum(self.files[path].size for path in paths) // 5_000_000
        try:
            return tuple(await isolated(search_files, self.root, paths, pattern, hits_max, timeout_s=timeout_s))
        except WorkerFailed as error:
            raise SourceError(f"The search {error}. Use a simpler pattern or a smaller folder.") from None
        except OSError as error:
            raise SourceError(f"The snapshot cannot be read: {error.strerror}.") from error

    def _why_not(self, path: str) -> str:
        for file in self.manifest.files:
            if file.skipped and (file.path == path or (file.path.endswith("/") and f"{path}/".startswith(file.path))):
                return f"{path[:300]!r} was skipped: {file.skipped}."
        # Few candidates, since comparing with every path of a large target would block the loop.
        folder, _, name = path.rpartition("/")
        near = [known for known in self.files if known.endswith(name)][:20]
        near += [known for known in self.files if known.rpartition("/")[0] == folder][:50]
        return f"The target has no file {path[:300]!r}.{suggestion(path, near)}"


async def open_source(folder: Path, *also: Reading[Any]) -> Source:
    """Surveys the snapshot the first time, and keeps the survey beside it. Raises `Damaged` if it is not whole.

    What is `also` to be read from its files is read then, from the same parse, and put in its own cache.
    """
    folder = folder.absolute()
    manifest = await anyio.to_thread.run_sync(read_manifest, folder)
    await anyio.to_thread.run_sync(check_snapshot, folder, manifest)
    size = sum(file.size for file in manifest.files if not file.skipped)
    survey = await _surveys.get(folder, lambda: in_order(size, lambda: take_survey(folder / "tree", manifest, also)))
    return _Snapshot(folder / "tree", manifest, survey)
