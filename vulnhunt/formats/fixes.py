"""fixes.json: what `vulnhunt fix` tried for each finding, and what came of it. Secrets are masked in all of it."""

from typing import Literal, TypeAlias

from msgspec import Struct

from sandbox.interface import Receipt, Reproduction
from vulnhunt.formats.records import Level
from vulnhunt.formats.run import SourceRef, Usage

FORMAT_VERSION = 1
FILE = "fixes.json"

Result: TypeAlias = Literal["patched", "not_needed", "refused", "undecided"]


class Tried(Struct, frozen=True, kw_only=True):
    """One trial."""

    source: Literal["original", "patched"]
    input: str
    receipt: Receipt


class Attempt(Struct, frozen=True, kw_only=True):
    """One patch that a fixer submitted."""

    fixer: str
    summary: str
    diff: str = ""  # empty if its edits could not be made
    refusal: str = ""
    challenger: str = ""
    assessment: str = ""  # the challenger's words, which decide nothing
    attacks_held: int = 0
    uses_kept: int = 0
    harnesses: tuple[Reproduction, ...] = ()  # the challengers' own
    trials: tuple[Tried, ...] = ()


class Fix(Struct, frozen=True, kw_only=True):
    fingerprint: str
    title: str
    severity: Level
    file: str
    line: int
    result: Result
    reason: str
    patch: str | None = None  # the file's name, only if the result is `patched`
    patch_sha256: str | None = None
    caveats: tuple[str, ...] = ()
    reproduction: Reproduction | None = None  # the finding's, as it was run
    trials: tuple[Tried, ...] = ()  # before any patch
    attempts: tuple[Attempt, ...] = ()


class Fixes(Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    vulnhunt_version: str
    run_id: str
    source_ref: SourceRef  # of the source that each patch applies to
    model: str
    verifier_model: str
    tests: str | None  # the project file's command
    agents_spent: int
    usage: Usage
    fixes: tuple[Fix, ...]
