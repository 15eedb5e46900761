"""The actors, running on the real world. A one-off audit and the daemon differ only in what stands before this."""

import os
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from pathlib import Path

import anyio

from actors import Supervisor
from sandbox.broker import Broker
from sandbox.interface import Prepare, SandboxError
from vulnhunt.agents.library import load_library
from vulnhunt.audit.company import Company, World, spawn
from vulnhunt.audit.fleet import Begin, Cancel
from vulnhunt.audit.folders import Folders
from vulnhunt.audit.messages import PATIENCE_S, Accept, Admission, Find, Follow, News, Status, UnknownRun
from vulnhunt.audit.offloading import Threads
from vulnhunt.audit.staff import Agents
from vulnhunt.audit.store import Store
from vulnhunt.errors import InputError
from vulnhunt.models.gateway import Gateway
from vulnhunt.reports.folder import render
from vulnhunt.service import places
from vulnhunt.service.config import Config
from vulnhunt.service.intake import Intake, new_run_id
from vulnhunt.service.orders import Order
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import Reader

DAEMON = "daemon"
DATABASE = "vulnhunt.db"


def own_user() -> str:
    return str(os.geteuid())


class Runtime:
    def __init__(self, company: Company, intake: Intake) -> None:
        self._fleet = company.fleet
        self._stage = company.stage
        self._intake = intake

    async def prepare(self, order: Order, user: str, reader: Reader | None = None) -> Admission:
        """Check the order and take its snapshot. Follow with `accept` or `discard`."""
        if order.needs_sandbox and order.no_sandbox:
            raise SandboxError("A severity counts confirmed findings, and with --no-sandbox there can be none.")
        run_id = new_run_id()
        folder = self._stage.folders.snapshot(run_id)
        admission = await self._intake.admit(order, run_id, folder, user, reader)
        if order.needs_sandbox or (order.toolchain and not order.no_sandbox):
            try:
                prepare = Prepare(target=str(folder / "tree"), toolchain=order.toolchain)
                await self._stage.broker.ask(prepare, timeout_s=PATIENCE_S)
            except BaseException:
                await self.discard(admission)
                raise
        return admission

    async def discard(self, admission: Admission) -> None:
        with anyio.CancelScope(shield=True):
            await self._stage.offload(self._stage.folders.discard_snapshot, admission.run_id)

    async def accept(self, admission: Admission) -> Status:
        """Once this returns, the run is stored and will reach an ending."""
        with anyio.CancelScope(shield=True):
            status = await self._stage.keeper.ask(Accept(admission), timeout_s=PATIENCE_S)
            if status.run_id == admission.run_id:
                await self._fleet.tell(Begin(status.run_id))
            else:
                await self.discard(admission)
        return status

    async def status(self, run_id: str) -> Status:
        for status in await self._stage.keeper.ask(Find(run_id=run_id), timeout_s=PATIENCE_S):
            return status
        raise UnknownRun(f"There is no run {run_id!r}.")

    async def follow(self, run_id: str, after: int = 0) -> AsyncIterator[News]:
        """The run's news, until it has ended."""
        while news := await self._stage.keeper.ask(Follow(run_id, after), timeout_s=float("inf")):
            after = news[-1].seq
            for each in news:
                yield each

    async def cancel(self, run_id: str) -> None:
        await self._fleet.ask(Cancel(run_id), timeout_s=PATIENCE_S)


def _private_home() -> Path:
    home = places.home()
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        # These hold other people's source, and are private even where the operator made the state folder.
        for name in ("snapshots", "transcripts", "runs"):
            (home / name).mkdir(exist_ok=True, mode=0o700)
        if not (home / DATABASE).exists():
            (home / DATABASE).touch(mode=0o600)
    except OSError as error:
        raise InputError(f"Cannot use the state folder {home}: {error.strerror}. Set VULNHUNT_HOME.") from None
    return home


@asynccontextmanager
async def open_runtime(config: Config, *, daemon: bool = False, model_url: str | None = None) -> AsyncIterator[Runtime]:
    library, home = load_library(config.class_files), _private_home()
    process = DAEMON if daemon else f"local-{secrets.token_hex(6)}"
    folders = Folders(home, render)
    with closing(Store(str(home / DATABASE))) as store:
        world = World(
            process=process,
            store=store,
            folders=folders,
            library=library,
            broker=Broker(home / "sandbox", config.sandbox, owner=process),
            gateway=Gateway(wait_for_credit=daemon),
            staff=lambda gateway: Agents(gateway, library, config.agents),
            open_source=lambda run_id: open_source(folders.snapshot(run_id)),
            storing=Threads(1),
            offload=Threads(2),
        )
        async with Supervisor() as supervisor:
            yield Runtime(spawn(supervisor, world), Intake(config, library, home, model_url))
