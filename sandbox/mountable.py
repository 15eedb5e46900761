"""Making any folder fit to be a target. A snapshot is fit already. All of it blocks."""

import os
import shutil
import stat
from collections.abc import Iterator
from pathlib import Path

from sandbox import host

COPY_BYTES_MAX = 4 << 30


def mountable(folder: Path, copy: Path) -> Path:
    """`folder` itself, or else `copy`, made of it.

    A copy is needed if the sandbox's user cannot read all of it, or if it holds a socket or FIFO: through those, a
    read-only mount still reaches the host's processes. Raises `OSError` if it cannot be made.
    """
    entries = list(_entries(folder, skipped=copy.parent))
    if all(_fit(status, folder.stat().st_dev) for _, status in entries):
        return folder
    if sum(status.st_size for _, status in entries) > COPY_BYTES_MAX:
        raise OSError(0, f"it would have to be copied, and is over {COPY_BYTES_MAX >> 30} GiB", str(folder))
    for path, status in entries:
        made = copy / path.relative_to(folder)
        if stat.S_ISDIR(status.st_mode):
            made.mkdir()
            made.chmod(0o755)
        elif stat.S_ISLNK(status.st_mode):
            made.symlink_to(path.readlink())
        elif stat.S_ISREG(status.st_mode):
            shutil.copyfile(path, made, follow_symlinks=False)
            made.chmod(0o755 if status.st_mode & 0o111 else 0o644)
    return copy


def _entries(folder: Path, skipped: Path) -> Iterator[tuple[Path, os.stat_result]]:
    pending = [folder]
    while pending:
        if (path := pending.pop()) != skipped:
            yield path, (status := path.lstat())
            if stat.S_ISDIR(status.st_mode):
                pending += path.iterdir()


def _fit(status: os.stat_result, device: int) -> bool:
    needed = {stat.S_IFDIR: 0o5, stat.S_IFREG: 0o4, stat.S_IFLNK: 0}.get(stat.S_IFMT(status.st_mode))
    granted = status.st_mode >> 6 if status.st_uid == host.users()[1][0] else status.st_mode
    mounted_below = stat.S_ISDIR(status.st_mode) and status.st_dev != device
    return needed is not None and granted & needed == needed and not mounted_below
