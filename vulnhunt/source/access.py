"""Opening a target's files: one name at a time from a held descriptor, following no link, as its reader could.

Permissions are checked on the descriptor that is then read, so nothing can be swapped between check and use.
"""

import errno
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from msgspec import Struct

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
                raise OSError(errno.EINVAL, "Not a regular file")
            self._require(descriptor, _READ)
        except BaseException:
            os.close(descriptor)
            raise
        return open(descriptor, "rb")

    def read(self, path: str, bytes_max: int = 2**24) -> bytes | None:
        """The start of a file, or None if it cannot be had."""
        parent, _, name = path.rpartition("/")
        try:
            with self.folder(parent) as folder, folder.open(name) as file:
                return file.read(min(bytes_max, os.fstat(file.fileno()).st_size))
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
