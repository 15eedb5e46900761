"""The database. Its methods block, and only the keeper calls them, one at a time."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.json import decode, encode

from vulnhunt.audit.messages import Admission, Find, News, Status, UnknownRun, Unwritable
from vulnhunt.errors import InputError
from vulnhunt.method.run import Triage
from vulnhunt.method.state import Candidate, Change, Progress, Ticket, Work

# Each script takes the database from the version before it to its own, which is its place here counted from 1.
MIGRATIONS = (
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, user TEXT NOT NULL, repo_folder TEXT NOT NULL,
        process TEXT NOT NULL, idempotency_key TEXT, run_status TEXT NOT NULL, status BLOB NOT NULL,
        UNIQUE (user, idempotency_key));
    CREATE INDEX runs_of_repository ON runs (repo_folder);
    CREATE INDEX runs_by_status ON runs (run_status);
    CREATE TABLE state (
        run_id TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (run_id, kind, key));
    CREATE TABLE news (run_id TEXT NOT NULL, seq INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (run_id, seq));
    CREATE TABLE triage (
        repo_folder TEXT NOT NULL, fingerprint TEXT NOT NULL, value BLOB NOT NULL, UNIQUE (repo_folder, fingerprint))
    """,
)
_NEWS_MAX = 500
_PUT = "INSERT INTO state VALUES (?, ?, ?, ?) ON CONFLICT (run_id, kind, key) DO UPDATE SET value = excluded.value"


class Stored(Struct, frozen=True):
    admission: Admission
    status: Status
    rows: Change
    last_seq: int


@dataclass
class Batch:
    """What one transaction writes."""

    rows: list[tuple[str, str, str, bytes]] = field(default_factory=list)
    news: list[tuple[str, int, bytes]] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)

    def add(self, run_id: str, change: Change, news: Sequence[News]) -> None:
        """Adds all or, if something cannot be encoded, nothing."""
        rows = [
            *([(run_id, "progress", "", encode(change.progress))] if change.progress else []),
            *((run_id, "work", each.handle, encode(each)) for each in change.works),
            *((run_id, "candidate", each.fingerprint, encode(each)) for each in change.candidates),
            *((run_id, "ticket", each.id, encode(each)) for each in change.tickets),
        ]
        self.news += [(run_id, each.seq, encode(each)) for each in news]
        self.rows += rows


class Store:
    def __init__(self, path: str) -> None:
        self._path = path
        try:
            self._db = sqlite3.connect(path, timeout=60, isolation_level=None, check_same_thread=False)
            self._prepare()
        except (sqlite3.Error, Unwritable) as error:
            raise InputError(f"Cannot open the database {path}: {error}") from None

    def _prepare(self) -> None:
        self._db.execute("PRAGMA synchronous = FULL")
        with self._transaction():
            (version,) = self._db.execute("PRAGMA user_version").fetchone()
            if version > len(MIGRATIONS):
                raise InputError(f"The database {self._path} is of format {version}, and needs a newer vulnhunt.")
            for script in MIGRATIONS[version:]:
                for statement in script.split(";"):
                    self._db.execute(statement)
                version += 1
                self._db.execute(f"PRAGMA user_version = {version}")
        # Switching takes a lock that is not waited for, so another process that starts now can make it fail.
        for tries_left in reversed(range(200)):
            try:
                self._db.execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.OperationalError:
                if not tries_left:
                    raise
                with self._transaction():
                    pass

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise Unwritable(f"Cannot write to {self._path}: {error}.") from None

    def accepted_before(self, admission: Admission) -> Status | None:
        query = "SELECT status FROM runs WHERE user = ? AND idempotency_key = ?"
        row = self._db.execute(query, (admission.user, admission.idempotency_key)).fetchone()
        return decode(row[0], type=Status) if row else None

    def accept(self, admission: Admission, status: Status, process: str) -> None:
        run = (admission.run_id, admission.user, admission.repo_folder, process, admission.idempotency_key)
        with self._transaction():
            self._db.execute("INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, 'in_progress', ?)", (*run, encode(status)))
            self._db.execute(_PUT, (admission.run_id, "admission", "", encode(admission)))

    def commit(self, batch: Batch) -> None:
        statuses = [(each.run_status, encode(each), run_id) for run_id, each in batch.statuses.items()]
        ended = [(run_id,) for run_id, each in batch.statuses.items() if each.phase == "ended"]
        with self._transaction():
            self._db.executemany(_PUT, batch.rows)
            self._db.executemany("INSERT INTO news VALUES (?, ?, ?)", batch.news)
            self._db.executemany("UPDATE runs SET run_status = ?, status = ? WHERE run_id = ?", statuses)
            # From here on the run's folder holds its ledger and findings.
            self._db.executemany("DELETE FROM state WHERE run_id = ? AND kind IN ('work', 'candidate')", ended)

    def load(self, run_id: str) -> Stored:
        def values(kind: str) -> list[bytes]:
            query = "SELECT value FROM state WHERE run_id = ? AND kind = ? ORDER BY rowid"
            return [value for (value,) in self._db.execute(query, (run_id, kind))]

        if not (found := self.find(Find(run_id=run_id))):
            raise UnknownRun(f"There is no run {run_id!r}.")
        rows = Change(
            progress=next((decode(each, type=Progress) for each in values("progress")), None),
            works=tuple(decode(each, type=Work) for each in values("work")),
            candidates=tuple(decode(each, type=Candidate) for each in values("candidate")),
            tickets=tuple(decode(each, type=Ticket) for each in values("ticket")),
        )
        (last_seq,) = self._db.execute("SELECT coalesce(max(seq), 0) FROM news WHERE run_id = ?", (run_id,)).fetchone()
        return Stored(decode(values("admission")[0], type=Admission), found[0], rows, last_seq)

    def find(self, wanted: Find) -> tuple[Status, ...]:
        tests = {
            "run_id = ?": wanted.run_id,
            "user = ?": wanted.user,
            "repo_folder = ?": wanted.repo_folder,
            "process = ?": wanted.process,
            "run_status = ?": wanted.run_status,
            "number < (SELECT number FROM runs WHERE run_id = ?)": wanted.before,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        query = f"SELECT status FROM runs WHERE {' AND '.join(given) or 1} ORDER BY number DESC LIMIT ?"
        return tuple(decode(row, type=Status) for (row,) in self._db.execute(query, (*given.values(), wanted.limit)))

    def news(self, run_id: str, after: int) -> tuple[News, ...]:
        query = "SELECT value FROM news WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
        return tuple(decode(row, type=News) for (row,) in self._db.execute(query, (run_id, after, _NEWS_MAX)))

    def decisions(self, repo_folder: str) -> dict[str, Triage]:
        rows = self._db.execute("SELECT fingerprint, value FROM triage WHERE repo_folder = ?", (repo_folder,))
        return {fingerprint: decode(value, type=Triage) for fingerprint, value in rows}

    def decide(self, repo_folder: str, fingerprint: str, decision: Triage) -> None:
        with self._transaction():
            self._db.execute("REPLACE INTO triage VALUES (?, ?, ?)", (repo_folder, fingerprint, encode(decision)))
