"""Spawning the actors that audits share, each after those that it waits on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

from actors import Address, Behaviour, Policy, Supervisor
from sandbox.interface import BrokerMessage
from vulnhunt.audit.bank import Bank
from vulnhunt.audit.conductor import Stage
from vulnhunt.audit.fleet import Fleet, FleetMessage
from vulnhunt.audit.invocation import Invoker, Staff
from vulnhunt.audit.keeper import Keeper
from vulnhunt.audit.offloading import Offload, now
from vulnhunt.audit.pools import Shift
from vulnhunt.audit.quotas import Quotas
from vulnhunt.audit.status_cache import StatusCache
from vulnhunt.method.target.classes import Library
from vulnhunt.models.interface import GatewayMessage
from vulnhunt.source.interface import Source
from vulnhunt.store.files import Folders
from vulnhunt.store.sqlite import Store

M = TypeVar("M")

_MAILBOX = 1024
_SHARED = Policy(restarts_max=20, window_s=60, backoff_s=0.02, backoff_max_s=2)


@dataclass(frozen=True, kw_only=True)
class World:
    """All that the actors touch outside themselves."""

    process: str  # the name under which this process conducts runs
    store: Store
    folders: Folders
    library: Library
    broker: Behaviour[BrokerMessage]
    gateway: Behaviour[GatewayMessage]
    staff: Callable[[Address[GatewayMessage]], Staff]
    open_source: Callable[[str], Awaitable[Source]]
    storing: Offload  # the keeper's own thread
    offload: Offload
    now: Callable[[], str] = now  # in UTC; its first ten characters are the day of the daily ceiling
    wait_for_room: bool = False  # on a full disk, rather than fail
    # These are as in `Quotas`.
    audits_at_once: int | None = None
    large_audits_at_once: int = Quotas.large_audits_at_once
    hunters_at_once: int | None = None
    verifiers_at_once: int | None = None
    queued_max: int | None = None
    daily_microusd: int | None = None


@dataclass(frozen=True)
class Actors:
    stage: Stage
    fleet: Address[FleetMessage]
    board: StatusCache
    quotas: Quotas
    hunters: Shift
    verifiers: Shift

    async def drain(self) -> None:
        """Issue no more tickets, ever, and wait for those that are open to be settled."""
        self.hunters.closed = self.verifiers.closed = True
        await self.hunters.idle()
        await self.verifiers.idle()


def spawn(supervisor: Supervisor, world: World) -> Actors:
    def actor(name: str, behaviour: Behaviour[M]) -> Address[M]:
        return supervisor.spawn(name, behaviour, capacity=_MAILBOX, policy=_SHARED)

    board = StatusCache()
    quotas = Quotas(
        audits_at_once=world.audits_at_once,
        large_audits_at_once=world.large_audits_at_once,
        queued_max=world.queued_max,
        daily_microusd=world.daily_microusd,
    )
    keeping = Keeper(
        world.store,
        world.folders,
        board,
        process=world.process,
        storing=world.storing,
        rendering=world.offload,
        now=world.now,
        quotas=quotas,
        wait_for_room=world.wait_for_room,
    )
    keeper = actor("keeper", keeping)
    bank = actor("bank", Bank(keeper))
    broker = actor("broker", world.broker)
    gateway = actor("gateway", world.gateway)
    staff = world.staff(gateway)
    invoker = Invoker(staff, bank, broker)
    hunters, verifiers = Shift(invoker, world.hunters_at_once), Shift(invoker, world.verifiers_at_once)
    stage = Stage(
        keeper=keeper,
        bank=bank,
        broker=broker,
        gateway=gateway,
        verifiers=actor("verifiers", verifiers),
        hunters=actor("hunters", hunters),
        staff=staff,
        library=world.library,
        folders=world.folders,
        open_source=world.open_source,
        offload=world.offload,
    )
    fleet = Fleet(stage, board, process=world.process, quotas=quotas, now=world.now, wait_for_room=world.wait_for_room)
    return Actors(stage, actor("fleet", fleet), board, quotas, hunters, verifiers)
