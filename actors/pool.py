"""An actor that runs jobs side by side, taking turns between groups."""

import logging
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import anyio

from actors.mailbox import Crashed, Inbox, Letter
from actors.turns import Turns

J = TypeVar("J")

log = logging.getLogger(__name__)


class Pool(Generic[J]):
    """A behaviour that answers each job with `work(job)`, at most `size` at a time.

    Jobs of one group start in order, and groups take turns. Each job is a temporary child: its crash fails its own
    ask and nothing else. Past `waiting_max` the pool stops reading, so its mailbox fills and senders wait.
    """

    def __init__(
        self, work: Callable[[J], Awaitable[object]], *, size: int, waiting_max: int, group: Callable[[J], Hashable]
    ) -> None:
        if size < 1:
            raise ValueError("a pool needs a size of at least 1")
        self._work = work
        self._turns = Turns(size)
        self._waiting_max = waiting_max
        self._group = group

    @property
    def running(self) -> int:
        return self._turns.taken

    @property
    def waiting(self) -> int:
        return self._turns.waiting

    async def __call__(self, inbox: Inbox[J]) -> None:
        room = anyio.Semaphore(self._turns.size + self._waiting_max)

        async def serve(letter: Letter[J]) -> None:
            async with self._turns.turn(group := self._group(letter.message)):
                try:
                    await letter.answer_with(self._work, letter.message)
                except Exception as error:
                    log.exception("a job of %s crashed", group)
                    letter.fail(Crashed(f"the job crashed: {error!r}"))
            room.release()

        await room.acquire()
        async for letter in inbox:
            inbox.children.start_soon(serve, letter)
            await room.acquire()
