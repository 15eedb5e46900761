"""Where blocking calls run, and what time it is. A simulation gives its own of both."""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from typing import Protocol, TypeVar, TypeVarTuple

import anyio

R = TypeVar("R")
Args = TypeVarTuple("Args")


class Offload(Protocol):
    async def __call__(self, function: Callable[[*Args], R], *args: *Args) -> R: ...


class Threads:
    """Threads that nothing else can use up."""

    def __init__(self, count: int) -> None:
        self._limiter = anyio.CapacityLimiter(count)

    async def __call__(self, function: Callable[[*Args], R], *args: *Args) -> R:
        return await anyio.to_thread.run_sync(function, *args, limiter=self._limiter)


def now(days_ago: float = 0) -> str:
    """In UTC. Its first ten characters are the day of the daily ceiling."""
    return (datetime.now(UTC) - timedelta(days=days_ago)).strftime("%Y-%m-%dT%H:%M:%SZ")
