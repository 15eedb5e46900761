"""An actor that runs jobs side by side, taking turns between groups."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

import anyio

from actors.mailbox import Crashed, Inbox, Letter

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
        self._size = size
        self._waiting_max = waiting_max
        self._group = group
        self.running = 0
        self.waiting = 0

    async def __call__(self, inbox: Inbox[J]) -> None:
        queues: dict[Hashable, deque[Letter[J]]] = {}
        room = anyio.Semaphore(self._size + self._waiting_max)
        self.running = self.waiting = 0

        async def serve() -> None:
            while queues:
                group = next(iter(queues))
                queue = queues.pop(group)
                letter = queue.popleft()
                if queue:
                    queues[group] = queue
                self.waiting -= 1
                try:
                    await letter.answer_with(self._work, letter.message)
                except Exception as error:
                    log.exception("a job of %s crashed", group)
                    letter.fail(Crashed(f"the job crashed: {error!r}"))
                room.release()
            self.running -= 1

        await room.acquire()
        async for letter in inbox:
            queues.setdefault(self._group(letter.message), deque()).append(letter)
            self.waiting += 1
            if self.running < self._size:
                self.running += 1
                inbox.children.start_soon(serve)
            await room.acquire()
