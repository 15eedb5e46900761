"""The units of coverage-ledger.json."""

from functools import lru_cache
from typing import Literal, TypeAlias
from urllib.parse import quote

from msgspec import Struct

Status: TypeAlias = Literal[
    "planned", "in_progress", "covered", "candidate", "blocked", "deferred", "out_of_scope", "not_applicable"
]
PriorStatus: TypeAlias = Literal[
    "new",
    "none",
    "prior_confirmed_same_source",
    "prior_confirmed_changed_source",
    "prior_needs_validation",
    "prior_deferred",
    "prior_blocked",
    "prior_out_of_scope",
    "prior_covered_same_source",
    "prior_covered_changed_source",
    "prior_rejected_claim_changed",
]


@lru_cache(maxsize=4096)  # a unit's id is checked at each of its updates, and most of its parts are shared
def _encoded(ref: str) -> str:
    return quote(ref, safe="")


class Refs(Struct, frozen=True, omit_defaults=True):
    surface: str
    boundary: str
    subsystem: str
    attack_class: str  # FILE.md#Class name
    lifecycle: str | None = None

    @property
    def coverage_id(self) -> str:
        parts = (self.surface, self.boundary, self.subsystem, self.attack_class, self.lifecycle)
        return "::".join(_encoded(part) for part in parts if part is not None)


class Check(Struct, frozen=True, kw_only=True):
    agent_id: str
    reviewed_paths: tuple[str, ...]
    invariant: str
    method: Literal["source", "local"]
    result: str
    artifact: str | None


class Attempt(Struct, frozen=True, kw_only=True):
    wave: int
    status: Literal["covered", "candidate", "blocked"]
    agent_id: str
    reviewed_paths: tuple[str, ...]
    local_checks: tuple[Check, ...]
    result_fingerprints: tuple[str, ...]
    unresolved: tuple[str, ...]
    reassignment_reason: str


class Exclusion(Struct, frozen=True):
    block: str
    reason: str


class Unit(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Every key but `lifecycle` must be written even when empty, which is why nothing else has a default."""

    coverage_id: str
    canonical_refs: Refs
    surface: str
    boundary: str
    subsystem: str
    attack_class: str
    lifecycle: str | None = None
    starting_paths: tuple[str, ...]
    ordinary_attack_class_block: str | None
    selected_companion_blocks: tuple[str, ...]
    excluded_blocks: tuple[Exclusion, ...]
    prior_status: PriorStatus
    attempts: tuple[Attempt, ...]
    wave: int
    status: Status
    agent_id: str | None
    reviewed_paths: tuple[str, ...]
    local_checks: tuple[Check, ...]
    result_fingerprints: tuple[str, ...]
    unresolved: tuple[str, ...]  # for a unit that nobody examined, the first is why
