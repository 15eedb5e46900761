"""Taking orders in: checked and copied first, all of them, and only then stored."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio

from actors import ActorError, Crashed, Refused
from sandbox.interface import Prepare, SandboxError
from vulnhunt.audit.fleet import Begin
from vulnhunt.audit.messages import PATIENCE_S, Accept, QueueFull, Unaffordable
from vulnhunt.errors import InputError
from vulnhunt.service.access import LOCAL_ADVICE
from vulnhunt.service.intake import new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import Busy, Conflict, DiskFull, ServiceError, Stopping
from vulnhunt.service.runtime import Runtime
from vulnhunt.source.access import Reader
from vulnhunt.store.interface import KeyReused, Unwritable
from vulnhunt.store.rows import Admission, Status

_AT_ONCE = 4
_ACCEPTS_AT_ONCE = 16
_SHIELD_S = 10.0

log = logging.getLogger(__name__)


@contextmanager
def explained() -> Iterator[None]:
    """The actors' refusals, as the errors that a caller knows."""
    try:
        yield
    except* Exception as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise _for_caller(error) from error.__cause__


def _for_caller(error: BaseException) -> BaseException:
    cause = error if isinstance(error, OSError) else error.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"The state folder's disk is full. {error}")
    kinds = {QueueFull: Busy, Unaffordable: InputError, KeyReused: Conflict, Unwritable: DiskFull}
    for kind, known in kinds.items():
        if isinstance(error, kind):
            return known(str(error))
    is_ours = isinstance(error, ActorError | Refused) and not isinstance(error, SandboxError)
    return ServiceError(str(error)) if is_ours else error


def shortage(runtime: Runtime) -> str:
    """Why the daemon admits nothing. It stops early, so that the audits that it has can still finish."""
    least = runtime.config.fleet.free_bytes_min
    if runtime.actors.board.full:
        return f"{runtime.actors.board.full} Running audits go on once there is room."
    if runtime.is_daemon and runtime.free_bytes < max(least, 1):
        return (
            f"The disk of {runtime.stored.home} has {runtime.free_bytes / 2**20:.0f} MiB free, and audits are "
            f"admitted only above {least / 2**20:.0f} MiB (`fleet.free_bytes_min`). Make room, and try again."
        )
    return ""


class Submission:
    def __init__(self, runtime: Runtime, user: str, reader: Reader | None) -> None:
        self._runtime = runtime
        self._stage = runtime.actors.stage
        self._user = user
        self._reader = reader
        self._claimed: set[str] = set()
        self._admissions: dict[int, Admission] = {}
        self._statuses: dict[int, Status] = {}
        self._error: Exception | None = None

    async def submit(self, orders: Sequence[Order]) -> tuple[Status, ...]:
        runtime = self._runtime
        fresh = {index: order for index, order in enumerate(orders) if not await self._known(index, order)}
        if fresh:
            await runtime.measure_disk()
            self._check_open()
            runtime.actors.quotas.check_queue(len(runtime.actors.board.live) + runtime.preparing, len(fresh))
            runtime.preparing += len(fresh)
            try:
                await self._prepare_all(list(fresh.items()))
                self._check_open()
            except BaseException:
                runtime.preparing -= len(fresh)
                with anyio.CancelScope(shield=True):
                    await self._tidy(self._claimed)
                raise
            # From here on the runs are the fleet's, whatever becomes of the caller.
            runtime.tasks.start_soon(self._accept_all, done := anyio.Event())
            with anyio.move_on_after(_SHIELD_S, shield=True):
                await done.wait()
            if not done.is_set():
                await done.wait()
        if self._error is not None and self._statuses:
            accepted = ", ".join(status.run_id for status in self._statuses.values())
            raise ServiceError(f"{self._error} These runs were accepted before that: {accepted}.")
        if self._error is not None:
            raise self._error
        return tuple(self._statuses[index] for index in range(len(orders)))

    def _check_open(self) -> None:
        if self._runtime.stopping:
            raise Stopping("The daemon is stopping, and takes no new audits.")
        if why := shortage(self._runtime):
            raise DiskFull(why)

    async def _known(self, index: int, order: Order) -> bool:
        """A retry is answered even if the queue has filled since, or the target has gone."""
        if (key := order.idempotency_key) is not None:
            query = self._runtime.stored.query
            if earlier := await query(lambda store: store.accepted_before(self._user, key, order.digest)):
                self._statuses[index] = earlier
        return index in self._statuses

    async def _prepare_all(self, orders: list[tuple[int, Order]]) -> None:
        waiting = iter(orders)

        async def take_turns() -> None:
            for index, order in waiting:
                self._admissions[index] = await self._prepare(order)

        async with anyio.create_task_group() as tasks:
            for _ in orders[:_AT_ONCE]:
                tasks.start_soon(take_turns)

    async def _prepare(self, order: Order) -> Admission:
        if order.needs_sandbox and order.no_sandbox:
            raise SandboxError("A severity counts confirmed findings, and with --no-sandbox there can be none.")
        run_id = new_run_id()
        folder = self._stage.folders.snapshot(run_id)
        self._claimed.add(run_id)
        await anyio.to_thread.run_sync(self._runtime.lock.claim, run_id)
        try:
            admission = await self._runtime.intake.admit(order, run_id, folder, self._user, self._reader)
        except InputError as error:
            if self._reader is not None and "that you can read" in str(error):
                advice = f"The daemon must be able to read it too. {LOCAL_ADVICE}"
                raise InputError(f"{error} {advice}") from None
            raise
        self._runtime.actors.quotas.check_cap(admission.cap_microusd)
        if order.needs_sandbox or (order.toolchain and not order.no_sandbox):
            prepare = Prepare(target=str(folder / "tree"), toolchain=order.toolchain)
            await self._stage.broker.ask(prepare, timeout_s=PATIENCE_S)
        return admission

    async def _accept_all(self, done: anyio.Event) -> None:
        """Several at a time, or each would wait for a commit of the whole fleet. The mailbox keeps their order."""
        places, run_ids = sorted(self._admissions), set(self._claimed)
        for first in range(0, len(places), _ACCEPTS_AT_ONCE):
            async with anyio.create_task_group() as tasks:
                for index in places[first : first + _ACCEPTS_AT_ONCE]:
                    tasks.start_soon(self._accept, index)
        for status in (self._statuses[index] for index in places if index in self._statuses):
            if status.run_id in run_ids:
                await self._runtime.actors.fleet.tell(Begin(status.run_id))
        await self._tidy(run_ids)
        done.set()

    async def _accept(self, index: int) -> None:
        admission = self._admissions.pop(index)
        try:
            if self._error is None:
                self._statuses[index] = await self._store(admission)
        except Exception as error:
            self._error = error
        self._runtime.preparing -= 1

    async def _store(self, admission: Admission) -> Status:
        keeper, run_id = self._stage.keeper, admission.run_id
        try:
            status = await keeper.ask(Accept(admission), timeout_s=PATIENCE_S)
        except Crashed:
            self._claimed.remove(run_id)  # it may be stored, so its snapshot is for the sweep to judge
            status = await keeper.ask(Accept(admission), timeout_s=PATIENCE_S)
        if status.run_id == run_id:
            self._claimed.discard(run_id)
            log.info("run accepted: %s", status.repo, extra={"run_id": run_id, "user": self._user})
        return status

    async def _tidy(self, run_ids: set[str]) -> None:
        """Give up the claims on these, and the snapshots of those that were not stored."""

        def tidy() -> None:
            for run_id in run_ids:
                with suppress(OSError):
                    if run_id in self._claimed:
                        self._stage.folders.discard_snapshot(run_id)
                    self._runtime.lock.release(run_id)

        await anyio.to_thread.run_sync(tidy)
