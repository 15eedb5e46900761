"""What the service asks of the ledger keeper, to keep the index of findings and its webhooks."""

from typing import TypeAlias

from actors import Request
from vulnhunt.formats.run import Run
from vulnhunt.method.index.events import Event
from vulnhunt.method.index.rows import Decided, Repo
from vulnhunt.store.index_interface import Delivery
from vulnhunt.store.rows import Status


class AddRun(Request[None], frozen=True):
    """A run that has ended, with what its folder holds if that can be read. Adding it again changes nothing."""

    status: Status
    run: Run | None


class Decide(Request[tuple[Decided, ...]], frozen=True):
    """Store all or none, and give each as it then stands. `expired` are repositories to look at again."""

    decided: tuple[Decided, ...] = ()
    expired: tuple[str, ...] = ()


class ListTargets(Request[None], frozen=True):
    user: str
    name: str
    repos: tuple[Repo, ...]


class NameHooks(Request[None], frozen=True):
    """This daemon's webhooks. From now on events are kept for them."""

    names: tuple[str, ...]
    forget_before: str


class Announce(Request[None], frozen=True):
    event: Event


class MoveDelivery(Request[bool], frozen=True):
    """Make it due at another time, or never. False if another daemon has moved it."""

    delivery: Delivery
    to: str | None


IndexRequest: TypeAlias = AddRun | Decide | ListTargets | NameHooks | Announce | MoveDelivery
