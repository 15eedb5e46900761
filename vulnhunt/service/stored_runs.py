"""Reading the state folder. It has a connection and a thread of its own, so no reader waits for a commit."""

import io
import os
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TypeVar

import anyio
from msgspec.structs import replace

from vulnhunt.audit.offloading import Threads
from vulnhunt.errors import InputError
from vulnhunt.formats.run import RunStatus
from vulnhunt.service.places import DATABASE
from vulnhunt.service.protocol import HELD, KILLED, NO_DAEMON, NotFound, no_run
from vulnhunt.store import locks
from vulnhunt.store.rows import Find, Status
from vulnhunt.store.sqlite import Store

R = TypeVar("R")

_CHUNK_BYTES = 256 << 10


class StoredRuns:
    def __init__(self, home: Path, store: Store) -> None:
        self.home = home
        self._store = store
        self._thread = Threads(1)

    async def query(self, question: Callable[[Store], R]) -> R:
        return await self._thread(question, self._store)

    async def find(self, wanted: Find) -> tuple[Status, ...]:
        return await self._thread(self._store.find, wanted)

    async def abandoned(self) -> dict[str, str]:
        """The runs in progress of one-off processes that are gone, each with its process."""
        return {run_id: name for run_id, name in (await self._unattended()).items() if name != locks.DAEMON}

    async def _unattended(self) -> dict[str, str]:
        unfinished = await self.query(Store.unfinished)
        alive = await anyio.to_thread.run_sync(locks.alive, self.home, set(unfinished.values()))
        return {run_id: process for run_id, process in unfinished.items() if process not in alive}

    async def explained(self, statuses: tuple[Status, ...]) -> tuple[Status, ...]:
        """With why each is waiting, as far as can be told from outside its process."""
        unattended = await self._unattended() if any(each.run_status == "in_progress" for each in statuses) else {}

        def why(status: Status) -> str:
            if status.run_id in unattended:
                return NO_DAEMON if unattended[status.run_id] == locks.DAEMON else KILLED
            return HELD if status.held else ""

        return tuple(replace(each, waiting=why(each)) for each in statuses)

    async def status(self, run_id: str) -> Status:
        for status in await self.explained(await self.find(Find(run_id=run_id)) if run_id.isascii() else ()):
            return status
        raise no_run(run_id)

    async def runs(
        self, *, run_status: RunStatus | None = None, before: str | None = None, limit: int = 100
    ) -> tuple[Status, ...]:
        return await self.explained(await self.find(Find(run_status=run_status, before=before, limit=limit)))

    async def files(self, run_id: str) -> tuple[str, ...]:
        return await files_of(await self.status(run_id))

    async def read(self, run_id: str, path: str) -> AsyncGenerator[bytes]:
        async for chunk in read_file(await self.status(run_id), path):
            yield chunk

    async def health(self) -> None:
        return None


async def files_of(status: Status) -> tuple[str, ...]:
    def walk() -> tuple[str, ...]:
        found = (os.path.join(folder, name) for folder, _, names in os.walk(status.output_dir) for name in names)
        paths = (os.path.relpath(each, status.output_dir) for each in found)
        return tuple(sorted(path for path in paths if not _is_draft(path)))

    return await anyio.to_thread.run_sync(walk)


def _is_draft(path: str) -> bool:
    return os.path.basename(path).startswith(".") and path.endswith(".part")


async def read_file(status: Status, path: str) -> AsyncGenerator[bytes]:
    """Only the keeper writes to a run folder, and it makes no links, so a plain path stays inside it."""
    try:
        if {"", ".", ".."}.intersection(path.split("/")):
            raise FileNotFoundError
        file = await anyio.to_thread.run_sync(io.FileIO, Path(status.output_dir, path))
    except (OSError, ValueError):
        raise NotFound(f"The folder of run {status.run_id} has no file {path[:200]!r}.") from None
    with file:
        while chunk := await anyio.to_thread.run_sync(file.read, _CHUNK_BYTES):
            yield chunk


@contextmanager
def open_stored_runs(home: Path) -> Iterator[StoredRuns]:
    """A state folder that does not exist yet reads as empty, and is not made."""
    try:
        path = str(home / DATABASE) if (home / DATABASE).exists() else ":memory:"
    except OSError as error:
        raise InputError(f"Cannot read the state folder {home}: {error.strerror}.") from None
    with closing(Store(path)) as store:
        yield StoredRuns(home, store)
