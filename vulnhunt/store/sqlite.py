"""The rows, in SQLite."""

import math
import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from msgspec.json import decode, encode
from msgspec.structs import replace

from vulnhunt.formats.run import Triage
from vulnhunt.method.state.rows import Candidate, Change, Progress, Ticket, Work
from vulnhunt.store.home import run_number
from vulnhunt.store.interface import KeyReused, UnknownRun
from vulnhunt.store.rows import Admission, Money, News, Selection, Status, Stored, Update
from vulnhunt.store.sqlite_file import explained

T = TypeVar("T")

_NEWS_MAX = 500
_RUNNING = "run_status = 'in_progress'"
_ADD_RUN = """
    INSERT INTO runs (run_id, user, repo_folder, process, idempotency_key, order_digest, cap, held, status, run_status,
        cost) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'in_progress', 0)"""
_ADD_NEWS = "INSERT INTO news (run_id, seq, value) VALUES (?, ?, ?)"
_TAKE_NUMBER = """
    INSERT INTO repositories (repo_folder, last_number) VALUES (?, ?)
    ON CONFLICT (repo_folder) DO UPDATE SET last_number = max(last_number, excluded.last_number)"""
_PUT = """
    INSERT INTO state (run_id, kind, key, value) VALUES (?, ?, ?, ?)
    ON CONFLICT (run_id, kind, key) DO UPDATE SET value = excluded.value"""
_SPEND = """
    INSERT INTO spending (day, microusd) SELECT :day, :cost - cost FROM runs WHERE run_id = :run_id AND cost != :cost
    ON CONFLICT (day) DO UPDATE SET microusd = microusd + excluded.microusd"""
_SPEND_APART = """
    INSERT INTO spending (day, microusd) VALUES (?, ?)
    ON CONFLICT (day) DO UPDATE SET microusd = spending.microusd + excluded.microusd"""
_UPDATE = """
    UPDATE runs SET run_status = :run_status, ended_at = :ended_at, cost = :cost, status = :status
    WHERE run_id = :run_id"""


class Reader:
    def __init__(self, db: sqlite3.Connection, path: Path) -> None:
        self._db = db
        self._path = path

    def _rows(self, query: str, *values: object) -> list[Any]:
        with explained(self._path):
            return self._db.execute(query, values).fetchall()

    def _decoded(self, kind: type[T], query: str, *values: object) -> tuple[T, ...]:
        with explained(self._path):
            return tuple(decode(value, type=kind) for (value,) in self._db.execute(query, values))

    def _state(self, kind: type[T], run_id: str, name: str) -> tuple[T, ...]:
        return self._decoded(kind, "SELECT value FROM state WHERE run_id = ? AND kind = ? ORDER BY rowid", run_id, name)

    def find(self, wanted: Selection) -> tuple[Status, ...]:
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
        return self._decoded(Status, query, *given.values(), -1 if wanted.limit is None else wanted.limit)

    def accepted_before(self, user: str, idempotency_key: str | None, order_digest: str) -> Status | None:
        query = "SELECT run_id, order_digest FROM runs WHERE user = ? AND idempotency_key = ?"
        for run_id, digest in self._rows(query, user, idempotency_key):
            if digest != order_digest:
                raise KeyReused(f"That idempotency key was used for another order, run {run_id}. Choose a new one.")
            return self.find(Selection(run_id=run_id))[0]
        return None

    def unfinished(self) -> dict[str, str]:
        return dict(self._rows(f"SELECT run_id, process FROM runs WHERE {_RUNNING}"))

    def admission(self, run_id: str) -> Admission:
        for admission in self._state(Admission, run_id, "admission"):
            return admission
        raise UnknownRun(f"There is no run {run_id!r}.")

    def load(self, run_id: str) -> Stored:
        admission, (status,) = self.admission(run_id), self.find(Selection(run_id=run_id))
        rows = Change(
            progress=next(iter(self._state(Progress, run_id, "progress")), None),
            works=self._state(Work, run_id, "work"),
            candidates=self._state(Candidate, run_id, "candidate"),
            tickets=self._state(Ticket, run_id, "ticket"),
        )
        ((last_seq,),) = self._rows("SELECT coalesce(max(seq), 0) FROM news WHERE run_id = ?", run_id)
        return Stored(admission, status, rows, last_seq)

    def news(self, run_id: str, after: int) -> tuple[News, ...]:
        query = "SELECT value FROM news WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
        return self._decoded(News, query, run_id, after, _NEWS_MAX)

    def money(self, day: str) -> Money:
        query = f"""SELECT
            (SELECT total(microusd) FROM spending WHERE day = ?),
            (SELECT total(max(cap - cost, 0)) FROM runs WHERE {_RUNNING} AND NOT held)"""
        return Money(*map(int, self._rows(query, day)[0]))

    def decisions(self, repo_folder: str) -> dict[str, Triage]:
        decided = self._decoded(Triage, "SELECT value FROM triage WHERE repo_folder = ?", repo_folder)
        return {each.fingerprint: each for each in decided}

    def last_number(self, repo_folder: str) -> int:
        query = "SELECT coalesce(max(last_number), 0) FROM repositories WHERE repo_folder = ?"
        return int(self._rows(query, repo_folder)[0][0])


class Writer(Reader):
    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        with explained(self._path):
            self._db.execute("BEGIN IMMEDIATE")
            with self._db:
                yield self._db

    def accept(self, admission: Admission, status: Status, process: str, day: str, ceiling: int | None) -> Status:
        cap, run_id, notices = admission.cap_microusd or 0, admission.run_id, admission.metadata.notices
        news = [News(seq, status.started_at, "accepted", text) for seq, text in enumerate(notices, 1)]
        with self._transaction() as db:
            if cap and ceiling is not None:
                status = replace(status, held=bool(self._held(process, 1)) or cap > self._room(day, ceiling))
            run = (run_id, admission.user, admission.repo_folder, process, admission.idempotency_key)
            db.execute(_ADD_RUN, (*run, admission.order_digest, cap, status.held, encode(status)))
            db.execute(_TAKE_NUMBER, (admission.repo_folder, run_number(status.output_dir)))
            db.execute(_PUT, (run_id, "admission", "", encode(admission)))
            db.executemany(_ADD_NEWS, [(run_id, each.seq, encode(each)) for each in news])
        return status

    def set_aside(self, process: str, day: str, ceiling: int | None) -> list[Status]:
        admitted = []
        with self._transaction() as db:
            room = math.inf if ceiling is None else self._room(day, ceiling)
            for cap, stored in self._held(process):
                if (room := room - cap) < 0:
                    break
                admitted.append(replace(decode(stored, type=Status), held=False))
            rows = [(encode(each), each.run_id) for each in admitted]
            db.executemany("UPDATE runs SET held = 0, status = ? WHERE run_id = ?", rows)
        return admitted

    def _held(self, process: str, limit: int = -1) -> list[tuple[int, bytes]]:
        query = f"SELECT cap, status FROM runs WHERE {_RUNNING} AND held AND process = ? ORDER BY number LIMIT ?"
        return self._rows(query, process, limit)

    def _room(self, day: str, ceiling: int) -> int:
        money = self.money(day)
        return ceiling - money.spent - money.set_aside

    def commit(self, updates: Sequence[Update], day: str) -> None:
        rows = [(each.status.run_id, *key, value) for each in updates for key, value in each.rows.items()]
        news = [(each.status.run_id, line.seq, encode(line)) for each in updates for line in each.news]
        statuses = [
            {
                "run_id": status.run_id,
                "run_status": status.run_status,
                "ended_at": status.ended_at,
                "cost": round(status.cost_usd * 1e6),
                "status": encode(status),
                "day": day,
            }
            for status in (each.status for each in updates)
        ]
        ended = [(each.status.run_id,) for each in updates if each.status.phase == "ended"]
        with self._transaction() as db:
            db.executemany(_PUT, rows)
            db.executemany(_ADD_NEWS, news)
            db.executemany(_SPEND, statuses)
            db.executemany(_UPDATE, statuses)
            # From here on the run's folder holds its ledger and findings.
            db.executemany("DELETE FROM state WHERE run_id = ? AND kind IN ('work', 'candidate')", ended)

    def spend(self, day: str, microusd: int, ceiling: int | None) -> bool:
        with self._transaction() as db:
            if fits := ceiling is None or microusd <= self._room(day, ceiling):
                db.execute(_SPEND_APART, (day, microusd))
        return fits

    def decide(self, repo_folder: str, decision: Triage) -> None:
        with self._transaction() as db:
            query = "REPLACE INTO triage (repo_folder, fingerprint, value) VALUES (?, ?, ?)"
            db.execute(query, (repo_folder, decision.fingerprint, encode(decision)))

    def prune(self, before: str) -> None:
        with self._transaction() as db:
            for table in ("state", "news"):
                query = f"DELETE FROM {table} WHERE run_id IN (SELECT run_id FROM runs WHERE ended_at < ?)"
                db.execute(query, (before,))
