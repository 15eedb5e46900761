"""The runtime as one caller may use it. The routes of the socket and a one-off command both call this."""

from collections.abc import AsyncGenerator
from contextlib import suppress

import anyio
from msgspec.structs import replace

from actors import Crashed, TimedOut
from vulnhunt import __version__
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.fleet import CANCELLED, Cancel
from vulnhunt.audit.messages import DrainHost, Elsewhere, Follow
from vulnhunt.audit.offloading import now
from vulnhunt.errors import InputError
from vulnhunt.formats.run import RunStatus
from vulnhunt.service.access import Caller, Rules
from vulnhunt.service.deciding import Deciding
from vulnhunt.service.hosts import health_of
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import Ceiling, DiskFull, Forbidden, Health, NotFound, ServiceError, no_run
from vulnhunt.service.runtime import Runtime
from vulnhunt.service.submit import Submission, explained, shortage
from vulnhunt.store import locks
from vulnhunt.store.hosts import ceiling_of, strictest
from vulnhunt.store.interface import Passing, StoreError
from vulnhunt.store.rows import HELD, News, Selection, Status

_POLL_S = 0.25
_SHARED_POLL_S = 1.0  # most runs are other hosts', and each look costs the database
_CANCEL_S = 30.0
_FOLLOW_S = 60.0


class LocalService(Deciding):
    """With no `client`, the caller is this process's own user, whom only the file system limits."""

    def __init__(self, runtime: Runtime, client: tuple[Rules, Caller] | None = None) -> None:
        super().__init__(runtime, client)
        self._statuses = runtime.statuses
        self._keeper = runtime.actors.keeper
        self._is_shared = runtime.stored.home.server is not None
        self._only_of = self.user if client and not client[1].operator else None

    async def submit(self, *orders: Order) -> tuple[Status, ...]:
        if self._client:
            await anyio.to_thread.run_sync(self._client[0].check, orders, self._client[1])
        with explained():
            statuses = await Submission(self._runtime, self.user, self._reader).submit(orders)
        return tuple(replace(each, waiting=HELD) if each.held else each for each in statuses)

    async def status(self, run_id: str) -> Status:
        status = self._if_allowed(self._statuses.get(run_id) or await self._runtime.stored.stored_status(run_id))
        if status.ended_at and status.confirmed + status.leads:
            with suppress(StoreError):  # then the counts are as the run ended
                await self._catch_up(lambda run: run.run_id == run_id)
                (status,) = await self._runtime.stored.recounted((status,))
        return status

    def recent(self, run_id: str) -> Status | None:
        """A run of this process, if that takes no waiting. It is for the socket's thread."""
        if (status := self._statuses.get(run_id)) is None:
            return None
        status = self._if_allowed(status)
        has_results = status.ended_at and status.confirmed + status.leads
        return self._runtime.stored.recounted_at_once(status) if has_results else status

    def _if_allowed(self, status: Status) -> Status:
        if self._only_of not in (None, status.user):
            raise no_run(status.run_id)
        return self._as_it_stands(status)

    async def runs(
        self, *, run_status: RunStatus | None = None, before: str | None = None, limit: int = 100
    ) -> tuple[Status, ...]:
        stored = self._runtime.stored
        found = await stored.find(Selection(user=self._only_of, run_status=run_status, before=before, limit=limit))
        if any(each.run_status == "in_progress" and not self._statuses.get(each.run_id) for each in found):
            found = await stored.explained(found)
        return await stored.recounted(tuple(map(self._as_it_stands, found)))

    def _as_it_stands(self, status: Status) -> Status:
        own = self._statuses.get(status.run_id)
        if status.run_status != "in_progress" or own is None:
            return status
        for model in self._runtime.models if own.run_status == "in_progress" and not own.waiting else ():
            if model.paused and model.model in (status.model, status.verifier_model):
                return replace(own, waiting=f"{model.model} is paused, {model.paused}")
        return replace(status, waiting=own.waiting) if own.waiting else status

    async def follow(self, run_id: str, after: int = 0) -> AsyncGenerator[News]:
        await self.status(run_id)
        is_daemon = self._runtime.is_daemon
        while True:
            if not is_daemon and (why := self._statuses.full() or self._statuses.stuck(run_id)):
                raise (DiskFull if self._statuses.full() else ServiceError)(
                    f"{why} The audit has stopped, with no result. Once that is mended, "
                    f"`vulnhunt status {run_id}` ends it as incomplete, with a report of what was stored."
                )
            try:
                news = await self._keeper.ask(Follow(run_id, after), timeout_s=_FOLLOW_S if is_daemon else 1.0)
            except TimedOut:
                continue
            except (Elsewhere, Crashed, Passing):
                await anyio.sleep(_SHARED_POLL_S if is_daemon and self._is_shared else _POLL_S)
                continue
            if not news:
                return
            for each in news:
                if each.seq > after:
                    after = each.seq
                    yield each

    async def cancel(self, run_id: str) -> Status:
        if (status := await self.status(run_id)).run_status != "in_progress":
            return status
        if full := self._statuses.full():
            raise DiskFull(f"The cancellation cannot be stored. {full}")
        with explained(), anyio.move_on_after(_CANCEL_S):
            if self._is_shared or self._statuses.get(run_id):
                await self._runtime.fleet.ask(Cancel(run_id), timeout_s=ANSWER_S)
            else:
                await self._cancel_elsewhere(run_id)
            return await self.status(run_id)
        raise ServiceError(f"The cancellation of {run_id} was not stored within {_CANCEL_S:g} s. Try again.")

    async def _cancel_elsewhere(self, run_id: str) -> None:
        """A run has one keeper. A live process is left a note, and for one that is gone we stand in."""
        stored = self._runtime.stored
        while process := (await stored.unfinished()).get(run_id):
            if await anyio.to_thread.run_sync(locks.alive, stored.home, [process]):
                await anyio.to_thread.run_sync(locks.ask_to_cancel, stored.home, process, run_id)
                await anyio.sleep(_POLL_S)
            else:
                await self._runtime.upkeep.end_for(process, run_id, CANCELLED)

    async def files(self, run_id: str) -> tuple[str, ...]:
        await self.status(run_id)
        return await self._runtime.stored.files(run_id)

    async def read(self, run_id: str, path: str) -> AsyncGenerator[bytes]:
        await self.status(run_id)
        async for chunk in self._runtime.stored.read(run_id, path):
            yield chunk

    async def health(self) -> Health:
        """It waits for nothing, and any thread may ask."""
        runtime, counts = self._runtime, self._statuses.counts()
        away, full = self._statuses.out_of_touch(), shortage(runtime)
        hosts = self._statuses.hosts()
        ceiling = strictest((runtime.quotas.daily_microusd, ceiling_of(hosts)))
        return Health(
            version=__version__,
            state="stopping" if runtime.stopping else "no_database" if away else "disk_full" if full else "ok",
            detail=away or full,
            running=counts["running"],
            queued=counts["queued"],
            held=counts["held"],
            ceiling=Ceiling(
                day=now()[:10],
                limit_usd=ceiling and ceiling / 1e6,
                spent_usd=runtime.money.spent / 1e6,
                set_aside_usd=runtime.money.set_aside / 1e6,
            ),
            models=runtime.models,
            hosts=tuple(map(health_of, hosts)),
        )

    async def drain(self, host: str, *, undo: bool = False) -> None:
        if self._only_of is not None:
            raise Forbidden("Only an operator may drain a host.")
        if not self._is_shared:
            raise InputError("Draining is for daemons that share a PostgreSQL. This one has its own SQLite file.")
        with explained():
            if not await self._keeper.ask(DrainHost(host, not undo), timeout_s=ANSWER_S):
                names = [each.name for each in self._statuses.hosts()]
                raise NotFound(f"There is no host {host[:200]!r}. The hosts are: {', '.join(names) or 'none'}.")
