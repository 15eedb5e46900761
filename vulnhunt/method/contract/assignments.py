"""What each role is told. An agent knows this, what its tools show it, and nothing else."""

from typing import Literal, TypeAlias

from msgspec import Struct

from sandbox.interface import Receipt, Toolchain
from vulnhunt.formats.run import Hardening
from vulnhunt.formats.start import Start, Startup
from vulnhunt.formats.units import Check, Status
from vulnhunt.method.contract.submissions import Claim, Trust, Verdict
from vulnhunt.method.target.survey import Range

Topic: TypeAlias = Literal["product", "principals", "surfaces", "execution", "focus"]


class Briefing(Struct, frozen=True, kw_only=True):
    """What every agent of a run is told alike."""

    architecture: str = ""  # empty during reconnaissance
    facts: tuple[tuple[str, str], ...] = ()  # the operator's, as (id, text)
    trust: tuple[tuple[str, Trust], ...] = ()  # by id; empty during reconnaissance
    scope: tuple[str, ...] = ()
    toolchain: Toolchain | None = None
    no_sandbox: str = ""  # why there is no toolchain
    start: Start | None = None  # what the project file says of it
    startups: tuple[Startup, ...] = ()  # the applications that have been tried so far


class UnitBrief(Struct, frozen=True, kw_only=True):
    handle: str
    surface: str
    boundary: str
    attack_class: str  # FILE.md#Class name
    lifecycle: str | None = None
    ranges: tuple[Range, ...]  # all must have been served before the unit can be `covered`
    status: Status = "planned"
    notes: tuple[str, ...] = ()  # for a hunter, why the unit exists; for a critic, what came of it


class Pointer(Struct, frozen=True):
    """A place in source with a few words about it."""

    file: str
    line: int
    text: str


class Reconnoitre(Struct, frozen=True, kw_only=True):
    topic: Topic
    path: str = ""
    question: str = ""


class HuntUnits(Struct, frozen=True, kw_only=True):
    units: tuple[UnitBrief, ...]
    skip: tuple[Pointer, ...] = ()  # root causes that are known already
    hints: tuple[Pointer, ...] = ()  # worth a look; they narrow nothing
    peers: tuple[UnitBrief, ...] = ()  # others' units in the same files


class Criticise(Struct, frozen=True, kw_only=True):
    final: bool
    units: tuple[UnitBrief, ...]
    candidates: tuple[Pointer, ...] = ()
    notes: tuple[Hardening, ...] = ()  # numbered from 1
    mergeable: tuple[tuple[str, str], ...] = ()  # (fingerprint, kind)


class Validate(Struct, frozen=True, kw_only=True):
    claim: Claim
    checks: tuple[Check, ...] = ()
    artifacts: tuple[tuple[str, str], ...] = ()  # (path, text) of what the finder's checks retained
    known: tuple[Pointer, ...] = ()  # other root causes in its files, without their verdicts
    other_ways: tuple[Pointer, ...] = ()  # entry points from which other finders reach it
    confirmed: tuple[Pointer, ...] = ()  # other findings, and what each gives its attacker


class ReviewRecord(Struct, frozen=True, kw_only=True):
    claim: Claim
    verdict: Verdict
    receipts: tuple[Receipt, ...] = ()
    known: tuple[Pointer, ...] = ()
    other_ways: tuple[Pointer, ...] = ()
    confirmed: tuple[Pointer, ...] = ()


Assignment: TypeAlias = Reconnoitre | HuntUnits | Criticise | Validate | ReviewRecord
