"""All that can happen to an audit. `transitions.step` says what each changes, or that it may not happen now."""

from typing import Literal, TypeAlias

from msgspec import Struct

from actors import Refused
from sandbox.interface import Receipt, Toolchain
from vulnhunt.formats.run import Reason, Role, Unexamined, Usage
from vulnhunt.formats.start import Startup
from vulnhunt.method.contract.submissions import Critique, Hunt, Recon, Uphold, Validation, Verdict
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import Candidate, Derivation, Fault, Located, Phase, Recalled, Ticket, Work
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Range

Rule: TypeAlias = Literal["phase", "budget", "ownership", "served", "independence", "receipts", "trust"]


class Illegal(Refused):
    """The event breaks a rule of the method. Nothing was changed."""

    def __init__(self, message: str, rule: Rule | None = None) -> None:
        super().__init__(message)
        self.rule = rule


class Artifact(Struct, frozen=True):
    path: str  # in the run folder
    content: bytes


class Failed(Struct, frozen=True):
    fault: Fault
    detail: str


class HuntByRules(Hunt, frozen=True, kw_only=True):
    """What the built-in analyst submits as a hunter."""

    rules: str | None  # its digest, unless that is in doubt


class ValidationByRules(Validation, frozen=True, kw_only=True):
    """What the built-in analyst submits for a lead that it derived and could not confirm."""

    derived: Derivation | None


class Hunted(Struct, frozen=True, kw_only=True):
    hunt: Hunt
    located: tuple[Located, ...] = ()  # one for each of its candidates
    proposed: tuple[Work, ...] = ()


class Criticised(Struct, frozen=True, kw_only=True):
    critique: Critique
    proposed: tuple[Work, ...] = ()


class Judged(Struct, frozen=True, kw_only=True):
    result: Verdict | Uphold
    corrected: Located | None = None
    receipts: tuple[Receipt, ...] = ()
    others: tuple[Located, ...] = ()
    derived: Derivation | None = None


Result: TypeAlias = Recon | Hunted | Criticised | Judged | Failed


class Started(Struct, frozen=True, kw_only=True):
    toolchain: Toolchain | None
    no_sandbox: str = ""
    reused: tuple[Ticket, ...] = ()
    recon_bases: tuple[tuple[str, str], ...] = ()


class Tried(Struct, frozen=True):
    """Each takes the place of what was known of its application."""

    startups: tuple[Startup, ...]


class Planned(Struct, frozen=True, kw_only=True):
    """The first ledger. A carried candidate names its units by coverage_id, since they have no handles yet."""

    works: tuple[Work, ...]
    carried: tuple[Candidate, ...] = ()
    recalled: tuple[Recalled, ...] = ()
    rules: str = ""
    architecture: str = ""
    agents_planned: int = 0
    notices: tuple[str, ...] = ()
    gaps: tuple[Stop, ...] = ()
    skipped: tuple[Unexamined, ...] = ()
    failed: tuple[str, ...] = ()


class Declined(Struct, frozen=True):
    reasons: tuple[tuple[str, str], ...]  # by handle


class Unfunded(Struct, frozen=True):
    """The bank refused these units, or in validation these candidates."""

    subjects: tuple[str, ...]
    reason: Reason


class WaveOpened(Struct, frozen=True):
    pass


class Advanced(Struct, frozen=True):
    """On to the next phase. With a `gap`, hunting stops short and what is still planned is deferred."""

    phase: Phase
    gap: Stop | None = None


class Issued(Struct, frozen=True):
    role: Role
    subject: tuple[str, ...]


class Metered(Struct, frozen=True):
    """A ticket's running total and its hold, both as they now stand."""

    ticket: str
    usage: Usage
    held_microusd: int


class Settled(Struct, frozen=True, kw_only=True):
    ticket: str
    result: Result
    usage: Usage = Usage()
    held_microusd: int = 0  # of a request that never came back, which is charged in full
    served: tuple[Range, ...] = ()
    served_in_part: tuple[str, ...] = ()  # files of which it was shown a piece of a line
    artifacts: tuple[Artifact, ...] = ()
    transcript: str = ""
    sandbox_fault: str = ""


class Reclaimed(Struct, frozen=True):
    """No agent is running: tickets that are still open were lost."""


class Remasked(Struct, frozen=True):
    """Agents have found secrets that the survey did not. The masker holds them, and is never stored."""

    masker: Masker


class Ending(Struct, frozen=True):
    """Nothing more is done. With no `stop`, the state decides whether the run is complete."""

    at: str
    stop: Stop | None = None


class Published(Struct, frozen=True):
    """The run folder is written. With a `stop`, it could not be written whole."""

    stop: Stop | None = None


Event: TypeAlias = (
    Started
    | Tried
    | Planned
    | Declined
    | Unfunded
    | WaveOpened
    | Advanced
    | Issued
    | Metered
    | Settled
    | Reclaimed
    | Remasked
    | Ending
    | Published
)


def artifact_path(agent_id: str, name: str) -> str:
    return f"agents/{agent_id}/artifacts/{name}"


def run_artifact(agent_id: str, number: int) -> str:
    return artifact_path(agent_id, f"run-{number}.txt")


def receipt_artifact(agent_id: str, receipt: Receipt) -> str:
    return artifact_path(agent_id, f"receipt-{receipt.trial}.json")
