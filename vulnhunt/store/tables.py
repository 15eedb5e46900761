"""The rows, in either database."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from msgspec.json import encode
from msgspec.structs import replace

from vulnhunt.formats.run import Triage
from vulnhunt.method.state.rows import Candidate, Change, Progress, Ticket, Work
from vulnhunt.store import fence, index_reader, index_writer, queue_tables
from vulnhunt.store.home import beneath, run_number
from vulnhunt.store.interface import KeyReused, UnknownRun
from vulnhunt.store.rows import Admission, Money, News, Selection, Status, Stored, Update
from vulnhunt.store.sql import Database

T = TypeVar("T")

_NEWS_MAX = 500
_ALL = 2**63 - 1  # as a limit
_RUNNING = "run_status = 'in_progress'"
_ADD_RUN = """
    INSERT INTO runs (run_id, "user", repo_folder, process, idempotency_key, order_digest, cap, held, status,
        run_status, cost) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'in_progress', 0)"""
_ADD_NEWS = "INSERT INTO news (run_id, seq, value) VALUES (?, ?, ?)"
TAKE_NUMBER = """
    INSERT INTO repositories (repo_folder, last_number) VALUES (?, ?) ON CONFLICT (repo_folder)
    DO UPDATE SET last_number = excluded.last_number WHERE excluded.last_number > repositories.last_number"""
_PUT = """
    INSERT INTO state (run_id, kind, key, value) VALUES (?, ?, ?, ?)
    ON CONFLICT (run_id, kind, key) DO UPDATE SET value = excluded.value"""
_SPEND = """
    INSERT INTO spending (day, microusd) SELECT ?, ? - cost FROM runs WHERE run_id = ? AND cost != ?
    ON CONFLICT (day) DO UPDATE SET microusd = spending.microusd + excluded.microusd"""
_UPDATE = "UPDATE runs SET run_status = ?, ended_at = ?, cost = ?, status = ? WHERE run_id = ?"
_DECIDE = """
    INSERT INTO triage (repo_folder, fingerprint, value) VALUES (?, ?, ?)
    ON CONFLICT (repo_folder, fingerprint) DO UPDATE SET value = excluded.value"""
_SPEND_APART = """
    INSERT INTO spending (day, microusd) VALUES (?, ?)
    ON CONFLICT (day) DO UPDATE SET microusd = spending.microusd + excluded.microusd"""


class Reader:
    """With `runs`, each status names its folder there, whichever host accepted the run."""

    def __init__(self, db: Database, runs: Path | None = None) -> None:
        self._db = db
        self._runs = runs

    @property
    def index(self) -> index_reader.Reader:
        return index_reader.Reader(self._db)

    def _statuses(self, query: str, *values: object) -> tuple[Status, ...]:
        found = self._db.decoded(Status, query, *values)
        if self._runs is None:
            return found
        return tuple(replace(each, output_dir=str(beneath(self._runs, each.output_dir))) for each in found)

    def _state(self, kind: type[T], run_id: str, name: str) -> tuple[T, ...]:
        query = "SELECT value FROM state WHERE run_id = ? AND kind = ? ORDER BY rowid"
        return self._db.decoded(kind, query, run_id, name)

    def find(self, wanted: Selection) -> tuple[Status, ...]:
        tests = {
            "run_id = ?": wanted.run_id,
            '"user" = ?': wanted.user,
            "repo_folder = ?": wanted.repo_folder,
            "process = ?": wanted.process,
            "run_status = ?": wanted.run_status,
            "number < (SELECT number FROM runs WHERE run_id = ?)": wanted.before,
        }
        given = {test: value for test, value in tests.items() if value is not None}
        query = f"SELECT status FROM runs WHERE {' AND '.join(given) or 'TRUE'} ORDER BY number DESC LIMIT ?"
        return self._statuses(query, *given.values(), _ALL if wanted.limit is None else wanted.limit)

    def accepted_before(self, user: str, idempotency_key: str | None, order_digest: str) -> Status | None:
        query = 'SELECT run_id, order_digest FROM runs WHERE "user" = ? AND idempotency_key = ?'
        for run_id, digest in self._db.rows(query, user, idempotency_key):
            if digest != order_digest:
                raise KeyReused(f"That idempotency key was used for another order, run {run_id}. Choose a new one.")
            return self.find(Selection(run_id=run_id))[0]
        return None

    def unfinished(self) -> dict[str, str]:
        return dict(self._db.rows(f"SELECT run_id, process FROM runs WHERE {_RUNNING}"))

    def delays(self, run_ids: Collection[str]) -> dict[str, str]:
        return queue_tables.delays(self._db, run_ids)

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
        ((last_seq,),) = self._db.rows("SELECT coalesce(max(seq), 0) FROM news WHERE run_id = ?", run_id)
        return Stored(admission, status, rows, last_seq)

    def news(self, run_id: str, after: int) -> tuple[News, ...]:
        query = "SELECT value FROM news WHERE run_id = ? AND seq > ? ORDER BY seq LIMIT ?"
        return self._db.decoded(News, query, run_id, after, _NEWS_MAX)

    def money(self, day: str) -> Money:
        query = f"""SELECT
            (SELECT coalesce(sum(microusd), 0) FROM spending WHERE day = ?),
            (SELECT coalesce(sum(cap - cost), 0) FROM runs WHERE {_RUNNING} AND held = 0 AND cap > cost)"""
        return Money(*map(int, self._db.rows(query, day)[0]))

    def decisions(self, repo_folder: str) -> dict[str, Triage]:
        decided = self._db.decoded(Triage, "SELECT value FROM triage WHERE repo_folder = ?", repo_folder)
        return {each.fingerprint: each for each in decided}

    def last_number(self, repo_folder: str) -> int:
        query = "SELECT coalesce(max(last_number), 0) FROM repositories WHERE repo_folder = ?"
        return int(self._db.rows(query, repo_folder)[0][0])


class Writer(Reader):
    @property
    def index(self) -> index_writer.Writer:
        return index_writer.Writer(self._db, self.decisions, self.decide)

    def accept(self, admission: Admission, status: Status, process: str, day: str, ceiling: int | None) -> Status:
        cap, run_id, notices = admission.cap_microusd or 0, admission.run_id, admission.metadata.notices
        news = [News(seq, status.started_at, "accepted", text) for seq, text in enumerate(notices, 1)]
        db = self._db
        with db.writing():
            if cap and ceiling is not None:
                db.lock("money")
                status = replace(status, held=bool(self._held(process, 1)) or cap > self._room(day, ceiling))
            if admission.idempotency_key is not None:  # another process may be accepting the same order
                db.lock(f"key {admission.idempotency_key}")
                if earlier := self.accepted_before(admission.user, admission.idempotency_key, admission.order_digest):
                    return earlier
            run = (run_id, admission.user, admission.repo_folder, process, admission.idempotency_key)
            db.run(_ADD_RUN, *run, admission.order_digest, cap, int(status.held), encode(status))
            db.run(TAKE_NUMBER, admission.repo_folder, run_number(status.output_dir))
            db.run(_PUT, run_id, "admission", "", encode(admission))
            db.many(_ADD_NEWS, [(run_id, each.seq, encode(each)) for each in news])
        return status

    def set_aside(self, process: str, day: str, ceiling: int | None) -> list[Status]:
        admitted = []
        with self._db.writing():
            self._db.lock("money")
            room = math.inf if ceiling is None else self._room(day, ceiling)
            for cap, run_id in self._held(process):
                if (room := room - cap) < 0:
                    break
                admitted.append(replace(self.find(Selection(run_id=run_id))[0], held=False))
            rows = [(encode(each), each.run_id) for each in admitted]
            self._db.many("UPDATE runs SET held = 0, status = ? WHERE run_id = ? AND epoch = 0", rows)
        return admitted

    def _held(self, process: str, limit: int = _ALL) -> list[tuple[int, str]]:
        """One that has an epoch is being ended."""
        held = f"{_RUNNING} AND held = 1 AND epoch = 0"
        query = f"SELECT cap, run_id FROM runs WHERE {held} AND process = ? ORDER BY number LIMIT ?"
        return self._db.rows(query, process, limit)

    def _room(self, day: str, ceiling: int) -> int:
        money = self.money(day)
        return ceiling - money.spent - money.set_aside

    def commit(self, updates: Sequence[Update], day: str) -> None:
        rows = [(each.status.run_id, *key, value) for each in updates for key, value in each.rows.items()]
        news = [(each.status.run_id, line.seq, encode(line)) for each in updates for line in each.news]
        costs = [(each.status, round(each.status.cost_usd * 1e6)) for each in updates]
        statuses = [(each.run_status, each.ended_at, cost, encode(each), each.run_id) for each, cost in costs]
        ended = [(each.status.run_id,) for each in updates if each.status.phase == "ended"]
        db = self._db
        with db.writing():
            fence.check(db, {each.status.run_id: each.epoch for each in updates if each.epoch is not None})
            db.many(_PUT, rows)
            db.many(_ADD_NEWS, news)
            # From here on the run's folder holds its ledger and findings.
            db.many("DELETE FROM state WHERE run_id = ? AND kind IN ('work', 'candidate')", ended)
            # Late, since every host waits for the day's row.
            db.many(_SPEND, [(day, cost, each.run_id, cost) for each, cost in costs])
            db.many(_UPDATE, statuses)

    def spend(self, day: str, microusd: int, ceiling: int | None) -> bool:
        with self._db.writing():
            self._db.lock("money")
            if fits := ceiling is None or microusd <= self._room(day, ceiling):
                self._db.run(_SPEND_APART, day, microusd)
        return fits

    def decide(self, repo_folder: str, decision: Triage) -> None:
        with self._db.writing():
            self._db.run(_DECIDE, repo_folder, decision.fingerprint, encode(decision))

    def prune(self, before: str) -> None:
        with self._db.writing():
            for table in ("state", "news"):
                query = f"DELETE FROM {table} WHERE run_id IN (SELECT run_id FROM runs WHERE ended_at < ?)"
                self._db.run(query, before)
