"""What a command asks for, whether the daemon answers or the actors run in the command's own process.

    async with open_service() as service:              # or open_reading(), to look only
        status = await service.status(run_id)
        async with run_folder(service, status) as folder: ...
        await service.decide(Decision(...))

The caller's faults are `InputError`s, and the service's are `ServiceError`s. Targets are absolute paths or git URLs.
"""

import os
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path
from typing import Protocol

import anyio
import msgspec

from vulnhunt.errors import InputError
from vulnhunt.formats.layout import METADATA
from vulnhunt.formats.run import RunStatus, Triage
from vulnhunt.formats.terms import is_path
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, Page, RepoQuery
from vulnhunt.method.index.rows import Decided, Finding, Overview, Repo
from vulnhunt.service import config, places
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import PAGE_MAX, Decision, Decisions, FindingRecord, Health, ServiceError, TargetList
from vulnhunt.source.access import read_bytes
from vulnhunt.store.home import Home
from vulnhunt.store.interface import Outdated, StoreError
from vulnhunt.store.rows import Named, News, Status


class Reading(Protocol):
    async def status(self, run_id: str) -> Status:
        """Raises `NotFound`."""

    async def runs(
        self, *, run_status: RunStatus | None = None, before: str | None = None, limit: int = 100
    ) -> tuple[Status, ...]:
        """Those that the caller may see, newest first, from the one before the run id `before`."""

    async def files(self, run_id: str) -> tuple[str, ...]:
        """The paths in the run's folder."""

    def read(self, run_id: str, path: str) -> AsyncGenerator[bytes]: ...

    async def health(self) -> Health | None:
        """None if no process is there to ask."""


class Service(Reading, Protocol):
    async def submit(self, *orders: Order) -> tuple[Status, ...]:
        """If one order is bad, none is started. A run that is accepted will reach an ending."""

    def follow(self, run_id: str, after: int = 0) -> AsyncGenerator[News]:
        """The run's news after that sequence number, until it has ended."""

    async def cancel(self, run_id: str) -> Status:
        """Once this returns, the run has ended or can only end as cancelled. Its report may still be to come."""

    async def decide(self, decision: Decision) -> Triage:
        """Record it for the caller's identity of the repository, whose runs must have the fingerprint."""

    async def decide_all(self, decisions: Decisions) -> tuple[Decided, ...]:
        """All or none. Gives each as it then stands."""

    async def overview(self, query: OverviewQuery | None = None) -> Overview: ...

    async def findings(self, query: FindingQuery | None = None) -> Page[Finding]: ...

    async def finding(self, finding_id: str) -> FindingRecord: ...

    async def repos(self, query: RepoQuery | None = None) -> Page[Repo]: ...

    async def decisions(self, query: DecisionQuery | None = None) -> Page[Decided]: ...

    async def list_targets(self, listed: TargetList) -> None:
        """They replace the caller's list of that name."""

    async def drain(self, host: str, *, undo: bool = False) -> None:
        """Have that daemon of a shared database finish its runs and take no more. For operators."""


@asynccontextmanager
async def open_service(*, local: bool = False, model_url: str | None = None) -> AsyncIterator[Service]:
    """The daemon if its socket answers, and otherwise the same actors here."""
    if not local and model_url is None and (socket := places.daemon_socket()):
        from vulnhunt.service.client import Client

        async with Client(socket) as client:
            yield client
    else:
        from vulnhunt.service.local import LocalService
        from vulnhunt.service.runtime import open_runtime

        async with open_runtime(config.load(), model_url=model_url) as runtime:
            yield LocalService(runtime)


@asynccontextmanager
async def open_reading(*, local: bool = False) -> AsyncIterator[Reading]:
    """With no daemon, this reads the store. Actors start only to migrate it, or to end a killed process's runs."""
    if not local and (socket := places.daemon_socket()):
        from vulnhunt.service.client import Client

        async with Client(socket) as client:
            yield client
    else:
        from vulnhunt.service.stored_runs import open_stored_runs

        home = places.home(config.load())
        try:
            with open_stored_runs(home) as stored:
                needs_keeper = bool(await stored.abandoned())
        except Outdated:
            needs_keeper = True
        except StoreError as error:
            raise InputError(str(error)) from None
        if needs_keeper:
            async with open_service(local=True):
                pass
        with open_stored_runs(home) as stored:
            yield stored


async def unfinished(service: Reading) -> list[Status]:
    """Every run in progress, newest first."""
    found = list(await service.runs(run_status="in_progress", limit=PAGE_MAX))
    page = len(found)
    while page == PAGE_MAX:
        page = len(more := await service.runs(run_status="in_progress", before=found[-1].run_id, limit=PAGE_MAX))
        found += more
    return found


def run_id_of(run: str) -> str:
    """From a run id or a run folder."""
    if "/" not in run and not os.path.isdir(run):
        return run
    content = read_bytes(Path(run, METADATA), "the run's metadata", 64 << 20)
    try:
        return msgspec.json.decode(content, type=Named).run_id
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"{run} is not a run folder: in {METADATA}, {error}.") from None


class _Standing(Named):
    run_status: str = ""


def is_at_hand(status: Status) -> bool:
    """Whether this process can read the run's own folder, which another user's daemon keeps to itself."""
    try:
        content = read_bytes(Path(status.output_dir, METADATA), "the run's metadata", 64 << 20)
        found = msgspec.json.decode(content, type=_Standing)
    except (InputError, msgspec.DecodeError, UnicodeError, RecursionError):
        return False
    # The host that accepted a run has its folder as it was then, though another may have ended it.
    return found.run_id == status.run_id and (found.run_status != "in_progress" or not status.ended_at)


def snapshot_of(status: Status) -> Path | None:
    """The run's snapshot, unless it is gone or this process may not read it."""
    folder = Home.around(Path(status.output_dir)).snapshots / status.run_id
    return folder if os.access(folder / "manifest.json", os.R_OK) else None


async def shared_snapshot(run_id: str) -> Path | None:
    """From PostgreSQL, if this process is set up to use it and the snapshot is still there."""
    from vulnhunt.service.stored_runs import open_folders
    from vulnhunt.source.integrity import Damaged

    if (home := places.home(config.load())).server is None or "/" in run_id or not is_path(run_id):
        return None
    with open_folders(home) as files, suppress(Damaged):
        return await anyio.to_thread.run_sync(files.bring_snapshot, run_id)
    return None


@asynccontextmanager
async def run_folder(service: Reading, status: Status) -> AsyncIterator[Path]:
    """The run's own folder, or else a copy that lasts as long as the block."""
    if is_at_hand(status):
        yield Path(status.output_dir)
    else:
        with tempfile.TemporaryDirectory(prefix="vulnhunt-") as scratch:
            await fetch(service, status.run_id, Path(scratch))
            yield Path(scratch)


async def fetch(desk: Reading, run_id: str, folder: Path) -> None:
    """Copy the run's files. The metadata is read first and written last, so it never says more than the rest holds."""
    metadata = b"".join([chunk async for chunk in desk.read(run_id, METADATA)])
    try:
        await anyio.Path(folder).mkdir(parents=True, exist_ok=True)
        for path in await desk.files(run_id):
            if not is_path(path):
                raise ServiceError(f"The daemon lists {path!r}, which is no path inside a run folder.")
            if path != METADATA:
                await anyio.Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
                async with (
                    await anyio.open_file(folder / path, "wb") as file,
                    aclosing(desk.read(run_id, path)) as read,
                ):
                    async for chunk in read:
                        await file.write(chunk)
        await anyio.Path(folder, METADATA).write_bytes(metadata)
    except OSError as error:
        raise ServiceError(
            f"Cannot write to {folder}: {error.strerror}. `vulnhunt status {run_id} --out DIR` copies the run again."
        ) from None
