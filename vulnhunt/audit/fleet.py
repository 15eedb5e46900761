"""The supervisor of conductors. Whatever happens to one, its run is brought to one of the two endings."""

import logging
from typing import TypeAlias

import anyio

from actors import ActorError, GaveUp, Inbox, Message, Policy, Refused, Request, supervise
from vulnhunt.audit.bank import Close
from vulnhunt.audit.conductor import Conductor, Stage
from vulnhunt.audit.messages import PATIENCE_S, Apply, Find, Publish, Read, ReadAdmission
from vulnhunt.audit.offloading import now
from vulnhunt.method import events
from vulnhunt.method.budget import Stop
from vulnhunt.method.endings import GAPS

_RUNS_MAX = 1_000_000
_CONDUCTING = Policy(restart="transient", restarts_max=12, window_s=3600, backoff_s=0.02, backoff_max_s=1)

log = logging.getLogger(__name__)


class Begin(Message, frozen=True):
    """The keeper has accepted this run."""

    run_id: str


class Cancel(Request[None], frozen=True):
    """Once answered, the run can only end as cancelled, also after a restart. Too late, it changes nothing."""

    run_id: str


FleetMessage: TypeAlias = Begin | Cancel


class Fleet:
    """Conducts the runs of one `process`, at most `audits_at_once` at a time and in the order of acceptance."""

    def __init__(self, stage: Stage, *, process: str, audits_at_once: int) -> None:
        self._stage = stage
        self._process = process
        self._audits_at_once = audits_at_once

    async def __call__(self, inbox: Inbox[FleetMessage]) -> None:
        window = anyio.Semaphore(self._audits_at_once)
        running: dict[str, anyio.CancelScope] = {}

        def begin(run_id: str) -> None:
            if run_id not in running:
                running[run_id] = anyio.CancelScope()
                inbox.children.start_soon(self._run, run_id, running, window)

        unfinished = Find(process=self._process, run_status="in_progress", limit=_RUNS_MAX)
        for status in reversed(await self._stage.keeper.ask(unfinished, timeout_s=PATIENCE_S)):
            begin(status.run_id)
        async for letter in inbox:
            match message := letter.message:
                case Begin():
                    begin(message.run_id)
                case Cancel():
                    inbox.start(letter, self._cancel, message.run_id, running)

    async def _cancel(self, run_id: str, running: dict[str, anyio.CancelScope]) -> None:
        ending = events.Ending(now(), Stop("cancelled", GAPS["cancelled"]))
        with anyio.move_on_after(PATIENCE_S, shield=True):
            try:
                await self._stage.keeper.ask(Apply(run_id, ending), timeout_s=PATIENCE_S)
            except ActorError as error:
                raise Refused(f"The cancellation may not have been stored: {error}") from error
            if run_id in running:
                running[run_id].cancel()

    async def _run(self, run_id: str, running: dict[str, anyio.CancelScope], window: anyio.Semaphore) -> None:
        stop = None
        with running[run_id]:
            async with window:
                try:
                    await supervise(f"the conductor of {run_id}", lambda: self._conduct(run_id), _CONDUCTING)
                except GaveUp as error:
                    stop = Stop("internal_error", str(error)[:1000])
        try:
            await supervise(f"the ending of {run_id}", lambda: self._finish(run_id, stop), _CONDUCTING)
        except GaveUp:
            log.exception("the run stays in progress until the next start", extra={"run_id": run_id})
        del running[run_id]

    async def _conduct(self, run_id: str) -> None:
        admission = await self._stage.keeper.ask(ReadAdmission(run_id), timeout_s=PATIENCE_S)
        await Conductor(self._stage, admission).conduct()

    async def _finish(self, run_id: str, stop: Stop | None) -> None:
        """Phases 4 and 6: the files are written from the stored state, and only then has the run ended."""
        keeper = self._stage.keeper
        if stop is not None:
            await keeper.ask(Apply(run_id, events.Ending(now(), stop)), timeout_s=PATIENCE_S)
        if (await keeper.ask(Read(run_id), timeout_s=PATIENCE_S)).progress.phase == "reporting":
            unwritten = await keeper.ask(Publish(run_id), timeout_s=PATIENCE_S)
            await keeper.ask(Apply(run_id, events.Published(unwritten)), timeout_s=PATIENCE_S)
        await self._stage.bank.tell(Close(run_id))
        (status,) = await keeper.ask(Find(run_id=run_id), timeout_s=PATIENCE_S)
        log.info("run ended: %s", status.incomplete_reason or status.run_status, extra={"run_id": run_id})
        if status.incomplete_reason and not status.confirmed:
            # With no finding to replay, a run that failed or was cancelled has no use for its copy of the source.
            await self._stage.offload(self._stage.folders.discard_snapshot, run_id)
