"""Giving runs their jobs. Only this changes a run's epoch, and one host at a time does it.

It goes by what the rows say, and not by who did what. So a run gets its job whether it was just accepted, is no longer
held, has lost its owner, or was moved here from a state folder, and a host may die between any two steps.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec import Struct
from procrastinate.jobs import Job, Status

from vulnhunt.method.state.rows import Progress
from vulnhunt.models.specs import identity
from vulnhunt.store.hosts import LARGE_LINES, Needs, Verdict
from vulnhunt.store.interface import StoreError, UnknownRun
from vulnhunt.store.jobs import at_once, manager
from vulnhunt.store.locks import DAEMON
from vulnhunt.store.postgres import PostgresDatabase
from vulnhunt.store.tables import Reader

_AT_ONCE = 100
_FIRST = 1  # the priority of a run that was begun, or is only to be ended; all others count down from 0
_COLUMNS = """run_id, "user", run_status = 'in_progress', epoch"""
_JOBLESS = f"""
    SELECT {_COLUMNS}, number, job.args #>> '{{needs,ending}}' FROM procrastinate_jobs job
    JOIN runs ON run_id = job.args ->> 'run_id'
    WHERE job.status = 'doing' AND (worker_id IS NULL OR worker_id = ? AND job.id != ALL(?::bigint[]))
    UNION ALL
    SELECT {_COLUMNS}, number, CASE WHEN process != '{DAEMON}' THEN 'killed' WHEN held = 1 THEN 'unaffordable' END
    FROM runs WHERE run_status = 'in_progress' AND epoch = 0 AND CASE process
        WHEN '{DAEMON}' THEN held = 0 OR cap > ?::bigint
        ELSE process NOT IN (SELECT process FROM hosts WHERE worker_id IS NOT NULL) END
    ORDER BY number LIMIT {_AT_ONCE}"""
_LOCK = f"SELECT {_COLUMNS} FROM runs WHERE run_id = ANY(?) ORDER BY number FOR UPDATE"
_TURNS = """
    SELECT queue_name, args ->> 'user', max(priority), min(priority) FROM procrastinate_jobs
    WHERE status = 'todo' AND priority <= 0 GROUP BY 1, 2"""


class Arguments(Struct):
    run_id: str
    user: str
    needs: Needs


@dataclass
class _Run:
    run_id: str
    user: str
    in_progress: bool
    epoch: int


def place_all(db: PostgresDatabase, worker: int, claimed: Collection[int], ceiling: int | None) -> bool:
    """Whether some may be left. A run whose row another host has locked is left too."""
    asked = (worker, list(claimed), ceiling)
    if not db.rows(_JOBLESS, *asked):
        return False
    with db.writing():
        if not db.try_lock("queue"):
            return False
        endings = {row[0]: row[-1] for row in db.rows(_JOBLESS, *asked)}
        runs = [_Run(*row) for row in db.rows(f"{_LOCK} SKIP LOCKED", list(endings))]
        _replace_jobs(db, [(each, endings[each.run_id]) for each in runs])
    return len(runs) == _AT_ONCE


def recall(db: PostgresDatabase, run_id: str, ending: Verdict) -> None:
    has_verdict = "SELECT 1 FROM procrastinate_jobs WHERE id = ? AND args #>> '{needs,ending}' IS NOT NULL"
    with db.writing():
        db.lock("queue")
        runs = [_Run(*row) for row in db.rows(_LOCK, [run_id])]
        _replace_jobs(
            db, [(each, ending) for each in runs if each.in_progress and not db.rows(has_verdict, each.epoch)]
        )


def _replace_jobs(db: PostgresDatabase, runs: Sequence[tuple[_Run, Verdict | None]]) -> None:
    jobs = manager(db)
    for run, _ in runs:
        if run.epoch:
            at_once(jobs.finish_job_by_id_async(run.epoch, Status.SUCCEEDED, delete_job=True))
    if runs := [(run, ending) for run, ending in runs if run.in_progress]:
        turns = _Turns(db.rows(_TURNS))
        deferred = at_once(jobs.batch_defer_jobs_async([_job(db, run, ending, turns) for run, ending in runs]))
        epochs = [(job.id, run.run_id) for job, (run, _) in zip(deferred, runs, strict=True)]
        db.many("UPDATE runs SET epoch = ? WHERE run_id = ?", epochs)


class _Turns:
    """A user's first run stands level with the head of its queue, and each next one a round behind."""

    def __init__(self, waiting: list[Any]) -> None:
        self._last = {(queue, user): last for queue, user, _, last in waiting}
        self._head = {queue: first for queue, _, first, _ in sorted(waiting, key=lambda row: row[2])}

    def priority(self, queue: str, user: str) -> int:
        self._last[queue, user] = self._last.get((queue, user), self._head.get(queue, 0) + 1) - 1
        return int(self._last[queue, user])


def _job(db: PostgresDatabase, run: _Run, ending: Verdict | None, turns: _Turns) -> Job:
    needs, user = Needs(ending=ending) if ending else _needs(db, run.run_id), ascii(run.user)
    return Job(
        queue=needs.queue,
        task_name="audit",
        task_kwargs=msgspec.to_builtins(Arguments(run.run_id, user, needs)),
        priority=_FIRST if run.epoch or ending else turns.priority(needs.queue, user),
        lock=None,
        queueing_lock=None,
    )


def _needs(db: PostgresDatabase, run_id: str) -> Needs:
    try:
        admission = Reader(db).admission(run_id)
        query = "SELECT value FROM state WHERE run_id = ? AND kind = 'progress'"
        progress = next(iter(db.decoded(Progress, query, run_id)), Progress())
    except (StoreError, UnknownRun):
        db.rows("SELECT 1")  # which fails too, unless only this run's rows are damaged
        return Needs()  # they must not hold up the queue, and whoever takes the run says what is wrong
    spec, version = admission.spec, admission.metadata.vulnhunt_version
    if progress.phase == "reporting":
        return Needs(version=version)
    if progress.phase == "accepted":
        sandbox, toolchain = not spec.no_sandbox, spec.toolchain
    else:
        sandbox, toolchain = progress.toolchain is not None, progress.toolchain.name if progress.toolchain else None
    return Needs(
        version=version,
        models=(identity(admission.model), identity(admission.verifier_model)),
        sandbox=sandbox,
        toolchain=toolchain if sandbox else None,
        large=admission.lines > LARGE_LINES,
    )
