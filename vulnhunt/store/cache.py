"""A host's copies of the database's folders. A copy is trusted only as far as it matches its hash."""

import fcntl
import hashlib
import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from vulnhunt.store import contents
from vulnhunt.store.contents import Entry, File
from vulnhunt.store.files import write, writing
from vulnhunt.store.sql import Database


def files_in(folder: Path, last: str, *, modes: bool = False) -> Iterator[File]:
    """With `modes`, also each folder that is empty. Links are left out: vulnhunt makes none."""

    def fail(error: OSError) -> None:
        raise error

    for parent, folders, names in os.walk(folder, onerror=fail):
        prefix = "" if parent == str(folder) else f"{os.path.relpath(parent, folder)}/"
        if modes and prefix and not (folders or names):
            yield File(prefix[:-1], b"", stat.S_IFDIR)
        for name in names:
            mode = os.lstat(os.path.join(parent, name)).st_mode
            # Beside a snapshot's manifest lie only working files.
            if stat.S_ISREG(mode) and prefix + name != last and (prefix or not modes):
                yield File(prefix + name, Path(parent, name).read_bytes(), mode if modes else 0)
    if last:
        yield File(last, (folder / last).read_bytes())


def holds(folder: Path, entry: Entry) -> bool:
    try:
        if stat.S_ISDIR(entry.mode):
            return (folder / entry.path).is_dir()
        with open(folder / entry.path, "rb") as file:
            found = os.fstat(file.fileno())
            fits = found.st_size == entry.size and entry.mode in (0, found.st_mode)
            return fits and hashlib.file_digest(file, "sha256").digest() == entry.digest
    except OSError:
        return False


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """List the folder's files inside this, or an earlier listing might be written over a later one."""
    while True:
        with writing():
            folder.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            folder.mkdir(exist_ok=True)
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            if os.fstat(descriptor).st_nlink:  # or it was removed while we waited
                os.utime(descriptor)  # when it was last used
                yield
                return
        finally:
            with suppress(OSError):
                folder.rmdir()  # if there was nothing to bring
            os.close(descriptor)


def bring(
    db: Database,
    entries: Mapping[str, Entry],
    folder: Path,
    last: str,
    known: Mapping[str, bytes] | None = None,
    alike: Sequence[Path] = (),
) -> None:
    """`last` says that the folder is whole. What is `known`, or is the same in a folder `alike`, is not fetched."""
    lacking = [entry for entry in entries.values() if entry.path != last and not holds(folder, entry)]
    with writing():
        for group in (lacking, [entries[last]] if last in entries and not holds(folder, entries[last]) else []):
            for entry, content in _found(db, group, known or {}, alike):
                _write(folder, entry, content)


def _found(
    db: Database, entries: Iterable[Entry], known: Mapping[str, bytes], alike: Sequence[Path]
) -> Iterator[tuple[Entry, bytes]]:
    distant = []
    for entry in entries:
        near = next((each for each in _near(entry, known, alike) if contents.digest_of(each) == entry.digest), None)
        if near is None:
            distant.append(entry)
        else:
            yield entry, near
    yield from contents.get(db, distant)


def _near(entry: Entry, known: Mapping[str, bytes], alike: Sequence[Path]) -> Iterator[bytes]:
    if entry.path in known:
        yield known[entry.path]
    for other in alike:
        with suppress(OSError):
            yield (other / entry.path).read_bytes()


def _write(folder: Path, entry: Entry, content: bytes) -> None:
    path, is_folder = folder / entry.path, stat.S_ISDIR(entry.mode)
    if entry.mode:  # of a snapshot, which the sandbox's user must be able to read
        _make_open(path if is_folder else path.parent)
    if not is_folder:
        write(path, content, durable=False)
        if entry.mode:
            path.chmod(entry.mode & 0o755)


def _make_open(folder: Path) -> None:
    if not folder.is_dir():
        _make_open(folder.parent)
        folder.mkdir()
        folder.chmod(0o755)


def evict(folder: Path, last: str, unused_since: float) -> None:
    with suppress(OSError):
        if folder.stat().st_mtime < unused_since:
            with locked(folder):
                (folder / last).unlink(missing_ok=True)
                shutil.rmtree(folder)
