"""The database as a file: making it, opening it, and what SQLite's errors mean."""

import fcntl
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import msgspec
import orjson

from vulnhunt.store import migrations
from vulnhunt.store.interface import Full, Outdated, Passing, StoreError

_RESTORE = (
    "Stop vulnhunt, and restore it from a backup. Or move it and its -wal file away to start anew, which keeps the "
    "run folders but forgets runs in progress, triage decisions and the day's spending."
)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, orjson.JSONDecodeError, UnicodeDecodeError) as error:
        raise StoreError(f"The database {path} is damaged: a row cannot be read ({error}). {_RESTORE}") from None
    except sqlite3.Error as error:
        code = getattr(error, "sqlite_errorcode", 0) & 0xFF
        if code in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise StoreError(f"The database {path} is damaged: {error}. {_RESTORE}") from None
        if code == sqlite3.SQLITE_FULL or (code in (sqlite3.SQLITE_IOERR, sqlite3.SQLITE_CANTOPEN) and _is_full(path)):
            raise Full(f"Cannot write to {path}: its disk is full.") from None
        if code == sqlite3.SQLITE_BUSY:
            raise Passing(f"Cannot write to {path}: another program has locked it.") from None
        advice = f" Its tables are not as vulnhunt left them. {_RESTORE}" if code == sqlite3.SQLITE_ERROR else ""
        raise StoreError(f"The database {path} failed: {error}.{advice}") from None


def _is_full(path: Path) -> bool:
    space = os.statvfs(path.parent)
    return space.f_bavail * space.f_frsize < 1 << 20 or (space.f_files > 0 and not space.f_favail)


def in_memory() -> sqlite3.Connection:
    db = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
    migrations.migrate(db)
    return db


def connect(path: Path, *, to_write: bool) -> sqlite3.Connection:
    """A reader makes and migrates nothing. To it, a database that does not exist yet is an empty one."""
    with explained(path):
        if not path.exists():
            if not to_write:
                return in_memory()
            _create(path)
        # Before SQLite sees it, which would take it for new and delete its log.
        if not path.stat().st_size:
            raise StoreError(f"The database {path} is damaged: the file is empty. {_RESTORE}")
        db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
        try:
            _prepare(db, path, to_write)
        except BaseException:
            db.close()
            raise
    return db


def _prepare(db: sqlite3.Connection, path: Path, to_write: bool) -> None:
    db.execute("PRAGMA synchronous = FULL" if to_write else "PRAGMA query_only = ON")
    version = migrations.version(db)
    if version > len(migrations.STEPS):
        raise StoreError(f"The database {path} is of format {version}, and needs a newer vulnhunt.")
    if version < 1:
        raise StoreError(f"The database {path} is damaged: it holds none of vulnhunt's tables. {_RESTORE}")
    if version < len(migrations.STEPS):
        if not to_write:
            raise Outdated(f"The database {path} is of format {version}, and has not been migrated yet.")
        migrations.migrate(db)
    if to_write:
        db.execute("PRAGMA journal_mode = WAL")  # a restored copy may have lost it


def _create(path: Path) -> None:
    """It appears whole, so an empty file is always damage."""
    folder = os.open(path.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(folder, fcntl.LOCK_EX)
        if not path.exists():
            draft = path.with_name(f".{path.name}.part")
            for left in (f"{name}{ending}" for name in (path, draft) for ending in ("", "-wal", "-shm")):
                Path(left).unlink(missing_ok=True)
            draft.touch(mode=0o600)
            with closing(sqlite3.connect(draft, isolation_level=None)) as db:
                migrations.migrate(db)
                db.execute("PRAGMA journal_mode = WAL")
            draft.rename(path)
            os.fsync(folder)
    finally:
        os.close(folder)
