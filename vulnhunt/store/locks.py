"""The processes that share a state folder. Each locks a folder of its own, in which others can read and leave notes.

The kernel drops a lock when its holder dies, however it dies. All of this blocks.
"""

import fcntl
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from sandbox.owners import Ownership
from vulnhunt.store.home import Home

DAEMON = "daemon"
_TAKING, _CANCEL = "taking-", "cancel-"


def _owners(home: Home) -> Path:
    return home.processes / "owners"


def alive(home: Home, names: Iterable[str]) -> set[str]:
    found = set()
    for name in names:
        with suppress(FileNotFoundError):
            folder = os.open(_owners(home) / name, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                found.add(name)
            finally:
                os.close(folder)
    return found


def all_alive(home: Home) -> set[str]:
    return alive(home, _notes(_owners(home), ""))


def ask_to_cancel(home: Home, process: str, run_id: str) -> None:
    with suppress(FileNotFoundError):  # it has just gone
        (_owners(home) / process / f"{_CANCEL}{run_id}").mkdir(exist_ok=True)


class ProcessLock:
    """The sole right to act as the process `name`, until `close`. Raises `SandboxError` if another has it."""

    def __init__(self, home: Home, name: str) -> None:
        self.name = name
        self._ownership = Ownership(home.processes, name)
        self._folder = self._ownership.folder

    def close(self) -> None:
        self._ownership.end()

    def claim(self, run_id: str) -> None:
        """Before its snapshot is begun. Release it only once the run is stored or the snapshot is gone."""
        (self._folder / f"{_TAKING}{run_id}").mkdir()

    def release(self, run_id: str) -> None:
        with suppress(FileNotFoundError):
            (self._folder / f"{_TAKING}{run_id}").rmdir()

    def claimed(self) -> set[str]:
        """By any live process."""
        names = {*self._ownership.others_alive(), self.name}
        return {run_id for name in names for run_id in _notes(self._folder.with_name(name), _TAKING)}

    def cancellations(self) -> list[str]:
        return _notes(self._folder, _CANCEL)

    def acknowledge(self, run_id: str) -> None:
        (self._folder / f"{_CANCEL}{run_id}").rmdir()


def _notes(folder: Path, kind: str) -> list[str]:
    try:
        return [name.removeprefix(kind) for name in os.listdir(folder) if name.startswith(kind)]
    except FileNotFoundError:
        return []
