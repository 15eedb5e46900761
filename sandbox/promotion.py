"""Moving files across the edge of a scratch folder that hostile code has had its way with.

Everything goes through descriptors, one path part at a time, and never follows a link. All of it blocks.
"""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from hashlib import sha256

from sandbox import host
from sandbox.commands import path_parts
from sandbox.interface import Promoted, SandboxError

FOLDER = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_NOFOLLOW
_KINDS = {stat.S_IFLNK: "link", stat.S_IFIFO: "FIFO", stat.S_IFSOCK: "socket", stat.S_IFDIR: "folder"}
# zip, gzip, bzip2, xz, zstd, lz4, 7z, rar, ar, cpio, cab, tar
_ARCHIVE = re.compile(
    rb"PK\x03\x04|PK\x05\x06|\x1f\x8b|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|7z\xbc\xaf|Rar!\x1a"
    rb"|!<arch>\n|07070[127][0-9A-Fa-f]{64}|MSCF\0|.{257}ustar[\0 ]",
    re.DOTALL,
)


def write(scratch: int, path: str, content: bytes, as_sandbox: bool = False) -> None:
    """Create or replace a file of scratch, as ourselves or as the sandbox's user."""
    *folders, leaf = path_parts(path)
    try:
        with host.sandbox_user() if as_sandbox else nullcontext(), _walk(scratch, folders, create=True) as folder:
            with suppress(FileNotFoundError):
                os.unlink(leaf, dir_fd=folder)
            _create(folder, leaf, content, 0o755)
    except OSError as error:
        raise SandboxError(f"cannot write {path!r} in scratch: {error.strerror}") from None


def promote(scratch: int, artifacts: int, path: str, bytes_max: int) -> Promoted:
    """Copy one declared file, or raise `SandboxError` with the reason and leave no file behind."""
    *folders, leaf = path_parts(path)
    try:
        with _walk(scratch, folders) as folder:
            content = _read(folder, leaf, bytes_max)
    except OSError as error:
        raise SandboxError(f"it cannot be read: {error.strerror}") from None
    if _ARCHIVE.match(content):
        raise SandboxError("it is an archive")
    try:
        with _walk(artifacts, folders, create=True) as folder:
            _create(folder, leaf, content, 0o644)
    except FileExistsError:
        raise SandboxError("an artifact of that name exists already, and none is replaced") from None
    except OSError as error:
        raise SandboxError(f"it cannot be stored: {error.strerror}") from None
    return Promoted(path, sha256(content).hexdigest(), len(content))


@contextmanager
def _walk(root: int, folders: Sequence[str], *, create: bool = False) -> Iterator[int]:
    with ExitStack() as opened:
        for name in folders:
            if create:
                with suppress(FileExistsError):
                    os.mkdir(name, 0o755, dir_fd=root)
            try:
                root = os.open(name, FOLDER, dir_fd=root)
            except NotADirectoryError:
                raise SandboxError(f"{name!r} on the way is a link or a file, not a folder") from None
            opened.callback(os.close, root)
        yield root


def _read(folder: int, leaf: str, bytes_max: int) -> bytes:
    # Merely opening a device can have effects, so the name is looked at first. The descriptor is what decides.
    _refuse_unfit(os.stat(leaf, dir_fd=folder, follow_symlinks=False), bytes_max)
    file = os.open(leaf, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        before = os.fstat(file)
        _refuse_unfit(before, bytes_max)
        content = b""
        while len(content) <= before.st_size and (chunk := os.read(file, before.st_size + 1 - len(content))):
            content += chunk
        if len(content) != before.st_size or _identity(os.fstat(file)) != _identity(before):
            raise SandboxError("it changed while it was read")
        return content
    finally:
        os.close(file)


def _refuse_unfit(status: os.stat_result, bytes_max: int) -> None:
    if not stat.S_ISREG(status.st_mode):
        raise SandboxError(f"it is a {_KINDS.get(stat.S_IFMT(status.st_mode), 'device')}, not a regular file")
    if status.st_nlink != 1:
        raise SandboxError(f"it has {status.st_nlink} hard links")
    if status.st_size > bytes_max:
        raise SandboxError(f"it has {status.st_size} bytes, and there is room for {bytes_max}")


def _identity(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_mode, status.st_nlink, status.st_size, status.st_ctime_ns


def _create(folder: int, leaf: str, content: bytes, mode: int) -> None:
    descriptor = os.open(leaf, _NEW_FILE, mode, dir_fd=folder)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
    except OSError:
        os.unlink(leaf, dir_fd=folder)
        raise
