"""Reading the state folder. It has a connection and a thread of its own, so no reader waits for a commit."""

import functools
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

import anyio
import msgspec
from msgspec.structs import replace

from vulnhunt.audit.offloading import Threads, now
from vulnhunt.errors import InputError
from vulnhunt.formats.layout import DETAILS
from vulnhunt.formats.run import Detail, RunStatus
from vulnhunt.method.index.repository import recount
from vulnhunt.service.protocol import NotFound, no_run
from vulnhunt.store import locks
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader, RowReader, StoreError
from vulnhunt.store.readers import open_file_reader, open_readers
from vulnhunt.store.rows import HELD, KILLED, NO_DAEMON, Selection, Status

R = TypeVar("R")

_CHUNK_BYTES = 256 << 10
_BROUGHT_MAX = 1000


class StoredRuns:
    def __init__(self, home: Home, rows: RowReader, files: FileReader, other_rows: Callable[[], RowReader]) -> None:
        self.home = home
        self._rows = rows
        self._other_rows = functools.cache(other_rows)
        self.folders = files
        self._thread = Threads(1)
        self._snapshot_threads = Threads(2)  # fewer than there are connections, so that files are still served
        self._brought: deque[str] = deque(maxlen=_BROUGHT_MAX)

    async def query(self, question: Callable[[RowReader], R]) -> R:
        return await self._thread(question, self._rows)

    async def find(self, wanted: Selection) -> tuple[Status, ...]:
        return await self._thread(self._rows.find, wanted)

    async def unfinished(self) -> dict[str, str]:
        return await self._thread(self._rows.unfinished)

    async def abandoned(self) -> dict[str, str]:
        """The runs in progress of one-off processes that are gone, each with its process.

        On a shared database the queue ends those.
        """
        if self.home.server is not None:
            return {}
        return {run_id: name for run_id, name in (await self._unattended()).items() if name != locks.DAEMON}

    async def _unattended(self) -> dict[str, str]:
        unfinished = await self.unfinished()
        alive = await anyio.to_thread.run_sync(locks.alive, self.home, set(unfinished.values()))
        return {run_id: process for run_id, process in unfinished.items() if process not in alive}

    async def explained(self, statuses: tuple[Status, ...]) -> tuple[Status, ...]:
        """With why each is waiting, as far as can be told from outside its process."""
        run_ids = [each.run_id for each in statuses if each.run_status == "in_progress"]
        delays = await self._delays(run_ids) if run_ids else {}
        return tuple(replace(each, waiting=delays.get(each.run_id, HELD if each.held else "")) for each in statuses)

    async def _delays(self, run_ids: list[str]) -> dict[str, str]:
        if self.home.server is not None:
            return await self._thread(self._rows.delays, run_ids)
        return {run: NO_DAEMON if name == locks.DAEMON else KILLED for run, name in (await self._unattended()).items()}

    async def recounted(self, statuses: tuple[Status, ...]) -> tuple[Status, ...]:
        """Without what is dismissed today."""
        return await self._thread(_recounted, self._rows, statuses)

    def recounted_at_once(self, status: Status) -> Status | None:
        """For the socket's thread alone. None if it must wait: for a server, or for the index to apply triage."""
        if self.home.server is None:
            with suppress(StoreError, OSError, msgspec.DecodeError):
                if not (waiting := (rows := self._other_rows()).index.unindexed(status.run_id)):
                    return _recounted(rows, (status,))[0]
                details = msgspec.json.decode(Path(status.output_dir, DETAILS).read_bytes(), type=dict[str, Detail])
                if not (rows.decisions(waiting[0].repo_key) or any(each.suppressed for each in details.values())):
                    return status
        return None

    async def status(self, run_id: str) -> Status:
        return (await self.recounted((await self.stored_status(run_id),)))[0]

    async def stored_status(self, run_id: str) -> Status:
        for status in await self.explained(await self.find(Selection(run_id=run_id)) if run_id.isascii() else ()):
            if self.home.server is not None and status.ended_at and run_id not in self._brought:
                with suppress(StoreError):  # its files are served without a copy too
                    await self.bring_folder(status)
                    self._brought.append(run_id)
            return status
        raise no_run(run_id)

    async def bring_folder(self, status: Status) -> Path:
        return await anyio.to_thread.run_sync(self.folders.bring, Path(status.output_dir))

    async def bring_snapshot(self, run_id: str) -> Path:
        """Raises `Damaged` if it is gone."""
        return await self._snapshot_threads(self.folders.bring_snapshot, run_id)

    async def runs(
        self, *, run_status: RunStatus | None = None, before: str | None = None, limit: int = 100
    ) -> tuple[Status, ...]:
        found = await self.find(Selection(run_status=run_status, before=before, limit=limit))
        return await self.recounted(await self.explained(found))

    async def files(self, run_id: str) -> tuple[str, ...]:
        status = await self.status(run_id)
        with _unless_gone(status):
            return await anyio.to_thread.run_sync(self.folders.names, status)

    async def read(self, run_id: str, path: str) -> AsyncGenerator[bytes]:
        status = await self.status(run_id)
        with _unless_gone(status):
            file = await anyio.to_thread.run_sync(self.folders.open, status, path)
        if file is None:
            raise NotFound(f"The folder of run {run_id} has no file {path[:200]!r}.")
        with file:
            while chunk := await anyio.to_thread.run_sync(file.read, _CHUNK_BYTES):
                yield chunk

    async def health(self) -> None:
        return None


def _recounted(rows: RowReader, statuses: tuple[Status, ...]) -> tuple[Status, ...]:
    counted = rows.index.counted([each.run_id for each in statuses if each.ended_at])
    decisions = {key: rows.decisions(key) for key in {key for _, key, _ in counted}}
    found = {run_id: recount(results, decisions[key], now()) for run_id, key, results in counted}
    return tuple(replace(each, **found.get(each.run_id, {})) for each in statuses)


@contextmanager
def _unless_gone(status: Status) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise NotFound(
            f"The files of run {status.run_id} are gone: {status.output_dir} no longer holds them."
        ) from None


@contextmanager
def open_folders(home: Home) -> Iterator[FileReader]:
    """For a command that needs earlier runs' files, and no rows."""
    try:
        with open_file_reader(home) as files:
            yield files
    except StoreError as error:
        raise InputError(str(error)) from None


@contextmanager
def open_stored_runs(home: Home) -> Iterator[StoredRuns]:
    with open_readers(home) as (rows, files), ExitStack() as later:
        yield StoredRuns(home, rows, files, lambda: later.enter_context(open_readers(home))[0])
