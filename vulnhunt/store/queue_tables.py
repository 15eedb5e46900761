"""The tables of a shared database's queue and hosts, and what any reader can tell from them."""

from collections.abc import Collection

from msgspec.json import decode
from msgspec.structs import replace

from vulnhunt.store.hosts import Host
from vulnhunt.store.locks import DAEMON
from vulnhunt.store.rows import KILLED, NO_DAEMON, QUEUED
from vulnhunt.store.sql import Database

# `process` is the lock's name for a one-off audit, and new at each start of a daemon.
_HOSTS = """CREATE TABLE hosts (
    process TEXT PRIMARY KEY, name TEXT NOT NULL, is_daemon INTEGER NOT NULL, report BLOB NOT NULL,
    seen_at TIMESTAMPTZ NOT NULL, worker_id INTEGER REFERENCES procrastinate_workers ON DELETE SET NULL)"""
# One that was lost is left out after a day, or once a later one has its name.
_PROCESSES = """
    SELECT process, is_daemon, report, worker_id, extract(epoch FROM now() - seen_at)::float8,
        name IN (SELECT name FROM drained) FROM hosts this
    WHERE worker_id IS NOT NULL OR seen_at > now() - interval '1 day' AND NOT EXISTS (
        SELECT FROM hosts WHERE (name, is_daemon) = (this.name, this.is_daemon) AND seen_at > this.seen_at)
    ORDER BY name, process"""
_UNFINISHED = """
    SELECT run_id, runs.process, epoch, held, job.status = 'doing', job.queue_name, owner.process FROM runs
    LEFT JOIN procrastinate_jobs job ON job.id = epoch LEFT JOIN hosts owner ON owner.worker_id = job.worker_id
    WHERE run_status = 'in_progress' AND run_id = ANY(?)"""
_SILENT = 1 / 3  # of a lease


def create(db: Database) -> None:
    db.define("ALTER TABLE runs ADD COLUMN epoch INTEGER NOT NULL DEFAULT 0")
    if db.shared:
        from procrastinate.schema import SchemaManager

        db.connection.execute(SchemaManager.get_schema())
        db.define(_HOSTS)
        db.define("CREATE INDEX runs_with_no_job ON runs (number) WHERE run_status = 'in_progress' AND epoch = 0")
        db.define("CREATE TABLE drained (name TEXT PRIMARY KEY)")
        db.define("CREATE TABLE model_limits (model TEXT PRIMARY KEY, next_slot TIMESTAMPTZ, shut_until TIMESTAMPTZ)")


def processes(db: Database) -> tuple[dict[str, Host], dict[str, Host]]:
    """The daemons and the one-off audits, each by its process."""
    daemons: dict[str, Host] = {}
    others: dict[str, Host] = {}
    for process, is_daemon, report, worker, silent_s, drained in db.rows(_PROCESSES):
        host = replace(decode(report, type=Host), silent_s=round(max(silent_s, 0), 1))
        if worker is None:
            host = replace(host, state="lost", running=0, detail="", lacks={})
        elif not (is_daemon and drained):
            host = replace(host, state="active") if host.state == "drained" else host
        elif host.state != "drained":  # only the host can say that it has heard of it, and has no run left
            host = replace(host, state="draining")
        (daemons if is_daemon else others)[process] = host
    return daemons, others


def delays(db: Database, run_ids: Collection[str]) -> dict[str, str]:
    """Why each run waits that nobody is working on, but for those that the ceiling holds."""
    daemons, others = processes(db)
    hosts = daemons | others
    able = [host for host in daemons.values() if host.state != "lost"]
    found = {}
    for run_id, process, epoch, held, is_taken, queue, owner in db.rows(_UNFINISHED, list(run_ids)):
        if process != DAEMON and not epoch:
            found[run_id] = (
                KILLED if process not in others or others[process].state == "lost" else _silence(others[process])
            )
        elif is_taken and owner:
            found[run_id] = (_silence(hosts[owner]) or hosts[owner].paused.get(queue, "")) if owner in hosts else ""
        elif not held or epoch:
            found[run_id] = _why_queued(queue, able)
    return {run_id: why for run_id, why in found.items() if why}


def _silence(host: Host) -> str:
    return f"its host, {host.name}, is silent" if host.silent_s >= host.lease_s * _SILENT else ""


def _why_queued(queue: str | None, hosts: list[Host]) -> str:
    def reason(host: Host) -> str:
        if _silence(host):
            return "the daemon is silent"
        if host.state in ("draining", "drained"):
            return "the daemon is drained"
        return host.detail or host.lacks.get(queue or "", "")

    if not hosts:
        return NO_DAEMON
    if not all(map(reason, hosts)):
        return QUEUED
    said = {reason(host): host.name for host in reversed(hosts)}
    return "no host can take it. " + " ".join(f"On {name}, {why.rstrip('.')}." for why, name in [*said.items()][-3:])
