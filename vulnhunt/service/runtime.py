"""The actors, running on the real world. A one-off audit and the daemon differ only in what stands before this."""

import logging
import os
import secrets
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from dataclasses import dataclass

import anyio
from anyio.abc import TaskGroup

from actors import ActorError, Address, Refused, Supervisor
from sandbox.broker import Broker
from sandbox.interface import SandboxError
from vulnhunt import __version__
from vulnhunt.agents.library import load_library
from vulnhunt.analyst.analysis import EXAMINING
from vulnhunt.audit.agents import RealAgents
from vulnhunt.audit.conductor import Wiring
from vulnhunt.audit.fleet import Cancel, FleetMessage
from vulnhunt.audit.keeper.actor import open_keeper
from vulnhunt.audit.keeper.status_cache import Statuses
from vulnhunt.audit.offloading import Threads, now
from vulnhunt.audit.quotas import Quotas
from vulnhunt.audit.wiring import spawn
from vulnhunt.errors import InputError
from vulnhunt.models.gateway import Gateway
from vulnhunt.models.interface import ModelState, States
from vulnhunt.reports.folder import render
from vulnhunt.service import places
from vulnhunt.service.access import user_of
from vulnhunt.service.config import Config
from vulnhunt.service.hosts import host_name
from vulnhunt.service.indexing import Indexing
from vulnhunt.service.intake import Intake
from vulnhunt.service.rendering import render_in_worker
from vulnhunt.service.stored_runs import StoredRuns, open_stored_runs
from vulnhunt.service.upkeep import Upkeep
from vulnhunt.source.reader import open_source
from vulnhunt.store.home import Home
from vulnhunt.store.hosts import Host
from vulnhunt.store.interface import Passing, StoreError
from vulnhunt.store.locks import DAEMON, ProcessLock
from vulnhunt.store.rows import Money

_REFRESH_S = 0.5
_SETTLE_S = 5.0

log = logging.getLogger(__name__)


def own_user(home: Home | None = None) -> str:
    return user_of(os.geteuid(), home)


@dataclass(kw_only=True)
class Runtime:
    config: Config
    quotas: Quotas
    actors: Wiring
    fleet: Address[FleetMessage]
    statuses: Statuses
    supervisor: Supervisor
    intake: Intake
    stored: StoredRuns
    lock: ProcessLock
    upkeep: Upkeep
    indexing: Indexing
    tasks: TaskGroup  # for what must outlive a request
    stopping: bool = False
    # As last seen, so that a status request waits for nothing.
    models: tuple[ModelState, ...] = ()
    money: Money
    free_bytes: float = float("inf")

    @property
    def is_daemon(self) -> bool:
        return self.lock.name == DAEMON

    async def _refresh(self) -> None:
        with suppress(Passing):
            self.money = await self.stored.query(lambda rows: rows.money(now()[:10]))
        with suppress(ActorError):
            self.models = await self.actors.gateway.ask(States(), timeout_s=_SETTLE_S)
        with suppress(OSError, Refused, ActorError):
            await self.measure_disk()
            for run_id in await anyio.to_thread.run_sync(self.lock.cancellations):
                if self.statuses.get(run_id):
                    await self.fleet.ask(Cancel(run_id), timeout_s=_SETTLE_S)
                await anyio.to_thread.run_sync(self.lock.acknowledge, run_id)

    async def measure_disk(self) -> None:
        self.free_bytes = await anyio.to_thread.run_sync(self.stored.home.free_bytes)

    async def _keep_fresh(self) -> None:
        while True:
            await anyio.sleep(_REFRESH_S)
            try:
                await self._refresh()
            except Exception:
                log.exception("the figures in health are stale")


def _lock(home: Home, process: str) -> ProcessLock:
    try:
        return ProcessLock(home, process)
    except OSError as error:
        raise InputError(f"Cannot use the state folder {home.root}: {error.strerror}. Set VULNHUNT_HOME.") from None
    except SandboxError:
        advice = "Stop it, or give this one its own VULNHUNT_HOME."
        raise InputError(f"Another daemon is using {home.root}. {advice}") from None


@asynccontextmanager
async def open_runtime(config: Config, *, daemon: bool = False, model_url: str | None = None) -> AsyncIterator[Runtime]:
    library, home = load_library(config.class_files), places.home(config)
    quotas = Quotas(
        audits_at_once=config.fleet.audits_at_once,
        large_audits_at_once=config.fleet.large_audits_at_once,
        agents_at_once=config.fleet.agents_at_once,
        queued_max=config.fleet.queued_max if daemon else None,
        daily_microusd=None if config.fleet.daily_cost is None else round(config.fleet.daily_cost * 1e6),
    )
    host = Host(
        name=host_name(home), version=__version__, lease_s=config.fleet.lease_s, daily_microusd=quotas.daily_microusd
    )
    with ExitStack() as opened:
        lock = opened.enter_context(closing(_lock(home, DAEMON if daemon else f"local-{secrets.token_hex(6)}")))
        try:
            keeper = opened.enter_context(open_keeper(home, lock, render_in_worker if daemon else render, quotas, host))
        except StoreError as error:
            raise InputError(str(error)) from None
        stored = opened.enter_context(open_stored_runs(home))
        async with Supervisor() as supervisor, anyio.create_task_group() as tasks:
            actors, fleet = spawn(
                supervisor,
                keeper=keeper,
                broker=Broker(home.sandbox, config.sandbox, owner=lock.name),
                gateway=lambda shared: Gateway(wait_for_credit=daemon, shared=shared),
                agents=lambda gateway: RealAgents(gateway, library, config.agents),
                quotas=quotas,
                library=library,
                models=tuple(config.models.values()),
                home=home,
                open_source=lambda snapshot: open_source(snapshot, EXAMINING),
                offload=Threads(2),
                now=now,
                bring=stored.bring_snapshot if home.server else None,
            )
            runtime = Runtime(
                config=config,
                quotas=quotas,
                actors=actors,
                fleet=fleet,
                statuses=keeper.statuses,
                supervisor=supervisor,
                intake=Intake(config, library, home, model_url, stored.folders),
                stored=stored,
                lock=lock,
                upkeep=Upkeep(actors.keeper, fleet, stored, config.retention),
                indexing=Indexing(actors.keeper, stored, keeper.statuses.get),
                tasks=tasks,
                money=await stored.query(lambda rows: rows.money(now()[:10])),
            )
            tasks.start_soon(runtime._keep_fresh)
            tasks.start_soon(runtime.upkeep.keep_up, kept_up := anyio.Event())
            if daemon:
                tasks.start_soon(runtime.indexing.keep_up)
            yield runtime
            if not daemon:
                await kept_up.wait()
                await runtime.indexing.add_own()
            tasks.cancel_scope.cancel()
