"""Which file of the target another scanner means by a URI.

The scanner may have run in another checkout, on Windows, or above or below the target's root. One scan has one
root, so the shift that explains most of its paths is applied to all of them. Matching each path by its tail alone
would put an alert about a library's `app.py` on the target's.
"""

import posixpath
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TypeAlias
from urllib.parse import unquote

from vulnhunt.method.grouping import grouped

_VOTERS_MAX = 500
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")
_FILE_SCHEME = re.compile(r"\Afile:(?://(?:localhost(?=/))?)?", re.IGNORECASE)
_DRIVE = re.compile(r"/*([A-Za-z]):/")
_INSTALLED = re.compile(r"(?:\A|/)(?:site-packages|dist-packages|node_modules)/")

_Shift: TypeAlias = tuple[str, str]  # the prefix to take off, and the one to put on


def is_absolute(uri: str) -> bool:
    return bool(_SCHEME.match(uri)) or _as_path(uri).startswith("/")


class Placer:
    def __init__(self, files: Collection[str], root: str) -> None:
        self._files = {unicodedata.normalize("NFC", file): file for file in files}
        self._root = _as_path(root).rstrip("/") + "/"
        self._by_name = grouped((posixpath.basename(file), file) for file in self._files)

    def place(self, uris: Iterable[str]) -> dict[str, str]:
        """The target's file for each URI of one scan that has one."""
        # Semgrep leaves its URIs unescaped, so a percent sign may also stand for itself.
        spellings = {uri: (_as_path(unquote(uri)), _as_path(uri)) for uri in uris}
        placed: dict[str, str] = {}
        for absolute, plain in ((True, self._root), (False, "")):
            group = {uri: paths for uri, paths in spellings.items() if paths[0].startswith("/") == absolute}
            off, on = self._likeliest([paths[0] for paths in group.values()], (plain, ""))
            for uri, paths in group.items():
                shifted = (on + path.removeprefix(off) for path in paths if path.startswith(off))
                if file := next(filter(None, map(self._files.get, shifted)), None):
                    placed[uri] = file
        return placed

    def _likeliest(self, paths: list[str], plain: _Shift) -> _Shift:
        fitting = (shifts for path in paths if (shifts := list(self._shifts(path, plain))))
        votes: Counter[_Shift] = Counter()
        for shifts in islice(fitting, _VOTERS_MAX):
            votes.update(shifts)
        most = max(votes.values(), default=0)
        best = sorted((shift for shift in votes if votes[shift] == most), key=lambda each: (each[1], len(each[0])))
        if not best or plain in best or (best[0][1] and len(best) > 1):
            return plain
        return best[0] if most > 1 or any(self._is_telling(path, best[0]) for path in paths) else plain

    def _shifts(self, path: str, plain: _Shift) -> Iterator[_Shift]:
        """Each shift that would make `path` a file."""
        for start in (0, *(slash.end() for slash in re.finditer("/", path))):
            off = path[:start]
            if path[start:] in self._files and (off == plain[0] or not _INSTALLED.search(off)):
                yield off, ""
        for file in self._by_name.get(posixpath.basename(path), [])[:100]:
            if file.endswith(f"/{path}"):
                yield "", file.removesuffix(path)

    def _is_telling(self, path: str, shift: _Shift) -> bool:
        """Whether this one path is enough to go on. A relative path that shares only a file name may be chance."""
        off, on = shift
        rest = path.removeprefix(off)
        names_root = off.startswith("/") or (bool(off) and self._root.endswith(f"/{off}"))
        return on + rest in self._files and (names_root or "/" in rest)


def _as_path(uri: str) -> str:
    path = _FILE_SCHEME.sub("", uri.replace("\\", "/"))
    if drive := _DRIVE.match(path):
        path = f"/{drive[1].lower()}:/{path[drive.end() :]}"
    elif _SCHEME.match(path):
        path = f"/{path}"
    return unicodedata.normalize("NFC", posixpath.normpath(path))
