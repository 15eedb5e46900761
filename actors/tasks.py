"""Running many things side by side, and the errors that come of it."""

from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

import anyio

T = TypeVar("T")
R = TypeVar("R")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[R]], *, at_once: int) -> list[R]:
    """The work starts in the order of the items, and its results are in that order too."""
    waiting = enumerate(listed := list(items))
    results: dict[int, R] = {}

    async def take_turns() -> None:
        for index, item in waiting:
            results[index] = await work(item)

    async with anyio.create_task_group() as tasks:
        for _ in listed[:at_once]:
            tasks.start_soon(take_turns)
    return [results[index] for index in range(len(listed))]


def first_cause(error: BaseException) -> BaseException:
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
