"""The keeper's standing among the hosts of a shared database: which runs are its own, and whether it may spend.

It has a connection and a thread apart from the keeper's, so that a slow commit cannot cost a host its runs. Only the
fence in each commit keeps the store right. The times here only keep two hosts from paying for the same work.
"""

import logging
import math

import anyio
from msgspec.structs import replace

from vulnhunt.audit.messages import Look, Outlook
from vulnhunt.audit.offloading import Offload
from vulnhunt.models.interface import Permit
from vulnhunt.store.hosts import Beat, Claim, Host, HostState, Queue, Waiting, ceiling_of, strictest
from vulnhunt.store.interface import Fenced, StoreError

_BEAT_S = 1.0
_BEATS_MIN = 6  # in a lease
_REST_S = 0.05  # between beats, however often they are hurried
_TRUSTED = 2 / 3  # of a lease, so that a host has stopped spending before another may take its runs
# A request is let go up to this long after its slot, and may take as long again to reach the server. Over a minute,
# slots are that much further apart.
_LATE_S = 1.0

log = logging.getLogger(__name__)


class Lease:
    def __init__(self, queue: Queue, host: Host, calling: Offload, *, is_daemon: bool) -> None:
        self.host = host
        self.is_daemon = is_daemon
        self.claims: dict[str, Claim] = {}
        self.gone: list[str] = []  # adopted and let go, until the keeper has forgotten them
        self.last = Beat()
        self.beats = 0
        self.trouble = ""  # why the last beat failed
        self._adopted: dict[str, int] = {}  # epochs
        self._stopping: set[str] = set()  # let go, though their agents may not have heard yet
        self._booked: dict[str, anyio.Semaphore] = {}
        self._queue = queue
        self._calling = calling
        self._beat_s = min(_BEAT_S, host.lease_s / _BEATS_MIN)
        self._trusted_until = -math.inf
        self._sound_since = math.inf
        self._back_offs: dict[str, float] = {}  # until when
        self._claiming = anyio.Lock()  # or a beat would give up the job that is just being taken
        self._hurried = anyio.Event()
        self._beaten = anyio.Event()

    @property
    def ceiling(self) -> int | None:
        return strictest((self.host.daily_microusd, ceiling_of(self.last.hosts)))

    def hurry(self) -> None:
        self._hurried.set()

    async def join(self) -> None:
        """A run of a process that has no lease would be taken for abandoned."""
        await self.renew()
        while not self.beats:
            await anyio.sleep(self._beat_s)
            await self.renew()

    async def watch(self) -> None:
        """A server that hangs gives no error."""
        while True:
            await anyio.sleep(self._beat_s)
            if anyio.current_time() > self._trusted_until and not self.trouble:
                self.trouble = "The database does not answer."
                log.warning("the lease is not renewed: %s", self.trouble)

    async def keep(self) -> None:
        while True:
            await anyio.sleep(_REST_S)
            with anyio.move_on_after(self._beat_s - _REST_S):
                await self._hurried.wait()
            self._hurried = anyio.Event()
            await self.renew()

    async def renew(self) -> None:
        try:
            await self._beat()
        except StoreError as error:
            if not self.trouble:
                log.warning("the lease is not renewed: %s", error)
            self.trouble, self._sound_since = str(error), math.inf
        else:
            if self.trouble:
                log.info("the lease is renewed again")
            self.trouble = ""

    async def _beat(self) -> None:
        async with self._claiming:
            sent, epochs = anyio.current_time(), {run_id: each.epoch for run_id, each in self.claims.items()}
            state = "drained" if self.last.drained and not epochs else self.host.state
            beat = await self._calling(self._queue.beat, replace(self.host, state=state, running=len(epochs)), epochs)
        now = anyio.current_time()
        if now > self._trusted_until or now < self._sound_since:
            self._sound_since = now
        for run_id, epoch in beat.lost.items():
            if self._adopted.get(run_id) == epoch:
                log.warning("the run is no longer this host's", extra={"run_id": run_id})
            self.let_go(run_id, epoch)
        self.beats += 1
        self.last, self._trusted_until = beat, sent + self.host.lease_s * _TRUSTED
        self._back_offs = {model: until for model, until in self._back_offs.items() if until > now}
        for model, wait_s in beat.back_offs.items():
            self._back_offs[model] = max(self._back_offs.get(model, now), sent + wait_s)
        self._beaten.set()
        self._beaten = anyio.Event()
        # Whoever has itself been out of touch cannot tell a dead host from a database that was away.
        lease_s = max(self.host.lease_s, beat.lease_s)
        if overdue := min(beat.silent_s, now - self._sound_since) > lease_s:
            log.warning("a host has been silent for %.0f s, so its runs go back to the queue", beat.silent_s)
            await self._calling(self._queue.expel, lease_s)
        if overdue or beat.more:
            self.hurry()

    def accepted(self, run_id: str) -> None:
        """A daemon's run goes through the queue. A one-off audit keeps its own."""
        if self.is_daemon:
            self.hurry()
        else:
            self.claims.setdefault(run_id, Claim(run_id, 0))

    def epoch_of(self, run_id: str) -> int:
        if run_id not in self._adopted:
            raise Fenced(f"Run {run_id} is not this host's.")
        return self._adopted[run_id]

    def owns(self, run_id: str) -> bool:
        return run_id in self._adopted

    def adopt(self, claim: Claim) -> None:
        if self.claims.get(claim.run_id) != claim:
            raise Fenced(f"Run {claim.run_id} is no longer this host's.")
        self._adopted[claim.run_id] = claim.epoch
        self._stopping.discard(claim.run_id)

    def let_go(self, run_id: str, epoch: int | None) -> None:
        """The run has ended, or is no longer ours. The next beat removes its job, if that is still there."""
        if run_id in self.claims and self.claims[run_id].epoch == epoch:
            del self.claims[run_id]
        if run_id in self._adopted and self._adopted[run_id] == epoch:
            del self._adopted[run_id]
            self._stopping.add(run_id)
            self.gone.append(run_id)

    def look(self, look: Look) -> Outlook:
        state: HostState = "refraining" if look.refraining else "active"
        host = replace(self.host, state=state, detail=look.refraining, lacks=look.lacks, paused=look.paused)
        if host != self.host:
            self.host = host
            self.hurry()
        self._stopping &= look.conducting
        return Outlook(
            claims=tuple(self.claims.values()),
            beat=self.beats,
            waiting=self._open_queues(),
            held=self.last.held if self.is_daemon else 0,
            takers=tuple(each for each in self.last.hosts if each.state == "active"),
        )

    def _open_queues(self) -> tuple[Waiting, ...]:
        """A host that takes no more work still ends the runs that are cancelled."""
        takes = self.is_daemon and self.host.state == "active" and not self.last.drained
        in_touch = anyio.current_time() <= self._trusted_until and not self.trouble
        return tuple(each for each in self.last.waiting if in_touch and (takes or each.needs.ending))

    async def take(self, queue: str) -> Claim | None:
        async with self._claiming:
            if all(each.queue != queue for each in self._open_queues()):
                return None
            if claim := await self._calling(self._queue.take, queue):
                self.let_go(claim.run_id, self._adopted.get(claim.run_id))
                self.claims[claim.run_id] = claim
        return claim

    async def recall(self, run_id: str) -> bool:
        if self.owns(run_id):
            return False
        await self._calling(self._queue.recall, run_id, "cancelled")
        self.hurry()
        return True

    async def drain(self, name: str, drained: bool) -> bool:
        known = await self._calling(self._queue.drain, name, drained)
        await self.renew()
        return known

    async def back_off(self, model: str, wait_s: float) -> None:
        await self._calling(self._queue.back_off, model, wait_s)

    async def permit(self, wanted: Permit) -> float:
        slot_until = -math.inf if wanted.spacing_s else math.inf
        while True:
            now = anyio.current_time()
            if now > self._trusted_until or wanted.group in self._stopping:
                await self._beaten.wait()
            elif (wait_s := self._back_offs.get(wanted.model, now) - now) > 0:
                return wait_s
            elif now <= slot_until:
                return 0
            else:
                slot_until = await self._wait_for_slot(wanted)

    async def _wait_for_slot(self, wanted: Permit) -> float:
        """Gives until when the slot can be used. A host books only a second's worth, so that hosts take turns."""
        booked = anyio.Semaphore(math.ceil(1 / wanted.spacing_s))
        async with self._booked.setdefault(wanted.model, booked):
            asked, spacing_s = anyio.current_time(), wanted.spacing_s * (1 + 2 * _LATE_S / 60)
            try:
                wait_s = await self._calling(self._queue.slot, wanted.model, spacing_s)
            except StoreError:
                await self._beaten.wait()
                return -math.inf
            await anyio.sleep(wait_s)
        return asked + wait_s + _LATE_S
