"""What the index can be asked. Each field that is set narrows the answer, and the values of one are alternatives."""

from datetime import date
from typing import Annotated, Generic, Literal, TypeAlias, TypeVar

from msgspec import Meta, Struct

from vulnhunt.formats.records import Level
from vulnhunt.method.index.rows import Priority, State

T = TypeVar("T")

PAGE_MAX = 1000

Text: TypeAlias = Annotated[str, Meta(min_length=1, max_length=4096)]
Cwes: TypeAlias = Annotated[tuple[Annotated[int, Meta(ge=1, le=99_999)], ...], Meta(max_length=50)]
Days: TypeAlias = Annotated[int, Meta(ge=0, le=3650)]


class Paged(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    repo: Text | None = None  # its identity, the last part of that, its target or its key
    after: Annotated[str, Meta(min_length=1, max_length=8000)] | None = None  # the `next` of the page before
    limit: Annotated[int, Meta(ge=1, le=PAGE_MAX)] = 100


class FindingQuery(Paged, frozen=True, kw_only=True):
    """The most severe come first, then leads by priority, and the newest first within each."""

    state: tuple[State, ...] = ()  # by default, open
    severity: tuple[Level, ...] = ()  # with `priority` too, either will do
    priority: tuple[Priority, ...] = ()
    cwe: Cwes = ()
    since: date | None = None  # it came into its state on this day or later, in UTC
    until: date | None = None  # on this day or earlier
    text: Annotated[str, Meta(min_length=1, max_length=200)] | None = None  # in its title or file, in any case


class RepoQuery(Paged, frozen=True, kw_only=True):
    """In the order of their identities."""

    stale_days: Days | None = None  # with no whole audit in so many days


class DecisionQuery(Paged, frozen=True, kw_only=True):
    """The newest come first."""

    state: tuple[Literal["false-positive", "accepted", "open"], ...] = ()
    author: Annotated[str, Meta(min_length=1, max_length=200)] | None = None


class OverviewQuery(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    days: Annotated[int, Meta(ge=1, le=366)] = 30
    stale_days: Days = 7


class Page(Struct, Generic[T], frozen=True):
    items: tuple[T, ...]
    next: str | None = None  # the `after` of the next page; None on the last
