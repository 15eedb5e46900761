"""The actors, running on the real world. A one-off audit and the daemon differ only in what stands before this."""

import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from actors import ActorError, Refused, Supervisor
from sandbox.broker import Broker
from sandbox.interface import SandboxError
from vulnhunt.agents.library import load_library
from vulnhunt.audit.agents import Agents
from vulnhunt.audit.fleet import Cancel
from vulnhunt.audit.messages import PATIENCE_S
from vulnhunt.audit.offloading import Threads, now
from vulnhunt.audit.wiring import Actors, World, spawn
from vulnhunt.errors import InputError
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import ModelState, States
from vulnhunt.reports.folder import render
from vulnhunt.service import places
from vulnhunt.service.config import Config
from vulnhunt.service.intake import Intake
from vulnhunt.service.places import DATABASE
from vulnhunt.service.stored_runs import StoredRuns, open_stored_runs
from vulnhunt.service.upkeep import Upkeep
from vulnhunt.source.reader import open_source
from vulnhunt.store.files import Folders
from vulnhunt.store.locks import DAEMON, ProcessLock
from vulnhunt.store.rows import Find
from vulnhunt.store.sqlite import Money, Store

_GLANCE_S = 0.5
_UPKEEP_S = 300.0
_SETTLE_S = 5.0

log = logging.getLogger(__name__)


def own_user() -> str:
    return str(os.geteuid())


@dataclass(kw_only=True)
class Runtime:
    config: Config
    actors: Actors
    supervisor: Supervisor
    broker: Broker
    intake: Intake
    stored: StoredRuns
    lock: ProcessLock
    upkeep: Upkeep
    tasks: TaskGroup  # for what must outlive a request
    stopping: bool = False
    preparing: int = 0  # orders that have a place in the queue, and are not accepted yet
    # As last seen, so that a status request waits for nothing.
    models: tuple[ModelState, ...] = ()
    money: Money
    free_bytes: float = float("inf")

    @property
    def is_daemon(self) -> bool:
        return self.lock.name == DAEMON

    async def glance(self) -> None:
        self.money = await self.stored.query(lambda store: store.money(now()[:10]))
        with suppress(ActorError):
            self.models = await self.actors.stage.gateway.ask(States(), timeout_s=_SETTLE_S)
        with suppress(OSError, Refused, ActorError):
            await self.measure_disk()
            for run_id in await anyio.to_thread.run_sync(self.lock.cancellations):
                if run_id in self.actors.board.live:
                    await self.actors.fleet.ask(Cancel(run_id), timeout_s=_SETTLE_S)
                await anyio.to_thread.run_sync(self.lock.acknowledge, run_id)

    async def measure_disk(self) -> None:
        def least() -> int:
            spaces = (os.statvfs(self.stored.home / name) for name in (".", "snapshots", "runs"))
            return min(each.f_bavail * each.f_frsize if each.f_favail or not each.f_files else 0 for each in spaces)

        self.free_bytes = await anyio.to_thread.run_sync(least)

    async def _keep_glancing(self) -> None:
        while True:
            await anyio.sleep(_GLANCE_S)
            try:
                await self.glance()
            except Exception:
                log.exception("the figures in health are stale")

    async def _keep_up(self, first_round: anyio.Event) -> None:
        while True:
            try:
                await self.upkeep.go_round()
            except Exception:
                log.exception("upkeep failed")
            first_round.set()
            await anyio.sleep(_UPKEEP_S)


def _enter_home(process: str) -> tuple[Path, ProcessLock]:
    home = places.home()
    try:
        home.mkdir(parents=True, exist_ok=True, mode=0o700)
        # These hold other people's source, and are private even where the operator made the state folder.
        for name in ("snapshots", "transcripts", "runs"):
            (home / name).mkdir(exist_ok=True, mode=0o700)
        if not (home / DATABASE).exists():
            (home / DATABASE).touch(mode=0o600)
        return home, ProcessLock(home, process)
    except OSError as error:
        raise InputError(f"Cannot use the state folder {home}: {error.strerror}. Set VULNHUNT_HOME.") from None
    except SandboxError:
        raise InputError(f"Another daemon is using {home}. Stop it, or give this one its own VULNHUNT_HOME.") from None


@asynccontextmanager
async def open_runtime(config: Config, *, daemon: bool = False, model_url: str | None = None) -> AsyncIterator[Runtime]:
    library, fleet = load_library(config.class_files), config.fleet
    process = DAEMON if daemon else f"local-{secrets.token_hex(6)}"
    with ExitStack() as opened:
        home, lock = _enter_home(process)
        opened.callback(lock.close)
        store = opened.enter_context(closing(Store(str(home / DATABASE))))
        stored = opened.enter_context(open_stored_runs(home))
        folders, broker = Folders(home, render), Broker(home / "sandbox", config.sandbox, owner=process)
        world = World(
            process=process,
            store=store,
            folders=folders,
            library=library,
            broker=broker,
            gateway=Gateway(wait_for_credit=daemon),
            staff=lambda gateway: Agents(gateway, library, config.agents),
            open_source=lambda run_id: open_source(folders.snapshot(run_id)),
            storing=Threads(1),
            offload=Threads(2),
            wait_for_room=daemon,
            audits_at_once=fleet.audits_at_once,
            large_audits_at_once=fleet.large_audits_at_once,
            hunters_at_once=fleet.agents_at_once,
            verifiers_at_once=fleet.agents_at_once,
            queued_max=fleet.queued_max if daemon else None,
            daily_microusd=None if fleet.daily_cost is None else round(fleet.daily_cost * 1e6),
        )
        async with Supervisor() as supervisor, anyio.create_task_group() as tasks:
            actors = spawn(supervisor, world)
            await actors.stage.keeper.ask(Find(limit=0), timeout_s=PATIENCE_S)  # by now the board is filled
            runtime = Runtime(
                config=config,
                actors=actors,
                supervisor=supervisor,
                broker=broker,
                intake=Intake(config, library, home, model_url),
                stored=stored,
                lock=lock,
                upkeep=Upkeep(actors, stored, lock, config.retention),
                tasks=tasks,
                money=await stored.query(lambda store: store.money(now()[:10])),
            )
            tasks.start_soon(runtime._keep_glancing)
            tasks.start_soon(runtime._keep_up, kept_up := anyio.Event())
            yield runtime
            if not daemon:
                await kept_up.wait()
            tasks.cancel_scope.cancel()
