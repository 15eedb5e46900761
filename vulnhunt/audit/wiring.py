"""Spawning the actors that audits share, each after those that it waits on."""

from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from actors import Address, Behaviour, Policy, Supervisor
from sandbox.interface import BrokerMessage
from vulnhunt.audit.bank import Bank
from vulnhunt.audit.conductor import Wiring
from vulnhunt.audit.fleet import Fleet, FleetMessage
from vulnhunt.audit.invocation import Agents, Invoker
from vulnhunt.audit.offloading import Offload
from vulnhunt.audit.pools import AgentPool
from vulnhunt.audit.postings import KeeperMessage
from vulnhunt.audit.quotas import Quotas
from vulnhunt.method.target.classes import Library
from vulnhunt.models.interface import GatewayMessage, Model, SharedLimits
from vulnhunt.source.interface import Source
from vulnhunt.store.home import Home

M = TypeVar("M")

_MAILBOX = 1024
_SHARED = Policy(restarts_max=20, window_s=60, backoff_s=0.02, backoff_max_s=2)


def spawn(
    supervisor: Supervisor,
    *,
    keeper: Behaviour[KeeperMessage],
    broker: Behaviour[BrokerMessage],
    gateway: Callable[[Address[SharedLimits] | None], Behaviour[GatewayMessage]],
    agents: Callable[[Address[GatewayMessage]], Agents],
    quotas: Quotas,
    library: Library,
    models: tuple[Model, ...],
    home: Home,
    open_source: Callable[[Path], Awaitable[Source]],
    offload: Offload,
    now: Callable[[], str],
    bring: Callable[[str], Awaitable[object]] | None = None,
) -> tuple[Wiring, Address[FleetMessage]]:
    """The arguments are all that the actors touch outside themselves, so a simulation can give its own.

    `bring` is for a shared database, and gets a run's snapshot onto this host.
    """

    def actor(name: str, behaviour: Behaviour[M]) -> Address[M]:
        return supervisor.spawn(name, behaviour, capacity=_MAILBOX, policy=_SHARED)

    to_keeper = actor("keeper", keeper)
    to_bank = actor("bank", Bank(to_keeper))
    to_broker = actor("broker", broker)
    to_gateway = actor("gateway", gateway(to_keeper if bring else None))
    invoker = Invoker(own_agents := agents(to_gateway), to_bank, to_broker)
    wiring = Wiring(
        keeper=to_keeper,
        bank=to_bank,
        broker=to_broker,
        gateway=to_gateway,
        verifiers=actor("verifiers", AgentPool(invoker, quotas)),
        hunters=actor("hunters", AgentPool(invoker, quotas)),
        agents=own_agents,
        library=library,
        models=models,
        home=home,
        open_source=open_source,
        offload=offload,
        now=now,
    )
    return wiring, actor("fleet", Fleet(wiring, quotas, bring))
