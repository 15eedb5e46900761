"""The ledger keeper: the only writer of the database and of run folders.

It takes all the letters that are waiting, applies the method's rules to each in memory, commits them as one
transaction, and only then answers. If the commit fails, what it changed in memory is forgotten and read again; in a
daemon, a commit that meets a full disk is tried until there is room, and every audit waits with it.
"""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from actors import Crashed, Inbox, Letter, Refused
from vulnhunt.audit.messages import (
    Accept,
    Applied,
    Apply,
    Decide,
    Elsewhere,
    Follow,
    KeeperMessage,
    Prune,
    Publish,
    Read,
    ReadAdmission,
    SetAside,
)
from vulnhunt.audit.offloading import Offload
from vulnhunt.audit.quotas import Quotas
from vulnhunt.audit.status_cache import StatusCache
from vulnhunt.formats.run import Run, Triage
from vulnhunt.method import export, transitions
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import Audit, View
from vulnhunt.method.target.masking import Masker
from vulnhunt.store.files import Folders
from vulnhunt.store.interface import Full, UnknownRun, Unwritable
from vulnhunt.store.rows import Admission, Find, News, Status
from vulnhunt.store.sqlite import Batch, Store

_BATCH_MAX = 256
_RUNS_MAX = 1_000_000
_ROOM_PAUSE_S = 1.0

log = logging.getLogger(__name__)


@dataclass
class _Open:
    """A run that is held in memory."""

    admission: Admission
    audit: Audit
    status: Status
    last_seq: int


@dataclass
class _Pending:
    """What waits for the next commit."""

    batch: Batch = field(default_factory=Batch)
    artifacts: dict[Path, bytes] = field(default_factory=dict)
    transcripts: dict[Path, bytes] = field(default_factory=dict)
    maskers: dict[str, Masker] = field(default_factory=dict)  # by run id, for transcripts that are written already
    answers: list[tuple[Letter[Any], object]] = field(default_factory=list)
    news: dict[str, list[News]] = field(default_factory=dict)
    loaded: list[str] = field(default_factory=list)


class Keeper:
    """`process` marks the runs that this process conducts. `storing` needs one thread, and `rendering` others."""

    def __init__(
        self,
        store: Store,
        folders: Folders,
        board: StatusCache,
        *,
        process: str,
        storing: Offload,
        rendering: Offload,
        now: Callable[[], str],
        quotas: Quotas,
        wait_for_room: bool,
    ) -> None:
        self._store = store
        self._folders = folders
        self._board = board
        self._process = process
        self._storing = storing
        self._rendering = rendering
        self._now = now
        self._quotas = quotas
        self._wait_for_room = wait_for_room
        self._open: dict[str, _Open] = {}
        self._followers: dict[str, list[Letter[Any]]] = {}
        self._pending = _Pending()

    async def __call__(self, inbox: Inbox[KeeperMessage]) -> None:
        self._open, self._followers, self._pending = {}, {}, _Pending()
        unfinished = Find(process=self._process, run_status="in_progress", limit=_RUNS_MAX)
        self._board.reset(reversed(await self._storing(self._store.find, unfinished)))
        async for first in inbox:
            for letter in (first, *inbox.drain(_BATCH_MAX)):
                if isinstance(letter.message, SetAside | Publish):
                    # These act on what is stored. A commit that breaks must crash the keeper, so it is not tried below.
                    await self._commit()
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
            case ReadAdmission(run_id=run_id):
                # A run that only waits for its turn is not kept in memory.
                known = self._open.get(run_id)
                letter.answer(known.admission if known else await self._storing(self._store.admission, run_id))
            case Accept():
                letter.answer(await self._accept(message.admission))
            case SetAside():
                letter.answer(await self._set_aside())
            case Find():
                letter.answer(await self._find(message))
            case Prune():
                await self._storing(self._store.prune, message.before)
                letter.answer()
            case Decide():
                await self._storing(self._store.decide, message.repo_folder, message.fingerprint, message.decision)
                letter.answer()
            case Follow():
                await self._follow(letter, message.run_id, message.after)
            case Publish():
                run = await self._load(message.run_id)
                decisions = await self._storing(self._store.decisions, run.admission.repo_folder)
                inbox.start(letter, self._publish, run, run.audit.view(), decisions)

    async def _load(self, run_id: str) -> _Open:
        if run_id not in self._open:
            stored = await self._storing(self._store.load, run_id)
            audit = Audit(stored.admission.spec)
            audit.apply(stored.rows)
            self._open[run_id] = _Open(stored.admission, audit, stored.status, stored.last_seq)
            self._pending.loaded.append(run_id)
        return self._open[run_id]

    async def _find(self, wanted: Find) -> tuple[Status, ...]:
        if wanted.run_id and wanted == Find(run_id=wanted.run_id) and (status := self._board.get(wanted.run_id)):
            return (status,)
        return await self._storing(self._store.find, wanted)

    async def _accept(self, admission: Admission) -> Status:
        status = await self._storing(self._store_new, admission, len(self._board.live), self._now()[:10])
        if status.run_id == admission.run_id:
            self._board.post(status)
        return status

    def _store_new(self, admission: Admission, unfinished: int, day: str) -> Status:
        for stored in self._store.find(Find(run_id=admission.run_id)):
            return stored
        if earlier := self._store.accepted_before(admission.user, admission.idempotency_key, admission.order_digest):
            return earlier
        self._quotas.check_cap(admission.cap_microusd)
        self._quotas.check_queue(unfinished, 1)
        metadata = admission.metadata
        folder = self._folders.allot(admission.repo_folder, Run(metadata=metadata))
        status = Status(
            run_id=metadata.run_id,
            repo=metadata.repo,
            target=metadata.target,
            user=admission.user,
            output_dir=str(folder),
            idempotency_key=admission.idempotency_key,
            started_at=metadata.started_at,
            model=metadata.model,
            verifier_model=metadata.verifier_model,
            budget=metadata.budget,
            max_cost_usd=metadata.max_cost_usd,
        )
        try:
            return self._store.accept(admission, status, self._process, day, self._quotas.daily_microusd)
        except Unwritable:
            self._folders.withdraw(folder)
            raise

    async def _set_aside(self) -> frozenset[str]:
        ceiling = self._quotas.daily_microusd
        for status in await self._storing(self._store.set_aside, self._process, self._now()[:10], ceiling):
            self._board.post(status)
            if status.run_id in self._open:
                self._open[status.run_id].status = status
        return frozenset(run_id for run_id, status in self._board.live.items() if status.held)

    def _apply(self, run: _Open, event: events.Event) -> Applied:
        if run.status.held and isinstance(event, events.Started):
            raise events.Illegal("the daily money ceiling holds the run back")
        change = transitions.step(run.audit, event)
        run_id, pending = run.admission.run_id, self._pending
        if change.progress or change.works or change.candidates or change.tickets:
            phase = (change.progress or run.audit.progress).phase
            news = [News(run.last_seq + index, self._now(), phase, text) for index, text in enumerate(change.news, 1)]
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
            elif isinstance(event, events.Remasked):
                pending.maskers[run_id] = event.masker
        return Applied(run.audit.account(), change.tickets[0].id if isinstance(event, events.Issued) else "")

    async def _commit(self) -> None:
        pending, self._pending = self._pending, _Pending()
        try:
            if pending.batch.statuses:
                await self._persist(pending)
        except Unwritable as error:
            for letter, _ in pending.answers:
                letter.fail(error)
            for run_id in pending.batch.statuses:
                del self._open[run_id]
            return
        for run_id, status in pending.batch.statuses.items():
            if run_id in self._board.live:
                self._board.post(status)
        for letter, answer in pending.answers:
            letter.answer(answer)
        for run_id, news in pending.news.items():
            for letter in self._followers.pop(run_id, ()) if news else ():
                letter.answer(tuple(news))
        for run_id in {*pending.batch.statuses, *pending.loaded}:
            if self._open[run_id].status.phase == "ended":
                del self._open[run_id]

    async def _persist(self, pending: _Pending) -> None:
        while True:
            pending.batch.day = self._now()[:10]
            try:
                await self._storing(self._write, pending)
                break
            except Full as error:
                if not self._board.full:
                    log.error("%s", error)
                self._board.full = str(error)
                if not self._wait_for_room:
                    raise
            await anyio.sleep(_ROOM_PAUSE_S)
        if self._board.full:
            log.warning("the state folder can be written again")
            self._board.full = ""

    def _write(self, pending: _Pending) -> None:
        # Files first: a row may never name an artifact that is not there.
        self._folders.write(pending.artifacts)
        self._folders.write(pending.transcripts, durable=False)
        for run_id, masker in pending.maskers.items():
            self._folders.mask_transcripts(run_id, masker)
        self._store.commit(pending.batch)

    async def _follow(self, letter: Letter[Any], run_id: str, after: int) -> None:
        if not (found := await self._find(Find(run_id=run_id))):
            raise UnknownRun(f"There is no run {run_id!r}.")
        if (news := await self._storing(self._store.news, run_id, after)) or found[0].phase == "ended":
            letter.answer(news)
        elif run_id not in self._board.live:
            letter.fail(Elsewhere(f"Another process conducts run {run_id}."))
        else:
            waiting = self._followers.get(run_id, [])
            for gone in (each for each in waiting if each.abandoned):
                gone.answer(())
            self._followers[run_id] = [*(each for each in waiting if not each.abandoned), letter]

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
            self._folders.publish(folder, export.run_of(admission.metadata, view, manifest, decisions))
        except Unwritable:
            raise
        except Exception as error:
            log.exception("the results of %s could not be written", admission.run_id)
            stop = Stop("internal_error", f"The results could not be written: {error!r:.500}")
            bare = replace(view, progress=replace(view.progress, ending=stop), works=(), candidates=())
            self._folders.publish(folder, Run(metadata=export.metadata_of(admission.metadata, bare)))
            return stop
        return None


def _status(before: Status, audit: Audit) -> Status:
    tally, progress = audit.tally, audit.progress
    ended = progress.phase == "ended"
    return replace(
        before,
        phase=progress.phase,
        wave=progress.wave,
        held=before.held and not ended,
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
