"""The database as a file: making it, opening it, and what SQLite's errors mean."""

import fcntl
import os
import re
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from vulnhunt.store import migrations
from vulnhunt.store.interface import Full, Outdated, Passing, StoreError
from vulnhunt.store.sql import Database

_RESTORE = (
    "Stop vulnhunt, and restore it from a backup. Or move it and its -wal file away to start anew, which keeps the "
    "run folders but forgets runs in progress, triage decisions and the day's spending."
)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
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


class SqliteDatabase(Database):
    shared = False
    _unstorable = re.compile("[\ud800-\udfff\uffff]")
    connection: sqlite3.Connection

    def __init__(self, path: Path) -> None:
        self._path = path
        self.connection = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)

    def _execute(self, query: str, values: Sequence[object]) -> tuple[list[Any], int]:
        with explained(self._path):
            cursor = self.connection.execute(query, values)
            return cursor.fetchall(), cursor.rowcount

    def _execute_many(self, query: str, rows: Sequence[Sequence[object]]) -> None:
        with explained(self._path):
            self.connection.executemany(query, rows)

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with explained(self._path):
            self.connection.execute("BEGIN IMMEDIATE")
            with self.connection:
                yield

    def define(self, statement: str) -> None:
        self.run(statement)

    def lock(self, name: str) -> None:
        """A transaction has the whole file to itself."""

    def version(self) -> int:
        return int(self.rows("PRAGMA user_version")[0][0])

    def set_version(self, number: int) -> None:
        self.run(f"PRAGMA user_version = {number}")

    def damaged(self, how: str) -> StoreError:
        return StoreError(f"The database {self._path} is damaged: {how}. {_RESTORE}")

    def close(self) -> None:
        self.connection.close()


def in_memory() -> SqliteDatabase:
    db = SqliteDatabase(Path(":memory:"))
    migrations.migrate(db)
    return db


def connect(path: Path, *, to_write: bool) -> SqliteDatabase:
    """A reader makes and migrates nothing. To it, a database that does not exist yet is an empty one."""
    with explained(path):
        if not path.exists():
            if not to_write:
                return in_memory()
            _create(path)
    db = as_it_is(path)
    with _closed_on_error(db):
        db.run("PRAGMA synchronous = FULL" if to_write else "PRAGMA query_only = ON")
        if (version := db.version()) < len(migrations.STEPS):
            if not to_write:
                raise Outdated(f"The database {path} is of format {version}, and has not been migrated yet.")
            migrations.migrate(db)
        if to_write:
            db.run("PRAGMA journal_mode = WAL")  # a restored copy may have lost it
    return db


def as_it_is(path: Path) -> SqliteDatabase:
    """Of today's format, or an earlier one."""
    # Before SQLite sees it, which would take it for new and delete its log.
    if not path.stat().st_size:
        raise StoreError(f"The database {path} is damaged: the file is empty. {_RESTORE}")
    with explained(path):
        db = SqliteDatabase(path)
    with _closed_on_error(db):
        if (version := db.version()) > len(migrations.STEPS):
            raise StoreError(f"The database {path} is of format {version}, and needs a newer vulnhunt.")
        if version < 1:
            raise db.damaged("it holds none of vulnhunt's tables")
    return db


def migrated_copy(path: Path, copy: Path) -> SqliteDatabase:
    """Its errors name the original. If there is none, it is empty."""
    if not path.exists():
        return in_memory()
    with closing(as_it_is(path)) as original, explained(path), _closed_on_error(db := SqliteDatabase(copy)):
        original.connection.backup(db.connection)
        db._path = path
        migrations.migrate(db)
    return db


@contextmanager
def _closed_on_error(db: Database) -> Iterator[None]:
    try:
        yield
    except BaseException:
        db.close()
        raise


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
            with closing(SqliteDatabase(draft)) as db:
                migrations.migrate(db)
                db.run("PRAGMA journal_mode = WAL")
            draft.rename(path)
            os.fsync(folder)
    finally:
        os.close(folder)
