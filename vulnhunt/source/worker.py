"""Parsing and untrusted regular expressions run here, in a few reused processes that can be killed.

A function must be importable by name, and its arguments and result must pickle. Cancelling a caller kills the
process that works for it. This contains hangs and crashes; it is no sandbox, and never runs a target's code.
"""

import atexit
import os
import pickle
import socket
import subprocess
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import anyio
from anyio.lowlevel import RunVar

from vulnhunt.source.worker_process import HEADER_BYTES, frame

Result = TypeVar("Result")

WORKERS_MAX = max(2, min(len(os.sched_getaffinity(0)), 8))
_BATCH_ITEMS_MAX = 32  # between batches a large job gives way to others
_SMALL_JOB_BYTES = 256 << 10
_RESIDENT_BYTES_MAX = 256 * 2**20  # a worker that has grown past this is not kept
_START_S = 60
_CRASHED = ("failed", "crashed its worker process or ran out of memory")


class WorkerFailed(Exception):
    """The call hung, crashed or ran out of memory. The message completes "It ...", as in "took longer than 5 s"."""


class _Worker:
    def __init__(self) -> None:
        self.socket, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "vulnhunt.source.worker_process", str(theirs.fileno())],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PYTHONPATH": os.pathsep.join(_import_path())}
                | {name: value for name, value in os.environ.items() if name.startswith(("LD_", "LC_", "LANG"))},
                start_new_session=True,
            )
        self.socket.setblocking(False)
        self.received = bytearray()
        self.started = False

    async def send(self, function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], timeout_s: float) -> None:
        job = pickle.dumps((function, calls), pickle.HIGHEST_PROTOCOL)
        data = memoryview(frame((_import_path(), timeout_s, job)))
        while data:
            await anyio.wait_writable(self.socket)
            data = data[self.socket.send(data) :]

    async def answer(self) -> tuple[str, Any]:
        outcome: tuple[str, Any] = pickle.loads(await self._take(int.from_bytes(await self._take(HEADER_BYTES))))
        return outcome

    async def _take(self, size: int) -> bytearray:
        while len(self.received) < size:
            await anyio.wait_readable(self.socket)
            if not (chunk := self.socket.recv(2**18)):
                raise ConnectionResetError
            self.received += chunk
        taken = self.received[:size]
        del self.received[:size]
        return taken

    def is_worth_keeping(self) -> bool:
        try:
            with open(f"/proc/{self.process.pid}/statm") as status:
                return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") < _RESIDENT_BYTES_MAX
        except OSError:
            return True

    def kill(self) -> None:
        self.process.kill()
        self.socket.close()
        _dying[:] = [process for process in (*_dying, self.process) if process.poll() is None]


# Workers belong to no event loop, so that they outlive one. Turns belong to the loop that waits for them.
_idle: deque[_Worker] = deque()
_dying: list[subprocess.Popen[bytes]] = []
_turns: RunVar[anyio.Semaphore] = RunVar("worker turns")
_small_jobs: RunVar[anyio.Semaphore] = RunVar("small jobs")


@atexit.register
def _stop_idle() -> None:
    while _idle:
        _idle.pop().kill()
    for process in _dying:
        process.wait()


def _import_path() -> list[str]:
    """Without the working folder, which `python -m` adds and which may be a target, unless we are run from it."""
    ours = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
    try:
        here = os.getcwd()
    except OSError:
        here = ""
    return [entry for entry in sys.path if os.path.isabs(entry) and (entry != here or entry == ours)]


def _places(kind: RunVar[anyio.Semaphore], count: int) -> anyio.Semaphore:
    if (places := kind.get(None)) is None:
        kind.set(places := anyio.Semaphore(count))
    return places


async def in_order(size_bytes: int, job: Callable[[], Awaitable[Result]]) -> Result:
    """For a job of several calls, which must not itself call this.

    If hundreds took turns call by call, all would finish last. So small ones go a few at a time. A large one takes no
    place among them, since it would keep it for long.
    """
    if size_bytes > _SMALL_JOB_BYTES:
        return await job()
    async with _places(_small_jobs, 3 * WORKERS_MAX):
        return await job()


def _living_worker() -> _Worker:
    while _idle:
        if (worker := _idle.pop()).process.poll() is None:
            return worker
        worker.kill()
    return _Worker()


async def _run(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], timeout_s: float) -> list[Any]:
    """A worker may be killed through no fault of its call, as when the machine is short of memory. So it gets two."""
    outcomes = await _try(function, calls, timeout_s)
    if outcomes[-1] is _CRASHED:
        outcomes[-1:] = await _try(function, calls[len(outcomes) - 1 : len(outcomes)], timeout_s)
    return outcomes


async def _try(function: Callable[..., Any], calls: Sequence[tuple[Any, ...]], timeout_s: float) -> list[Any]:
    """The outcomes of the first calls, up to and including one that costs the worker its life."""
    outcomes: list[tuple[str, Any]] = []
    async with _places(_turns, WORKERS_MAX):
        worker, keep = _living_worker(), False
        try:
            with anyio.fail_after(_START_S):
                if not worker.started:  # its start is not charged to the first call
                    await worker.send(int, [()], _START_S)
                    worker.started = bool(await worker.answer())
                await worker.send(function, calls, timeout_s)
            for _ in calls:
                with anyio.fail_after(timeout_s):
                    outcome = await worker.answer()
                if outcome[0] == "unusable":
                    raise RuntimeError(f"a worker cannot load {function!r} or its arguments: {outcome[1]}")
                outcomes.append(outcome)
            keep = worker.is_worth_keeping()
        except TimeoutError:
            outcomes.append(("failed", f"took longer than {timeout_s:g} s"))
        except ConnectionError:
            outcomes.append(_CRASHED)
        finally:
            if keep:
                _idle.append(worker)
            else:
                worker.kill()
    return outcomes


async def isolated(function: Callable[..., Result], *args: object, timeout_s: float) -> Result:
    """`function(*args)` in a worker. What it raises is raised here. Waiting for a free worker is not timed."""
    [(how, value)] = await _run(function, [args], timeout_s)
    if how == "failed":
        raise WorkerFailed(value)
    if how == "raised":
        raise value
    result: Result = value
    return result


async def map_isolated(
    function: Callable[..., Result], items: Sequence[object], *shared: object, timeout_s: float
) -> list[Result | WorkerFailed]:
    """`function(item, *shared)` for each item, in order, with `timeout_s` for each.

    An item that hangs, crashes or raises has a `WorkerFailed` in its place, and costs the others nothing.
    """
    results: list[Any] = [None] * len(items)
    size = max(8, min(_BATCH_ITEMS_MAX, len(items) // (WORKERS_MAX * 4)))
    starts = iter(range(0, len(items), size))

    async def work() -> None:
        for start in starts:
            position, end = start, min(start + size, len(items))
            while position < end:
                for how, value in await _run(function, [(item, *shared) for item in items[position:end]], timeout_s):
                    if how == "raised":  # only its type: its message may quote the target
                        failure = WorkerFailed(f"raised {type(value).__name__}")
                        failure.__cause__, value = value, failure
                    results[position] = WorkerFailed(value) if how == "failed" else value
                    position += 1

    async with anyio.create_task_group() as group:
        for _ in range(WORKERS_MAX):
            group.start_soon(work)
    return results
