"""Keeping a state folder in order, which every process that uses it does: nothing left half done, nothing kept long."""

import logging
import os
import shutil
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from pathlib import Path

import anyio

from actors import ActorError, Refused
from sandbox.interface import SandboxError
from vulnhunt.audit.fleet import End, needs_snapshot
from vulnhunt.audit.messages import PATIENCE_S, Prune
from vulnhunt.audit.wiring import Actors
from vulnhunt.errors import InputError
from vulnhunt.method.state.budget import Stop
from vulnhunt.service.config import Retention
from vulnhunt.service.interface import run_id_of
from vulnhunt.service.stored_runs import StoredRuns
from vulnhunt.store.locks import ProcessLock
from vulnhunt.store.rows import Find, Status
from vulnhunt.store.sqlite import Store

KILLED = Stop(
    "internal_error",
    "The process that ran this audit was killed, or could not write its results. A later one ended it.",
)

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(self, actors: Actors, stored: StoredRuns, lock: ProcessLock, retention: Retention) -> None:
        self._actors = actors
        self._stored = stored
        self._lock = lock
        self._retention = retention
        self._folders = actors.stage.folders

    async def go_round(self) -> None:
        """What cannot be done now, as on a full disk, is left to the next round."""
        for chore in (self._sweep, self._end_abandoned, self._prune):
            try:
                await chore()
            except (OSError, Refused, ActorError) as error:
                log.warning("upkeep is put off: %s", error)

    async def end_for(self, process: str, run_id: str, stop: Stop) -> None:
        """Act for a process that is gone, under its own lock. Does nothing if it is back, or another acts for it."""
        try:
            lock = await anyio.to_thread.run_sync(ProcessLock, self._folders.home, process)
        except SandboxError:
            return
        with closing(lock):
            await self._actors.fleet.ask(End(run_id, stop), timeout_s=PATIENCE_S)

    async def _end_abandoned(self) -> None:
        for run_id, process in (await self._stored.abandoned()).items():
            await self.end_for(process, run_id, KILLED)

    async def _prune(self) -> None:
        await self._actors.stage.keeper.ask(Prune(_ago(self._retention.transcript_days)), timeout_s=PATIENCE_S)

    async def _sweep(self) -> None:
        home = self._folders.home
        # In this order: a snapshot is claimed before it exists, and stays claimed until its run is stored.
        snapshots = await anyio.to_thread.run_sync(os.listdir, home / "snapshots")
        claimed = await anyio.to_thread.run_sync(self._lock.claimed)
        transcripts = await anyio.to_thread.run_sync(os.listdir, home / "transcripts")

        def look_up(store: Store) -> dict[str, Status]:
            names = (name for name in {*snapshots, *transcripts} if name.isascii())
            return {name: status for name in names for status in store.find(Find(run_id=name))}

        known = await self._stored.query(look_up)
        if orphans := {name for name in snapshots if name not in known and name not in claimed}:
            await anyio.to_thread.run_sync(self._withdraw, orphans)
        snapshots_since, transcripts_since = _ago(self._retention.snapshot_days), _ago(self._retention.transcript_days)
        for name in snapshots:
            status = known.get(name)
            if name in orphans or (status and (_ended_by(status, snapshots_since) or not needs_snapshot(status))):
                with suppress(NotADirectoryError):
                    await anyio.to_thread.run_sync(self._folders.discard_snapshot, name)
        for name in transcripts:
            if name in known and _ended_by(known[name], transcripts_since):
                await anyio.to_thread.run_sync(shutil.rmtree, self._folders.transcripts(name), True)

    def _withdraw(self, orphans: set[str]) -> None:
        """A process that was killed as it accepted a run may have left a folder that says "in progress" for ever."""
        for folder in Path(self._folders.home, "runs").glob("*/*"):
            with suppress(InputError):
                if folder.name[1:] in orphans or (
                    not (folder / "REPORT.md").exists() and run_id_of(str(folder)) in orphans
                ):
                    self._folders.withdraw(folder)


def _ago(days: float) -> str:
    return (datetime.now(UTC) - timedelta(days=days)).strftime("%Y-%m-%dT%H:%M:%SZ")


def _ended_by(status: Status, time: str) -> bool:
    return status.ended_at is not None and status.ended_at <= time
