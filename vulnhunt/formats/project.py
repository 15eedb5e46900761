"""The project file: what a team knows of one repository."""

from typing import Annotated, TypeAlias

from msgspec import Meta, Struct

from vulnhunt.formats.start import Start

FORMAT_VERSION = 1
BYTES_MAX = 1 << 20
EXCLUSIONS_MAX = 200

Sentence: TypeAlias = Annotated[str, Meta(min_length=1, max_length=1000)]
Facts: TypeAlias = Annotated[dict[str, Sentence], Meta(max_length=50)]


class Project(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    format_version: int = FORMAT_VERSION
    exclude: Annotated[dict[str, Sentence], Meta(max_length=EXCLUSIONS_MAX)] = {}  # a pattern, and the reason
    facts: Facts = {}
    start: Start | None = None
