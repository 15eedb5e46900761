"""The supervisor of conductors. Whatever happens to one, its run is brought to one of the two endings.

A run first waits until the daily ceiling has room for its cap, and then for a place in its models' window, which
users get in turn.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import anyio

from actors import ActorError, GaveUp, Inbox, Letter, Message, Policy, Refused, Request, supervise
from actors.turns import Turns
from vulnhunt.audit.bank import Close
from vulnhunt.audit.conductor import Conductor, Stage
from vulnhunt.audit.messages import PATIENCE_S, Apply, Publish, Read, ReadAdmission, SetAside, Unaffordable
from vulnhunt.audit.quotas import LARGE_LINES, Quotas
from vulnhunt.audit.status_cache import StatusCache
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.endings import GAPS
from vulnhunt.store.interface import Full, Unwritable
from vulnhunt.store.rows import Admission, Find, Status

R = TypeVar("R")

CANCELLED = Stop("cancelled", GAPS["cancelled"])
_RUNS_MAX = 1_000_000
_CONDUCTING = Policy(restart="transient", restarts_max=12, window_s=3600, backoff_s=0.02, backoff_max_s=1)
_ASKS_MAX = 5
_HELD_PAUSE_S = 30.0  # for midnight, and for runs that end in other processes
_ROOM_PAUSE_S = 2.0
_STUCK_PAUSE_S = 60.0

log = logging.getLogger(__name__)
current_run = ContextVar("current_run", default="")  # for the log, in lines of code that knows nothing of runs


class Begin(Message, frozen=True):
    """The keeper has accepted this run."""

    run_id: str


class Cancel(Request[None], frozen=True):
    """Once answered, the run can only end as cancelled, also after a restart. Too late, it changes nothing."""

    run_id: str


class End(Request[None], frozen=True):
    """End the run of a process that is gone, and write its report. The asker keeps all others from doing the same."""

    run_id: str
    stop: Stop


FleetMessage: TypeAlias = Begin | Cancel | End


@dataclass
class _Life:
    """What one life of the fleet remembers."""

    running: dict[str, anyio.CancelScope] = field(default_factory=dict)
    windows: dict[Hashable, Turns] = field(default_factory=dict)
    held: dict[str, anyio.Event] = field(default_factory=dict)
    stirred: anyio.Event = field(default_factory=anyio.Event)  # something may have changed for those held


class Fleet:
    """Conducts the runs of one `process`."""

    def __init__(
        self,
        stage: Stage,
        board: StatusCache,
        *,
        process: str,
        quotas: Quotas,
        now: Callable[[], str],
        wait_for_room: bool,
    ) -> None:
        self._stage = stage
        self._board = board
        self._process = process
        self._quotas = quotas
        self._now = now
        self._wait_for_room = wait_for_room

    async def __call__(self, inbox: Inbox[FleetMessage]) -> None:
        life = _Life()

        def begin(run_id: str) -> None:
            if run_id not in life.running:
                life.running[run_id] = anyio.CancelScope()
                inbox.children.start_soon(self._run, life, run_id)

        unfinished = Find(process=self._process, run_status="in_progress", limit=_RUNS_MAX)
        for status in reversed(await self._ask(unfinished)):
            begin(status.run_id)
        inbox.children.start_soon(self._admit_held, life)
        async for letter in inbox:
            match message := letter.message:
                case Begin():
                    begin(message.run_id)
                case Cancel():
                    # Not tied to the asker: a cancellation that is stored must also stop the agents.
                    inbox.children.start_soon(self._cancel, life, letter, message.run_id)
                case End():
                    inbox.start(letter, self._end_abandoned, message)

    async def _ask(self, request: Request[R]) -> R:
        """Of the keeper, for what can be asked twice."""
        for _ in range(_ASKS_MAX - 1):
            try:
                return await self._stage.keeper.ask(request, timeout_s=PATIENCE_S)
            except (ActorError, Unwritable):
                await anyio.sleep(_CONDUCTING.backoff_s)
        return await self._stage.keeper.ask(request, timeout_s=PATIENCE_S)

    async def _cancel(self, life: _Life, letter: Letter[FleetMessage], run_id: str) -> None:
        try:
            await self._ask(Apply(run_id, events.Ending(self._now(), CANCELLED)))
        except ActorError as error:
            letter.fail(Refused(f"The cancellation may not have been stored: {error}"))
        except Refused as refusal:
            letter.fail(refusal)
        else:
            if run_id in life.running:
                life.running[run_id].cancel()
            letter.answer()

    async def _end_abandoned(self, end: End) -> None:
        try:
            await self._finish(end.run_id, end.stop)
        except (ActorError, OSError) as error:
            raise Refused(str(error)) from error

    async def _run(self, life: _Life, run_id: str) -> None:
        current_run.set(run_id)
        stop = None
        with life.running[run_id]:
            try:
                async with self._admitted(life, run_id):
                    await self._supervise(f"the conductor of {run_id}", lambda: self._conduct(run_id))
            except Unaffordable as refusal:
                stop = Stop("cost_ceiling_reached", str(refusal))
            except (GaveUp, ActorError, Refused) as error:
                stop = Stop("internal_error", str(error)[:1000])
        while True:
            try:
                await self._supervise(f"the ending of {run_id}", lambda: self._finish_when_room(run_id, stop))
                self._board.stuck.pop(run_id, None)
                break
            except GaveUp as error:
                log.error("the run cannot be ended yet: %s", error, extra={"run_id": run_id})
                self._board.stuck[run_id] = str(error.__cause__ or error)
            if not self._wait_for_room:
                break
            await anyio.sleep(_STUCK_PAUSE_S)
        del life.running[run_id]
        life.stirred.set()

    async def _supervise(self, name: str, work: Callable[[], Awaitable[None]]) -> None:
        def count() -> None:
            self._board.restarts += 1

        await supervise(name, work, _CONDUCTING, count)

    @asynccontextmanager
    async def _admitted(self, life: _Life, run_id: str) -> AsyncIterator[None]:
        (status,) = await self._ask(Find(run_id=run_id))
        async with AsyncExitStack() as places:
            if status.phase not in ("reporting", "ended"):
                windows = self._windows(life, status, await self._ask(ReadAdmission(run_id)))
                if status.held:
                    await self._wait_for_money(life, run_id)
                for window in windows:
                    # After a restart, those that had begun go on first.
                    await places.enter_async_context(window.turn(status.user, status.phase != "accepted"))
            self._board.conducting.add(run_id)
            places.callback(self._board.conducting.discard, run_id)
            yield

    def _windows(self, life: _Life, status: Status, admission: Admission) -> list[Turns]:
        if status.held:
            self._quotas.check_cap(admission.cap_microusd)  # the ceiling may have been lowered since
        sizes = {"large": self._quotas.large_audits_at_once} if admission.lines > LARGE_LINES else {}
        sizes["any"] = self._quotas.window(admission)
        models = (admission.model, admission.verifier_model)
        return [life.windows.setdefault((kind, models), Turns(size)) for kind, size in sizes.items()]

    async def _wait_for_money(self, life: _Life, run_id: str) -> None:
        life.held[run_id] = anyio.Event()
        life.stirred.set()
        try:
            await life.held[run_id].wait()
        finally:
            del life.held[run_id]

    async def _admit_held(self, life: _Life) -> None:
        while True:
            with anyio.move_on_after(_HELD_PAUSE_S if life.held else None):
                await life.stirred.wait()
            life.stirred = anyio.Event()
            if waiting := dict(life.held):
                try:
                    still_held = await self._ask(SetAside())
                except (ActorError, Unwritable):
                    continue
                for run_id, admitted in waiting.items():
                    if run_id not in still_held:
                        admitted.set()

    async def _conduct(self, run_id: str) -> None:
        admission = await self._stage.keeper.ask(ReadAdmission(run_id), timeout_s=PATIENCE_S)
        await Conductor(self._stage, admission).conduct()

    async def _finish_when_room(self, run_id: str, stop: Stop | None) -> None:
        while True:
            try:
                return await self._finish(run_id, stop)
            except Full as error:
                self._board.stuck[run_id] = str(error)
                if not self._wait_for_room:
                    raise
            # Each try renders the reports again, so the more runs wait, the less often each of them tries.
            await anyio.sleep(_ROOM_PAUSE_S * (1 + len(self._board.stuck) / 10))

    async def _finish(self, run_id: str, stop: Stop | None) -> None:
        """Phases 4 and 6: the files are written from the stored state, and only then has the run ended."""
        keeper = self._stage.keeper
        if stop is not None:
            await keeper.ask(Apply(run_id, events.Ending(self._now(), stop)), timeout_s=PATIENCE_S)
        if (await keeper.ask(Read(run_id), timeout_s=PATIENCE_S)).progress.phase == "reporting":
            unwritten = await keeper.ask(Publish(run_id), timeout_s=PATIENCE_S)
            await keeper.ask(Apply(run_id, events.Published(unwritten)), timeout_s=PATIENCE_S)
        await self._stage.bank.tell(Close(run_id))
        (status,) = await keeper.ask(Find(run_id=run_id), timeout_s=PATIENCE_S)
        log.info("run ended: %s", status.incomplete_reason or status.run_status, extra={"run_id": run_id})
        if not needs_snapshot(status):
            await self._stage.offload(self._stage.folders.discard_snapshot, run_id)


def needs_snapshot(status: Status) -> bool:
    """With no finding to replay, a run that failed or was cancelled has no use for its copy of the source."""
    return not status.incomplete_reason or bool(status.confirmed)
