"""Opening the files of a run folder, which may have come from anyone: no links, no special files, no huge ones."""

import codecs
import errno
import hashlib
import os
import stat
from io import BufferedReader
from pathlib import Path
from typing import Any

from vulnhunt.errors import InputError
from vulnhunt.formats.documents import MalformedError, parse
from vulnhunt.formats.terms import visible

FILE_BYTES_MAX = 256 << 20
FOLDER_BYTES_MAX = 512 << 20
ARTIFACT_BYTES_MAX = 1 << 30


class FolderError(InputError):
    """Something in a run folder is missing or wrong. Each of `problems` starts with the file that it is in."""

    def __init__(self, *problems: str) -> None:
        more = f" (and {len(problems) - 1} more)" if len(problems) > 1 else ""
        super().__init__(problems[0] + more)
        self.problems = problems


class Folder:
    """The folder itself may be reached through a link; nothing below it may be one."""

    def __init__(self, path: Path) -> None:
        try:
            if not stat.S_ISDIR(path.stat().st_mode):
                raise InputError(f"{path} is not a folder. Name the run folder, which holds findings.json.")
            self.names = frozenset(os.listdir(path))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}.") from None
        self.path = path
        self._bytes_left = FOLDER_BYTES_MAX

    def read(self, name: str, bytes_max: int = FILE_BYTES_MAX) -> bytes:
        with self._open(name, bytes_max) as file:
            return file.read(bytes_max)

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

    def sha256(self, name: str) -> str:
        with self._open(name, ARTIFACT_BYTES_MAX) as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def _open(self, name: str, bytes_max: int) -> BufferedReader:
        parts = name.split("/")
        if "\0" in name or {"", ".", ".."}.intersection(parts):
            raise FolderError(f"{visible(name)}: is not a path inside the folder")
        try:
            descriptor = self._walk(parts)
        except OSError as error:
            causes = {errno.ENOENT: "is missing", errno.ELOOP: "is a link, or lies behind one"}
            cause = causes.get(error.errno or 0, f"cannot be read ({error.strerror})")
            raise FolderError(f"{visible(name)}: {cause}") from None
        except UnicodeEncodeError:
            raise FolderError(f"{visible(name)}: is not a possible file name") from None
        status = os.fstat(descriptor)
        if stat.S_ISREG(status.st_mode) and status.st_size <= bytes_max:
            return os.fdopen(descriptor, "rb")
        os.close(descriptor)
        if stat.S_ISREG(status.st_mode):
            raise FolderError(f"{visible(name)}: has {status.st_size:,} bytes, and the limit is {bytes_max:,}")
        raise FolderError(f"{visible(name)}: is not a regular file")

    def _walk(self, parts: list[str]) -> int:
        descriptor = os.open(self.path, os.O_RDONLY | os.O_DIRECTORY)
        for part in parts:
            parent = descriptor
            try:
                descriptor = os.open(part, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=parent)
            finally:
                os.close(parent)
        return descriptor
