"""Reading the files that others supply: a target's, a run folder's, and those that a user names. Never past a limit.

A `Folder` opens one name at a time from a held descriptor, following no link, as its reader could. Permissions are
checked on the descriptor that is then read, so nothing can be swapped between check and use.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from msgspec import Struct

from vulnhunt.errors import InputError

_READ, _ENTER = 4, 1
_NAMED_USER, _OWNING_GROUP, _NAMED_GROUP, _MASK = 2, 4, 8, 16  # tags in a POSIX ACL
_FOLDER = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


class Reader(Struct, frozen=True):
    """The user on whose behalf a target is read."""

    uid: int
    gids: tuple[int, ...]


def _acl(descriptor: int) -> list[tuple[int, int, int]]:
    try:
        # By this name because an O_PATH descriptor answers no fgetxattr.
        return list(
            struct.iter_unpack("<HHI", os.getxattr(f"/proc/self/fd/{descriptor}", "system.posix_acl_access")[4:])
        )
    except OSError as error:
        if error.errno in (errno.ENODATA, errno.EOPNOTSUPP):
            return []
        raise


def _allows(descriptor: int, reader: Reader, wanted: int) -> bool:
    status = os.fstat(descriptor)
    if status.st_dev == os.stat("/proc/self").st_dev:  # what it shows depends on who asks, whatever the mode says
        return False
    if status.st_uid == reader.uid:
        return status.st_mode >> 6 & wanted == wanted
    acl = _acl(descriptor) or [(_OWNING_GROUP, status.st_mode >> 3, 0)]
    mask = next((bits for tag, bits, _ in acl if tag == _MASK), 7)
    granted = [bits for tag, bits, who in acl if tag == _NAMED_USER and who == reader.uid] or [
        bits
        for tag, bits, who in acl
        if (tag == _NAMED_GROUP and who in reader.gids) or (tag == _OWNING_GROUP and status.st_gid in reader.gids)
    ]
    if granted:
        return any(bits & mask & wanted == wanted for bits in granted)
    return status.st_mode & wanted == wanted


class Folder:
    """An open folder. Every method raises `OSError` for what the reader may not have."""

    def __init__(self, descriptor: int, reader: Reader | None) -> None:
        self.descriptor = descriptor
        self.reader = reader

    def _require(self, descriptor: int, wanted: int) -> None:
        if self.reader and not _allows(descriptor, self.reader, wanted):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    @contextmanager
    def folder(self, path: str) -> Iterator["Folder"]:
        descriptor = os.dup(self.descriptor)
        try:
            for name in filter(None, path.split("/")):
                outer, descriptor = descriptor, os.open(name, _FOLDER, dir_fd=descriptor)
                os.close(outer)
                self._require(descriptor, _ENTER)
            yield Folder(descriptor, self.reader)
        finally:
            os.close(descriptor)

    def names(self) -> list[str]:
        self._require(self.descriptor, _READ)
        descriptor = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=self.descriptor)
        try:
            return sorted(os.listdir(descriptor))
        finally:
            os.close(descriptor)

    def status(self, name: str = ".") -> os.stat_result:
        return os.stat(name, dir_fd=self.descriptor, follow_symlinks=False)

    def holds(self, path: str) -> bool:
        parent, _, name = path.rpartition("/")
        try:
            with self.folder(parent) as folder:
                folder.status(name)
        except OSError:
            return False
        return True

    def link(self, name: str) -> bytes:
        return os.readlink(os.fsencode(name), dir_fd=self.descriptor)

    def open(self, name: str) -> BinaryIO:
        descriptor = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=self.descriptor)
        try:
            if not stat.S_ISREG(os.fstat(descriptor).st_mode):
                raise OSError(errno.EINVAL, "it is not a regular file")
            self._require(descriptor, _READ)
        except BaseException:
            os.close(descriptor)
            raise
        return open(descriptor, "rb")

    def content(self, path: str, bytes_max: int) -> bytes:
        parent, _, name = path.rpartition("/")
        with self.folder(parent) as folder, folder.open(name) as file:
            return _whole(file, bytes_max)

    def read(self, path: str, bytes_max: int = 2**24) -> bytes | None:
        """A file's content, or None if it cannot be had."""
        try:
            return self.content(path, bytes_max)
        except OSError:
            return None


@contextmanager
def open_folder(real_path: str, reader: Reader | None) -> Iterator[Folder]:
    descriptor = os.open("/", _FOLDER)
    try:
        with Folder(descriptor, reader if reader and reader.uid != 0 else None).folder(real_path) as folder:
            yield folder
    finally:
        os.close(descriptor)


def read_bytes(file: Path, what: str, bytes_max: int, reader: Reader | None = None, *, pipe: bool = True) -> bytes:
    """A file that a user named. It may lie behind a link, and be a `pipe` unless it is read for a `reader`."""
    try:
        if pipe and reader is None:
            with file.open("rb") as stream:
                return _whole(stream, bytes_max)
        with open_folder("/", reader) as root:
            return root.content(os.path.realpath(file), bytes_max)
    except OSError as error:
        raise InputError(f"Cannot read {what} {file}: {cause_of(error, reader)}.") from None


def credential_path(name: str, key: str) -> Path:
    """The file that a key of the configuration names. A relative one is among those that systemd passed."""
    path, passed = Path(os.path.expanduser(name)), os.environ.get("CREDENTIALS_DIRECTORY")
    if not (path.is_absolute() or passed):  # it is not repeated, since it may be the secret itself
        raise InputError(f"{key} is relative, and systemd passed no credentials. Give a full path.")
    return Path(passed or "/", path)


def cause_of(error: OSError, reader: Reader | None) -> str:
    """A `reader` gets one answer for all causes, or it would tell what is in a folder that they cannot list."""
    if reader is None or error.errno == errno.EFBIG:
        return str(error.strerror)
    return "it does not exist, or is not something that you can read"


def _whole(file: BinaryIO, bytes_max: int) -> bytes:
    # A pipe has no size, and a file can grow.
    if os.fstat(file.fileno()).st_size > bytes_max or len(content := file.read(bytes_max + 1)) > bytes_max:
        limit = f"{bytes_max >> 20} MiB" if bytes_max >> 20 else f"{bytes_max >> 10} KiB"
        raise OSError(errno.EFBIG, f"it is larger than {limit}")
    return content
