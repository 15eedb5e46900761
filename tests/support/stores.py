"""The real store, and a keeper and a bank on it with no other actor."""

from contextlib import asynccontextmanager, closing, contextmanager
from types import SimpleNamespace

from actors import Supervisor
from vulnhunt.audit.bank import Bank
from vulnhunt.audit.keeper.actor import Keeper
from vulnhunt.audit.quotas import Quotas
from vulnhunt.reports.folder import render
from vulnhunt.store.home import Home
from vulnhunt.store.locks import ProcessLock
from vulnhunt.store.writers import open_writers


@contextmanager
def writers(root, process="test"):
    with closing(ProcessLock(Home(root), process)) as lock, open_writers(Home(root), lock, render) as both:
        yield both


async def at_once(function, *args):
    return function(*args)


@asynccontextmanager
async def keeping(root, **quotas):
    """It blocks the loop as it writes, so a virtual clock can be used."""
    with writers(root) as (rows, files):
        keeper = Keeper(
            rows,
            files,
            process="test",
            quotas=Quotas(**quotas),
            storing=at_once,
            offload=at_once,
            now=lambda: "2026-01-01T00:00:00Z",
        )
        async with Supervisor() as supervisor:
            address = supervisor.spawn("keeper", keeper, capacity=64)
            bank = supervisor.spawn("bank", Bank(address), capacity=64)
            yield SimpleNamespace(keeper=address, bank=bank, rows=rows, files=files, statuses=keeper.statuses)
