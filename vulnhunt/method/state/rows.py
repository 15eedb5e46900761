"""The state of one audit. These structs are the rows of the database, so a change to one needs a migration."""

from collections import Counter
from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from sandbox.interface import Receipt, Toolchain
from vulnhunt.formats import run
from vulnhunt.formats.records import Level, Record
from vulnhunt.formats.start import Start, Startup
from vulnhunt.formats.units import Check, PriorStatus, Unit
from vulnhunt.method.contract.submissions import Claim, Recon, Reopen, Trust, Verdict
from vulnhunt.method.state.budget import RECON_AGENTS, Account, Reserves, Stop
from vulnhunt.method.target.survey import Range

Phase: TypeAlias = Literal[
    "accepted", "reconnaissance", "planning", "hunting", "critic", "final_critic", "validation", "reporting", "ended"
]
Fault: TypeAlias = Literal["failed", "refused", "model_unavailable", "cost_ceiling", "lost"]

ROLES: tuple[run.Role, ...] = ("recon", "hunter", "critic", "verifier", "reviewer")

# Work is given up after three failed agents. One lost to a crash is less likely to be the work's fault.
STRIKES: dict[Fault, int] = {"lost": 1, "failed": 5, "refused": 15, "cost_ceiling": 0, "model_unavailable": 0}
STRIKES_MAX = 15


class Spec(Struct, frozen=True, kw_only=True):
    """What a run was asked to do."""

    target: str
    repo: str
    profile: run.Profile = "standard"
    budget: int | None = None
    max_cost_microusd: int | None = None
    waves_max: int = 5
    scope: tuple[str, ...] = ()
    exclude: tuple[str, ...] = ()  # patterns
    domain: str | None = None
    diff: str | None = None
    model: str = run.BUILTIN
    verifier_model: str = run.BUILTIN
    toolchain: str | None = None
    no_sandbox: str = ""  # why none is to be used
    facts: tuple[tuple[str, str], ...] = ()
    start: Start | None = None  # the project file's
    alerts: tuple[run.Alert, ...] = ()


class AtBase(Struct, frozen=True):
    """How a finding stood before the change that a --diff run audits."""

    severity: Level | None
    entry: str  # the symbol where its trace began
    trace_code: str = ""  # as in its anchor
    places: int = 1


class Recalled(Struct, frozen=True, kw_only=True):
    """An earlier finding or lead, and what today's source says of it."""

    earlier: run.Earlier
    source: Literal["same", "changed", "rewritten", "deleted", "unknown"] = "unknown"
    by_rules: bool = False  # the built-in analyst has derived it
    rules: str = ""  # its digest then, if that is known
    units: tuple[str, ...] = ()  # coverage ids of those in which a hunter would meet it
    beside: tuple[str, ...] = ()  # open questions that stood while it did, and so are about other code
    at_base: AtBase | None = None
    closed: run.Earlier | None = None  # an earlier run's word that it is fixed, on source that has changed again
    # For a triage decision that has no `trace_code`: the one that a run has since given it, or else
    # whether the code that its trace uses is known to be as it was.
    decided_on: str = ""
    undisturbed: bool = False


class Progress(Struct, frozen=True, kw_only=True):
    phase: Phase = "accepted"
    toolchain: Toolchain | None = None
    no_sandbox: str = ""
    startups: tuple[Startup, ...] = ()
    notices: tuple[str, ...] = ()
    reused: tuple["Ticket", ...] = ()  # earlier runs' reconnaissance, which spends nothing of this run's budget
    recon_bases: tuple[tuple[str, str], ...] = ()  # by topic, as in the metadata
    architecture: str = ""
    recalled: tuple[Recalled, ...] = ()
    rules: str = ""  # as in the metadata
    agents_planned: int = 0
    wave: int = 0
    reserves: Reserves = Reserves()
    final_critic_agreed: bool = False
    critic_assessment: str = ""
    gaps: tuple[Stop, ...] = ()  # those that belong to no unit or candidate
    skipped: tuple[run.Unexamined, ...] = ()  # application code in scope that has no unit
    failed: tuple[str, ...] = ()  # files on which the built-in analyst crashed or ran out of time
    unreadable: str = ""  # the same as a list of names, in a plan of format 1
    ending: Stop | None = None
    ended_at: str | None = None


class Work(Struct, frozen=True, kw_only=True):
    """A unit, and what is needed to assign it."""

    unit: Unit
    ranges: tuple[Range, ...]
    rank: tuple[int, ...]  # lower goes first
    cluster: str = ""  # units of one cluster share source
    application: bool = True  # it holds application code
    handle: str = ""  # a short name for agents; the keeper gives it
    notes: tuple[str, ...] = ()
    strikes: int = 0
    last_fault: str = ""
    apart: bool = False  # it was refused among other surfaces, so its next hunter gets only its own
    # Why it is deferred. Only a `Reason` makes the run incomplete.
    excuse: run.Reason | Literal["no_rules", "unchanged", "quick", "carried"] | None = None


class Reach(Struct, frozen=True, kw_only=True):
    """The entry point at which a trace starts."""

    route: str  # such as `POST /orders`, or the handler's name
    guards: tuple[str, ...] = ()
    is_local: bool = False  # a command or a library's function


class Derivation(Struct, frozen=True, kw_only=True):
    """What the built-in analyst knows of a lead that its own rules derived."""

    traced: bool  # by following outside input, and not by a check of one place
    held: bool  # it ran hostile input into the sink, with no effect and no error
    unsure: bool = False  # the input may not be what reaches the sink, a schema may hold it, or it has no route


class Located(Struct, frozen=True, kw_only=True):
    """A claim that passed the evidence rules, with what the snapshot says of its lines."""

    claim: Claim
    fingerprint: str
    anchor: run.Anchor
    scopes: tuple[str, ...]  # the symbol around each step of the trace
    excerpts: tuple[run.Excerpt, ...]
    prior_status: PriorStatus = "none"
    disproved: tuple[Record, run.Detail] | None = None  # an earlier rejection of this claim on this same source
    reach: Reach | None = None
    places: tuple["Located", ...] = ()  # each of the claim's, as a claim of its own


class Candidate(Struct, frozen=True, kw_only=True):
    located: Located
    units: tuple[str, ...]  # handles
    stage: Literal["proposed", "validating", "drafted", "reviewing", "final", "abandoned", "merged"] = "proposed"
    merged_into: str = ""  # the fingerprint of the candidate of which it is a place
    other_ways: tuple[Located, ...] = ()  # claims of this root cause from other entry points, or by other attackers
    finders: tuple[str, ...] = ()
    checks: tuple[Check, ...] = ()
    artifacts: tuple[tuple[str, str], ...] = ()
    verdict: Verdict | None = None
    derived: Derivation | None = None  # came with the verdict
    trust: tuple[Trust, ...] = ()  # that its rejection rests on
    receipts: tuple[Receipt, ...] = ()
    receipt_paths: tuple[str, ...] = ()
    verifiers: tuple[str, ...] = ()
    set_aside: bool = False  # its record check is paid for
    generation: int = 0  # how many verifiers lie between it and a hunter
    strikes: int = 0
    last_fault: str = ""
    abandoned: Stop | None = None

    @property
    def fingerprint(self) -> str:
        return self.located.fingerprint


class Ticket(Struct, frozen=True, kw_only=True):
    """The right to one invocation. Its id is the agent's."""

    id: str
    role: run.Role
    wave: int
    subject: tuple[str, ...]  # a topic, a critic's phase, units' handles or a fingerprint
    state: Literal["open", "done"] | Fault = "open"
    detail: str = ""
    usage: run.Usage = run.Usage()
    held_microusd: int = 0
    served: tuple[Range, ...] = ()
    served_in_part: tuple[str, ...] = ()  # files of which it was shown a piece of a line
    artifacts: tuple[tuple[str, str], ...] = ()  # (path, SHA-256)
    sandbox_fault: str = ""  # why its last command or replay could not be run
    recon: Recon | None = None
    hardening: tuple[run.Hardening, ...] = ()
    requests: tuple[Reopen, ...] = ()  # the units that it asked to have hunted


class Change(Struct, frozen=True, kw_only=True):
    """Rows to insert or replace, all or none, and a line for those who watch."""

    progress: Progress | None = None
    works: tuple[Work, ...] = ()
    candidates: tuple[Candidate, ...] = ()
    tickets: tuple[Ticket, ...] = ()
    news: tuple[str, ...] = ()


class View(Struct, frozen=True, kw_only=True):
    """The whole state at one moment."""

    spec: Spec
    progress: Progress
    account: Account
    works: tuple[Work, ...]
    candidates: tuple[Candidate, ...]
    tickets: tuple[Ticket, ...]

    @property
    def with_reused(self) -> tuple[Ticket, ...]:
        """Its tickets, after those of the reconnaissance that it took from earlier runs."""
        return (*self.progress.reused, *self.tickets)


class Audit:
    """The keeper's working copy. Totals are kept up as rows change, so no update costs more on a larger ledger."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec
        self.progress = Progress()
        self.works: dict[str, Work] = {}
        self.handles: dict[str, str] = {}  # by coverage_id
        self.candidates: dict[str, Candidate] = {}
        self.tickets: dict[str, Ticket] = {}
        self.tally: Counter[str] = Counter()

    def apply(self, change: Change) -> None:
        self.progress = change.progress or self.progress
        for work in change.works:
            self._recount(self.works.get(work.handle), work)
            self.works[work.handle] = work
            self.handles[work.unit.coverage_id] = work.handle
        for candidate in change.candidates:
            self._recount(self.candidates.get(candidate.fingerprint), candidate)
            self.candidates[candidate.fingerprint] = candidate
        for ticket in change.tickets:
            self._recount(self.tickets.get(ticket.id), ticket)
            self.tickets[ticket.id] = ticket

    def _recount(self, old: Work | Candidate | Ticket | None, new: Work | Candidate | Ticket) -> None:
        for key, amount in _counts(old) if old else ():
            self.tally[key] -= amount
        for key, amount in _counts(new):
            self.tally[key] += amount

    def account(self) -> Account:
        tally, reused = self.tally, {each.subject[0] for each in self.progress.reused}
        return Account(
            profile=self.spec.profile,
            budget=self.spec.budget,
            spent=len(self.tickets),
            reserves=self.progress.reserves,
            recon_unstarted=RECON_AGENTS - sum(topic in reused or tally[f"topic:{topic}"] > 0 for topic in TOPICS),
            waiting=tally["stage:proposed"],
            set_aside=tally["set_aside"],
            max_cost_microusd=self.spec.max_cost_microusd,
            cost_microusd=tally["cost"],
            held_microusd=tally["held"],
            recon_microusd=tally["money:recon"],
            hunters_microusd=tally["money:hunter"],
            priced_out=tuple(role for role in ROLES if tally[f"cost_ceiling:{role}"]),
            model_lost=any(tally[f"model_unavailable:{role}"] for role in ROLES),
        )

    def view(self) -> View:
        return View(
            spec=self.spec,
            progress=self.progress,
            account=self.account(),
            works=tuple(self.works.values()),
            candidates=tuple(
                candidate for _, candidate in sorted(self.candidates.items()) if candidate.stage != "merged"
            ),
            tickets=tuple(self.tickets.values()),
        )


TOPICS = ("product", "principals", "surfaces", "execution")


def verdict_of(candidate: Candidate) -> str:
    """The name of a final candidate's verdict. One with none of its own is an earlier run's rejection."""
    return str(candidate.verdict.__struct_config__.tag) if candidate.verdict else "rejected"


def _counts(row: Work | Candidate | Ticket) -> Iterator[tuple[str, int]]:
    match row:
        case Work():
            yield f"unit:{row.unit.status}", 1
        case Candidate():
            yield f"stage:{row.stage}", 1
            yield "set_aside", row.set_aside
            if row.stage == "final":
                yield f"verdict:{verdict_of(row)}", 1
        case Ticket():
            yield f"role:{row.role}", 1
            yield f"{row.state}:{row.role}", 1
            yield "open", row.state == "open"
            yield "tokens", row.usage.input_tokens + row.usage.output_tokens
            yield "cost", row.usage.cost_microusd
            yield "held", row.held_microusd
            yield f"money:{row.role}", row.usage.cost_microusd + row.held_microusd
            if row.role == "recon":
                yield f"topic:{row.subject[0]}", 1
