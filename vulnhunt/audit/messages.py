"""What may be asked of the ledger keeper, and the shapes in which it answers."""

from typing import TypeAlias

from msgspec import Struct

from actors import Refused, Request
from vulnhunt.method.budget import Account, Stop
from vulnhunt.method.events import Event
from vulnhunt.method.history import History
from vulnhunt.method.run import Metadata, Reason, RunStatus, Triage
from vulnhunt.method.state import Phase, Spec, View
from vulnhunt.models.interface import Model

# How long any actor waits for the keeper or the bank. Both answer in milliseconds, except that a daemon's keeper waits
# out a full disk, which nobody may notice for days. Never wait this long in a shielded scope.
PATIENCE_S = 14 * 24 * 3600.0


class Unwritable(Refused):
    """The state folder cannot be written. Nothing was changed."""


class Full(Unwritable):
    """The fault is the disk's or the database's and no one run's, so the same write may work later."""


class QueueFull(Refused):
    pass


class Unaffordable(Refused):
    """The audit could never be admitted under the daily money ceiling."""


class KeyReused(Refused):
    """The idempotency key belongs to another order."""


class Elsewhere(Refused):
    """There is no news yet, and this keeper will not hear of any. Ask again later."""


class UnknownRun(Refused):
    pass


class Admission(Struct, frozen=True, kw_only=True):
    """All that was settled when an audit was accepted. Its snapshot exists, under its run id."""

    metadata: Metadata
    spec: Spec
    user: str
    repo_folder: str
    model: Model | None = None  # None is the built-in analyst
    verifier_model: Model | None = None
    history: History = History()
    idempotency_key: str | None = None
    order_digest: str = ""
    lines: int = 0  # of the snapshot

    @property
    def run_id(self) -> str:
        return self.metadata.run_id

    @property
    def cap_microusd(self) -> int | None:
        """The most that it can cost, if there is a most."""
        return self.spec.max_cost_microusd if self.model or self.verifier_model else 0


class Status(Struct, frozen=True, kw_only=True):
    run_id: str
    repo: str
    target: str
    user: str
    output_dir: str
    idempotency_key: str | None = None
    started_at: str
    ended_at: str | None = None
    run_status: RunStatus = "in_progress"
    incomplete_reason: Reason | None = None
    phase: Phase = "accepted"
    wave: int = 0
    held: bool = False  # back, by the daily money ceiling
    waiting: str = ""  # why it is not moving now; never stored
    model: str = "builtin"
    verifier_model: str = "builtin"
    budget: int | None = None
    max_cost_usd: float | None = None
    agents_spent: int = 0
    agents_running: int = 0
    tokens: int = 0
    cost_usd: float = 0.0
    units: int = 0  # in scope
    units_examined: int = 0
    units_open: int = 0
    candidates_open: int = 0
    confirmed: int = 0
    leads: int = 0
    rejected: int = 0


class News(Struct, frozen=True):
    """One line of a run's progress."""

    seq: int
    at: str
    phase: Phase
    text: str


class Applied(Struct, frozen=True):
    account: Account
    ticket: str = ""  # the one that the event issued


class Accept(Request[Status], frozen=True):
    """Store a new audit. With an idempotency key that its user has used before, the answer is that earlier run.

    Fails with `QueueFull`, `Unaffordable`, `KeyReused` or `Unwritable`. Asking twice does no harm.
    """

    admission: Admission


class SetAside(Request[frozenset[str]], frozen=True):
    """Admit, oldest first, the held runs whose caps now fit under the daily ceiling. The answer is those still held."""


class Prune(Request[None], frozen=True):
    """Forget all but the status of runs that ended before this time."""

    before: str


class Apply(Request[Applied], frozen=True):
    """Answered once the change is on disk. Fails with `Illegal` if the method's rules forbid it."""

    run_id: str
    event: Event


class Read(Request[View], frozen=True):
    run_id: str


class ReadAdmission(Request[Admission], frozen=True):
    run_id: str


class Publish(Request[Stop | None], frozen=True):
    """Write the folder of a run that is in its reporting phase. A `Stop` says that it holds no results, and why."""

    run_id: str


class Find(Request[tuple[Status, ...]], frozen=True, kw_only=True):
    """Runs, newest first. Each field that is set narrows them."""

    run_id: str | None = None
    user: str | None = None
    repo_folder: str | None = None
    process: str | None = None
    run_status: RunStatus | None = None
    before: str | None = None  # a run id
    limit: int = 100


class Follow(Request[tuple[News, ...]], frozen=True):
    """The news after this sequence number. Waits for some, and is empty only once the run has ended.

    For a run of another process, it fails with `Elsewhere` rather than wait.
    """

    run_id: str
    after: int


class Decide(Request[None], frozen=True):
    repo_folder: str
    fingerprint: str
    decision: Triage


KeeperMessage: TypeAlias = Accept | SetAside | Apply | Read | ReadAdmission | Publish | Find | Follow | Decide | Prune
