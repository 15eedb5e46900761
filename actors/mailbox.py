"""Both ends of a bounded mailbox: the address that senders hold, and the inbox that one life of an actor reads."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from typing import Generic, Protocol, Self, TypeVar, TypeVarTuple, cast

import anyio
import anyio.lowlevel
import msgspec
from anyio.abc import TaskGroup

M = TypeVar("M")
R = TypeVar("R")
M_co = TypeVar("M_co", covariant=True)
M_contra = TypeVar("M_contra", contravariant=True)
R_contra = TypeVar("R_contra", contravariant=True)
Args = TypeVarTuple("Args")

_LETTERS_PER_ROUND = 32


class Message(msgspec.Struct, frozen=True):
    """Something to `tell`. Hold tuples, not lists: freezing is not deep."""


class Request(Message, Generic[R], frozen=True):
    """Something to `ask`, whose answer is an `R`."""

    def _itself(self) -> Self:
        return self

    def _answer(self, value: R) -> R:
        return value


class Asks(Protocol[M_co, R]):
    """Both an `M` and a `Request[R]`. Python's types have no other way to say "both"."""

    def _itself(self) -> M_co: ...

    def _answer(self, value: R) -> R: ...


class Reply(Protocol[R_contra]):
    """A letter that takes only the answer which its request names."""

    abandoned: bool

    def answer(self, value: R_contra) -> None: ...

    def fail(self, error: Exception) -> None: ...

    async def answer_with(self, work: Callable[[*Args], Awaitable[R_contra]], *args: *Args) -> None: ...


class ActorError(Exception):
    """No answer came. The request may or may not have been carried out."""


class Crashed(ActorError):
    """The actor crashed while it held the request."""


class Stopped(ActorError):
    """The actor is gone for good."""


class TimedOut(ActorError):
    """The asker's deadline passed."""


class Refused(Exception):
    """An actor's considered "no". Raised in a child, it reaches the asker and the actor lives on."""


class Letter(Generic[M]):
    """A message and the one-shot slot for its answer. Answering never blocks, and only the first answer counts."""

    def __init__(self, message: M) -> None:
        self.message = message
        self.abandoned = False
        self._settled = anyio.Event()
        self._value: object = None
        self._error: Exception | None = None
        self._work: anyio.CancelScope | None = None
        self._held_in: dict[Letter[M], None] = {}

    def reply(self, request: Asks[M, R]) -> Reply[R]:
        """This letter, typed by its message once a `match` has narrowed that."""
        return self

    def answer(self, value: object = None) -> None:
        self._settle(value, None)

    def fail(self, error: Exception) -> None:
        self._settle(None, error)

    async def answer_with(self, work: Callable[[*Args], Awaitable[object]], *args: *Args) -> None:
        """Answer with what `work` returns. It is cancelled if the asker stops waiting."""
        if not self.abandoned:
            with anyio.CancelScope() as self._work:
                try:
                    self.answer(await work(*args))
                except Refused as refusal:
                    self.fail(refusal)
        self.fail(Stopped("the asker stopped waiting"))

    def _settle(self, value: object, error: Exception | None) -> None:
        if not self._settled.is_set():
            self._value, self._error = value, error
            self._held_in.pop(self, None)
            self._settled.set()

    def _abandon(self) -> None:
        self.abandoned = True
        if self._work is not None:
            self._work.cancel()


class Address(Generic[M_contra]):
    """Where an actor is reached. Letters that wait here survive the actor's restart.

    It can be handed on as an address of fewer kinds of message, and its holder can then send only those.
    """

    def __init__(self, name: str, *, capacity: int) -> None:
        if capacity < 1:
            raise ValueError(f"the mailbox of {name} needs a capacity of at least 1")
        self.name = name
        self.restarts = 0
        self._send, self._receive = anyio.create_memory_object_stream[Letter[M_contra]](capacity)

    @property
    def depth(self) -> int:
        """Letters in the mailbox, and senders that wait for room in it."""
        statistics = self._send.statistics()
        return statistics.current_buffer_used + statistics.tasks_waiting_send

    async def tell(self, message: M_contra) -> None:
        """Send without waiting for an answer, once there is room. If cancelled, nothing was sent."""
        letter = Letter(message)
        letter.answer()
        await self._post(letter)

    async def ask(self, request: Asks[M_contra, R], *, timeout_s: float) -> R:
        """Send and wait for the answer.

        A caller that is cancelled or times out may assume nothing about the request, except that a child started
        for it with `Inbox.start` is cancelled.
        """
        letter = Letter(request._itself())
        try:
            with anyio.move_on_after(timeout_s):
                await anyio.lowlevel.checkpoint_if_cancelled()
                try:
                    # The wait for the answer gives others their turn, so posting need not cost a round of the loop.
                    self._send.send_nowait(letter)
                except (anyio.WouldBlock, anyio.ClosedResourceError, anyio.BrokenResourceError):
                    await self._post(letter)
                await letter._settled.wait()
        finally:
            if not letter._settled.is_set():
                letter._abandon()
        if letter.abandoned:
            raise TimedOut(f"{self.name} did not answer {type(request).__name__} within {timeout_s:g} s")
        if letter._error is not None:
            raise letter._error
        return cast(R, letter._value)

    def close(self) -> None:
        """Fail every letter that waits, and all later ones."""
        self._send.close()
        with suppress(anyio.WouldBlock, anyio.EndOfStream, anyio.ClosedResourceError):
            while True:
                self._receive.receive_nowait().fail(Stopped(f"{self.name} has stopped"))
        self._receive.close()

    @asynccontextmanager
    async def open(self) -> AsyncIterator["Inbox[M_contra]"]:
        """One life of the actor. When it ends, children are cancelled and letters taken but not answered fail."""
        held: dict[Letter[M_contra], None] = {}
        error: ActorError = Stopped(f"{self.name} has stopped")
        try:
            async with anyio.create_task_group() as children:
                yield Inbox(self, children, held)
                children.cancel_scope.cancel()
        except Exception:
            error = Crashed(f"{self.name} crashed")
            raise
        finally:
            for letter in tuple(held):
                letter.fail(error)

    async def _post(self, letter: Letter[M_contra]) -> None:
        try:
            await self._send.send(letter)
        except (anyio.ClosedResourceError, anyio.BrokenResourceError):
            raise Stopped(f"{self.name} has stopped") from None


class Inbox(Generic[M]):
    """The actor's end: `async for letter in inbox`. Slow work goes to `start`, so that the loop keeps reading."""

    def __init__(self, address: Address[M], children: TaskGroup, held: dict[Letter[M], None]) -> None:
        self.children = children
        self._address = address
        self._held = held
        self._taken = 0

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Letter[M]:
        # With one letter for each round of the loop, an actor falls behind just when rounds are long.
        self._taken += 1
        if self._taken % _LETTERS_PER_ROUND:
            await anyio.lowlevel.checkpoint_if_cancelled()
            if waiting := self.drain(1):
                return waiting[0]
        try:
            return self._take(await self._address._receive.receive())
        except (anyio.EndOfStream, anyio.ClosedResourceError):
            raise StopAsyncIteration from None

    def drain(self, letters_max: int) -> list[Letter[M]]:
        """The letters that are waiting now."""
        letters: list[Letter[M]] = []
        with suppress(anyio.WouldBlock, anyio.EndOfStream, anyio.ClosedResourceError):
            while len(letters) < letters_max:
                letters.append(self._take(self._address._receive.receive_nowait()))
        return letters

    def start(self, letter: Reply[R], work: Callable[[*Args], Awaitable[R]], *args: *Args) -> None:
        """Answer `letter` from a child. Any exception but `Refused` crashes the actor."""
        self.children.start_soon(letter.answer_with, work, *args)

    def _take(self, letter: Letter[M]) -> Letter[M]:
        if not letter._settled.is_set():
            letter._held_in = self._held
            self._held[letter] = None
        return letter
