"""The budget bank: issues tickets, and sets money aside before each request.

Everything that moves a run's account passes through here one at a time, so each decision is made on the balance as
it stands. The keeper stores the outcome and checks it again. After a crash, accounts are read back from the keeper.
"""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

import anyio

from actors import ActorError, Address, Inbox, Message, Refused, Request
from vulnhunt.audit.messages import PATIENCE_S, Applied, Apply, KeeperMessage, Read
from vulnhunt.formats.run import Reason, Role, Usage
from vulnhunt.method.state import budget, events
from vulnhunt.method.state.budget import Account


class Unfunded(Refused):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Unsure(Refused):
    """The keeper did not answer, so the bank cannot say whether this was stored."""


class Draw(Request[str], frozen=True, kw_only=True):
    """A ticket's id, stored together with its assignment. Fails with `Unfunded`."""

    run_id: str
    role: Role
    subject: tuple[str, ...]
    promised: bool = False


class Hold(Request[None], frozen=True, kw_only=True):
    """Waits while requests in flight may still make room. Fails with `Unfunded` when none can."""

    run_id: str
    ticket: str
    role: Role
    usage: Usage
    worst_microusd: int


class Post(Request[Account], frozen=True):
    """Any other event of a running audit."""

    run_id: str
    event: events.Event


class Close(Message, frozen=True):
    """The run has ended, so its account can be forgotten."""

    run_id: str


BankMessage: TypeAlias = Draw | Hold | Post | Close


@dataclass
class _Book:
    account: Account | None = None
    turn: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    moved: anyio.Event = field(default_factory=anyio.Event)


class Bank:
    def __init__(self, keeper: Address[KeeperMessage]) -> None:
        self._keeper = keeper

    async def __call__(self, inbox: Inbox[BankMessage]) -> None:
        books: dict[str, _Book] = {}
        async for letter in inbox:
            message = letter.message
            if isinstance(message, Close):
                books.pop(message.run_id, None)
                continue
            book = books.get(message.run_id) or books.setdefault(message.run_id, _Book())
            match message:
                case Draw():
                    inbox.start(letter, self._draw, book, message)
                case Hold():
                    inbox.start(letter, self._hold, book, message)
                case Post():
                    inbox.start(letter, self._post, book, message)

    async def _draw(self, book: _Book, draw: Draw) -> str:
        async with self._turn(book, draw.run_id) as account:
            if reason := budget.refusal(account, draw.role, promised=draw.promised):
                raise Unfunded(reason)
            return (await self._store(book, draw.run_id, events.Issued(draw.role, draw.subject))).ticket

    async def _hold(self, book: _Book, hold: Hold) -> None:
        while True:
            async with self._turn(book, hold.run_id) as account:
                match budget.may_hold(account, hold.role, hold.worst_microusd):
                    case "now":
                        await self._store(
                            book, hold.run_id, events.Metered(hold.ticket, hold.usage, hold.worst_microusd)
                        )
                        return
                    case "never":
                        raise Unfunded("cost_ceiling_reached")
                moved = book.moved
            await moved.wait()

    async def _post(self, book: _Book, post: Post) -> Account:
        async with self._turn(book, post.run_id):
            return (await self._store(book, post.run_id, post.event)).account

    @asynccontextmanager
    async def _turn(self, book: _Book, run_id: str) -> AsyncIterator[Account]:
        async with book.turn:
            try:
                if book.account is None:
                    book.account = (await self._keeper.ask(Read(run_id), timeout_s=PATIENCE_S)).account
                yield book.account
            except ActorError as error:
                raise Unsure(str(error)) from error

    async def _store(self, book: _Book, run_id: str, event: events.Event) -> Applied:
        held = book.account.held_microusd if book.account else 0
        book.account = None  # unknown, unless the keeper answers
        try:
            applied = await self._keeper.ask(Apply(run_id, event), timeout_s=PATIENCE_S)
            book.account = applied.account
            return applied
        finally:
            if book.account is None or book.account.held_microusd < held:
                book.moved.set()
                book.moved = anyio.Event()
