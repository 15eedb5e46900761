"""Seeing audits through from a terminal: handing them in, relaying their news, and cancelling them on Ctrl-C."""

import secrets
import signal
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

import anyio
from msgspec.structs import replace

from actors.tasks import for_each
from sandbox.interface import SandboxError
from vulnhunt.cli.console import err, print_error
from vulnhunt.cli.progress import Progress
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.service.interface import Service, unfinished
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import PAGE_MAX, ListedTarget, ServiceError, TargetList, Unreachable
from vulnhunt.service.signals import stop_signals
from vulnhunt.source.urls import without_credentials
from vulnhunt.store.rows import Status

_STREAMS_MAX = 16  # news is stored, so a run that is followed late loses none
_SUBMITS_MAX = 4
_CANCELS_MAX = 32
_REFUSAL_CHARACTERS_MAX = 400


class Waiting:
    def __init__(self, service: Service, progress: Progress) -> None:
        self._service = service
        self._progress = progress
        self._runs: dict[int, Status] = {}  # by the place of the order
        self._submitting = anyio.CancelScope()
        self._submitted = anyio.Event()
        self._explained = {"", "queued"}
        self._refusals: dict[int, str] = {}
        self.refused = 0

    @property
    def statuses(self) -> list[Status]:
        return [status for _, status in sorted(self._runs.items())]

    async def submit(self, orders: Sequence[Order], keep_going: bool, list_name: str | None = None) -> None:
        """With a `list_name` the targets are remembered, so that `vulnhunt repos` shows those never audited."""
        orders = [replace(order, idempotency_key=order.idempotency_key or secrets.token_hex(16)) for order in orders]
        with self._submitting:
            try:
                if keep_going:
                    await self._submit_each(orders)
                else:
                    self._runs = dict(enumerate(await self._service.submit(*orders)))
            except (InputError, SandboxError, ServiceError) as error:
                if not isinstance(error, Unreachable):
                    await self._remember(orders, list_name, f"The whole list was refused. {error}")
                raise
            await self._remember(orders, list_name)
        if self._submitting.cancelled_caught:
            await self._find_accepted(orders)
        self._submitted.set()
        self.refused = len(orders) - len(self._runs)
        for status in self.statuses:
            if status.unchanged:
                self._progress.say(status, f"Nothing has changed since run {status.run_id}, so no run was started.")
            self._explain(status)

    async def _remember(self, orders: Sequence[Order], name: str | None, why: str = "") -> None:
        if name is None:
            return
        targets = tuple(
            ListedTarget(
                target=visible(without_credentials(order.target)),
                run_id=self._runs[index].run_id if index in self._runs else None,
                refused=one_line(self._refusals.get(index, why))[:_REFUSAL_CHARACTERS_MAX],
            )
            for index, order in enumerate(orders)
        )
        try:
            await self._service.list_targets(TargetList(name=visible(name), targets=targets))
        except (InputError, ServiceError) as error:
            print_error(f"The list was not stored, so `vulnhunt repos` may lack targets that were not audited. {error}")

    def _explain(self, status: Status) -> None:
        """Each reason once, also with no terminal, so that a log says why nothing happens."""
        if status.waiting not in self._explained:
            self._explained.add(status.waiting)
            self._progress.say(status, f"Waiting: {status.waiting}")

    async def _find_accepted(self, orders: Sequence[Order]) -> None:
        """A daemon that had begun to store the orders goes on without us, and those runs must be cancelled too."""
        places, known = {order.idempotency_key: index for index, order in enumerate(orders)}, -1
        while known < (known := len(self._runs)):
            await anyio.sleep(0.5)
            for status in await unfinished(self._service):
                if status.idempotency_key in places:
                    self._runs[places[status.idempotency_key]] = status

    async def _submit_each(self, orders: Sequence[Order]) -> None:
        errors: list[Exception] = []

        async def submit(index: int) -> None:
            try:
                (self._runs[index],) = await self._service.submit(orders[index])
            except Unreachable:
                raise
            except (InputError, SandboxError, ServiceError) as error:
                errors.append(error)
                self._refusals[index] = str(error)
                print_error(f"{without_credentials(orders[index].target)} is not audited. {error}")

        await for_each(range(len(orders)), submit, at_once=_SUBMITS_MAX)
        if not self._runs:
            raise type(errors[0])("No target could be audited.")

    async def wait(self) -> None:
        async def follow(index: int) -> None:
            status = self._runs[index]
            async for news in self._service.follow(status.run_id):
                self._progress.say(status, news.text)
            self._runs[index] = await self._service.status(status.run_id)

        async with anyio.create_task_group() as display:
            display.start_soon(self._refresh)
            started = [index for index, status in sorted(self._runs.items()) if not status.unchanged]
            await for_each(started, follow, at_once=_STREAMS_MAX)
            display.cancel_scope.cancel()

    async def _refresh(self) -> None:
        while self._runs:
            await anyio.sleep((0.25 if err.is_terminal else 2) + len(self._runs) / 200)
            listed = await self._service.runs(run_status="in_progress", limit=PAGE_MAX) if len(self._runs) > 1 else ()
            known = {status.run_id: status for status in listed}
            for index, before in list(self._runs.items()):
                if before.run_status == "in_progress" and (before.run_id in known or len(listed) < PAGE_MAX):
                    status = known.get(before.run_id) or await self._service.status(before.run_id)
                    if self._runs[index].run_status == "in_progress":
                        self._runs[index] = status
                    self._explain(status)
            self._progress.show(self.statuses)

    @asynccontextmanager
    async def cancelling_on_signal(self) -> AsyncIterator[None]:
        async def cancel() -> None:
            await self._submitted.wait()
            waiting = reversed(self.statuses)  # or each one that stops would make room for the next to start
            await for_each(waiting, lambda status: self._service.cancel(status.run_id), at_once=_CANCELS_MAX)

        async def listen(signals: AsyncIterator[signal.Signals]) -> None:
            await anext(signals)
            self._progress.say(None, "Cancelling. The report will say what was done.")
            self._submitting.cancel()
            tasks.start_soon(cancel)
            # A terminal that closes sends more than one signal, so only a second Ctrl-C gives up waiting.
            while await anext(signals) != signal.SIGINT:
                pass
            raise ServiceError("Interrupted again. `vulnhunt status` shows whether the cancellation was stored.")

        with anyio.open_signal_receiver(*stop_signals()) as signals:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(listen, signals)
                yield
                tasks.cancel_scope.cancel()
