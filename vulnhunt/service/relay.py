"""From the socket's thread to the actors' loop.

When hundreds of replies arrive together, one turn of that loop takes long, and a request needs several. So the socket
has a thread and a loop of its own, where status and health are read from the status cache. All else is carried
across.
"""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeVar

import anyio
from anyio.abc import TaskGroup

R = TypeVar("R")


class Relay:
    """Made on the actors' loop, and called on another. A blocking portal would hold up that one's other requests."""

    def __init__(self, tasks: TaskGroup) -> None:
        self._loop = asyncio.get_running_loop()
        self._tasks = tasks

    async def __call__(self, work: Callable[[], Awaitable[R]]) -> R:
        """If the caller is cancelled, so is the work, but its clean-up is not waited for."""
        answer: Future[R] = Future()
        self._loop.call_soon_threadsafe(self._tasks.start_soon, self._run, work, answer)
        return await asyncio.wrap_future(answer)

    async def _run(self, work: Callable[[], Awaitable[R]], answer: Future[R]) -> None:
        with anyio.CancelScope() as scope, suppress(InvalidStateError):
            answer.add_done_callback(lambda _: answer.cancelled() and self._loop.call_soon_threadsafe(scope.cancel))
            try:
                result = await work()
            except Exception as error:
                answer.set_exception(error)
            else:
                answer.set_result(result)

    async def each(self, items: AsyncGenerator[R]) -> AsyncGenerator[R]:
        """Each step is a task of its own, so `items` may hold no cancel scope across a yield."""
        while (item := await self(lambda: anext(items, None))) is not None:
            yield item
