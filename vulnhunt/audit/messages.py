"""What any actor may ask of the ledger keeper. What moves money is in `postings`."""

from typing import TypeAlias

from msgspec import Struct

from actors import Refused, Request
from vulnhunt.audit.index_messages import IndexRequest
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import View
from vulnhunt.models.interface import SharedLimits
from vulnhunt.store.hosts import Claim, Host, Waiting
from vulnhunt.store.rows import Admission, News, Status


class Elsewhere(Refused):
    """There is no news yet, and this keeper will not hear of any. Ask again later."""


class Reserve(Request[None], frozen=True):
    """Places in the queue for runs whose snapshots are about to be taken. Fails with `QueueFull`."""

    run_ids: tuple[str, ...]


class Share(Request[None], frozen=True):
    """Put a reserved run's snapshot where every host can get it."""

    run_id: str


class Withdraw(Request[None], frozen=True):
    """Give up the places, and remove the snapshots, of those of these reserved runs that were not accepted."""

    run_ids: tuple[str, ...]


class Unfinished(Request[tuple[Status, ...]], frozen=True):
    """The runs in progress that this process conducts, oldest first."""


class Read(Request[View], frozen=True):
    run_id: str


class ReadAdmission(Request[tuple[Admission, Status]], frozen=True):
    run_id: str


class Conducted(Request[None], frozen=True):
    """For the status: the run has left the queue. With `stuck`, it cannot be ended, and that is why."""

    run_id: str
    stuck: str = ""


class Publish(Request[Stop | None], frozen=True):
    """Write the folder of a run that is in its reporting phase. A `Stop` says that it holds no results, and why."""

    run_id: str


class Follow(Request[tuple[News, ...]], frozen=True):
    """The news after this sequence number. Waits for some, and is empty only once the run has ended.

    For a run of another process, it fails with `Elsewhere` rather than wait.
    """

    run_id: str
    after: int


class Sweep(Request[None], frozen=True, kw_only=True):
    """Remove what belongs to no run, and what is kept of runs that ended before these times."""

    snapshots_before: str
    transcripts_before: str


class Outlook(Struct, frozen=True, kw_only=True):
    claims: tuple[Claim, ...]
    beat: int  # counts this host's; the rest is as the last one found it
    waiting: tuple[Waiting, ...]  # those queues from which this host may take
    held: int
    takers: tuple[Host, ...]  # this one included


class Look(Request[Outlook], frozen=True):
    """Which runs are this host's now, and which wait. It also says what the other hosts are to know of this one."""

    refraining: str
    lacks: dict[str, str]
    paused: dict[str, str]
    conducting: frozenset[str]


class Take(Request[Claim | None], frozen=True):
    """The first run of this queue. Whatever becomes of the answer, the next `Look` has it."""

    queue: str


class Adopt(Request[None], frozen=True):
    """Let events of the run through under this claim. Ask only once all work under an earlier claim has stopped."""

    claim: Claim


class Recall(Request[bool], frozen=True):
    """Have a run ended as cancelled, wherever it is. False, with nothing done, if it is this host's own."""

    run_id: str


class DrainHost(Request[bool], frozen=True):
    """Whether a host of that name is known."""

    name: str
    drained: bool


# These need a shared database.
HostsRequest: TypeAlias = Look | Take | Adopt | Recall | DrainHost | SharedLimits
KeeperRequest: TypeAlias = HostsRequest | (
    Reserve | Share | Withdraw | Unfinished | Read | ReadAdmission | Conducted | Publish | Follow | IndexRequest | Sweep
)
