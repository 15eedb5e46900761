"""A run as its folder holds it. Every report is derived from a `Run`, so prose and JSON cannot disagree."""

from typing import Any, Literal, TypeAlias

from msgspec import Struct

from sandbox.interface import Receipt, Reproduction, Toolchain
from vulnhunt.formats.project import Dismissal
from vulnhunt.formats.records import Closed, Evidence, Level, Record
from vulnhunt.formats.start import Startup
from vulnhunt.formats.units import PriorStatus, Status, Unit

FORMAT_VERSION = 2
BUILTIN = "builtin"  # the analyst, where a model is named

Role: TypeAlias = Literal["recon", "hunter", "critic", "verifier", "reviewer"]
Profile: TypeAlias = Literal["quick", "standard", "deep"]
RunStatus: TypeAlias = Literal["in_progress", "complete", "incomplete"]
Fate: TypeAlias = Literal["fixed", "disproved", "only_a_lead", "not_looked_at_again"]
Basis: TypeAlias = Literal[
    "rejected_after_change",
    "statement_gone",
    "rules_no_longer_match",
    "file_gone",
    "rejected",
    "not_confirmed_again",
    "no_verdict",
    "out_of_scope",
    "not_found_by_rules",
    "other_rules",
    "may_have_moved",
    "not_examined",
    "may_stand",
    "run_not_at_hand",
]
Reason: TypeAlias = Literal[
    "budget_cannot_fund_reconnaissance_and_reserves",
    "budget_cannot_reserve_critics_and_validation",
    "critic_budget_exhausted",
    "validation_budget_exhausted",
    "cost_ceiling_reached",
    "wave_cap_reached",
    "nothing_examined",
    "model_unavailable",
    "agent_failures",
    "cancelled",
    "internal_error",
]


class SourceRef(Struct, frozen=True, kw_only=True):
    snapshot: str  # a hash of every path and content
    commit: str | None = None
    dirty: bool = False
    remote: str | None = None
    prefix: str = ""  # the target's folder within its repository, with a closing slash; empty for the root


class Usage(Struct, frozen=True, kw_only=True):
    """Tokens and what they cost. Cached and cache-written tokens are parts of `input_tokens`."""

    requests: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    cost_microusd: int = 0
    estimated: bool = False  # some of it was not reported by the server
    unpriced: bool = False  # some of it has no known price, so the cost is too low

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            requests=self.requests + other.requests,
            input_tokens=self.input_tokens + other.input_tokens,
            cached_tokens=self.cached_tokens + other.cached_tokens,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            output_tokens=self.output_tokens + other.output_tokens,
            cost_microusd=self.cost_microusd + other.cost_microusd,
            estimated=self.estimated or other.estimated,
            unpriced=self.unpriced or other.unpriced,
        )


class Spending(Struct, frozen=True, kw_only=True):
    """What one phase used."""

    role: Role
    model: str
    agents: int
    failed: int
    usage: Usage


class Unvalidated(Struct, frozen=True, kw_only=True):
    """A candidate with no independent verdict. It is in the ledger and never in findings.json."""

    fingerprint: str
    title: str
    file: str
    line: int
    reason: str


class Unexamined(Struct, frozen=True):
    """Application code in scope that nobody examined to a conclusion."""

    paths: tuple[str, ...]
    why: str


class Excluded(Struct, frozen=True, kw_only=True):
    """What the operator left out, with --exclude or in the project file."""

    pattern: str
    reason: str  # --exclude gives none
    files: int
    named: tuple[str, ...]  # the first of them


class Hardening(Closed, frozen=True):
    """A missing good practice that harms nobody by itself."""

    file: str
    note: str
    line: int = 0  # format 1 has none, and no CWE
    cwe: int | None = None

    @property
    def where(self) -> str:
        return self.file + f":{self.line}" * bool(self.line) + f" (CWE-{self.cwe})" * bool(self.cwe)


class Unhunted(Struct, frozen=True, kw_only=True):
    """A look that an agent asked for, and that no hunter took."""

    by: str
    surface: str
    attack_class: str
    reason: str  # the agent's
    why_not: str


class Alert(Struct, frozen=True, kw_only=True):
    """Another scanner's alert, and what became of it."""

    tool: str
    rule: str
    file: str
    line: int
    message: str
    cwe: int | None = None
    fingerprint: str | None = None  # of the record that is its verdict
    outcome: str = ""  # that verdict, or why it has none
    unit_status: Status | None = None  # of the unit that holds its line, where that raised no candidate on it
    withdrawn: bool = False  # its own scanner says that it is gone, or no defect

    @property
    def is_unjudged(self) -> bool:
        return not (self.fingerprint or self.withdrawn)


class Triage(Struct, frozen=True, kw_only=True):
    fingerprint: str = ""
    state: Literal["false-positive", "accepted", "open"]
    reason: str
    author: str
    decided_at: str
    until: str | None = None
    code: str = ""  # the anchor's, when decided
    trace_code: str = ""  # likewise; format 1 has none
    reopened: str = ""  # why the decision no longer holds
    source: str = ""  # the project file that holds it, if one does

    @property
    def suppresses(self) -> bool:
        return self.state != "open" and not self.reopened


class Urgency(Struct, frozen=True, kw_only=True):
    """How soon a person should read a lead. It is no severity."""

    priority: Literal["P1", "P2", "P3"]
    reason: str
    worst: Level  # the most that this kind of defect can do
    traced: bool  # outside input is traced to the sink
    tried: bool  # it was run as far as the sink, and the boundary held
    route: str = ""
    guards: tuple[str, ...] = ()
    advice: str = ""  # on the fix


class Earlier(Struct, frozen=True, kw_only=True):
    """A finding or lead of an earlier run that this run does not report as strongly, and what became of it."""

    fingerprint: str
    title: str
    file: str
    line: int
    severity: Level | None  # None for a lead
    recorded_in: str  # a run id
    code: str = ""  # as in an anchor; empty if the root cause is no longer to be found
    trace_code: str = ""  # likewise
    fate: Fate = "not_looked_at_again"
    basis: Basis | None = None  # what its fate rests on; format 1 has only the reason
    reason: str = ""
    closed_in: str = ""  # the run that found it fixed or disproved it
    in_scope: bool = False
    predates_change: bool = False
    triage: Triage | None = None
    urgency: Urgency | None = None  # of a lead, when it was recorded
    cwe: int | None = None
    places: tuple[Evidence, ...] = ()  # its other places


class Reconnoitred(Struct, frozen=True, kw_only=True):
    """What one reconnaissance agent answered, kept for later runs."""

    subject: tuple[str, ...]  # its topic, and the path of a focus
    basis: str  # a digest of the model, the operator's facts and the rest that it was told
    read: tuple[str, ...]  # the files of which it was shown a line
    answer: dict[str, Any]


class Metadata(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    vulnhunt_version: str
    run_id: str
    repo: str
    target: str
    source_ref: SourceRef
    inputs: str = ""  # a digest of the source, the settings and this release
    profile: Profile
    scope_paths: tuple[str, ...] = ()
    domain: str | None = None
    diff: str | None = None
    ref: str | None = None
    project: str | None = None  # the project file that counted
    project_triage: tuple[Dismissal, ...] = ()
    excluded: tuple[Excluded, ...] = ()
    confirmed_only: bool = False
    budget: int | None = None
    max_cost_usd: float | None = None
    agents_spent: int = 0
    agents_planned: int = 0  # what the first ledger would have needed, before any candidate
    spending: tuple[Spending, ...] = ()
    model: str = BUILTIN
    verifier_model: str = BUILTIN
    rules: str = ""  # the built-in analyst's digest; empty if it had no role, or changed during the run
    toolchain: Toolchain | None = None
    startups: tuple[Startup, ...] = ()  # without their state, routes and output
    no_sandbox: str = ""  # why the run is source-only
    sandbox_faults: int = 0  # verifiers that the sandbox failed, so that a lead might have been confirmed
    execution_policy: str = "sandboxed-source-and-local-only"
    selected_companion_files: tuple[str, ...] = ()
    operator_class_files: tuple[str, ...] = ()
    operator_facts: tuple[tuple[str, str], ...] = ()
    prior_run_paths: tuple[str, ...] = ()
    shared_file_owners: tuple[str, ...] = ("ledger-keeper",)
    started_at: str
    ended_at: str | None = None
    run_status: RunStatus = "in_progress"
    incomplete_reason: Reason | None = None
    incomplete_detail: str = ""
    partial: bool = False
    partial_reasons: tuple[str, ...] = ()
    notices: tuple[str, ...] = ()  # what the run said as it went, such as an unreadable earlier ledger
    waves: int = 0
    coverage_clean: bool = False  # only the final critic's agreement sets it
    critic_assessment: str = ""  # of the last critic that answered
    unexamined: tuple[Unexamined, ...] = ()
    unvalidated: tuple[Unvalidated, ...] = ()
    earlier: tuple[Earlier, ...] = ()
    hardening: tuple[Hardening, ...] = ()
    unhunted: tuple[Unhunted, ...] = ()
    trust: tuple[str, ...] = ()  # who is trusted with what, as reconnaissance settled it
    reconnaissance: tuple[Reconnoitred, ...] = ()  # of a model, in a run that is not narrowed
    alerts: tuple[Alert, ...] = ()
    artifacts: tuple[tuple[str, str], ...] = ()  # (path in the run folder, SHA-256)

    @property
    def narrowed(self) -> bool:
        return bool(self.scope_paths or self.domain or self.diff)

    @property
    def model_free(self) -> bool:
        return self.model == self.verifier_model == BUILTIN


class FileCoverage(Struct, frozen=True, kw_only=True):
    path: str
    state: Literal["read", "partly_read", "not_read", "skipped"]
    reason: str
    sha256: str = ""
    lines: int = 0
    lines_read: int = 0


class Excerpt(Struct, frozen=True, kw_only=True):
    """A cited line in its context, with secrets masked and very long lines cut."""

    file: str
    line: int
    first: int  # the number of lines[0]
    lines: tuple[str, ...]


class Anchor(Struct, frozen=True, kw_only=True):
    """What a fingerprint is made from, kept so that a later run can recognise the root cause."""

    file: str
    line: int
    symbol: str
    family: str
    statement: str  # a hash of the normalised statement
    ordinal: int
    code: str  # a hash of the normalised enclosing symbol
    trace_code: str = ""  # a hash of the functions on its trace and of all that they use; a secret has none


class Detail(Struct, frozen=True, kw_only=True):
    """What findings.json has no key for."""

    fingerprint: str
    cwe: int
    anchor: Anchor
    attacker: str
    affected: str
    excerpts: tuple[Excerpt, ...]
    finders: tuple[str, ...]
    verifiers: tuple[str, ...]
    facts: tuple[str, ...] = ()
    trust: tuple[str, ...] = ()  # the statements of trust that a rejection rests on
    reproduction: Reproduction | None = None
    receipts: tuple[Receipt, ...] = ()
    receipt_paths: tuple[str, ...] = ()  # each receipt is also this artifact, as JSON
    regression_case: str = ""
    reviewed: tuple[str, ...] = ()  # the files that its verdict rests on
    prior_status: PriorStatus = "none"
    predates_change: bool = False  # in a --diff run: known at the base, and no worse now
    triage: Triage | None = None
    urgency: Urgency | None = None  # of a lead; format 1 has none

    @property
    def suppressed(self) -> bool:
        return self.triage is not None and self.triage.suppresses


class Run(Struct, frozen=True, kw_only=True):
    metadata: Metadata
    architecture: str = ""  # plain text: paragraphs, and headings that start with "## "
    ledger: tuple[Unit, ...] = ()  # in coverage_id order
    files: tuple[FileCoverage, ...] = ()
    findings: tuple[Record, ...] = ()  # in fingerprint order
    details: tuple[Detail, ...] = ()  # one for each record, in the same order
