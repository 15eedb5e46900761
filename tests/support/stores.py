"""The real store, and a keeper and a bank on it with no other actor."""

import shutil
import sqlite3
from contextlib import asynccontextmanager, closing, contextmanager
from types import SimpleNamespace

from msgspec.structs import replace

from actors import Supervisor
from tests.simulation.fleet import story
from vulnhunt.audit.bank import Bank
from vulnhunt.audit.keeper.actor import Keeper
from vulnhunt.audit.quotas import Quotas
from vulnhunt.reports.folder import render
from vulnhunt.service import places
from vulnhunt.service.config import Config
from vulnhunt.store import tables
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.locks import ProcessLock
from vulnhunt.store.rows import Status
from vulnhunt.store.writers import open_writers


def home_at(root):
    """On PostgreSQL if the test has a `database_url`."""
    return Home(root, places.home(Config()).server)


@contextmanager
def writers(root, process="test"):
    with closing(ProcessLock(Home(root), process)) as lock, open_writers(home_at(root), lock, render) as both:
        yield both


@contextmanager
def rows_at(root):
    root.mkdir(exist_ok=True)
    with closing(open_database(home_at(root), to_write=True)) as db:
        yield tables.Writer(db)


def accept(rows, run_id, *, process="test", cap=None, ceiling=None, **fields):
    """A run with no files."""
    admission = replace(story(run_id, [], max_cost_microusd=cap).admission, **fields)
    status = Status(run_id=run_id, repo="r", target="t", user=admission.user, output_dir="r/run-1", started_at="2026")
    return rows.accept(admission, status, process, "day", ceiling)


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


def restored(sample, home):
    """A state folder with what a released format stored."""
    shutil.copytree(sample / "home", home)
    with closing(sqlite3.connect(home / "vulnhunt.db")) as database:
        database.executescript((sample / "database.sql").read_text().replace("@HOME@", str(home)))
    return home
