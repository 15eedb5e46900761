"""What passes between a client and the daemon, besides orders, statuses and news."""

from datetime import date
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta, Struct

from sandbox.interface import SandboxError
from vulnhunt.errors import InputError
from vulnhunt.formats.records import Record
from vulnhunt.formats.run import Detail, RunStatus
from vulnhunt.method.index.queries import Cwes
from vulnhunt.method.index.rows import Finding, Happening
from vulnhunt.models.interface import ModelState
from vulnhunt.service.orders import Name, Order
from vulnhunt.store import interface as store
from vulnhunt.store.hosts import HostState

ORDERS_MAX = 5000
DECISIONS_MAX = 5000
PAGE_MAX = 1000

Orders: TypeAlias = Annotated[tuple[Order, ...], Meta(min_length=1, max_length=ORDERS_MAX)]


class Forbidden(InputError):
    """The daemon's rules do not let this caller do that."""


class NotFound(InputError):
    """Another user's run is not told apart from one that does not exist."""


def no_run(run_id: str) -> NotFound:
    return NotFound(
        f"There is no run {run_id[:100]!r}. `vulnhunt status` lists the daemon's runs, "
        "and `vulnhunt status --local` those of your own state folder."
    )


def no_finding(finding_id: str) -> NotFound:
    return NotFound(f"There is no finding {finding_id[:100]!r}. `vulnhunt findings` lists them.")


class Conflict(InputError):
    pass


class ServiceError(Exception):
    """No fault of the request, which may work later."""


class Unreachable(ServiceError):
    pass


class Stopping(Unreachable):
    pass


class NoDatabase(Unreachable):
    """The daemon answers, and cannot reach its PostgreSQL."""


class Busy(ServiceError):
    pass


class DiskFull(ServiceError):
    pass


# The code and HTTP status of each. An error goes by the first that it is an instance of.
ERRORS: dict[type[Exception], tuple[str, int]] = {
    Forbidden: ("forbidden", 403),
    NotFound: ("not_found", 404),
    Conflict: ("conflict", 409),
    InputError: ("invalid", 400),
    SandboxError: ("sandbox_unavailable", 424),
    Busy: ("queue_full", 429),
    DiskFull: ("disk_full", 507),
    Stopping: ("stopping", 503),
    store.Unreachable: ("no_database", 503),
    NoDatabase: ("no_database", 503),
    store.StoreError: ("internal", 500),
    ServiceError: ("internal", 500),
}


class Problem(Struct):
    code: str
    message: str


class Failure(Struct):
    error: Problem


class RunQuery(Struct, forbid_unknown_fields=True):
    run_status: RunStatus | None = None
    before: Annotated[str, Meta(pattern=r"^[A-Za-z0-9-]{1,100}$")] | None = None
    limit: Annotated[int, Meta(ge=1, le=PAGE_MAX)] = 100


class NewsQuery(Struct, forbid_unknown_fields=True):
    after: Annotated[int, Meta(ge=0, le=1 << 62)] = 0


class Decision(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a team says of one finding. Its author and time are filled in where it is stored."""

    target: Name
    repo_id: Name | None = None
    fingerprint: Name
    state: Literal["false-positive", "accepted", "open"]
    reason: Annotated[str, Meta(min_length=1, max_length=4000)]
    until: date | None = None


class Decisions(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """One decision about several findings: those of `ids`, or some of one `run` or `target`."""

    ids: Annotated[tuple[Name, ...], Meta(max_length=DECISIONS_MAX)] = ()
    run: Name | None = None
    target: Name | None = None
    repo_id: Name | None = None
    names: Annotated[tuple[Name, ...], Meta(max_length=DECISIONS_MAX)] = ()  # fingerprints, or a run's labels
    path: Name | None = None  # a pattern, under which all of a finding's places lie
    cwe: Cwes = ()
    everything: bool = False
    state: Literal["false-positive", "accepted", "open"]
    reason: Annotated[str, Meta(min_length=1, max_length=4000)]
    until: date | None = None
    dry_run: bool = False  # nothing is stored


class FindingRecord(Struct, frozen=True, kw_only=True):
    """A finding, with what the last run to report it recorded."""

    finding: Finding
    history: tuple[Happening, ...]
    record: Record | None = None
    detail: Detail | None = None
    missing: str = ""  # why there is no record


class ListedTarget(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    target: Name
    run_id: Name | None = None  # that was accepted for it, or stands in for it
    refused: Annotated[str, Meta(max_length=1000)] = ""  # why there is none


class TargetList(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A sweep's targets, so that those which never finish an audit are seen to be missing."""

    name: Name
    targets: Annotated[tuple[ListedTarget, ...], Meta(max_length=ORDERS_MAX)]


class Ceiling(Struct, frozen=True, kw_only=True):
    day: str
    limit_usd: float | None
    spent_usd: float
    set_aside_usd: float


class HostHealth(Struct, frozen=True, kw_only=True):
    name: str
    version: str
    state: HostState
    detail: str = ""  # why it takes no runs, or passes over some
    running: int
    silent_s: float


class Health(Struct, frozen=True, kw_only=True):
    version: str
    state: Literal["ok", "disk_full", "stopping", "no_database"]
    detail: str = ""
    running: int
    queued: int
    held: int
    ceiling: Ceiling
    models: tuple[ModelState, ...]
    hosts: tuple[HostHealth, ...] = ()  # the daemons of a shared database
