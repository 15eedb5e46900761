"""What the hosts that share a database have in common: the queue, each other's state, and each model's limits.

A run in progress has at most one job in the queue. The job's number is the run's *epoch*, and the host that fetched the
job owns the run. A job is fetched once: whenever a run has to move it gets a new one, and a commit that names an older
epoch is refused.
"""

import hashlib
from collections.abc import Iterable, Mapping
from typing import Literal, Protocol, TypeAlias

from msgspec import Struct
from msgspec.json import encode

LARGE_LINES = 20_000

# Why whoever takes a run only ends it.
Verdict: TypeAlias = Literal["cancelled", "killed", "unaffordable"]
HostState: TypeAlias = Literal["active", "draining", "drained", "refraining", "lost"]


class Needs(Struct, frozen=True, kw_only=True):
    """What a host must have to take a run. Runs with the same needs form one queue."""

    version: str = ""  # of the vulnhunt that accepted it
    models: tuple[str, str] = ("null", "null")  # which one hunts and which verifies, as in `Admission`
    sandbox: bool = False
    toolchain: str | None = None
    large: bool = False
    ending: Verdict | None = None

    @property
    def queue(self) -> str:
        return hashlib.sha256(encode(self)).hexdigest()[:24]


class Claim(Struct, frozen=True):
    """The right to commit a run. A one-off audit's own run has no job, and epoch 0."""

    run_id: str
    epoch: int
    queue: str = ""
    needs: Needs = Needs()


class Waiting(Struct, frozen=True):
    queue: str
    needs: Needs
    count: int
    oldest: int  # job
    urgent: bool  # a run in it was begun, or is only to be ended


class Host(Struct, frozen=True, kw_only=True):
    """A daemon, as it last described itself."""

    name: str
    version: str
    state: HostState = "active"
    detail: str = ""  # why it refrains from taking runs
    running: int = 0
    silent_s: float = 0.0
    lease_s: float
    daily_microusd: int | None = None
    lacks: dict[str, str] = {}  # why it passes over a queue
    paused: dict[str, str] = {}  # why the runs that it has from a queue do not move


class Beat(Struct, frozen=True, kw_only=True):
    """What a host learns as it renews its lease."""

    lost: dict[str, int] = {}  # the epochs among its claims that are no longer its own
    hosts: tuple[Host, ...] = ()
    waiting: tuple[Waiting, ...] = ()
    held: int = 0
    drained: bool = False
    silent_s: float = 0.0  # the longest that any process with a lease has been
    lease_s: float = 0.0  # the longest of any such process
    back_offs: dict[str, float] = {}  # seconds left, by model
    more: bool = False  # runs were left for the next beat to put in the queue


def strictest(ceilings: Iterable[int | None]) -> int | None:
    return min((each for each in ceilings if each is not None), default=None)


def ceiling_of(hosts: Iterable[Host]) -> int | None:
    return strictest(each.daily_microusd for each in hosts if each.state != "lost")


class Queue(Protocol):
    """One process's place among the hosts. Every method blocks, and may raise `StoreError` after it has had effect."""

    def beat(self, host: Host, claims: Mapping[str, int]) -> Beat:
        """Renew the lease, and give a job to each run that needs one. A job of ours that is not claimed is given up."""

    def expel(self, lease_s: float) -> None:
        """End the lease of each process that has been silent this long. The next beat puts its runs in the queue."""

    def take(self, queue: str) -> Claim | None:
        """Runs that were begun come first. Then users take turns, and each user's runs come in order."""

    def recall(self, run_id: str, ending: Verdict) -> None:
        """Take the run from its owner or its place in the queue, to be ended. The first verdict stands."""

    def drain(self, name: str, drained: bool) -> bool:
        """False if no host is known by that name."""

    def slot(self, model: str, spacing_s: float) -> float:
        """Reserve a time for one request, `spacing_s` before the next of any host. Gives how far off it is."""

    def back_off(self, model: str, wait_s: float) -> None: ...
