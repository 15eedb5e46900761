"""The supervisor of conductors. Whatever happens to one, its run is brought to one of the two endings.

A run first waits until the daily ceiling has room for its cap, and then for a place in its models' window, which
users get in turn. On a shared database it waits in the queue of all hosts, and comes here once it can start.
"""

import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Hashable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import TypeAlias, assert_never

import anyio

from actors import ActorError, Inbox, Message, Policy, Refused, Request, supervise
from actors.mailbox import Reply
from actors.turns import Turns
from vulnhunt.audit.asking import ANSWER_S, insist, pause_s
from vulnhunt.audit.bank import Post
from vulnhunt.audit.conductor import Conductor, Wiring
from vulnhunt.audit.context import models_of
from vulnhunt.audit.messages import Adopt, Conducted, Publish, Read, ReadAdmission, Recall, Unfinished
from vulnhunt.audit.postings import SetAside
from vulnhunt.audit.quotas import Quotas, Unaffordable
from vulnhunt.audit.taking import Taker
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.endings import GAPS
from vulnhunt.models.specs import is_known
from vulnhunt.source.integrity import Damaged
from vulnhunt.store.hosts import LARGE_LINES, Claim, Verdict
from vulnhunt.store.interface import Fenced, Passing, StoreError, Unreachable
from vulnhunt.store.rows import Admission

CANCELLED = Stop("cancelled", GAPS["cancelled"])
KILLED = Stop(
    "internal_error",
    "The process that ran this audit was killed, or could not write its results. A later one ended it.",
)
_STOPS: dict[Verdict | None, Stop | None] = {
    None: None,
    "cancelled": CANCELLED,
    "killed": KILLED,
    "unaffordable": Stop("cost_ceiling_reached", "The daily ceiling was lowered below this audit's cap."),
}
_CONDUCTING = Policy(restart="transient", restarts_max=12, window_s=3600, backoff_s=0.02, backoff_max_s=1)
_REPEATS = 4
_STILL_OURS_S = 5.0
_HELD_PAUSE_S = 30.0  # for midnight, and for runs that end in other processes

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


class ReadRestarts(Request[int], frozen=True):
    """How often conductors have been restarted."""


class Refrain(Message, frozen=True):
    """Take no more runs from a shared queue, for this reason. With none, take them; until then it takes none."""

    why: str


FleetMessage: TypeAlias = Begin | Cancel | End | ReadRestarts | Refrain


@dataclass
class _Life:
    """What one life of the fleet remembers."""

    running: dict[str, anyio.CancelScope] = field(default_factory=dict)
    windows: dict[Hashable, Turns] = field(default_factory=dict)
    held: dict[str, anyio.Event] = field(default_factory=dict)
    stirred: anyio.Event = field(default_factory=anyio.Event)  # something may have changed for those held
    taker: Taker | None = None


class Fleet:
    """On a shared database, `bring` gets a run's snapshot onto this host."""

    def __init__(self, wiring: Wiring, quotas: Quotas, bring: Callable[[str], Awaitable[object]] | None) -> None:
        self._bring = bring
        self._refraining = "it is starting"
        self._wiring = wiring
        self._keeper = wiring.keeper
        self._bank = wiring.bank
        self._quotas = quotas
        self._restarts = 0

    async def __call__(self, inbox: Inbox[FleetMessage]) -> None:
        life = _Life()

        def begin(run_id: str) -> None:
            if life.taker:
                life.taker.stir()
            elif run_id not in life.running:
                life.running[run_id] = anyio.CancelScope()
                inbox.children.start_soon(self._run, life, run_id)

        if self._bring:
            life.taker = Taker(self._wiring, self._quotas, partial(self._run_taken, life), lambda: life.stirred.set())
            inbox.children.start_soon(life.taker.keep_taking, lambda: self._refraining)
        else:
            for status in await insist(self._keeper, Unfinished(), repeats=_REPEATS):
                begin(status.run_id)
        inbox.children.start_soon(self._admit_held, life)
        async for letter in inbox:
            match message := letter.message:
                case Begin():
                    begin(message.run_id)
                case Cancel():
                    # Not tied to the asker: a cancellation that is stored must also stop the agents.
                    inbox.children.start_soon(self._cancel, life, letter.reply(message), message.run_id)
                case End():
                    inbox.start(letter.reply(message), self._end_abandoned, message)
                case ReadRestarts():
                    letter.reply(message).answer(self._restarts)
                case Refrain():
                    self._refraining = message.why
                case _:
                    assert_never(message)

    def _ending(self, run_id: str, stop: Stop) -> Post:
        return Post(run_id, events.Ending(self._wiring.now(), stop))

    async def _cancel(self, life: _Life, reply: Reply[None], run_id: str) -> None:
        try:
            while life.taker is None or not await insist(self._keeper, Recall(run_id), repeats=_REPEATS):
                with anyio.move_on_after(_STILL_OURS_S if life.taker else None):  # it may be lost meanwhile
                    await insist(self._bank, self._ending(run_id, CANCELLED), repeats=_REPEATS)
                    break
        except (ActorError, Refused) as error:
            reply.fail(Refused(f"The cancellation may not have been stored: {error}"))
        else:
            if run_id in life.running:
                life.running[run_id].cancel()
            reply.answer(None)

    async def _end_abandoned(self, end: End) -> None:
        try:
            await self._finish(end.run_id, end.stop)
        except ActorError as error:
            raise Refused(str(error)) from error

    async def _run_taken(self, life: _Life, claim: Claim) -> None:
        assert self._bring
        for step in (partial(self._keeper.ask, Adopt(claim), timeout_s=ANSWER_S), partial(self._bring, claim.run_id)):
            for failures in count(1):
                try:
                    await step()
                    break
                except (Passing, ActorError):
                    await anyio.sleep(pause_s(failures))
                except (Damaged, StoreError):  # whatever reads it next ends the run, and says why
                    break
        life.running[claim.run_id] = anyio.CancelScope()
        await self._run(life, claim.run_id, _STOPS[claim.needs.ending], is_foreign=claim.epoch > 0)

    async def _run(self, life: _Life, run_id: str, stop: Stop | None = None, *, is_foreign: bool = False) -> None:
        current_run.set(run_id)
        try:
            with life.running[run_id]:
                stop = stop or await self._conducted(life, run_id, is_foreign)
            await self._see_ended(run_id, stop)
        finally:
            del life.running[run_id]
            life.stirred.set()

    async def _conducted(self, life: _Life, run_id: str, is_foreign: bool) -> Stop | None:
        """Why it stopped, unless the stored state says."""
        try:
            async with self._admitted(life, run_id):
                name = f"the conductor of {run_id}"
                await supervise(name, lambda: self._conduct(run_id, is_foreign), _CONDUCTING, self._count_restart)
        except Unaffordable as refusal:
            return Stop("cost_ceiling_reached", str(refusal))
        except Exception as error:
            return Stop("internal_error", str(error)[:1000])
        return None

    async def _see_ended(self, run_id: str, stop: Stop | None) -> None:
        for failures in count(1):
            try:
                await self._finish(run_id, stop)
                break
            except (Fenced, Unreachable):
                pass
            except (ActorError, Refused) as error:
                if failures == _REPEATS:
                    log.error("the run cannot be ended yet: %s", error)
                with suppress(ActorError):
                    stuck = str(error) if failures >= _REPEATS else ""
                    await self._keeper.ask(Conducted(run_id, stuck), timeout_s=ANSWER_S)
            await anyio.sleep(pause_s(failures))

    def _count_restart(self) -> None:
        self._restarts += 1

    @asynccontextmanager
    async def _admitted(self, life: _Life, run_id: str) -> AsyncIterator[None]:
        admission, status = await insist(self._keeper, ReadAdmission(run_id), repeats=_REPEATS)
        async with AsyncExitStack() as places:
            if status.phase not in ("reporting", "ended"):
                windows, cap = self._windows(life, admission), admission.cap_microusd
                del admission  # thousands may wait here, each with the history of its repository
                if status.held:
                    self._quotas.check_cap(cap)  # the ceiling may have been lowered since
                    await self._wait_for_money(life, run_id)
                for window in windows:
                    # After a restart, those that had begun go on first.
                    await places.enter_async_context(window.turn(status.user, status.phase != "accepted"))
            await insist(self._keeper, Conducted(run_id), repeats=_REPEATS)
            yield

    def _windows(self, life: _Life, admission: Admission) -> list[Turns]:
        models = models_of(admission, self._wiring.models)
        sizes = {"large": self._quotas.large_audits_at_once} if admission.lines > LARGE_LINES else {}
        sizes["any"] = self._quotas.window(models)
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
            with anyio.move_on_after(_HELD_PAUSE_S if life.held or life.taker else None):
                await life.stirred.wait()
            life.stirred = anyio.Event()
            if (waiting := dict(life.held)) or (life.taker and life.taker.held):
                try:
                    still_held = await insist(self._bank, SetAside(), repeats=_REPEATS)
                except (ActorError, StoreError):
                    continue
                for run_id, admitted in waiting.items():
                    if run_id not in still_held:
                        admitted.set()

    async def _conduct(self, run_id: str, is_foreign: bool) -> None:
        admission, status = await insist(self._keeper, ReadAdmission(run_id))
        if is_foreign and status.phase in ("reporting", "ended"):
            return
        # Its job named models that this host knows, but whoever can write to the database could make its rows differ.
        configured = self._wiring.models
        if is_foreign and not all(is_known(each, configured) for each in models_of(admission, configured) if each):
            stop = Stop("model_unavailable", "Its stored model is not in the configuration of the host that took it.")
            await insist(self._bank, self._ending(run_id, stop))
            return
        await Conductor(self._wiring, admission).conduct()

    async def _finish(self, run_id: str, stop: Stop | None) -> None:
        """Phases 4 and 6: the files are written from the stored state, and only then has the run ended."""
        if stop is not None:
            await self._bank.ask(self._ending(run_id, stop), timeout_s=ANSWER_S)
        if (await self._keeper.ask(Read(run_id), timeout_s=ANSWER_S)).progress.phase == "reporting":
            unwritten = await self._keeper.ask(Publish(run_id), timeout_s=ANSWER_S)
            await self._bank.ask(Post(run_id, events.Published(unwritten)), timeout_s=ANSWER_S)
