"""What passes between a client and the daemon, besides orders, statuses and news."""

from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from sandbox.interface import SandboxError
from vulnhunt.errors import InputError
from vulnhunt.models.interface import ModelState
from vulnhunt.service.orders import Name
from vulnhunt.store.interface import StoreError

ORDERS_MAX = 5000
PAGE_MAX = 1000


class Forbidden(InputError):
    """The daemon's rules do not let this caller do that."""


class NotFound(InputError):
    """Another user's run is not told apart from one that does not exist."""


def no_run(run_id: str) -> NotFound:
    return NotFound(
        f"There is no run {run_id[:100]!r}. `vulnhunt status` lists the daemon's runs, "
        "and `vulnhunt status --local` those of your own state folder."
    )


class Conflict(InputError):
    pass


class ServiceError(Exception):
    """No fault of the request, which may work later."""


class Unreachable(ServiceError):
    pass


class Stopping(Unreachable):
    pass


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
    StoreError: ("internal", 500),
    ServiceError: ("internal", 500),
}


class Decision(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """What a team says of one finding. Its author and time are filled in where it is stored."""

    target: Name
    repo_id: Name | None = None
    fingerprint: Name
    state: Literal["false-positive", "accepted", "open"]
    reason: Annotated[str, Meta(min_length=1, max_length=4000)]
    until: date | None = None


class Ceiling(Struct, frozen=True, kw_only=True):
    day: str
    limit_usd: float | None
    spent_usd: float
    set_aside_usd: float


class Health(Struct, frozen=True, kw_only=True):
    version: str
    state: Literal["ok", "disk_full", "stopping"]
    detail: str = ""
    running: int
    queued: int
    held: int
    ceiling: Ceiling
    models: tuple[ModelState, ...]
