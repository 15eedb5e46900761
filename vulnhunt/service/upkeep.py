"""Keeping a state folder in order, which every process that uses it does: nothing left half done, nothing kept long."""

import logging
from contextlib import closing
from dataclasses import dataclass

import anyio

from actors import ActorError, Address, Refused
from sandbox.interface import SandboxError
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.fleet import KILLED, End, FleetMessage
from vulnhunt.audit.messages import KeeperRequest, Sweep
from vulnhunt.audit.offloading import now
from vulnhunt.method.state.budget import Stop
from vulnhunt.service.config import Retention
from vulnhunt.service.stored_runs import StoredRuns
from vulnhunt.store.locks import ProcessLock

_ROUND_S = 300.0

log = logging.getLogger(__name__)


@dataclass
class Upkeep:
    keeper: Address[KeeperRequest]
    fleet: Address[FleetMessage]
    stored: StoredRuns
    retention: Retention

    async def keep_up(self, first_round: anyio.Event) -> None:
        """What cannot be done now, as on a full disk, is left to the next round."""
        while True:
            for chore in (self._end_abandoned, self._sweep):
                try:
                    await chore()
                except (OSError, Refused, ActorError) as error:
                    log.warning("upkeep is put off: %s", error)
                except Exception:
                    log.exception("upkeep failed")
            first_round.set()
            await anyio.sleep(_ROUND_S)

    async def end_for(self, process: str, run_id: str, stop: Stop) -> None:
        """Act for a process that is gone, under its own lock. Does nothing if it is back, or another acts for it."""
        try:
            lock = await anyio.to_thread.run_sync(ProcessLock, self.stored.home, process)
        except SandboxError:
            return
        with closing(lock):
            await self.fleet.ask(End(run_id, stop), timeout_s=ANSWER_S)

    async def _end_abandoned(self) -> None:
        for run_id, process in (await self.stored.abandoned()).items():
            await self.end_for(process, run_id, KILLED)

    async def _sweep(self) -> None:
        days = self.retention
        sweep = Sweep(snapshots_before=now(days.snapshot_days), transcripts_before=now(days.transcript_days))
        await self.keeper.ask(sweep, timeout_s=ANSWER_S)
