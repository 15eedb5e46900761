"""The database. Its methods block, and are called one at a time. Only the keeper calls those that write."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from msgspec import Struct
from msgspec.json import decode, encode
from msgspec.structs import replace

from vulnhunt.errors import InputError
from vulnhunt.formats.run import Triage
from vulnhunt.method.state.rows import Candidate, Change, Progress, Ticket, Work
from vulnhunt.store.interface import Full, KeyReused, UnknownRun
from vulnhunt.store.rows import Admission, Find, News, Status

# Each script takes the database from the version before it to its own, which is its place here counted from 1.
MIGRATIONS = (
    """
    CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, user TEXT NOT NULL, repo_folder TEXT NOT NULL,
        process TEXT NOT NULL, idempotency_key TEXT, order_digest TEXT NOT NULL, run_status TEXT NOT NULL,
        ended_at TEXT, cap INTEGER NOT NULL, cost INTEGER NOT NULL, held INTEGER NOT NULL, status BLOB NOT NULL,
        UNIQUE (user, idempotency_key));
    CREATE INDEX runs_of_user ON runs (user);
    CREATE TABLE spending (day TEXT PRIMARY KEY, microusd INTEGER NOT NULL);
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
# What a run has cost since its last commit goes to the day of this one.
_SPEND = """
    INSERT INTO spending SELECT :day, :cost - cost FROM runs WHERE run_id = :run_id AND cost != :cost
    ON CONFLICT (day) DO UPDATE SET microusd = microusd + excluded.microusd"""
_UPDATE = """
    UPDATE runs SET run_status = :run_status, ended_at = :ended_at, cost = :cost, status = :status
    WHERE run_id = :run_id"""
_RUNNING = "run_status = 'in_progress'"


class Stored(Struct, frozen=True):
    admission: Admission
    status: Status
    rows: Change
    last_seq: int


class Money(Struct, frozen=True):
    """What counts against one day's ceiling, in millionths of a dollar."""

    spent: int
    set_aside: int  # what admitted runs may still spend


@dataclass
class Batch:
    """What one transaction writes."""

    rows: list[tuple[str, str, str, bytes]] = field(default_factory=list)
    news: list[tuple[str, int, bytes]] = field(default_factory=list)
    statuses: dict[str, Status] = field(default_factory=dict)
    day: str = ""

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
        except (sqlite3.Error, Full) as error:
            raise InputError(f"Cannot open the database {path}: {error}") from None

    def _prepare(self) -> None:
        self._db.execute("PRAGMA synchronous = FULL")
        # Only a migration needs the right to write, which a reader should not have to wait for.
        with nullcontext() if self._version() == len(MIGRATIONS) else self._transaction():
            version = self._version()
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

    def _version(self) -> int:
        return int(self._db.execute("PRAGMA user_version").fetchone()[0])

    def close(self) -> None:
        self._db.close()

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield
        except sqlite3.OperationalError as error:
            raise Full(f"Cannot write to {self._path}: {error}.") from None

    def accepted_before(self, user: str, idempotency_key: str | None, order_digest: str) -> Status | None:
        query = "SELECT status, order_digest FROM runs WHERE user = ? AND idempotency_key = ?"
        if (row := self._db.execute(query, (user, idempotency_key)).fetchone()) is None:
            return None
        status = decode(row[0], type=Status)
        if row[1] != order_digest:
            raise KeyReused(f"That idempotency key was used for another order, run {status.run_id}. Choose a new one.")
        return status

    def accept(self, admission: Admission, status: Status, process: str, day: str, ceiling: int | None) -> Status:
        """The run is held if its cap does not fit under the day's `ceiling`, or if others are held before it."""
        cap, run_id = admission.cap_microusd or 0, admission.run_id
        news = [
            News(seq, status.started_at, "accepted", text) for seq, text in enumerate(admission.metadata.notices, 1)
        ]
        with self._transaction():
            if cap and ceiling is not None:
                status = replace(status, held=bool(self._held(process, 1)) or cap > self._room(day, ceiling))
            run = (run_id, admission.user, admission.repo_folder, process, admission.idempotency_key)
            self._db.execute(
                "INSERT INTO runs VALUES (NULL, ?, ?, ?, ?, ?, ?, 'in_progress', NULL, ?, 0, ?, ?)",
                (*run, admission.order_digest, cap, status.held, encode(status)),
            )
            self._db.execute(_PUT, (run_id, "admission", "", encode(admission)))
            self._db.executemany("INSERT INTO news VALUES (?, ?, ?)", [(run_id, n.seq, encode(n)) for n in news])
        return status

    def set_aside(self, process: str, day: str, ceiling: int | None) -> list[Status]:
        """The runs that are no longer held. None overtakes another, so a large cap gets its turn."""
        admitted = []
        with self._transaction():
            room = math.inf if ceiling is None else self._room(day, ceiling)
            for cap, stored in self._held(process):
                if (room := room - cap) < 0:
                    break
                admitted.append(replace(decode(stored, type=Status), held=False))
            rows = [(encode(each), each.run_id) for each in admitted]
            self._db.executemany("UPDATE runs SET held = 0, status = ? WHERE run_id = ?", rows)
        return admitted

    def _held(self, process: str, limit: int = -1) -> list[tuple[int, bytes]]:
        query = f"SELECT cap, status FROM runs WHERE {_RUNNING} AND held AND process = ? ORDER BY number LIMIT ?"
        return self._db.execute(query, (process, limit)).fetchall()

    def _room(self, day: str, ceiling: int) -> int:
        money = self.money(day)
        return ceiling - money.spent - money.set_aside

    def money(self, day: str) -> Money:
        query = f"""SELECT
            (SELECT total(microusd) FROM spending WHERE day = ?),
            (SELECT total(max(cap - cost, 0)) FROM runs WHERE {_RUNNING} AND NOT held)"""
        return Money(*map(int, self._db.execute(query, (day,)).fetchone()))

    def commit(self, batch: Batch) -> None:
        statuses = [
            {
                "run_id": run_id,
                "run_status": each.run_status,
                "ended_at": each.ended_at,
                "cost": round(each.cost_usd * 1e6),
                "status": encode(each),
                "day": batch.day,
            }
            for run_id, each in batch.statuses.items()
        ]
        ended = [(run_id,) for run_id, each in batch.statuses.items() if each.phase == "ended"]
        with self._transaction():
            self._db.executemany(_PUT, batch.rows)
            self._db.executemany("INSERT INTO news VALUES (?, ?, ?)", batch.news)
            self._db.executemany(_SPEND, statuses)
            self._db.executemany(_UPDATE, statuses)
            # From here on the run's folder holds its ledger and findings.
            self._db.executemany("DELETE FROM state WHERE run_id = ? AND kind IN ('work', 'candidate')", ended)

    def prune(self, before: str) -> None:
        with self._transaction():
            for table in ("state", "news"):
                query = f"DELETE FROM {table} WHERE run_id IN (SELECT run_id FROM runs WHERE ended_at < ?)"
                self._db.execute(query, (before,))

    def unfinished(self) -> dict[str, str]:
        """The process of each run in progress."""
        return dict(self._db.execute(f"SELECT run_id, process FROM runs WHERE {_RUNNING}"))

    def admission(self, run_id: str) -> Admission:
        query = "SELECT value FROM state WHERE run_id = ? AND kind = 'admission'"
        if (row := self._db.execute(query, (run_id,)).fetchone()) is None:
            raise UnknownRun(f"There is no run {run_id!r}.")
        return decode(row[0], type=Admission)

    def load(self, run_id: str) -> Stored:
        def values(kind: str) -> list[bytes]:
            query = "SELECT value FROM state WHERE run_id = ? AND kind = ? ORDER BY rowid"
            return [value for (value,) in self._db.execute(query, (run_id, kind))]

        admission, (status,) = self.admission(run_id), self.find(Find(run_id=run_id))
        rows = Change(
            progress=next((decode(each, type=Progress) for each in values("progress")), None),
            works=tuple(decode(each, type=Work) for each in values("work")),
            candidates=tuple(decode(each, type=Candidate) for each in values("candidate")),
            tickets=tuple(decode(each, type=Ticket) for each in values("ticket")),
        )
        (last_seq,) = self._db.execute("SELECT coalesce(max(seq), 0) FROM news WHERE run_id = ?", (run_id,)).fetchone()
        return Stored(admission, status, rows, last_seq)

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
