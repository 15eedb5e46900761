"""The records of findings.json: a type per verdict, so that only a confirmed one can have a severity."""

from typing import Literal, TypeAlias, get_args

from msgspec import Struct

Level: TypeAlias = Literal["informational", "low", "medium", "high", "critical"]
LEVELS: tuple[Level, ...] = get_args(Level)

ConditionKind: TypeAlias = Literal[
    "authentication_level",
    "authorization_role",
    "user_interaction",
    "system_configuration",
    "network_routing",
    "environmental_dependency",
    "data_state",
    "timing_dependency",
    "third_party_dependency",
]


class Closed(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """A shape that takes no key but its own."""


class Step(Closed, frozen=True):
    kind: Literal["entrypoint", "propagation", "sink"]
    file: str
    line: int
    scope: str
    description: str


class Evidence(Closed, frozen=True):
    file: str
    line: int
    description: str


class Condition(Closed, frozen=True):
    kind: ConditionKind
    description: str


class Execution(Closed, frozen=True):
    attacker_perspective: str
    payloads: tuple[str, ...]
    instructions: tuple[str, ...]
    observed_result: str


class CodeChange(Closed, frozen=True):
    file_name: str
    fixed_code: str


class Remediation(Closed, frozen=True):
    strategy: str
    code_changes: tuple[CodeChange, ...] = ()


class Score(Closed, frozen=True):
    score: Level
    reason: str


class Severity(Closed, frozen=True):
    likelihood: Score
    impact: Score
    overall_severity: Level


class Confidence(Closed, frozen=True):
    score: Literal["low", "medium", "high"]
    reason: str


class ValidationPlan(Closed, frozen=True):
    local: str | None = None
    deployment: str | None = None


class _Record(Closed, frozen=True, tag_field="verdict"):
    fingerprint: str
    title: str
    description: str
    trace: tuple[Step, ...]
    evidence: tuple[Evidence, ...]  # in our own records, the first is the root cause, and the rest its other places

    @property
    def verdict(self) -> str:
        return str(self.__struct_config__.tag)

    @property
    def level(self) -> Level | None:
        return self.severity.overall_severity if isinstance(self, Confirmed) else None


class Confirmed(_Record, frozen=True, tag="confirmed"):
    root_cause: str
    intended_behavior: str
    conditions: tuple[Condition, ...]
    execution: Execution
    remediation: Remediation
    severity: Severity
    confidence: Confidence


class NeedsValidation(_Record, frozen=True, tag="needs_validation"):
    claimed_root_cause: str
    blockers: tuple[str, ...]
    validation_plan: ValidationPlan


class Rejected(_Record, frozen=True, tag="rejected"):
    claimed_root_cause: str
    reason: str


Record: TypeAlias = Confirmed | NeedsValidation | Rejected


def rank_of(level: Level | None) -> int:
    """For sorting: the most severe first, and what has no severity last."""
    return -LEVELS.index(level) if level else 1
