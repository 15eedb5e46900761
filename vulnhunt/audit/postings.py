"""The keeper's messages that can move money. Only the bank has an address that takes them."""

from typing import TypeAlias

from msgspec import Struct

from actors import Request
from vulnhunt.audit.messages import KeeperRequest
from vulnhunt.method.state.budget import Account
from vulnhunt.method.state.events import Event
from vulnhunt.store.rows import Admission, Status


class Accept(Request[Status], frozen=True):
    """Store a new audit. With an idempotency key that its user has used before, the answer is that earlier run.

    Fails with `Unaffordable`, `KeyReused` or `StoreError`. Asking twice does no harm.
    """

    admission: Admission


class SetAside(Request[frozenset[str]], frozen=True):
    """Admit, oldest first, the held runs whose caps now fit under the daily ceiling. The answer is those still held."""


class Spend(Request[bool], frozen=True, kw_only=True):
    """Count money that belongs to no run for this day; less than none gives some back. Asking twice counts it twice.

    What is `ahead` of a request must fit under the daily ceiling, and the answer says whether it did.
    """

    day: str
    microusd: int
    ahead: bool


class Applied(Struct, frozen=True):
    account: Account
    ticket: str  # the one that the event issued
    ended: bool


class Apply(Request[Applied], frozen=True):
    """Answered once the change is on disk. Fails with `Illegal` if the method's rules forbid it."""

    run_id: str
    event: Event


KeeperMessage: TypeAlias = KeeperRequest | Accept | SetAside | Spend | Apply
