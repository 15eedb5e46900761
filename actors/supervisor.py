"""Restarting what crashes, within limits, and stopping actors in order."""

import logging
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, Literal, Self, TypeAlias, TypeVar

import anyio
import msgspec
from anyio.abc import TaskGroup

from actors.mailbox import Address, Inbox
from actors.tasks import first_cause

M = TypeVar("M")
Behaviour: TypeAlias = Callable[[Inbox[M]], Awaitable[None]]

log = logging.getLogger(__name__)


class Policy(msgspec.Struct, frozen=True, kw_only=True):
    """A permanent child is always restarted, a transient one only after a crash, a temporary one never."""

    restart: Literal["permanent", "transient", "temporary"] = "permanent"
    restarts_max: int = 5
    window_s: float = 30.0
    backoff_s: float = 0.05
    backoff_max_s: float = 5.0


class GaveUp(Exception):
    """A child needed more restarts than its policy allows. The last crash is the `__cause__`."""


async def supervise(
    name: str, life: Callable[[], Awaitable[object]], policy: Policy, on_restart: Callable[[], object] | None = None
) -> None:
    """Run `life`, and again as often as `policy` says."""
    recent: deque[float] = deque()
    while True:
        crash: BaseException | None = None
        try:
            await life()
        except Exception as error:
            log.exception("%s crashed", name)
            crash = first_cause(error)
        if policy.restart == "temporary" or (policy.restart == "transient" and crash is None):
            return
        now = anyio.current_time()
        while recent and recent[0] <= now - policy.window_s:
            recent.popleft()
        if len(recent) >= policy.restarts_max:
            cause = f"{type(crash).__name__}: {crash}" if crash else "it kept returning"
            raise GaveUp(f"{name} failed {len(recent) + 1} times within {policy.window_s:g} s ({cause})") from crash
        await anyio.sleep(min(policy.backoff_s * 2 ** min(len(recent), 32), policy.backoff_max_s))
        recent.append(now)
        if on_restart is not None:
            on_restart()


class Supervisor(anyio.AsyncContextManagerMixin):
    """Runs actors for the length of an `async with` block.

    They stop last first, also when the block is cancelled, so an actor's clean-up can still use those spawned
    before it. If one exceeds its policy, all stop and the block raises `GaveUp` in an exception group.
    """

    _tasks: TaskGroup

    def __init__(self) -> None:
        self._running: list[tuple[Address[Any], anyio.CancelScope, anyio.Event]] = []

    @property
    def addresses(self) -> tuple[Address[Any], ...]:
        return tuple(address for address, _, _ in self._running)

    def spawn(self, name: str, behaviour: Behaviour[M], *, capacity: int, policy: Policy | None = None) -> Address[M]:
        """Start an actor. `behaviour` is called anew for each life, so it should build its state inside."""
        address = Address[M](name, capacity=capacity)
        scope, stopped = anyio.CancelScope(shield=True), anyio.Event()

        async def life() -> None:
            async with address.open() as inbox:
                await behaviour(inbox)

        def count_restart() -> None:
            address.restarts += 1

        async def run() -> None:
            try:
                with scope:
                    await supervise(name, life, policy or Policy(), count_restart)
            finally:
                address.close()
                stopped.set()

        self._running.append((address, scope, stopped))
        self._tasks.start_soon(run, name=name)
        return address

    @asynccontextmanager
    async def __asynccontextmanager__(self) -> AsyncGenerator[Self]:
        async with anyio.create_task_group() as self._tasks:
            try:
                yield self
            finally:
                with anyio.CancelScope(shield=True):
                    for _, scope, stopped in reversed(self._running):
                        scope.cancel()
                        await stopped.wait()
