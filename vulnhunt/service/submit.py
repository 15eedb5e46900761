"""Taking orders in: checked and copied first, all of them, and only then stored."""

import errno
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import anyio
from msgspec.structs import replace

from actors import ActorError, Refused
from actors.tasks import first_cause, for_each
from sandbox.interface import Prepare, SandboxError
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.bank import Unsure
from vulnhunt.audit.fleet import Begin
from vulnhunt.audit.messages import Reserve, Share, Withdraw
from vulnhunt.audit.postings import Accept
from vulnhunt.audit.quotas import QueueFull, Unaffordable
from vulnhunt.errors import InputError
from vulnhunt.service.access import LOCAL_ADVICE
from vulnhunt.service.intake import new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import Busy, Conflict, DiskFull, NoDatabase, ServiceError, Stopping
from vulnhunt.service.runtime import Runtime
from vulnhunt.service.unchanged import standing_run
from vulnhunt.source.access import Reader
from vulnhunt.store.interface import Full, KeyReused, Unreachable
from vulnhunt.store.rows import Admission, Status

_AT_ONCE = 4
_ACCEPTS_AT_ONCE = 16
_SHIELD_S = 10.0
_SHARE_S = 3600.0  # a snapshot may have 4 GiB

log = logging.getLogger(__name__)


@contextmanager
def explained() -> Iterator[None]:
    """The actors' refusals, as the errors that a caller knows."""
    try:
        yield
    except Exception as caught:  # before Python 3.11.4, `except*` would put what it raises into a group
        error = first_cause(caught)
        raise _for_caller(error) from error.__cause__


def _for_caller(error: BaseException) -> BaseException:
    cause = error if isinstance(error, OSError) else error.__cause__
    if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
        return DiskFull(f"The state folder's disk is full. {error}")
    kinds = {QueueFull: Busy, Unaffordable: InputError, KeyReused: Conflict, Full: DiskFull, Unreachable: NoDatabase}
    for kind, known in kinds.items():
        if isinstance(error, kind):
            return known(str(error))
    is_ours = isinstance(error, ActorError | Refused) and not isinstance(error, SandboxError)
    return ServiceError(str(error)) if is_ours else error


def shortage(runtime: Runtime) -> str:
    """Why the daemon admits nothing. It stops early, so that the audits that it has can still finish."""
    least = runtime.config.fleet.free_bytes_min
    if full := runtime.statuses.full():
        return f"{full} Running audits go on once there is room."
    if runtime.is_daemon and runtime.free_bytes < max(least, 1):
        return (
            f"The disk of {runtime.stored.home.root} has {runtime.free_bytes / 2**20:.0f} MiB free, and audits are "
            f"admitted only above {least / 2**20:.0f} MiB (`fleet.free_bytes_min`). Make room, and try again."
        )
    return ""


class Submission:
    def __init__(self, runtime: Runtime, user: str, reader: Reader | None) -> None:
        self._runtime = runtime
        self._actors = runtime.actors
        self._user = user
        self._reader = reader
        self._statuses: dict[int, Status] = {}
        self._error: Exception | None = None

    async def submit(self, orders: Sequence[Order]) -> tuple[Status, ...]:
        runtime = self._runtime
        fresh = {index: order for index, order in enumerate(orders) if not await self._known(index, order)}
        if fresh:
            await runtime.measure_disk()
            self._check_open()
            run_ids = _new_run_ids(len(fresh))
            try:
                await self._actors.keeper.ask(Reserve(run_ids), timeout_s=ANSWER_S)
                prepared = await for_each(zip(fresh.values(), run_ids, strict=True), self._prepare, at_once=_AT_ONCE)
                self._check_open()
            except BaseException:
                with anyio.move_on_after(_SHIELD_S, shield=True):
                    await self._withdraw(run_ids)
                raise
            # From here on the runs are the fleet's, whatever becomes of the caller.
            runtime.tasks.start_soon(
                self._accept_all, dict(zip(fresh, prepared, strict=True)), run_ids, done := anyio.Event()
            )
            with anyio.move_on_after(_SHIELD_S, shield=True):
                await done.wait()
            if not done.is_set():
                await done.wait()
        if self._error is not None and self._statuses:
            accepted = ", ".join(status.run_id for status in self._statuses.values())
            kind = NoDatabase if isinstance(self._error, Unreachable) else ServiceError
            raise kind(f"{self._error} These runs were accepted before that: {accepted}.")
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
            if earlier := await query(lambda rows: rows.accepted_before(self._user, key, order.digest)):
                self._statuses[index] = earlier
        return index in self._statuses

    async def _prepare(self, reserved: tuple[Order, str]) -> Admission | Status:
        """A status is that of an earlier run, which makes this one needless."""
        order, run_id = reserved
        if order.needs_sandbox and order.no_sandbox:
            raise SandboxError("A severity counts confirmed findings, and with --no-sandbox there can be none.")
        home = self._actors.home
        try:
            admission = await self._runtime.intake.admit(
                order, run_id, home.snapshots / run_id, self._user, self._reader
            )
        except InputError as error:
            if self._reader is not None and "that you can read" in str(error):
                advice = f"The daemon must be able to read it too. {LOCAL_ADVICE}"
                raise InputError(f"{error} {advice}") from None
            raise
        self._runtime.quotas.check_cap(admission.cap_microusd)
        toolchain, is_needed = None, order.needs_sandbox or order.toolchain
        if (is_needed or order.skip_unchanged) and not order.no_sandbox:
            with suppress(*() if is_needed else (SandboxError,)):
                prepare = Prepare(target=str(home.tree(run_id)), toolchain=order.toolchain)
                toolchain = await self._actors.broker.ask(prepare, timeout_s=ANSWER_S)
        if order.skip_unchanged and (earlier := await standing_run(self._runtime.stored, admission, toolchain)):
            return replace(earlier, unchanged=True)
        if home.server is not None:
            await self._actors.keeper.ask(Share(run_id), timeout_s=_SHARE_S)
        return admission

    async def _accept_all(
        self, prepared: dict[int, Admission | Status], run_ids: tuple[str, ...], done: anyio.Event
    ) -> None:
        """Several at a time, or each would wait for a commit of the whole fleet. The mailbox keeps their order."""
        self._statuses |= {index: each for index, each in prepared.items() if isinstance(each, Status)}
        admissions = {index: each for index, each in prepared.items() if isinstance(each, Admission)}
        await for_each(admissions.items(), self._accept, at_once=_ACCEPTS_AT_ONCE)
        for index, admission in admissions.items():
            if (status := self._statuses.get(index)) and status.run_id == admission.run_id:
                log.info("run accepted: %s", status.repo, extra={"run_id": status.run_id, "user": self._user})
                await self._runtime.fleet.tell(Begin(status.run_id))
        await self._withdraw(run_ids)
        done.set()

    async def _accept(self, placed: tuple[int, Admission]) -> None:
        index, accept = placed[0], Accept(placed[1])
        try:
            if self._error is None:
                try:
                    self._statuses[index] = await self._actors.bank.ask(accept, timeout_s=ANSWER_S)
                except (ActorError, Unsure):
                    self._statuses[index] = await self._actors.bank.ask(accept, timeout_s=ANSWER_S)
        except Exception as error:
            self._error = error

    async def _withdraw(self, run_ids: tuple[str, ...]) -> None:
        with suppress(ActorError, Refused):  # then their snapshots are swept once this process has ended
            await self._actors.keeper.ask(Withdraw(run_ids), timeout_s=ANSWER_S)


def _new_run_ids(count: int) -> tuple[str, ...]:
    """Thousands that are drawn in one second may well hold a pair."""
    run_ids: set[str] = set()
    while len(run_ids) < count:
        run_ids.add(new_run_id())
    return tuple(run_ids)
