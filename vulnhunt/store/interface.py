"""What a store must do: a reader and a writer, for rows and for files. Every method blocks.

A method of the rows is one transaction, and calls on one object come one at a time. A write that raises a `StoreError`
has changed no row.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO, Protocol

from actors import Refused
from vulnhunt.formats.run import Run, Triage
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Manifest
from vulnhunt.store.index_interface import IndexReader, IndexWriter
from vulnhunt.store.rows import Admission, Money, News, Selection, Status, Stored, Update


class StoreError(Refused):
    """The message names the cause."""


class Passing(StoreError):
    """The fault is no one run's, and the same write may work later."""


class Full(Passing):
    pass


class Unreachable(Passing):
    """There is no connection to the database. The next call tries to make one."""


class Fenced(Passing):
    """The run has gone to another host. Whoever waits to try again is stopped when the fleet hears of that."""


class Outdated(StoreError):
    """A reader met an earlier format, which only a writer migrates."""


class KeyReused(Refused):
    """The idempotency key belongs to another order."""


class UnknownRun(Refused):
    pass


class RowReader(Protocol):
    @property
    def index(self) -> IndexReader: ...

    def find(self, wanted: Selection) -> tuple[Status, ...]: ...

    def accepted_before(self, user: str, idempotency_key: str | None, order_digest: str) -> Status | None:
        """Raises `KeyReused`."""

    def unfinished(self) -> dict[str, str]:
        """The process of each run in progress."""

    def delays(self, run_ids: Collection[str]) -> dict[str, str]:
        """On a shared database, why those of these runs wait that are not being worked on."""

    def admission(self, run_id: str) -> Admission:
        """Raises `UnknownRun`, as `load` does."""

    def load(self, run_id: str) -> Stored: ...

    def news(self, run_id: str, after: int) -> tuple[News, ...]: ...

    def money(self, day: str) -> Money: ...

    def decisions(self, repo_folder: str) -> dict[str, Triage]: ...

    def last_number(self, repo_folder: str) -> int:
        """The highest that a run folder of this repository has ever had."""


class RowWriter(RowReader, Protocol):
    @property
    def index(self) -> IndexWriter: ...

    def accept(self, admission: Admission, status: Status, process: str, day: str, ceiling: int | None) -> Status:
        """The run is held if its cap does not fit under the day's `ceiling`, or if others are held before it.

        Gives the earlier run instead, if the idempotency key has one.
        """

    def set_aside(self, process: str, day: str, ceiling: int | None) -> list[Status]:
        """The runs that are no longer held. None overtakes another, so a large cap gets its turn."""

    def commit(self, updates: Sequence[Update], day: str) -> None:
        """What a run has cost since its last commit counts for `day`. Raises `Fenced`."""

    def spend(self, day: str, microusd: int, ceiling: int | None) -> bool:
        """Money that belongs to no run. False, with nothing changed, if it does not fit under the day's `ceiling`."""

    def decide(self, repo_folder: str, decision: Triage) -> None: ...

    def prune(self, before: str) -> None:
        """Forget all but the status of runs that ended before this time."""


class FileReader(Protocol):
    """For any thread. `names` and `open` raise `FileNotFoundError` if the run's folder is gone."""

    def names(self, status: Status) -> tuple[str, ...]: ...

    def open(self, status: Status, path: str) -> BinaryIO | None: ...

    def kept_as(self, repo_folder: str) -> str:
        """The same, unless that repository was moved into the database, and so has a folder named for a uid."""

    def run_folders(self, repo_folder: str) -> list[Path]:
        """Newest first. Each must be brought before it is read."""

    def bring(self, folder: Path, only: Sequence[str] = ()) -> Path:
        """Where this host now has the run folder, or at least these files of it."""

    def bring_snapshot(self, run_id: str) -> Path:
        """May raise `Damaged`, if it is gone."""

    def bring_transcripts(self, run_id: str) -> Path: ...


class FileWriter(Protocol):
    """Each file appears whole or not at all."""

    def share_snapshot(self, run_id: str) -> None:
        """Put the snapshot that this host has taken where every host can get it."""

    def sweep(self, snapshots_before: str, transcripts_before: str) -> None:
        """Apply retention to what is not on this host, and so is not `unclaimed`."""

    def allot(self, repo_folder: str, after: int, run: Run) -> str:
        """A run folder with a higher number than `after`. It appears with its metadata."""

    def withdraw(self, output_dir: str) -> None:
        """Remove the folder of a run that was never accepted."""

    def publish(self, output_dir: str, run: Run) -> None: ...

    def keep(self, status: Status, artifacts: Mapping[str, bytes], transcripts: Mapping[str, str]) -> None:
        """Artifacts go by their path in the run folder, and transcripts by agent."""

    def mask_transcripts(self, run_id: str, masker: Masker) -> None: ...

    def manifest(self, run_id: str) -> Manifest: ...

    def claim(self, run_ids: Iterable[str]) -> None:
        """Until they are released, or this process dies, `unclaimed` leaves out these runs' snapshots."""

    def release(self, run_id: str) -> None: ...

    def unclaimed(self) -> set[str]:
        """The runs that have a snapshot or transcripts."""

    def discard_snapshot(self, run_id: str) -> None: ...

    def discard_transcripts(self, run_id: str) -> None: ...

    def discard_unaccepted(self, run_ids: set[str]) -> None:
        """What is left of runs whose process was killed as it accepted them."""
