"""Spawning the actors that audits share, each after those that it waits on."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from actors import Address, Behaviour, Policy, Pool, Supervisor
from sandbox.interface import BrokerMessage
from vulnhunt.audit.bank import Bank
from vulnhunt.audit.conductor import Stage
from vulnhunt.audit.fleet import Fleet, FleetMessage
from vulnhunt.audit.folders import Folders
from vulnhunt.audit.keeper import Keeper
from vulnhunt.audit.offloading import Offload
from vulnhunt.audit.pools import Invoke, Invoker, Staff
from vulnhunt.audit.store import Store
from vulnhunt.method.classes import Library
from vulnhunt.models.interface import GatewayMessage
from vulnhunt.source.interface import Source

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
    audits_at_once: int = 64
    hunters_at_once: int = 256
    verifiers_at_once: int = 256


@dataclass(frozen=True)
class Company:
    stage: Stage
    fleet: Address[FleetMessage]


def spawn(supervisor: Supervisor, world: World) -> Company:
    keeping = Keeper(world.store, world.folders, process=world.process, storing=world.storing, rendering=world.offload)
    keeper = supervisor.spawn("keeper", keeping, capacity=_MAILBOX, policy=_SHARED)
    bank = supervisor.spawn("bank", Bank(keeper), capacity=_MAILBOX, policy=_SHARED)
    broker = supervisor.spawn("broker", world.broker, capacity=_MAILBOX, policy=_SHARED)
    gateway = supervisor.spawn("gateway", world.gateway, capacity=_MAILBOX, policy=_SHARED)
    staff = world.staff(gateway)

    def pool(name: str, size: int) -> Address[Invoke]:
        jobs = Pool[Invoke](Invoker(staff, bank, broker), size=size, waiting_max=4 * _MAILBOX, group=_run_of)
        return supervisor.spawn(name, jobs, capacity=_MAILBOX, policy=_SHARED)

    stage = Stage(
        keeper=keeper,
        bank=bank,
        broker=broker,
        gateway=gateway,
        verifiers=pool("verifiers", world.verifiers_at_once),
        hunters=pool("hunters", world.hunters_at_once),
        staff=staff,
        library=world.library,
        folders=world.folders,
        open_source=world.open_source,
        offload=world.offload,
    )
    fleet = Fleet(stage, process=world.process, audits_at_once=world.audits_at_once)
    return Company(stage, supervisor.spawn("fleet", fleet, capacity=_MAILBOX, policy=_SHARED))


def _run_of(job: Invoke) -> str:
    return job.case.run_id
