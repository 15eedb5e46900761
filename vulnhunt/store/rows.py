"""What the database holds besides the state of each audit. A new field needs a default, or a migration."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec import Raw, Struct
from msgspec.json import encode

from vulnhunt.formats.run import BUILTIN, Metadata, Reason, RunStatus
from vulnhunt.method.history.recall import History
from vulnhunt.method.state.rows import Change, Phase, Spec

# Some of the reasons in `Status.waiting`.
HELD = "held back by the daily money ceiling"
QUEUED = "queued"
NO_DAEMON = "its daemon is not running"
KILLED = "its process was killed"


class Admission(Struct, frozen=True, kw_only=True):
    """All that was settled when an audit was accepted. Its snapshot exists, under its run id."""

    metadata: Metadata
    spec: Spec
    user: str
    repo_folder: str
    # The settings of that day, as JSON, since today's configuration may not accept them. Null is the built-in analyst.
    model: Raw = Raw(b"null")
    verifier_model: Raw = Raw(b"null")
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
        return 0 if self.spec.model == self.spec.verifier_model == BUILTIN else self.spec.max_cost_microusd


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
    unchanged: bool = False  # it answers an order with `skip_unchanged`, which started no run; never stored
    host: str = ""  # the last that worked on it, on a shared database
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
    dismissed: int = 0  # by triage, and so left out of `confirmed` and `leads` once it has ended; never stored


class News(Struct, frozen=True):
    """One line of a run's progress."""

    seq: int
    at: str
    phase: Phase
    text: str


class Selection(Struct, frozen=True, kw_only=True):
    """Runs, newest first. Each field that is set narrows them."""

    run_id: str | None = None
    user: str | None = None
    repo_folder: str | None = None
    process: str | None = None
    run_status: RunStatus | None = None
    before: str | None = None  # a run id
    limit: int | None = 100


class Named(Struct):
    """Of a run folder's metadata, only whose it is."""

    run_id: str


class Stored(Struct, frozen=True):
    """All the rows of one run."""

    admission: Admission
    status: Status
    rows: Change
    last_seq: int


class Money(Struct, frozen=True):
    """What counts against one day's ceiling, in millionths of a dollar."""

    spent: int
    set_aside: int  # what admitted runs may still spend


@dataclass
class Update:
    """What one commit writes of one run."""

    status: Status
    rows: dict[tuple[str, str], bytes] = field(default_factory=dict)  # by kind and key
    news: list[News] = field(default_factory=list)
    epoch: int | None = None  # under which it was made, on a shared database

    def add(self, change: Change, news: Sequence[News]) -> None:
        """Adds all or, if something cannot be encoded, nothing."""
        encode(news)
        self.rows |= {
            **({("progress", ""): encode(change.progress)} if change.progress else {}),
            **{("work", each.handle): encode(each) for each in change.works},
            **{("candidate", each.fingerprint): encode(each) for each in change.candidates},
            **{("ticket", each.id): encode(each) for each in change.tickets},
        }
        self.news += news
