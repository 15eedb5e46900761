"""What is stored."""

from msgspec import Struct

from actors import Request
from vulnhunt.formats.run import Metadata, Reason, RunStatus
from vulnhunt.method.history.recall import History
from vulnhunt.method.state.rows import Phase, Spec
from vulnhunt.models.interface import Model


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


class Find(Request[tuple[Status, ...]], frozen=True, kw_only=True):
    """Runs, newest first. Each field that is set narrows them."""

    run_id: str | None = None
    user: str | None = None
    repo_folder: str | None = None
    process: str | None = None
    run_status: RunStatus | None = None
    before: str | None = None  # a run id
    limit: int = 100
