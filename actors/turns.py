"""The fair queue: a semaphore that serves urgent waiters first and takes turns between groups."""

from collections import deque
from collections.abc import AsyncIterator, Hashable
from contextlib import asynccontextmanager

import anyio


class Turns:
    def __init__(self, size: int) -> None:
        self.size = size
        self.taken = 0
        self._queues: dict[bool, dict[Hashable, deque[anyio.Event]]] = {True: {}, False: {}}

    @property
    def waiting(self) -> int:
        return sum(len(queue) for groups in self._queues.values() for queue in groups.values())

    def resize(self, size: int) -> None:
        self.size = size
        self._admit()

    async def take(self, group: Hashable, urgent: bool = False) -> None:
        """If cancelled, nothing was taken."""
        admitted, groups = anyio.Event(), self._queues[urgent]
        groups.setdefault(group, deque()).append(admitted)
        self._admit()
        try:
            if not admitted.is_set():
                await admitted.wait()
        except BaseException:
            if admitted.is_set():
                self.give_back()
            else:
                groups[group].remove(admitted)
                if not groups[group]:
                    del groups[group]
            raise

    def give_back(self) -> None:
        self.taken -= 1
        self._admit()

    @asynccontextmanager
    async def turn(self, group: Hashable, urgent: bool = False) -> AsyncIterator[None]:
        await self.take(group, urgent)
        try:
            yield
        finally:
            self.give_back()

    def _admit(self) -> None:
        while self.taken < self.size and (groups := self._queues[True] or self._queues[False]):
            group = next(iter(groups))
            queue = groups.pop(group)
            queue.popleft().set()
            self.taken += 1
            if queue:
                groups[group] = queue
