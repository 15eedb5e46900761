"""What is known of a target before any agent starts: its files, symbols and entry points."""

from typing import Literal, TypeAlias

from msgspec import Struct

from vulnhunt.formats.run import SourceRef

Purpose: TypeAlias = Literal["code", "template", "config", "test", "vendored", "other"]
EntryKind: TypeAlias = Literal["http", "message", "command", "library"]
Sign: TypeAlias = Literal["input", "resources", "state"]  # of reading input, files or addresses, or changing data


class Range(Struct, frozen=True, order=True):
    """Lines of a file, counted from 1, both ends included."""

    path: str
    first: int
    last: int

    @property
    def lines(self) -> int:
        return self.last - self.first + 1

    def holds(self, path: str, line: int) -> bool:
        return path == self.path and self.first <= line <= self.last


class TargetFile(Struct, frozen=True, kw_only=True):
    """A file of the target, or a whole folder that was left out (its path then ends in a slash)."""

    path: str
    sha256: str = ""
    size: int = 0
    lines: int = 0
    language: str = ""
    purpose: Purpose = "other"
    skipped: str | None = None  # why no agent can read it


class Diff(Struct, frozen=True, kw_only=True):
    base: str
    changed: tuple[Range, ...]  # in the snapshot's lines; a deletion marks the lines beside it
    deleted: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()  # changed, but no agent can read them: a gap to disclose
    before: tuple[tuple[str, str], ...] = ()  # (path, SHA-256 at the base) of the changed files; "" for a new one
    moved: tuple[Range, ...] = ()  # the lines in `changed` that differ only by a file's new name or use
    kept: tuple[TargetFile, ...] = ()  # the files of the base that the snapshot holds beside its tree


class Manifest(Struct, frozen=True, kw_only=True):
    source_ref: SourceRef
    files: tuple[TargetFile, ...]  # in path order
    diff: Diff | None = None
    folder: str = ""  # the last names of the target's own path, by which its code may import itself
    ancestors: tuple[str, ...] = ()  # its commit, or a diff's base, and the latest first parents of that


class Symbol(Struct, frozen=True, kw_only=True):
    """A definition. Its range includes its decorators; its name is dotted from the top of its file."""

    name: str
    kind: Literal["function", "class"]
    range: Range
    calls: tuple[str, ...] = ()  # the last name of each thing that it calls


class EntryPoint(Struct, frozen=True, kw_only=True):
    """Where outside input arrives. `symbol` does not depend on line numbers, and is unique within its file.

    The second handler of one name in a file is `name#2`. An HTTP route starts with a slash, Django's too; one that
    is a regular expression has lost its `^` and `$`; one that is computed at run time is "". No methods means any.
    """

    kind: EntryKind
    framework: str
    symbol: str
    range: Range
    route: str = ""  # as the framework spells it, with any prefix that could be resolved
    methods: tuple[str, ...] = ()
    guards: tuple[str, ...] = ()  # decorators, middleware or dependencies that check who is calling
    other_routes: tuple[tuple[str, tuple[str, ...]], ...] = ()  # further (route, methods) of the same handler
    declared: tuple[Range, ...] = ()  # where its routes are declared, if not in `range`


class Secret(Struct, frozen=True, kw_only=True):
    """Where a credential stands in source. The value itself is never stored."""

    path: str
    line: int
    start: int  # the value is lines[line - 1][start:end]
    end: int
    kind: str
    name: str = ""  # what it is assigned to
    continued: bool = False  # a further line of the secret before it: to be masked, but no finding of its own

    @property
    def is_guessed(self) -> bool:
        """It is known only by the name before it, and not by a provider's format."""
        return self.kind in ("password", "secret_key", "url_password")


class Branch(Struct, frozen=True, array_like=True):
    """The lines of one branch of an `if` that has others, and of all its branches."""

    first: int
    last: int
    first_of_all: int
    last_of_all: int

    def is_passed_over(self, line: int) -> bool:
        return self.first_of_all <= line <= self.last_of_all and not self.first <= line <= self.last


class Use(Struct, frozen=True, array_like=True):
    """A top-level statement, a method or a route's handler, and the others that it depends on."""

    range: Range
    code: str  # a hash of its text, less layout and comments, and of what its names mean
    uses: tuple[int, ...]  # places in `Survey.uses`
    only_in: tuple[tuple[int, Branch], ...] = ()  # those of them that it names in only one branch


class Survey(Struct, frozen=True, kw_only=True):
    symbols: tuple[Symbol, ...] = ()
    entry_points: tuple[EntryPoint, ...] = ()
    secrets: tuple[Secret, ...] = ()
    unparsed: tuple[tuple[str, str], ...] = ()  # (path, why): readable as text, but with no or only some symbols
    failed: tuple[tuple[str, str], ...] = ()  # those of them on which the survey itself crashed or ran out of time
    uses: tuple[Use, ...] = ()
    rebound: tuple[Range, ...] = ()  # code whose names a diff gives another meaning, and the entry points above it
    idle: tuple[Range, ...] = ()  # outside functions: blank lines, comments, docstrings and imports
    signs: tuple[tuple[Sign, Range], ...] = ()  # the functions whose words show each
