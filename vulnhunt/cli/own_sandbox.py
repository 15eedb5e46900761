"""A working folder and a broker, for a command that uses the sandbox with no audit."""

import secrets
from collections.abc import AsyncIterator, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from pathlib import Path

from actors import Address, Policy, Supervisor
from sandbox.broker import Broker
from sandbox.interface import BrokerMessage
from sandbox.owners import Ownership
from sandbox.settings import Settings
from vulnhunt.errors import InputError
from vulnhunt.service import places


@contextmanager
def working_folder() -> Iterator[Path]:
    """One that the next user of the state folder deletes, should we be killed."""
    try:
        ownership = Ownership(places.home().sandbox, f"command-{secrets.token_hex(6)}")
    except OSError as error:
        raise InputError(f"Cannot write in {places.home().sandbox}: {error.strerror}. Set VULNHUNT_HOME.") from None
    try:
        yield ownership.folder
    finally:
        ownership.end()


def own_broker(settings: Settings) -> AbstractAsyncContextManager[Address[BrokerMessage]]:
    return running(broker_for(settings))


def broker_for(settings: Settings) -> Broker:
    return Broker(places.home().sandbox, settings, owner=secrets.token_hex(8))


@asynccontextmanager
async def running(broker: Broker) -> AsyncIterator[Address[BrokerMessage]]:
    async with Supervisor() as supervisor:
        yield supervisor.spawn("broker", broker, capacity=4, policy=Policy(restarts_max=0))
