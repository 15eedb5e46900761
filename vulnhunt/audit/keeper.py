"""The ledger keeper: the only writer of the database and of run folders.

It takes all the letters that are waiting, applies the method's rules to each in memory, commits them as one
transaction, and only then answers. If the commit fails, what it changed in memory is forgotten and read again.
"""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from actors import Crashed, Inbox, Letter, Refused
from vulnhunt.audit.folders import Folders
from vulnhunt.audit.messages import (
    Accept,
    Admission,
    Applied,
    Apply,
    Decide,
    Find,
    Follow,
    KeeperMessage,
    News,
    Publish,
    Read,
    ReadAdmission,
    Status,
    Unwritable,
)
from vulnhunt.audit.offloading import Offload, now
from vulnhunt.audit.store import Batch, Store
from vulnhunt.method import events, results, transitions
from vulnhunt.method.budget import Stop
from vulnhunt.method.run import Run, Triage
from vulnhunt.method.state import Audit, View

_BATCH_MAX = 256

log = logging.getLogger(__name__)


@dataclass
class _Open:
    """A run that is held in memory."""

    admission: Admission
    audit: Audit
    status: Status
    last_seq: int
    followers: dict[Letter[Any], None] = field(default_factory=dict)


@dataclass
class _Pending:
    """What waits for the next commit."""

    batch: Batch = field(default_factory=Batch)
    artifacts: dict[Path, bytes] = field(default_factory=dict)
    transcripts: dict[Path, bytes] = field(default_factory=dict)
    answers: list[tuple[Letter[Any], object]] = field(default_factory=list)
    news: dict[str, list[News]] = field(default_factory=dict)


class Keeper:
    """`process` marks the runs that this process conducts. `storing` needs one thread, and `rendering` others."""

    def __init__(self, store: Store, folders: Folders, *, process: str, storing: Offload, rendering: Offload) -> None:
        self._store = store
        self._folders = folders
        self._process = process
        self._storing = storing
        self._rendering = rendering
        self._open: dict[str, _Open] = {}
        self._pending = _Pending()

    async def __call__(self, inbox: Inbox[KeeperMessage]) -> None:
        self._open, self._pending = {}, _Pending()
        async for first in inbox:
            for letter in (first, *inbox.drain(_BATCH_MAX)):
                try:
                    await self._handle(letter, inbox)
                except Refused as refusal:
                    letter.fail(refusal)
                except Exception as error:
                    # The rules are pure, so nothing is half done, and one audit's bug must not stop the others.
                    log.exception("the keeper could not handle %s", type(letter.message).__name__)
                    letter.fail(Crashed(f"{type(error).__name__}: {error}"))
            await self._commit()

    async def _handle(self, letter: Letter[KeeperMessage], inbox: Inbox[KeeperMessage]) -> None:
        match message := letter.message:
            case Apply():
                answer = self._apply(await self._load(message.run_id), message.event)
                self._pending.answers.append((letter, answer))
            case Read():
                self._pending.answers.append((letter, (await self._load(message.run_id)).audit.view()))
            case ReadAdmission():
                letter.answer((await self._load(message.run_id)).admission)
            case Accept():
                letter.answer(await self._storing(self._accept, message.admission))
            case Find():
                letter.answer(await self._storing(self._store.find, message))
            case Decide():
                await self._storing(self._store.decide, message.repo_folder, message.fingerprint, message.decision)
                letter.answer()
            case Follow():
                await self._commit()
                await self._follow(letter, await self._load(message.run_id), message.after)
            case Publish():
                await self._commit()
                run = await self._load(message.run_id)
                decisions = await self._storing(self._store.decisions, run.admission.repo_folder)
                inbox.start(letter, self._publish, run, run.audit.view(), decisions)

    async def _load(self, run_id: str) -> _Open:
        if run_id not in self._open:
            stored = await self._storing(self._store.load, run_id)
            audit = Audit(stored.admission.spec)
            audit.apply(stored.rows)
            self._open[run_id] = _Open(stored.admission, audit, stored.status, stored.last_seq)
        return self._open[run_id]

    def _accept(self, admission: Admission) -> Status:
        if admission.idempotency_key is not None and (earlier := self._store.accepted_before(admission)):
            return earlier
        metadata = admission.metadata
        folder = self._folders.allot(admission.repo_folder)
        status = Status(
            run_id=metadata.run_id,
            repo=metadata.repo,
            target=metadata.target,
            user=admission.user,
            output_dir=str(folder),
            started_at=metadata.started_at,
            budget=metadata.budget,
        )
        self._folders.publish(folder, Run(metadata=metadata))
        self._store.accept(admission, status, self._process)
        return status

    def _apply(self, run: _Open, event: events.Event) -> Applied:
        change = transitions.step(run.audit, event)
        run_id, pending = run.admission.run_id, self._pending
        if change.progress or change.works or change.candidates or change.tickets:
            phase = (change.progress or run.audit.progress).phase
            news = [News(run.last_seq + index, now(), phase, text) for index, text in enumerate(change.news, 1)]
            pending.batch.add(run_id, change, news)
            run.audit.apply(change)
            run.last_seq += len(news)
            run.status = pending.batch.statuses[run_id] = _status(run.status, run.audit)
            pending.news.setdefault(run_id, []).extend(news)
            if isinstance(event, events.Settled):
                pending.artifacts |= {Path(run.status.output_dir, each.path): each.content for each in event.artifacts}
                if event.transcript:
                    path = self._folders.transcripts(run_id) / f"{event.ticket}.txt"
                    pending.transcripts[path] = event.transcript.encode(errors="replace")
        return Applied(run.audit.account(), change.tickets[0].id if isinstance(event, events.Issued) else "")

    async def _commit(self) -> None:
        pending, self._pending = self._pending, _Pending()
        try:
            if pending.batch.statuses:
                await self._storing(self._write, pending)
        except Unwritable as error:
            for letter, _ in pending.answers:
                letter.fail(error)
            for run_id in pending.batch.statuses:
                for letter in self._open.pop(run_id).followers:
                    letter.fail(error)
            return
        for letter, answer in pending.answers:
            letter.answer(answer)
        for run_id, news in pending.news.items():
            if news:
                followers, self._open[run_id].followers = self._open[run_id].followers, {}
                for letter in followers:
                    letter.answer(tuple(news))
        if any(run.status.phase == "ended" for run in self._open.values()):
            self._open = {run_id: run for run_id, run in self._open.items() if run.status.phase != "ended"}

    def _write(self, pending: _Pending) -> None:
        # Files first: a row may never name an artifact that is not there.
        self._folders.write(pending.artifacts)
        self._folders.write(pending.transcripts, durable=False)
        self._store.commit(pending.batch)

    async def _follow(self, letter: Letter[Any], run: _Open, after: int) -> None:
        if after < run.last_seq or run.status.phase == "ended":
            letter.answer(await self._storing(self._store.news, run.admission.run_id, after))
        else:
            for gone in [each for each in run.followers if each.abandoned]:
                gone.answer(())
                del run.followers[gone]
            run.followers[letter] = None

    async def _publish(self, run: _Open, view: View, decisions: dict[str, Triage]) -> Stop | None:
        if view.progress.phase != "reporting":
            raise events.Illegal(f"the run is in its {view.progress.phase} phase")
        try:
            return await self._rendering(
                self._write_folder, run.admission, Path(run.status.output_dir), view, decisions
            )
        except Refused:
            raise
        except Exception as error:
            raise Refused(f"The run's folder could not be written: {error!r}") from error

    def _write_folder(
        self, admission: Admission, folder: Path, view: View, decisions: dict[str, Triage]
    ) -> Stop | None:
        """None if all of it was written. A run whose files do not pass the validators says so, and claims nothing."""
        try:
            manifest = self._folders.manifest(admission.run_id)
            self._folders.publish(folder, results.run_of(admission.metadata, view, manifest, decisions))
        except Unwritable:
            raise
        except Exception as error:
            log.exception("the results of %s could not be written", admission.run_id)
            stop = Stop("internal_error", f"The results could not be written: {error!r:.500}")
            bare = replace(view, progress=replace(view.progress, ending=stop), works=(), candidates=())
            self._folders.publish(folder, Run(metadata=results.metadata_of(admission.metadata, bare)))
            return stop
        return None


def _status(before: Status, audit: Audit) -> Status:
    tally, progress = audit.tally, audit.progress
    ended = progress.phase == "ended"
    return replace(
        before,
        phase=progress.phase,
        wave=progress.wave,
        ended_at=progress.ended_at if ended else None,
        run_status="in_progress" if not ended else "incomplete" if progress.ending else "complete",
        incomplete_reason=progress.ending.reason if ended and progress.ending else None,
        agents_spent=len(audit.tickets),
        agents_running=tally["open"],
        tokens=tally["tokens"],
        cost_usd=tally["cost"] / 1e6,
        units=len(audit.works) - tally["unit:out_of_scope"] - tally["unit:not_applicable"],
        units_examined=tally["unit:covered"] + tally["unit:candidate"],
        units_open=tally["unit:planned"] + tally["unit:in_progress"],
        candidates_open=len(audit.candidates) - tally["stage:final"],
        confirmed=tally["verdict:confirmed"],
        leads=tally["verdict:needs_validation"],
        rejected=tally["verdict:rejected"],
    )
