"""What may be asked of the ledger keeper, and the shapes in which it answers."""

from typing import TypeAlias

from msgspec import Struct

from actors import Refused, Request
from vulnhunt.formats.run import Triage
from vulnhunt.method.state.budget import Account, Stop
from vulnhunt.method.state.events import Event
from vulnhunt.method.state.rows import View
from vulnhunt.store.rows import Admission, Find, News, Status

# How long any actor waits for the keeper or the bank. Both answer in milliseconds, except that a daemon's keeper waits
# out a full disk, which nobody may notice for days. Never wait this long in a shielded scope.
PATIENCE_S = 14 * 24 * 3600.0


class QueueFull(Refused):
    pass


class Unaffordable(Refused):
    """The audit could never be admitted under the daily money ceiling."""


class Elsewhere(Refused):
    """There is no news yet, and this keeper will not hear of any. Ask again later."""


class Applied(Struct, frozen=True):
    account: Account
    ticket: str = ""  # the one that the event issued


class Accept(Request[Status], frozen=True):
    """Store a new audit. With an idempotency key that its user has used before, the answer is that earlier run.

    Fails with `QueueFull`, `Unaffordable`, `KeyReused` or `Unwritable`. Asking twice does no harm.
    """

    admission: Admission


class SetAside(Request[frozenset[str]], frozen=True):
    """Admit, oldest first, the held runs whose caps now fit under the daily ceiling. The answer is those still held."""


class Prune(Request[None], frozen=True):
    """Forget all but the status of runs that ended before this time."""

    before: str


class Apply(Request[Applied], frozen=True):
    """Answered once the change is on disk. Fails with `Illegal` if the method's rules forbid it."""

    run_id: str
    event: Event


class Read(Request[View], frozen=True):
    run_id: str


class ReadAdmission(Request[Admission], frozen=True):
    run_id: str


class Publish(Request[Stop | None], frozen=True):
    """Write the folder of a run that is in its reporting phase. A `Stop` says that it holds no results, and why."""

    run_id: str


class Follow(Request[tuple[News, ...]], frozen=True):
    """The news after this sequence number. Waits for some, and is empty only once the run has ended.

    For a run of another process, it fails with `Elsewhere` rather than wait.
    """

    run_id: str
    after: int


class Decide(Request[None], frozen=True):
    repo_folder: str
    fingerprint: str
    decision: Triage


KeeperMessage: TypeAlias = Accept | SetAside | Apply | Read | ReadAdmission | Publish | Find | Follow | Decide | Prune
