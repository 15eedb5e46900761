"""What the index holds. These are stored and sent to clients, so a new field needs a default."""

import hashlib
from typing import Literal, TypeAlias, get_args

from msgspec import Struct, convert
from msgspec.structs import replace

from vulnhunt.formats.records import Level
from vulnhunt.formats.run import Reason, RunStatus, Triage

State: TypeAlias = Literal["open", "false-positive", "accepted", "fixed", "disproved"]
Priority: TypeAlias = Literal["P1", "P2", "P3"]
Grade: TypeAlias = Literal["critical", "high", "medium", "low", "informational", "P1", "P2", "P3"]

STATES: tuple[State, ...] = get_args(State)
DISMISSED: tuple[State, ...] = ("false-positive", "accepted")
CLOSED: tuple[State, ...] = ("fixed", "disproved")
GRADES: tuple[Grade, ...] = get_args(Grade)  # a finding's severity or a lead's priority, in the order of reading


def finding_id(repo_key: str, fingerprint: str) -> str:
    return hashlib.sha256(f"{repo_key}/{fingerprint}".encode()).hexdigest()[:16]


class Finding(Struct, frozen=True, kw_only=True):
    """A finding or lead of a repository's main branch, across all of its runs."""

    id: str
    repo: str
    repo_key: str
    fingerprint: str
    state: State
    severity: Level | None  # None for a lead
    priority: Priority | None  # of a lead
    cwe: int | None
    title: str
    file: str
    line: int
    first_seen: str
    last_seen: str
    changed_at: str  # when it came into its state
    run_id: str  # the last run that recorded it
    note: str = ""  # what closed it, or why the latest run did not report it as strongly
    triage: Triage | None = None

    @property
    def grade(self) -> Grade:
        return self.severity or self.priority or "P2"


class Happening(Struct, frozen=True, kw_only=True):
    """One line of a finding's history."""

    at: str
    kind: Literal["first_seen", "confirmed", "fixed", "disproved", "reopened", "triaged"]
    text: str = ""
    run_id: str | None = None
    triage: Triage | None = None


class Decided(Struct, frozen=True, kw_only=True):
    """A decision, with what it is about."""

    id: str  # the finding's; one that only a pull request has is not in the index
    repo: str
    repo_key: str
    title: str
    file: str
    line: int
    triage: Triage


def decided_of(finding: Finding, triage: Triage) -> Decided:
    return convert(replace(finding, triage=triage), Decided, from_attributes=True)


class Counts(Struct, frozen=True, kw_only=True):
    """Of what is open."""

    critical: int = 0
    high: int = 0
    medium: int = 0
    low: int = 0
    informational: int = 0
    P1: int = 0
    P2: int = 0
    P3: int = 0

    @property
    def confirmed(self) -> int:
        return self.critical + self.high + self.medium + self.low + self.informational

    @property
    def leads(self) -> int:
        return self.P1 + self.P2 + self.P3


class Gap(Struct, frozen=True, kw_only=True):
    """Application code that nobody examined, for one reason."""

    why: str
    files: int
    named: tuple[str, ...]  # the first of them


class Audited(Struct, frozen=True, kw_only=True):
    """One run that has ended, and what it did not look at."""

    run_id: str
    started_at: str
    ended_at: str
    run_status: RunStatus
    incomplete_reason: Reason | None = None
    commit: str | None = None
    model: str = "builtin"
    cost_usd: float = 0.0
    units: int = 0  # those that apply, in scope or not
    units_not_examined: int = 0
    files_not_examined: int | None = 0  # of application code; None if the run did not say
    files_excluded: int = 0
    gaps: tuple[Gap, ...] = ()  # the largest
    partial_reasons: tuple[str, ...] = ()

    @property
    def has_gaps(self) -> bool:
        return bool(self.units_not_examined if self.files_not_examined is None else self.files_not_examined)


class Repo(Struct, frozen=True, kw_only=True):
    """A repository as one user has it, or as several share it."""

    repo: str
    repo_key: str  # its folder under runs/
    target: str
    user: str | None  # None if it is shared
    last_whole: Audited | None = None  # complete, of the main branch, and not narrowed
    last_run: Audited | None = None  # of the main branch
    open: Counts = Counts()
    dismissed: int = 0
    closed: int = 0
    runs: int = 0
    runs_unreadable: int = 0  # since its last whole audit; their folders were gone or damaged
    cost_usd: float = 0.0  # of all its runs, pull requests included
    cost_30_days_usd: float = 0.0
    unpriced: bool = False  # a model had no price, so the costs are too low
    refused: str = ""  # why the last sweep could not start an audit of it


class Day(Struct, frozen=True, kw_only=True):
    day: str
    confirmed: int  # open at its end
    leads: int
    cost_usd: float  # of the runs that ended on it


class Overview(Struct, frozen=True, kw_only=True):
    """Of all that the caller may see."""

    open: Counts
    dismissed: int
    closed: int
    opened_7_days: int  # and still open
    fixed_7_days: int
    repos: int
    never_audited: int  # with no whole audit
    stale: int  # whose last whole audit is older than `stale_days`
    with_gaps: int  # whose last whole audit left application code unexamined
    stale_days: int
    runs_not_indexed: int  # while this is not 0, the other numbers are too low
    runs_unreadable: int
    days: tuple[Day, ...]  # oldest first, up to today
