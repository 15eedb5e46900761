"""The keeper's loop.

It takes all the letters that are waiting, applies the method's rules to each in memory, commits them as one
transaction, and only then answers. Of a run whose write fails, what it changed in memory is forgotten and read again.
"""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, TypeVar, TypeVarTuple, assert_never

from msgspec.structs import replace

from actors import Crashed, Inbox, Letter, Refused
from actors.mailbox import Reply
from vulnhunt.audit import messages
from vulnhunt.audit.index_messages import AddRun, Announce, Decide, ListTargets, MoveDelivery, NameHooks
from vulnhunt.audit.keeper import indexing, retention, writing
from vulnhunt.audit.keeper.lease import Lease
from vulnhunt.audit.keeper.status_cache import StatusCache, Statuses, status_of
from vulnhunt.audit.offloading import Offload, Threads, now
from vulnhunt.audit.postings import Accept, Applied, Apply, KeeperMessage, SetAside, Spend
from vulnhunt.audit.quotas import Quotas
from vulnhunt.formats.run import Run
from vulnhunt.method import transitions
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import Audit, View
from vulnhunt.models.interface import BackOff, Permit
from vulnhunt.store import fence
from vulnhunt.store.home import Home
from vulnhunt.store.hosts import Host
from vulnhunt.store.interface import Fenced, FileWriter, Full, RowWriter, StoreError, UnknownRun, Unreachable
from vulnhunt.store.locks import DAEMON, ProcessLock
from vulnhunt.store.rows import Admission, News, Selection, Status
from vulnhunt.store.writers import open_queue, open_writers

R = TypeVar("R")
Args = TypeVarTuple("Args")

_BATCH_MAX = 256

log = logging.getLogger(__name__)


@dataclass
class _Open:
    """A run that is held in memory."""

    admission: Admission
    audit: Audit
    status: Status
    last_seq: int
    epoch: int | None


class Keeper:
    """`process` marks the runs that this process conducts. `storing` needs one thread, and `offload` others.

    On a shared database, its `lease` says which runs those are.
    """

    def __init__(
        self,
        rows: RowWriter,
        files: FileWriter,
        *,
        process: str,
        quotas: Quotas,
        storing: Offload,
        offload: Offload,
        now: Callable[[], str],
        lease: Lease | None = None,
    ) -> None:
        self._lease = lease
        self._rows = rows
        self._files = files
        self._process = process
        self._quotas = quotas
        self._storing = storing
        self._offload = offload
        self._now = now
        self._own = Selection(process=process, run_status="in_progress", limit=None)
        self._cache = StatusCache(lease)
        self._cache.reset(() if lease else reversed(rows.find(self._own)))
        self.statuses: Statuses = self._cache

    async def __call__(self, inbox: Inbox[KeeperMessage]) -> None:
        self._inbox = inbox
        self._open: dict[str, _Open] = {}
        self._followers: dict[str, list[Reply[tuple[News, ...]]]] = {}
        # These two wait for the next commit.
        self._pending: dict[str, writing.Pending] = {}
        self._answers: dict[str, list[tuple[Reply[Any], object]]] = defaultdict(list)
        if self._lease:
            await self._lease.join()
            inbox.children.start_soon(self._lease.keep)
            inbox.children.start_soon(self._lease.watch)
        else:
            self._cache.reset(reversed(await self._storing(self._rows.find, self._own)))
        async for first in inbox:
            for letter in (first, *inbox.drain(_BATCH_MAX)):
                if isinstance(letter.message, SetAside | Spend | messages.Publish | messages.Adopt):
                    # These act on what is stored. A commit that breaks must crash the keeper, so it is not tried below.
                    await self._commit()
                with _failing_alone(letter):
                    await self._handle(letter)
            await self._commit()

    async def _handle(self, letter: Letter[KeeperMessage]) -> None:
        match message := letter.message:
            case Apply(run_id=run_id):
                self._once_stored(run_id, letter.reply(message), self._apply(await self._load(run_id), message.event))
            case messages.Read(run_id=run_id):
                self._once_stored(run_id, letter.reply(message), (await self._load(run_id)).audit.view())
            case messages.ReadAdmission(run_id=run_id):
                # A run that only waits for its turn is not kept in memory.
                run = self._open.get(run_id)
                admission = run.admission if run else await self._storing(self._rows.admission, run_id)
                letter.reply(message).answer((admission, await self._status(run_id)))
            case messages.Reserve():
                await self._reserve(message.run_ids)
                letter.reply(message).answer(None)
            case messages.Share():
                self._start(letter.reply(message), self._offload, self._files.share_snapshot, message.run_id)
            case Accept():
                letter.reply(message).answer(await self._accept(message.admission))
            case messages.Withdraw():
                self._start(letter.reply(message), self._withdraw, message.run_ids)
            case SetAside():
                letter.reply(message).answer(await self._set_aside())
            case Spend(day=day, microusd=microusd):
                ceiling = self._in_force.daily_microusd if message.ahead else None
                letter.reply(message).answer(await self._storing(self._rows.spend, day, microusd, ceiling))
            case messages.Unfinished():
                letter.reply(message).answer(tuple(self._cache.live.values()))
            case messages.Conducted():
                if message.run_id in self._cache.live:
                    self._cache.conducted[message.run_id] = message.stuck
                letter.reply(message).answer(None)
            case AddRun() | Decide() | ListTargets() | NameHooks() | Announce() | MoveDelivery():
                await indexing.handle(letter, message, self._rows, self._storing, self._now())
            case messages.Follow():
                await self._follow(letter.reply(message), message.run_id, message.after)
            case messages.Publish():
                run = await self._load(message.run_id)
                self._start(letter.reply(message), self._publish, run, run.audit.view())
            case messages.Sweep():
                self._start(letter.reply(message), self._sweep, message)
            case (
                messages.Look()
                | messages.Take()
                | messages.Adopt()
                | messages.Recall()
                | messages.DrainHost()
                | Permit()
                | BackOff()
            ):
                assert self._lease, "only a shared database has hosts"
                await self._handle_for_hosts(self._lease, letter, message)
            case _:
                assert_never(message)

    async def _handle_for_hosts(
        self, lease: Lease, letter: Letter[KeeperMessage], message: messages.HostsRequest
    ) -> None:
        match message:
            case messages.Look():
                letter.reply(message).answer(lease.look(message))
            case messages.Take():
                self._start(letter.reply(message), lease.take, message.queue)
            case messages.Adopt(claim=claim):
                lease.adopt(claim)
                self._open.pop(claim.run_id, None)
                for status in await self._storing(self._rows.find, Selection(run_id=claim.run_id)):
                    self._cache.post(replace(status, host=lease.host.name))
                letter.reply(message).answer(None)
            case messages.Recall():
                self._start(letter.reply(message), lease.recall, message.run_id)
            case messages.DrainHost():
                self._start(letter.reply(message), lease.drain, message.name, message.drained)
            case Permit():
                self._inbox.start(letter.reply(message), lease.permit, message)
            case BackOff():
                self._start(letter.reply(message), lease.back_off, message.model, message.wait_s)
            case _:
                assert_never(message)

    @property
    def _in_force(self) -> Quotas:
        return dataclasses.replace(self._quotas, daily_microusd=self._lease.ceiling) if self._lease else self._quotas

    def _once_stored(self, run_id: str, reply: Reply[R], answer: R) -> None:
        self._answers[run_id].append((reply, answer))

    def _start(self, reply: Reply[R], work: Callable[[*Args], Awaitable[R]], *args: *Args) -> None:
        """Slow work, which is finished even if the asker stops waiting."""

        async def child() -> None:
            with _failing_alone(reply):
                reply.answer(await work(*args))

        self._inbox.children.start_soon(child)

    async def _load(self, run_id: str) -> _Open:
        epoch = self._lease.epoch_of(run_id) if self._lease else None
        if run_id not in self._open:
            stored = await self._storing(self._rows.load, run_id)
            status = replace(stored.status, host=self._lease.host.name) if self._lease else stored.status
            audit = Audit(stored.admission.spec)
            audit.apply(stored.rows)
            self._open[run_id] = _Open(stored.admission, audit, status, stored.last_seq, epoch)
            self._answers.setdefault(run_id, [])  # so that the next commit drops it again if it has ended
        return self._open[run_id]

    async def _status(self, run_id: str) -> Status:
        if status := self._cache.get(run_id):
            return status
        for status in await self._storing(self._rows.find, Selection(run_id=run_id)):
            return status
        raise UnknownRun(f"There is no run {run_id!r}.")

    async def _reserve(self, run_ids: tuple[str, ...]) -> None:
        self._quotas.check_queue(self._cache.unfinished(), len(run_ids))
        self._cache.reserved.update(run_ids)
        await self._storing(self._files.claim, run_ids)

    async def _accept(self, admission: Admission) -> Status:
        status = await self._storing(
            writing.accept, self._rows, self._files, admission, self._in_force, self._process, self._now()[:10]
        )
        if status.run_id == admission.run_id:
            self._cache.reserved.discard(status.run_id)
            if self._lease:
                self._lease.accepted(status.run_id)
            else:
                self._cache.post(status)
        return status

    async def _withdraw(self, run_ids: tuple[str, ...]) -> None:
        self._cache.reserved.difference_update(run_ids)
        accepted = await self._storing(retention.known, self._rows, run_ids)

        def tidy() -> None:
            for run_id in run_ids:
                with suppress(StoreError):  # then it is for a later sweep
                    if run_id not in accepted:
                        self._files.discard_snapshot(run_id)
                self._files.release(run_id)

        await self._offload(tidy)

    async def _set_aside(self) -> frozenset[str]:
        ceiling = self._in_force.daily_microusd
        for status in await self._storing(self._rows.set_aside, self._process, self._now()[:10], ceiling):
            if status.run_id in self._cache.live:
                self._cache.post(status)
            if status.run_id in self._open:
                self._open[status.run_id].status = status
        return frozenset(run_id for run_id, status in self._cache.live.items() if status.held)

    def _apply(self, run: _Open, event: events.Event) -> Applied:
        if run.status.held and isinstance(event, events.Started):
            raise events.Illegal("the daily money ceiling holds the run back")
        change = transitions.step(run.audit, event)
        if change.progress or change.works or change.candidates or change.tickets:
            phase = (change.progress or run.audit.progress).phase
            news = [News(run.last_seq + index, self._now(), phase, text) for index, text in enumerate(change.news, 1)]
            pending = self._pending.setdefault(run.status.run_id, writing.Pending(run.status, epoch=run.epoch))
            pending.add(change, news)
            run.audit.apply(change)
            run.last_seq += len(news)
            run.status = pending.status = status_of(run.status, run.audit)
            if isinstance(event, events.Settled):
                pending.artifacts |= {each.path: each.content for each in event.artifacts}
                pending.transcripts |= {event.ticket: event.transcript} if event.transcript else {}
            elif isinstance(event, events.Remasked):
                pending.masker = event.masker
        ticket = change.tickets[0].id if isinstance(event, events.Issued) else ""
        return Applied(run.audit.account(), ticket, ended=run.status.phase == "ended")

    async def _commit(self) -> None:
        pending, answers = self._pending, self._answers
        self._pending, self._answers = {}, defaultdict(list)
        failed: dict[str, StoreError] = {}
        if runs := list(pending.values()):
            try:
                failed = await self._storing(writing.commit, self._rows, self._files, runs, self._now()[:10])
            except StoreError as error:
                failed = dict.fromkeys(pending, error)
        for run_id in answers:
            if run_id in failed:
                self._note(self._open[run_id], failed[run_id])
            elif run_id in pending:
                self._announce(pending[run_id])
            for reply, answer in answers[run_id]:
                reply.fail(failed[run_id]) if run_id in failed else reply.answer(answer)
            if run_id in failed:
                del self._open[run_id]
            elif self._open[run_id].status.phase == "ended":
                self._let_go(self._open.pop(run_id))
        while self._lease and self._lease.gone:
            self._forget(self._lease.gone.pop())

    def _let_go(self, run: _Open) -> None:
        if self._lease:
            self._lease.let_go(run.status.run_id, run.epoch)

    def _forget(self, run_id: str) -> None:
        self._open.pop(run_id, None)
        self._cache.drop(run_id)
        for reply in self._followers.pop(run_id, ()):
            reply.fail(messages.Elsewhere(f"Run {run_id} has left this host."))

    def _note(self, run: _Open, error: StoreError) -> None:
        run_id = run.status.run_id
        if isinstance(error, Fenced):
            self._let_go(run)
        if not (isinstance(error, Unreachable) or (isinstance(error, Full) and self._cache.full())):
            log.error("%s", error, extra={"run_id": run_id})
        self._cache.no_room.pop(run_id, None)
        if isinstance(error, Full) and run_id in self._cache.live:
            self._cache.no_room[run_id] = str(error)

    def _announce(self, written: writing.Pending) -> None:
        status = written.status
        if status.run_id in self._cache.live:
            self._cache.post(status)
        if status.phase == "ended":
            log.info("run ended: %s", status.incomplete_reason or status.run_status, extra={"run_id": status.run_id})
            if not retention.needs_snapshot(status):
                self._inbox.children.start_soon(self._discard_snapshot, status.run_id)
        for reply in self._followers.pop(status.run_id, ()) if written.news else ():
            reply.answer(tuple(written.news))

    async def _discard_snapshot(self, run_id: str) -> None:
        with suppress(StoreError):  # then it is for a later sweep
            await self._offload(self._files.discard_snapshot, run_id)

    async def _follow(self, reply: Reply[tuple[News, ...]], run_id: str, after: int) -> None:
        status = await self._status(run_id)
        if (news := await self._storing(self._rows.news, run_id, after)) or status.phase == "ended":
            reply.answer(news)
        elif run_id not in self._cache.live:
            raise messages.Elsewhere(f"Another process conducts run {run_id}.")
        else:
            waiting = self._followers.get(run_id, [])
            for gone in (each for each in waiting if each.abandoned):
                gone.answer(())
            self._followers[run_id] = [*(each for each in waiting if not each.abandoned), reply]

    async def _publish(self, run: _Open, view: View) -> Stop | None:
        if view.progress.phase != "reporting":
            raise events.Illegal(f"the run is in its {view.progress.phase} phase")
        decisions = await self._storing(self._rows.decisions, run.admission.repo_folder)
        try:
            with fence.under(run.epoch):
                return await self._offload(
                    writing.publish, self._files, run.admission, run.status.output_dir, view, decisions
                )
        except StoreError as error:
            self._note(run, error)
            raise

    async def _sweep(self, limits: messages.Sweep) -> None:
        names = await self._offload(self._files.unclaimed)
        statuses = await self._storing(retention.known, self._rows, names)
        await self._offload(retention.sweep, self._files, names, statuses, limits)
        await self._storing(self._rows.prune, limits.transcripts_before)


@contextmanager
def _failing_alone(reply: Reply[Any]) -> Iterator[None]:
    """The rules are pure, so nothing is half done, and one audit's bug must not stop the others."""
    try:
        yield
    except Refused as refusal:
        reply.fail(refusal)
    except Exception as error:
        log.exception("the keeper could not handle a request")
        reply.fail(Crashed(f"{type(error).__name__}: {error}"))


@contextmanager
def open_keeper(
    home: Home, lock: ProcessLock, render: Callable[[Run], Mapping[str, bytes]], quotas: Quotas, host: Host
) -> Iterator[Keeper]:
    """Raises `StoreError` if the store cannot be used, before anything in it is changed."""
    with open_writers(home, lock, render) as (rows, files), open_queue(home, lock.name) as queue:
        lease = Lease(queue, host, Threads(1), is_daemon=lock.name == DAEMON) if queue else None
        yield Keeper(
            rows, files, process=lock.name, quotas=quotas, storing=Threads(1), offload=Threads(2), now=now, lease=lease
        )
