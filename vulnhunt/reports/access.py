"""Opening the files of a run folder, which may have come from anyone: no links, no special files, no huge ones."""

import codecs
import errno
import os
from pathlib import Path
from typing import Any

from vulnhunt.errors import InputError
from vulnhunt.formats.documents import MalformedError, parse
from vulnhunt.formats.terms import visible
from vulnhunt.source.access import Reader, cause_of, open_folder

FILE_BYTES_MAX = 256 << 20
FOLDER_BYTES_MAX = 512 << 20
ARTIFACT_BYTES_MAX = 1 << 30

_CAUSES = {errno.ENOENT: "is missing", errno.ELOOP: "is a link", errno.ENOTDIR: "lies behind a link or a file"}


class FolderError(InputError):
    """Something in a run folder is missing or wrong. Each of `problems` starts with the file that it is in."""

    def __init__(self, *problems: str) -> None:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        super().__init__(problems[0] + more)
        self.problems = problems


class Folder:
    """Read as `reader` could. The folder itself may be reached through a link; nothing below it may be one."""

    def __init__(self, path: Path, reader: Reader | None = None) -> None:
        self.path, self._real, self._reader = path, os.path.realpath(path), reader
        self._bytes_left = FOLDER_BYTES_MAX
        try:
            with open_folder(self._real, reader) as folder:
                self.names = frozenset(folder.names())
        except OSError as error:
            advice = " Name the run folder, which holds findings.json." * (error.errno == errno.ENOTDIR and not reader)
            raise InputError(f"Cannot read {path}: {cause_of(error, reader)}.{advice}") from None

    def read(self, name: str, bytes_max: int = FILE_BYTES_MAX) -> bytes:
        if "\0" in name or {"", ".", ".."}.intersection(name.split("/")):
            raise FolderError(f"{visible(name)}: is not a path inside the folder")
        try:
            with open_folder(self._real, self._reader) as folder:
                return folder.content(name, bytes_max)
        except OSError as error:
            cause = None if self._reader else _CAUSES.get(error.errno or 0)
            raise FolderError(f"{visible(name)}: {cause or cause_of(error, self._reader)}") from None
        except UnicodeEncodeError:
            raise FolderError(f"{visible(name)}: is not a possible file name") from None

    def json(self, name: str, bytes_max: int = FILE_BYTES_MAX) -> Any:
        return self.decode(name, self.read(name, bytes_max))

    def decode(self, name: str, content: bytes) -> Any:
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise FolderError(f"{name}: takes the folder's JSON past the limit of {FOLDER_BYTES_MAX:,} bytes")
        try:
            return parse(content.removeprefix(codecs.BOM_UTF8))
        except MalformedError as error:
            raise FolderError(f"{name}: {error}") from None
