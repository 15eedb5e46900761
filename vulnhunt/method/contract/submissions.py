"""What agents may submit. These types are also the JSON Schemas that a model is shown, descriptions included."""

from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from sandbox.interface import Reproduction
from vulnhunt.formats.records import Closed, CodeChange, Condition, Confidence, Severity, ValidationPlan
from vulnhunt.formats.run import Hardening

Line: TypeAlias = Annotated[str, Meta(min_length=1, max_length=2000)]
Prose: TypeAlias = Annotated[str, Meta(min_length=1, max_length=8000)]
Handles: TypeAlias = Annotated[tuple[str, ...], Meta(min_length=1, max_length=1000, description='Unit ids, like "u7".')]


class Cite(Closed, frozen=True):
    """A line that you were shown."""

    file: str
    line: Annotated[int, Meta(ge=1)]
    quote: Annotated[Line, Meta(description="Text copied from that one line.")]
    description: Line


class Claim(Closed, frozen=True, kw_only=True):
    """One defect."""

    title: Annotated[str, Meta(min_length=1, max_length=200)]
    description: Prose
    cwe: Annotated[int, Meta(ge=1, le=9999)]
    attacker: Annotated[Line, Meta(description="Who can do it, and with what access.")]
    affected: Annotated[Line, Meta(description="Whose data or authority is harmed.")]
    root_cause: Annotated[Cite, Meta(description="The line that a fix would change, and what is wrong with it.")]
    trace: Annotated[tuple[Cite, ...], Meta(min_length=1, max_length=40, description="Entry point first, sink last.")]
    facts: Annotated[tuple[str, ...], Meta(description="Ids of the operator's facts that this rests on.")] = ()

    @property
    def cites(self) -> tuple[Cite, ...]:
        return (self.root_cause, *self.trace)


class Checked(Closed, frozen=True, kw_only=True):
    """Something that you checked."""

    paths: Annotated[tuple[str, ...], Meta(min_length=1, max_length=1000, description="Files that you read for it.")]
    invariant: Annotated[Line, Meta(description="What must hold.")]
    result: Annotated[Line, Meta(description="What you saw.")]
    run: Annotated[int | None, Meta(description="The number of the `run` call that shows it, if any.")] = None


Checks: TypeAlias = Annotated[tuple[Checked, ...], Meta(min_length=1, max_length=20)]


class Surface(Closed, frozen=True, kw_only=True):
    """Source that needs a look for one attack class."""

    file: str
    symbol: Annotated[str, Meta(description="As `outline` names it; leave out for the whole file.")] = ""
    attack_class: str
    reason: Line


Surfaces: TypeAlias = Annotated[tuple[Surface, ...], Meta(max_length=100)]


class Invariant(Closed, frozen=True, kw_only=True):
    """A rule of this application about money, state or ownership, and where it is enforced."""

    statement: Line
    file: str
    symbol: str = ""


class DomainChoice(Closed, frozen=True, kw_only=True):
    """A companion domain whose kind of boundary this target has."""

    domain: str
    files: Annotated[tuple[str, ...], Meta(min_length=1, max_length=20, description="Where that boundary is.")]
    reason: Line


class Focus(Closed, frozen=True):
    """An area that needs an agent of its own before it can be planned."""

    path: str
    question: Line


class Recon(Closed, frozen=True, kw_only=True):
    summary: Annotated[str, Meta(min_length=1, max_length=3000, description="Plain text, at most 240 words.")]
    valuable: Annotated[tuple[str, ...], Meta(max_length=50, description="Files that guard the most.")] = ()
    surfaces: Surfaces = ()
    invariants: Annotated[tuple[Invariant, ...], Meta(max_length=30)] = ()
    domains: Annotated[tuple[DomainChoice, ...], Meta(max_length=10)] = ()
    focus: Annotated[tuple[Focus, ...], Meta(max_length=2)] = ()


class Answer(Closed, frozen=True, kw_only=True):
    """The outcome of one unit, or of several for which the same checks hold."""

    units: Handles
    status: Literal["covered", "candidate", "blocked", "not_reached"]
    checks: Annotated[tuple[Checked, ...], Meta(max_length=20, description="Required unless not_reached.")] = ()
    unresolved: Annotated[tuple[Line, ...], Meta(max_length=20, description="Required if blocked.")] = ()


class Found(Closed, frozen=True):
    units: Handles
    claim: Claim


class Hunt(Closed, frozen=True, kw_only=True):
    answers: Annotated[tuple[Answer, ...], Meta(min_length=1, max_length=1000)]
    candidates: Annotated[tuple[Found, ...], Meta(max_length=500)] = ()
    hardening: Annotated[tuple[Hardening, ...], Meta(max_length=50)] = ()
    surfaces: Annotated[Surfaces, Meta(description="Surfaces that no unit owns.")] = ()


class Reopen(Closed, frozen=True):
    unit: str
    reason: Line


class Critique(Closed, frozen=True, kw_only=True):
    assessment: Annotated[Line, Meta(description="What you compared, and what you conclude.")]
    missing: Surfaces = ()
    reopen: Annotated[tuple[Reopen, ...], Meta(max_length=100)] = ()


class _Verdict(Closed, frozen=True, kw_only=True, tag_field="verdict"):
    checks: Checks


Correction: TypeAlias = Annotated[Claim | None, Meta(description="Only if the claim as given needs correcting.")]


class Confirm(_Verdict, frozen=True, kw_only=True, tag="confirmed"):
    """The boundary failed in the sandbox."""

    claim: Correction = None
    reproduction: Reproduction
    observed_result: Line
    intended_behavior: Line
    conditions: Annotated[tuple[Condition, ...], Meta(max_length=20)] = ()
    fix: Annotated[Line, Meta(description="The smallest fix.")]
    code_changes: Annotated[tuple[CodeChange, ...], Meta(max_length=10)] = ()
    regression_case: Annotated[Line, Meta(description="A test that fails now and passes after the fix.")]
    severity: Severity
    confidence: Confidence


class Suspect(_Verdict, frozen=True, kw_only=True, tag="needs_validation"):
    """The trace holds, but one exact fact is missing."""

    claim: Correction = None
    blockers: Annotated[tuple[Line, ...], Meta(min_length=1, max_length=10)]
    validation_plan: ValidationPlan


class Reject(_Verdict, frozen=True, kw_only=True, tag="rejected"):
    """The claim is disproved."""

    reason: Line


class Uphold(_Verdict, frozen=True, kw_only=True, tag="verified"):
    """The record is right as it stands."""


Verdict: TypeAlias = Confirm | Suspect | Reject
Others: TypeAlias = Annotated[tuple[Claim, ...], Meta(max_length=5, description="Separate root causes that you met.")]


class Validation(Closed, frozen=True):
    result: Verdict
    other_defects: Others = ()


class Review(Closed, frozen=True):
    result: Uphold | Verdict
    other_defects: Others = ()


Submission: TypeAlias = Recon | Hunt | Critique | Validation | Review
