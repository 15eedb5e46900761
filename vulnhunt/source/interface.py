"""A surveyed snapshot, as agents and the conductor see it."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from vulnhunt.method.target.survey import Manifest, Survey, Symbol, TargetFile


class SourceError(Exception):
    """A read or search that cannot be served. The message is fit to show to an agent."""


LINE_CHARS_MAX = 400  # a longer line is searched by excerpts


class Hit(Struct, frozen=True):
    path: str
    line: int
    text: str
    starts: tuple[int, ...] = ()  # of the first matches in a long line, far enough apart for an excerpt each


class Source(Protocol):
    """It never changes, so actors may pass it in messages."""

    @property
    def root(self) -> Path:
        """The copied tree. Its parent folder is the snapshot's own, and may hold caches."""

    @property
    def manifest(self) -> Manifest: ...

    @property
    def survey(self) -> Survey: ...

    @property
    def files(self) -> Mapping[str, TargetFile]:
        """The files that can be read, by path."""

    def symbols(self, path: str) -> tuple[Symbol, ...]:
        """The definitions of one file, outer before inner."""

    async def lines(self, path: str) -> tuple[str, ...]:
        """A file's decoded lines without their endings. Raises `SourceError` for any path not in `files`."""

    async def search(self, pattern: str, under: str, hits_max: int) -> tuple[Hit, ...]:
        """Lines matching a regular expression, in the file or folder `under` ("" for all), in path order."""
