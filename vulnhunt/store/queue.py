"""The queue on PostgreSQL. Procrastinate keeps the jobs and the workers' heartbeats. All times are the database's.

What is done often is one statement with no transaction around it, so a host that stalls there holds no lock.
"""

import secrets
from collections.abc import Mapping
from contextlib import suppress

import msgspec
from msgspec.json import decode, encode

from vulnhunt.store import placing, queue_tables
from vulnhunt.store.hosts import Beat, Claim, Host, Needs, Verdict, Waiting, ceiling_of
from vulnhunt.store.interface import StoreError
from vulnhunt.store.jobs import at_once, manager
from vulnhunt.store.locks import DAEMON
from vulnhunt.store.postgres import PostgresDatabase

_REPORT = """
    WITH seen AS (UPDATE hosts SET report = ?, seen_at = now() WHERE process = ? AND worker_id IS NOT NULL RETURNING 1)
    SELECT version, EXISTS (SELECT FROM seen) FROM format"""
_FORGET = """
    DELETE FROM hosts WHERE process = ? OR worker_id IS NULL AND (name = ? OR seen_at < now() - interval '1 day')"""
_JOIN = "INSERT INTO hosts (process, name, is_daemon, report, worker_id, seen_at) VALUES (?, ?, ?, ?, ?, now())"
_LOST = """
    SELECT run_id, claim.epoch FROM unnest(?::text[], ?::bigint[]) AS claim (run_id, epoch) JOIN runs USING (run_id)
    LEFT JOIN procrastinate_jobs job ON job.id = claim.epoch
    WHERE runs.epoch != claim.epoch OR claim.epoch != 0 AND job.worker_id IS DISTINCT FROM ?"""
_WAITING = """
    SELECT queue.name, args ->> 'needs', queue.count, id, urgent FROM procrastinate_jobs JOIN (
        SELECT queue_name AS name, min(id) AS id, count(*), max(priority) > 0 AS urgent FROM procrastinate_jobs
        WHERE status = 'todo' GROUP BY 1
    ) queue USING (id) ORDER BY id"""
_REST = f"""SELECT
    (SELECT count(*) FROM runs WHERE run_status = 'in_progress' AND held = 1 AND epoch = 0 AND process = '{DAEMON}'),
    (SELECT coalesce(max(extract(epoch FROM now() - last_heartbeat)), 0)::float8 FROM procrastinate_workers),
    (SELECT json_object_agg(model, extract(epoch FROM shut_until - now())::float8) FROM model_limits
        WHERE shut_until > now())"""
_SLOT = """
    WITH wanted AS (SELECT make_interval(secs => ?) AS spacing), taken AS (
        INSERT INTO model_limits AS old (model, next_slot) SELECT ?, clock_timestamp() + spacing FROM wanted
        ON CONFLICT (model) DO UPDATE SET next_slot =
            greatest(old.next_slot, old.shut_until, clock_timestamp()) + (SELECT spacing FROM wanted)
        RETURNING next_slot)
    SELECT extract(epoch FROM next_slot - spacing - clock_timestamp())::float8 FROM taken, wanted"""
_BACK_OFF = """
    WITH shut AS (
        INSERT INTO model_limits AS old (model, shut_until) VALUES (?, now() + make_interval(secs => ?))
        ON CONFLICT (model) DO UPDATE SET shut_until = greatest(old.shut_until, excluded.shut_until))
    SELECT 1"""


class PostgresQueue:
    def __init__(self, db: PostgresDatabase, process: str) -> None:
        self._db = db
        self._jobs = manager(db)
        self._is_daemon = process == DAEMON
        self._process = f"{DAEMON}-{secrets.token_hex(6)}" if self._is_daemon else process
        self._worker = 0

    def beat(self, host: Host, claims: Mapping[str, int]) -> Beat:
        db = self._db
        ((version, has_lease),) = db.rows(_REPORT, encode(host), self._process)
        db.refuse_newer(version)  # it could commit nothing, so its runs must go to others
        if has_lease:
            at_once(self._jobs.update_heartbeat(self._worker))
        else:
            self._join(host)
        daemons, others = queue_tables.processes(db)
        more = placing.place_all(db, self._worker, claims.values(), ceiling_of(daemons.values()))
        lost = db.rows(_LOST, list(claims), list(claims.values()), self._worker) if claims else ()
        ((held, silent_s, back_offs),) = db.rows(_REST)
        return Beat(
            lost=dict(lost),
            hosts=tuple(daemons.values()),
            waiting=tuple(Waiting(name, decode(needs, type=Needs), *rest) for name, needs, *rest in db.rows(_WAITING)),
            held=held,
            drained=self._process in daemons and daemons[self._process].state in ("draining", "drained"),
            silent_s=silent_s,
            lease_s=max((each.lease_s for each in (daemons | others).values() if each.state != "lost"), default=0),
            back_offs=back_offs or {},
            more=more,
        )

    def _join(self, host: Host) -> None:
        with self._db.writing():
            self._db.run(_FORGET, self._process, host.name if self._is_daemon else None)
            worker = at_once(self._jobs.register_worker())
            self._db.run(_JOIN, self._process, host.name, int(self._is_daemon), encode(host), worker)
        self._worker = worker

    def close(self) -> None:
        """Its runs are then free at once. If this fails, they are once its lease has run out."""
        with suppress(StoreError):
            if self._worker:
                self._db.rows("WITH gone AS (DELETE FROM hosts WHERE process = ?) SELECT 1", self._process)
                at_once(self._jobs.unregister_worker(self._worker))

    def expel(self, lease_s: float) -> None:
        self._db.end_stalled()
        at_once(self._jobs.prune_stalled_workers(lease_s))

    def take(self, queue: str) -> Claim | None:
        if (job := at_once(self._jobs.fetch_job([queue], self._worker))) is None or job.id is None:
            return None
        arguments = msgspec.convert(job.task_kwargs, placing.Arguments)
        return Claim(arguments.run_id, job.id, job.queue, arguments.needs)

    def recall(self, run_id: str, ending: Verdict) -> None:
        placing.recall(self._db, run_id, ending)

    def drain(self, name: str, drained: bool) -> bool:
        with self._db.writing():
            was_drained = self._db.run("DELETE FROM drained WHERE name = ?", name)
            known = bool(was_drained or self._db.rows("SELECT 1 FROM hosts WHERE name = ? AND is_daemon = 1", name))
            if known and drained:
                self._db.run("INSERT INTO drained (name) VALUES (?) ON CONFLICT DO NOTHING", name)
        return known

    def slot(self, model: str, spacing_s: float) -> float:
        return max(float(self._db.rows(_SLOT, spacing_s, model)[0][0]), 0)

    def back_off(self, model: str, wait_s: float) -> None:
        self._db.rows(_BACK_OFF, model, wait_s)
