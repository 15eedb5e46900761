"""The budget bank: issues tickets, and sets money aside before each request.

Everything that moves a run's account passes through here one at a time, so each decision is made on the balance as
it stands. The keeper stores the outcome and checks it again. After a crash, accounts are read back from the keeper.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar, assert_never

import anyio

from actors import ActorError, Address, Inbox, Refused, Request
from actors.mailbox import Asks
from vulnhunt.audit.asking import ANSWER_S
from vulnhunt.audit.messages import Read
from vulnhunt.audit.postings import Accept, Applied, Apply, KeeperMessage, SetAside, Spend
from vulnhunt.formats.run import Reason, Role, Usage
from vulnhunt.method.state import budget, events
from vulnhunt.method.state.budget import Account
from vulnhunt.store.interface import Passing, StoreError

R = TypeVar("R")


class Unfunded(Refused):
    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


class Unsure(StoreError):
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


class Post(Request[None], frozen=True):
    """Any other event of an audit."""

    run_id: str
    event: events.Event


BankMessage: TypeAlias = Accept | SetAside | Spend | Draw | Hold | Post

# Keeping the run's turn this long makes its agents try a full disk one by one, and not all at once.
_NO_ROOM_S = 1.0


@dataclass
class _Book:
    account: Account | None = None
    turn: anyio.Lock = field(default_factory=lambda: anyio.Lock(fast_acquire=True))
    moved: anyio.Event = field(default_factory=anyio.Event)


class Bank:
    def __init__(self, keeper: Address[KeeperMessage]) -> None:
        self._keeper = keeper
        self._books: defaultdict[str, _Book] = defaultdict(_Book)

    async def __call__(self, inbox: Inbox[BankMessage]) -> None:
        self._books.clear()
        async for letter in inbox:
            match message := letter.message:
                case Accept():
                    inbox.start(letter.reply(message), self._ask, message)
                case SetAside():
                    inbox.start(letter.reply(message), self._ask, message)
                case Spend():
                    inbox.start(letter.reply(message), self._ask, message)
                case Draw():
                    inbox.start(letter.reply(message), self._draw, self._books[message.run_id], message)
                case Hold():
                    inbox.start(letter.reply(message), self._hold, self._books[message.run_id], message)
                case Post():
                    inbox.start(letter.reply(message), self._post, self._books[message.run_id], message)
                case _:
                    assert_never(message)

    async def _draw(self, book: _Book, draw: Draw) -> str:
        async with book.turn:
            if reason := budget.refusal(await self._account(book, draw.run_id), draw.role, promised=draw.promised):
                raise Unfunded(reason)
            return (await self._store(book, draw.run_id, events.Issued(draw.role, draw.subject))).ticket

    async def _hold(self, book: _Book, hold: Hold) -> None:
        while True:
            async with book.turn:
                answer = budget.may_hold(await self._account(book, hold.run_id), hold.role, hold.worst_microusd)
                if answer == "never":
                    raise Unfunded("cost_ceiling_reached")
                if answer == "now":
                    await self._store(book, hold.run_id, events.Metered(hold.ticket, hold.usage, hold.worst_microusd))
                    return
                moved = book.moved
            await moved.wait()

    async def _post(self, book: _Book, post: Post) -> None:
        async with book.turn:
            if (await self._store(book, post.run_id, post.event)).ended:
                self._books.pop(post.run_id, None)

    async def _account(self, book: _Book, run_id: str) -> Account:
        if book.account is None:
            book.account = (await self._ask(Read(run_id))).account
        return book.account

    async def _store(self, book: _Book, run_id: str, event: events.Event) -> Applied:
        held = book.account.held_microusd if book.account else 0
        book.account = None  # unknown, unless the keeper answers
        try:
            applied = await self._ask(Apply(run_id, event))
            book.account = applied.account
            return applied
        except Passing:
            await anyio.sleep(_NO_ROOM_S)
            raise
        finally:
            if book.account is None or book.account.held_microusd < held:
                book.moved.set()
                book.moved = anyio.Event()

    async def _ask(self, request: Asks[KeeperMessage, R]) -> R:
        try:
            return await self._keeper.ask(request, timeout_s=ANSWER_S)
        except ActorError as error:
            raise Unsure(str(error)) from error
