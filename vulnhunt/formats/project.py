"""The project file: what a team knows of one repository."""

from datetime import date
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from vulnhunt.formats.start import Start

FORMAT_VERSION = 1
BYTES_MAX = 1 << 20
EXCLUSIONS_MAX = 200
DISMISSALS_MAX = 5000

Sentence: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1000)]
Facts: TypeAlias = Annotated[dict[str, Sentence], Meta(max_length=50)]


class Dismissal(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """A `[[triage]]` table: a decision about one fingerprint, or about one kind of result under a path."""

    fingerprint: str | None = None
    code: str | None = None  # what the code was when it was decided
    path: str | None = None
    cwe: int | None = None
    state: Literal["false-positive", "accepted"]
    reason: str
    author: str = ""
    until: date | None = None


class Tests(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a patch must pass, and may not change. `sh` runs the command in the target's root."""

    command: Annotated[str, Meta(max_length=20_000, pattern=r"\A\s*[^\s\x00][^\x00]*\Z")]
    prints: Annotated[str, Meta(max_length=1000)] = ""  # when they pass
    files: Annotated[tuple[str, ...], Meta(max_length=EXCLUSIONS_MAX)] = ()  # patterns, besides the usual names


class Project(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    exclude: Annotated[dict[str, Sentence], Meta(max_length=EXCLUSIONS_MAX)] = {}  # a pattern, and the reason
    facts: Facts = {}
    start: Start | None = None
    triage: Annotated[tuple[Dismissal, ...], Meta(max_length=DISMISSALS_MAX)] = ()
    tests: Tests | None = None
