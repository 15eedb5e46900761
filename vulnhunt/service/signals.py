"""The signals that ask a process to stop."""

import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio


def stop_signals() -> list[signal.Signals]:
    hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *hang_up]


@asynccontextmanager
async def until_next(signals: AsyncIterator[signal.Signals]) -> AsyncIterator[None]:
    """A signal cancels the block, and what follows it goes on."""

    async def listen() -> None:
        await anext(signals)
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(listen)
        yield
        tasks.cancel_scope.cancel()
