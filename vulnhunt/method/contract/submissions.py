"""What agents may submit. Some of it is stored, so the limits on it, which may tighten, are apart in `schemas`."""

from typing import Literal, TypeAlias

from sandbox.interface import Reproduction
from vulnhunt.formats.records import Closed, CodeChange, Condition, Confidence, Severity, ValidationPlan
from vulnhunt.formats.start import Service


class Cite(Closed, frozen=True):
    file: str
    line: int
    quote: str
    description: str

    @property
    def place(self) -> tuple[str, int]:
        return self.file, self.line


class Claim(Closed, frozen=True, kw_only=True):
    """One defect."""

    title: str
    description: str
    cwe: int
    attacker: str
    affected: str
    root_cause: Cite
    trace: tuple[Cite, ...]
    facts: tuple[str, ...] = ()
    access: Literal["anonymous", "signed_in", "privileged", "unknown"] = "unknown"
    places: tuple[Cite, ...] = ()

    @property
    def traced(self) -> tuple[Cite, ...]:
        """The lines that a reproduction is held to."""
        return (self.root_cause, *self.trace)

    @property
    def causes(self) -> tuple[Cite, ...]:
        return (self.root_cause, *self.places)

    @property
    def cites(self) -> tuple[Cite, ...]:
        return (*self.traced, *self.places)


class Checked(Closed, frozen=True, kw_only=True):
    """Something that you checked."""

    paths: tuple[str, ...]
    invariant: str
    result: str
    run: int | None = None


class Surface(Closed, frozen=True, kw_only=True):
    """Source that needs a look for one attack class."""

    file: str
    symbol: str = ""
    attack_class: str
    reason: str


class Invariant(Closed, frozen=True, kw_only=True):
    """A rule of this application about money, state or ownership, and where it is enforced."""

    statement: str
    file: str
    symbol: str = ""


class DomainChoice(Closed, frozen=True, kw_only=True):
    """A companion domain whose kind of boundary this target has."""

    domain: str
    files: tuple[str, ...]
    reason: str


class Focus(Closed, frozen=True):
    """An area that needs an agent of its own before it can be planned."""

    path: str
    question: str


class StartProposal(Closed, frozen=True, kw_only=True):
    """A way to start the web application. It is tried before anyone relies on it."""

    folder: str = "."
    services: tuple[Service, ...] = ()
    variables: tuple[str, ...] = ()
    setup: tuple[str, ...] = ()
    serve: str


class Trust(Closed, frozen=True, kw_only=True):
    """A power that an actor is meant to have, or meant not to have, and who says so."""

    actor: str
    power: str
    trusted: bool
    facts: tuple[str, ...] = ()
    cites: tuple[Cite, ...] = ()


class Recon(Closed, frozen=True, kw_only=True):
    summary: str
    trust: tuple[Trust, ...] = ()
    valuable: tuple[str, ...] = ()
    surfaces: tuple[Surface, ...] = ()
    invariants: tuple[Invariant, ...] = ()
    domains: tuple[DomainChoice, ...] = ()
    focus: tuple[Focus, ...] = ()
    start: StartProposal | None = None


class Answer(Closed, frozen=True, kw_only=True):
    """The outcome of one unit, or of several for which the same checks hold."""

    units: tuple[str, ...]
    status: Literal["covered", "candidate", "blocked", "not_reached"]
    checks: tuple[Checked, ...] = ()
    unresolved: tuple[str, ...] = ()


class Found(Closed, frozen=True):
    units: tuple[str, ...]
    claim: Claim
    checks: tuple[Checked, ...] = ()


class Note(Closed, frozen=True, kw_only=True):
    """A missing good practice that harms nobody by itself, at a line that you were shown."""

    file: str
    line: int
    quote: str
    cwe: int
    note: str

    @property
    def cite(self) -> Cite:
        return Cite(self.file, self.line, self.quote, self.note)


class Hunt(Closed, frozen=True, kw_only=True):
    answers: tuple[Answer, ...]
    candidates: tuple[Found, ...] = ()
    hardening: tuple[Note, ...] = ()
    surfaces: tuple[Surface, ...] = ()


class Reopen(Closed, frozen=True):
    unit: str
    reason: str


class HuntNote(Closed, frozen=True):
    """A hardening note that may be a defect."""

    number: int
    reason: str


class Merge(Closed, frozen=True):
    """Candidates with one cause and one fix."""

    candidates: tuple[str, ...]


class Critique(Closed, frozen=True, kw_only=True):
    assessment: str
    missing: tuple[Surface, ...] = ()
    reopen: tuple[Reopen, ...] = ()
    hunt_notes: tuple[HuntNote, ...] = ()
    merge: tuple[Merge, ...] = ()


class _Verdict(Closed, frozen=True, kw_only=True, tag_field="verdict"):
    checks: tuple[Checked, ...]


class Confirm(_Verdict, frozen=True, kw_only=True, tag="confirmed"):
    """The boundary failed in the sandbox."""

    claim: Claim | None = None
    reproduction: Reproduction
    observed_result: str
    intended_behavior: str
    conditions: tuple[Condition, ...] = ()
    fix: str
    code_changes: tuple[CodeChange, ...] = ()
    regression_case: str
    severity: Severity
    confidence: Confidence


class Suspect(_Verdict, frozen=True, kw_only=True, tag="needs_validation"):
    """The trace holds, but one exact fact is missing."""

    claim: Claim | None = None
    blockers: tuple[str, ...]
    validation_plan: ValidationPlan
    fix: str | None = None


class Reject(_Verdict, frozen=True, kw_only=True, tag="rejected"):
    """The claim is disproved."""

    reason: str
    ground: str = ""  # format 1 has none
    rests_on: tuple[str, ...] = ()
    everywhere: bool = False


class Uphold(_Verdict, frozen=True, kw_only=True, tag="verified"):
    """The record is right as it stands."""


Verdict: TypeAlias = Confirm | Suspect | Reject


class Validation(Closed, frozen=True):
    result: Verdict
    other_defects: tuple[Claim, ...] = ()


class Review(Closed, frozen=True):
    result: Uphold | Verdict
    other_defects: tuple[Claim, ...] = ()


Submission: TypeAlias = Recon | Hunt | Critique | Validation | Review
