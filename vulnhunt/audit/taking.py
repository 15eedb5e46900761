"""The fleet's part on a shared database: take the runs that this host has room and means for, and stop lost ones."""

import logging
import math
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

import anyio
from anyio.abc import TaskGroup
from msgspec import Raw
from packaging.version import Version

from actors import ActorError, Refused, TimedOut
from sandbox.interface import Prepare, SandboxError
from vulnhunt import __version__
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.conductor import Wiring
from vulnhunt.audit.messages import Look, Outlook, Take
from vulnhunt.audit.quotas import Quotas
from vulnhunt.models.interface import Lacks, Model, Probe, States
from vulnhunt.models.specs import describe, is_known, resumed
from vulnhunt.store.hosts import Claim, Host, Needs, Waiting

_LOOK_S = 0.25
_CHECKED_S = 10.0  # how long it is believed that this host has, or lacks, what a queue needs
_PROBE_S = 30.0
_OVERDUE_S = 2.5  # then the other hosts, which should have taken the run, are not waited for
_ENDINGS_AT_ONCE = 16

log = logging.getLogger(__name__)


@dataclass
class _Queue:
    """What this host knows of one."""

    share: int = 0  # how many it may take before the next beat
    served: int = 0
    oldest: int = 0
    oldest_since: float = 0.0
    lack: str = ""
    is_doubt: bool = False  # the lack is that the model failed a request
    all_lack: bool = False
    checked_until: float = -math.inf
    is_being_checked: bool = False

    def is_open(self) -> bool:
        """If the model works on no host, its runs are taken all the same, to wait or end as they would on one."""
        is_able = not self.lack or (self.is_doubt and self.all_lack)
        return self.share > 0 and is_able and anyio.current_time() <= self.checked_until


class Taker:
    """One life of it. `conduct` brings a run to its ending, and is cancelled if the run is lost."""

    def __init__(
        self, wiring: Wiring, quotas: Quotas, conduct: Callable[[Claim], Awaitable[None]], on_held: Callable[[], None]
    ) -> None:
        self.held = 0  # runs of all hosts
        self._wiring = wiring
        self._quotas = quotas
        self._conduct = conduct
        self._on_held = on_held
        self._owned: dict[str, tuple[Claim, anyio.CancelScope]] = {}
        self._queues: dict[str, _Queue] = {}
        self._paused: dict[str, str] = {}
        self._takings = count(1)
        self._beat = -1
        self._stirred = anyio.Event()

    def stir(self) -> None:
        self._stirred.set()

    async def keep_taking(self, refraining: Callable[[], str]) -> None:
        async with anyio.create_task_group() as tasks:
            while True:
                self._stirred = anyio.Event()
                lacks = {name: queue.lack for name, queue in self._queues.items() if queue.lack}
                look = Look(refraining(), lacks, self._paused, frozenset(self._owned))
                try:
                    # Well before the conductors' own requests would time out, and count against their runs.
                    outlook = await self._wiring.keeper.ask(look, timeout_s=ANSWER_S / 2)
                except TimedOut:
                    self._follow((), tasks)
                except (ActorError, Refused):
                    pass
                else:
                    self._follow(outlook.claims, tasks)
                    with suppress(ActorError, Refused):
                        if outlook.beat != self._beat:
                            self._note(outlook, tasks)
                            await self._note_pauses()
                        await self._take(outlook)
                with anyio.move_on_after(_LOOK_S):
                    await self._stirred.wait()

    def _follow(self, claims: Iterable[Claim], tasks: TaskGroup) -> None:
        """A run that was lost and taken again begins anew, once all of its old self has stopped."""
        current = {each.run_id: each for each in claims}
        for run_id, (claim, scope) in self._owned.items():
            if run_id not in current or current[run_id].epoch != claim.epoch:
                scope.cancel()
        for run_id, claim in current.items():
            if run_id not in self._owned:
                self._owned[run_id] = claim, anyio.CancelScope()
                tasks.start_soon(self._own, *self._owned[run_id])

    async def _own(self, claim: Claim, scope: anyio.CancelScope) -> None:
        with scope:
            await self._conduct(claim)
        del self._owned[claim.run_id]
        self.stir()

    def _note(self, outlook: Outlook, tasks: TaskGroup) -> None:
        more_held, self.held, self._beat = outlook.held > self.held, outlook.held, outlook.beat
        if more_held:
            self._on_held()
        now, known = anyio.current_time(), self._queues
        self._queues = {
            name: queue for name, queue in known.items() if queue.is_being_checked or now <= queue.checked_until
        }
        for each in outlook.waiting:
            queue = self._queues[each.queue] = known.get(each.queue) or _Queue()
            if queue.oldest != each.oldest:
                queue.oldest, queue.oldest_since = each.oldest, now
            queue.all_lack = all(each.queue in host.lacks for host in outlook.takers)
            is_overdue = each.needs.ending or now - queue.oldest_since >= _OVERDUE_S
            queue.share = each.count if is_overdue else self._share(each, outlook.takers)
            if now > queue.checked_until and not queue.is_being_checked:
                queue.is_being_checked = True
                tasks.start_soon(self._check, queue, each.needs)

    async def _note_pauses(self) -> None:
        states = await self._wiring.gateway.ask(States(), timeout_s=ANSWER_S)
        paused = {each.model: f"{each.model} is paused, {each.paused}" for each in states if each.paused}
        owned = {claim.queue: claim.needs for claim, _ in self._owned.values()} if paused else {}
        names = [(queue, describe(model)) for queue, needs in owned.items() for model in self._models(needs)]
        self._paused = {queue: paused[name] for queue, name in names if name in paused}

    def _share(self, waiting: Waiting, takers: Iterable[Host]) -> int:
        """What brings this host level with the others, so that runs spread over idle hosts."""
        loads = [each.running for each in takers if waiting.queue not in each.lacks] or [len(self._owned)]
        return min(waiting.count, math.ceil((sum(loads) + waiting.count) / len(loads)) - len(self._owned))

    async def _take(self, outlook: Outlook) -> None:
        """The queues take turns, but for those with runs that were begun."""
        owned = [claim.needs for claim, _ in self._owned.values()]
        waiting = [(each, queue) for each in outlook.waiting if (queue := self._queues.get(each.queue))]
        while able := [(each, queue) for each, queue in waiting if queue.is_open() and self._fits(each.needs, owned)]:
            chosen, queue = min(able, key=lambda pair: (not pair[0].urgent, pair[1].served))
            claim = await self._wiring.keeper.ask(Take(chosen.queue), timeout_s=ANSWER_S)
            queue.share, queue.served = queue.share - 1 if claim else 0, next(self._takings)
            if claim:
                owned.append(claim.needs)
                self.stir()

    def _fits(self, needs: Needs, owned: list[Needs]) -> bool:
        if needs.ending:
            return sum(bool(each.ending) for each in owned) < _ENDINGS_AT_ONCE
        alike = [each for each in owned if each.models == needs.models and not each.ending]
        if needs.large and sum(each.large for each in alike) >= self._quotas.large_audits_at_once:
            return False
        return len(alike) < self._quotas.window(self._models(needs))

    def _models(self, needs: Needs) -> list[Model | None]:
        return [resumed(Raw(each), self._wiring.models) for each in needs.models]

    async def _check(self, queue: _Queue, needs: Needs) -> None:
        with suppress(ActorError):
            try:
                lack = await self._lack(needs)
            except (ValueError, TypeError) as error:
                lack = f"what they need cannot be read: {error}"
            doubt = "" if lack else await self._doubt(needs)
            if (lack or doubt) not in ("", queue.lack):
                log.warning("some runs are left to other hosts: %s", lack or doubt)
            queue.lack, queue.is_doubt = lack or doubt, bool(doubt)
            queue.checked_until = anyio.current_time() + _CHECKED_S
            self.stir()
        queue.is_being_checked = False

    async def _doubt(self, needs: Needs) -> str:
        """A host with a bad key or no route to the model would fail runs faster than the others could take them."""
        for model in filter(None, dict.fromkeys(self._models(needs))):
            try:
                if failure := await self._wiring.gateway.ask(Probe(model), timeout_s=_PROBE_S):
                    return f"{describe(model)}: {failure.detail}"
            except TimedOut:
                return f"{describe(model)} does not answer"
        return ""

    async def _lack(self, needs: Needs) -> str:
        if needs.version and Version(needs.version) > Version(__version__):
            return f"it runs vulnhunt {__version__}, and {needs.version} accepted them"
        for model in filter(None, self._models(needs)):
            if not is_known(model, self._wiring.models):
                return f"{describe(model)} is not in its configuration, with the same address and key"
            if why := await self._wiring.gateway.ask(Lacks(model), timeout_s=ANSWER_S):
                return f"{describe(model)}: {why}"
        if needs.sandbox:
            prepare = Prepare(target=str(self._wiring.home.tree("none")), toolchain=needs.toolchain)
            try:
                await self._wiring.broker.ask(prepare, timeout_s=ANSWER_S)
            except SandboxError as error:
                return f"it has no sandbox for them: {error}"
        return ""
