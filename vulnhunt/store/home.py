"""Every path of the state folder."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from vulnhunt.store.server import Server


@dataclass(frozen=True)
class Home:
    root: Path
    server: Server | None = None  # without one, the database is a file here

    @classmethod
    def around(cls, run_folder: Path) -> Self:
        """The state folder that this run folder is in, unless it is a copy."""
        return cls(run_folder.absolute().parent.parent.parent)

    @property
    def database(self) -> Path:
        return self.root / "vulnhunt.db"

    @property
    def _files(self) -> Path:
        """Copies of a server's files are kept apart, so that they never replace what exists only here."""
        return self.root if self.server is None else self.root / "cache"

    @property
    def runs(self) -> Path:
        """A folder for each repository, which holds its run folders."""
        return self._files / "runs"

    @property
    def snapshots(self) -> Path:
        """A folder for each run id."""
        return self._files / "snapshots"

    @property
    def transcripts(self) -> Path:
        """A folder for each run id."""
        return self._files / "transcripts"

    @property
    def processes(self) -> Path:
        return self.root / "processes"

    @property
    def sandbox(self) -> Path:
        return self.root / "sandbox"

    def tree(self, run_id: str) -> Path:
        return self.snapshots / run_id / "tree"

    def free_bytes(self) -> int:
        """On the fullest of its disks. It blocks."""
        spaces = map(os.statvfs, (self.root, self.snapshots, self.runs))
        return min(each.f_bavail * each.f_frsize if each.f_favail or not each.f_files else 0 for each in spaces)


def run_folder(repository: Path, number: int) -> Path:
    return repository / f"run-{number}"


def beneath(runs: Path, folder: str | Path) -> Path:
    """The same run folder in another state folder."""
    return runs.joinpath(*Path(folder).parts[-2:])


def newest_first(repository: Path, names: Iterable[str]) -> list[Path]:
    return [run_folder(repository, number) for number in sorted(filter(None, map(run_number, names)), reverse=True)]


def run_number(folder: str | Path) -> int:
    """0 for what is no run folder."""
    kind, _, number = os.path.basename(folder).partition("-")
    return int(number) if kind == "run" and number.isdecimal() else 0
