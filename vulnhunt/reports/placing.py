"""Which file of the target another scanner means by a URI.

The scanner may have run in another checkout, on Windows, or above or below the target's root. One scan has one
root, so the shift that explains most of its paths is applied to all of them. Matching each path by its tail alone
would put an alert about a library's `app.py` on the target's.
"""

import posixpath
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import TypeAlias
from urllib.parse import unquote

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
        self._by_name: defaultdict[str, list[str]] = defaultdict(list)
        for file in self._files:
            self._by_name[posixpath.basename(file)].append(file)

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
            for shift, weight in shifts:
                votes[shift] += weight
        most = max(votes.values(), default=0)
        if most < 2 or votes[plain] == most:
            return plain
        best = sorted((shift for shift in votes if votes[shift] == most), key=lambda each: (each[1], len(each[0])))
        return plain if best[0][1] and len(best) > 1 else best[0]

    def _shifts(self, path: str, plain: _Shift) -> Iterator[tuple[_Shift, int]]:
        """Each shift that would make `path` a file. A match on a bare file name counts half: it may be chance."""
        for start in (0, *(slash.end() for slash in re.finditer("/", path))):
            off, rest = path[:start], path[start:]
            if rest in self._files and ((off, "") == plain or not _INSTALLED.search(off)):
                names_root = off == plain[0] or off.startswith("/") or self._root.endswith(f"/{off}")
                yield (off, ""), 2 if names_root or "/" in rest else 1
        for file in self._by_name.get(posixpath.basename(path), [])[:100]:
            if file.endswith(f"/{path}"):
                yield ("", file.removesuffix(path)), 2 if "/" in path else 1


def _as_path(uri: str) -> str:
    path = _FILE_SCHEME.sub("", uri.replace("\\", "/"))
    if drive := _DRIVE.match(path):
        path = f"/{drive[1].lower()}:/{path[drive.end() :]}"
    elif _SCHEME.match(path):
        path = f"/{path}"
    return unicodedata.normalize("NFC", posixpath.normpath(path))
