"""Which processes that share a state folder are alive: each holds a lock on a working folder named after it."""

import fcntl
import os
import re
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sandbox.interface import SandboxError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}")


class Ownership:
    """Held from construction until `end` or the death of the process. All of it blocks."""

    def __init__(self, state: Path, owner: str) -> None:
        if not _NAME.fullmatch(owner):
            raise SandboxError(f"{owner!r} cannot name an owner: use letters, digits, '.', '_' and '-'")
        self.folder = state / "owners" / owner
        state.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        state.mkdir(mode=0o700, exist_ok=True)
        # Another process may hold the lock for a moment, to learn whether we are alive.
        for _ in range(20):
            self.folder.mkdir(parents=True, exist_ok=True)
            if (held := lock(self.folder)) is not None:
                self._lock = held
                for left in self.folder.iterdir():
                    shutil.rmtree(left, ignore_errors=True)
                return
            time.sleep(0.05)
        raise SandboxError(f"another live process is using {state} as {owner!r}: stop it first")

    def others_alive(self) -> set[str]:
        """Also deletes the folders of the dead."""
        alive = set()
        for folder in self.folder.parent.iterdir():
            if (held := lock(folder)) is None:
                alive.add(folder.name)
            else:
                shutil.rmtree(folder, ignore_errors=True)
                os.close(held)
        return alive - {self.folder.name}

    def end(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        os.close(self._lock)


def lock(folder: Path) -> int | None:
    """A descriptor that holds the folder, unless another does or it is gone."""
    with suppress(FileNotFoundError, NotADirectoryError):
        held = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if os.path.samestat(os.fstat(held), folder.stat()):
                return held
        os.close(held)
    return None
