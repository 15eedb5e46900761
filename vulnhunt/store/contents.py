"""Folders in PostgreSQL. Each file's content is stored once, under its hash, however many folders hold it.

A foreign key keeps content for as long as a file names it, so removal cannot harm a writer: the one who comes second
fails, and tries again. What a file ceases to name is noted in `loose`, and only that is ever considered for removal.
"""

import hashlib
import os
import queue
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias, TypeVar

from vulnhunt.store.interface import Passing, Unreachable
from vulnhunt.store.sql import Database

T = TypeVar("T")
Fence: TypeAlias = Callable[[Database, str], None]

# Of one transaction, which must be short: others may be waiting to store the same content.
_BATCH_BYTES = 4 << 20
_BATCH_FILES = 2000
_WORTH_ASKING_BYTES = 16 << 10  # less is sent without asking whether it is there
_ATTEMPTS = 5

_PUT = """
    WITH folder AS (
        INSERT INTO folders (name, run_id) VALUES (?, ?) ON CONFLICT (name) DO UPDATE SET written = now() RETURNING id
    ), given AS (
        SELECT id, path, mode, digest
        FROM folder, unnest(?::bytea[], ?::int[], ?::bytea[]) AS given (path, mode, digest)
    ), added AS (
        INSERT INTO contents (digest, size, packed) SELECT * FROM unnest(?::bytea[], ?::bigint[], ?::bytea[])
        ON CONFLICT DO NOTHING
    ), replaced AS (
        INSERT INTO loose SELECT files.digest FROM files JOIN given ON (folder, files.path) = (id, given.path)
        WHERE files.digest != given.digest
    )
    INSERT INTO files (folder, path, mode, digest) SELECT * FROM given
    ON CONFLICT (folder, path) DO UPDATE SET mode = excluded.mode, digest = excluded.digest"""
_LIST = """
    SELECT path, mode, digest, size FROM folders JOIN files ON folder = id JOIN contents USING (digest)
    WHERE name = ?"""
_EMPTY = """
    WITH gone AS (DELETE FROM files WHERE folder = ? RETURNING digest)
    INSERT INTO loose SELECT DISTINCT digest FROM gone"""
_COLLECT = """
    WITH taken AS (
        DELETE FROM loose WHERE ctid = ANY(ARRAY(SELECT ctid FROM loose LIMIT ? FOR UPDATE SKIP LOCKED))
        RETURNING digest
    ), removed AS (
        DELETE FROM contents WHERE digest IN (SELECT digest FROM taken)
        AND NOT EXISTS (SELECT FROM files WHERE files.digest = contents.digest)
    )
    SELECT count(*) FROM taken"""


def create(db: Database) -> None:
    if db.shared:
        db.define("CREATE TABLE contents (digest BLOB PRIMARY KEY, size INTEGER NOT NULL, packed BLOB NOT NULL)")
        db.define("ALTER TABLE contents ALTER packed SET STORAGE EXTERNAL")  # it is compressed already
        db.define("""CREATE TABLE folders (
            id INTEGER PRIMARY KEY, name TEXT NOT NULL UNIQUE, run_id TEXT NOT NULL,
            written TIMESTAMPTZ NOT NULL DEFAULT now())""")
        db.define("""CREATE TABLE files (
            folder INTEGER NOT NULL REFERENCES folders, path BLOB NOT NULL, mode INT NOT NULL,
            digest BLOB NOT NULL REFERENCES contents, PRIMARY KEY (folder, path))""")
        db.define("CREATE INDEX files_by_content ON files (digest)")
        db.define("CREATE TABLE loose (digest BLOB NOT NULL)")
        db.define("CREATE TABLE moved_folders (by_name TEXT PRIMARY KEY, repo_folder TEXT NOT NULL)")


class File(NamedTuple):
    path: str
    content: bytes
    mode: int = 0  # as `stat` gives it; with none, the umask decides


class Entry(NamedTuple):
    path: str
    mode: int
    digest: bytes
    size: int


class Connections:
    """For any thread. Each is made when it is first needed."""

    def __init__(self, connect: Callable[[], Database], count: int) -> None:
        self._connect = connect
        self._made: list[Database] = []
        self._idle: queue.LifoQueue[Database | None] = queue.LifoQueue()
        for _ in range(count):
            self._idle.put(None)

    @contextmanager
    def __call__(self) -> Iterator[Database]:
        db = self._idle.get()
        try:
            if db is None:
                self._made.append(db := self._connect())
            yield db
        finally:
            self._idle.put(db)

    def close(self) -> None:
        for db in self._made:
            db.close()


def digest_of(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()


def _batches(items: Iterable[T], size_of: Callable[[T], int]) -> Iterator[list[T]]:
    batch: list[T] = []
    size = 0
    for item in items:
        batch.append(item)
        if (size := size + size_of(item)) >= _BATCH_BYTES or len(batch) >= _BATCH_FILES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def put(db: Database, folder: str, run_id: str, files: Iterable[File], fence: Fence | None = None) -> None:
    """Adds to the folder, or replaces. No file appears before those that are given before it."""
    attempts = 1 if db.is_writing else _ATTEMPTS  # a failure ends the caller's transaction
    for batch in _batches(files, lambda file: len(file.content)):
        for attempt in range(1, attempts + 1):
            try:
                _put(db, folder, run_id, batch, fence)
                break
            except Passing as error:
                if attempt == attempts or isinstance(error, Unreachable):
                    raise


def _put(db: Database, folder: str, run_id: str, files: Sequence[File], fence: Fence | None) -> None:
    digests = [digest_of(file.content) for file in files]
    new = {digest: file.content for digest, file in zip(digests, files, strict=True)}
    if sum(map(len, new.values())) >= _WORTH_ASKING_BYTES:
        for (digest,) in db.rows("SELECT digest FROM contents WHERE digest = ANY(?::bytea[])", list(new)):
            del new[digest]
    order = sorted(new)  # so that two who store the same contents cannot wait for each other
    added = order, [len(new[each]) for each in order], [zlib.compress(new[each], 1) for each in order]
    named = [os.fsencode(file.path) for file in files], [file.mode for file in files], digests
    with db.writing():
        if fence is not None:
            fence(db, run_id)
        db.run(_PUT, folder, run_id, *named, *added)


def listing(db: Database, folder: str, only: Sequence[str] = ()) -> dict[str, Entry]:
    if only:
        rows = db.rows(f"{_LIST} AND path = ANY(?::bytea[])", folder, list(map(os.fsencode, only)))
    else:
        rows = db.rows(_LIST, folder)
    entries = {(path := os.fsdecode(name)): Entry(path, *rest) for name, *rest in rows}
    if any("\0" in path or {"", ".", ".."}.intersection(path.split("/")) for path in entries):
        raise db.damaged(f"a file of {folder} has a path that leads out of it")
    return entries


def get(db: Database, entries: Iterable[Entry]) -> Iterator[tuple[Entry, bytes]]:
    """In their order, each checked against its hash."""
    for batch in _batches(entries, lambda entry: entry.size):
        query = "SELECT digest, packed FROM contents WHERE digest = ANY(?::bytea[])"
        packed = dict(db.rows(query, list({entry.digest for entry in batch})))
        for entry in batch:
            if entry.digest not in packed:
                raise Passing(f"{entry.path!r} was replaced or removed while it was being read.")
            try:
                content = zlib.decompressobj().decompress(packed[entry.digest], entry.size + 1)
            except zlib.error:
                content = b"?"
            if digest_of(content) != entry.digest:
                raise db.damaged(f"its copy of {entry.path!r} does not match its hash")
            yield entry, content


def names(db: Database, parent: str) -> list[str]:
    """Of the folders in that one."""
    rows = db.rows("SELECT name FROM folders WHERE name > ? AND name < ?", f"{parent}/", f"{parent}0")
    return [name.removeprefix(f"{parent}/") for (name,) in rows]


def remove(db: Database, folder: str) -> None:
    """Never a stored run's own folder, nor anything of a run in progress, whatever this host believes of them."""
    query = """SELECT id FROM folders WHERE name = ? AND NOT EXISTS (
        SELECT FROM runs WHERE runs.run_id = folders.run_id
        AND (run_status = 'in_progress' OR starts_with(name, 'runs/'))) FOR UPDATE"""
    with db.writing():
        for (number,) in db.rows(query, folder):
            db.run(_EMPTY, number)
            db.run("DELETE FROM folders WHERE id = ?", number)


def collect(db: Database) -> None:
    """Remove the content that no file names any longer."""
    while db.rows("SELECT FROM loose LIMIT 1"):
        with db.writing():
            if not db.rows(_COLLECT, _BATCH_FILES)[0][0]:
                return
