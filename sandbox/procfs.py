"""A running container as the host's kernel shows it: its scratch, and the counters of its control groups."""

import os
import signal
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from itertools import product

from msgspec import Struct

from sandbox.promotion import FOLDER

# counter: (controller, its file under cgroup v1 or v2, key)
_COUNTERS = {
    "processes": ("pids", ("pids.current",), ""),
    "forks_refused": ("pids", ("pids.events",), "max"),
    "oom_kills": ("memory", ("memory.oom_control", "memory.events"), "oom_kill"),
    "throttled": ("cpu", ("cpu.stat",), "nr_throttled"),
}
_EXITING = 0x4  # among a process's flags


class Gauges(Struct, frozen=True, kw_only=True):
    forks_refused: int
    oom_kills: int
    disk_full: bool


class Procfs:
    """Opened before any command runs. Reading it touches only the kernel's memory, so it needs no thread."""

    def __init__(self, pid: int, cgroups: Iterable[str]) -> None:
        """Each of `cgroups` holds counters, or a folder of them for each controller. Raises `OSError`."""
        with ExitStack() as opened:
            folders = []
            for path in (*(f"/proc/{pid}/root/{name}" for name in ("scratch", "tmp", "proc")), *cgroups):
                folders.append(os.open(path, FOLDER))
                opened.callback(os.close, folders[-1])
            self.scratch, self._tmp, self._proc, *self._cgroups = folders
            self.close = opened.pop_all().close

    def counter(self, name: str) -> int | None:
        controller, files, key = _COUNTERS[name]
        for cgroup, below, leaf in product(self._cgroups, (controller, "."), files):
            with suppress(OSError, ValueError), open(os.open(f"{below}/{leaf}", os.O_RDONLY, dir_fd=cgroup)) as file:
                words = file.read().split()
                return int(words[words.index(key) + 1] if key else words[0])
        return None

    def _others(self) -> list[str]:
        with suppress(OSError):
            return [name for name in os.listdir(self._proc) if name.isdigit() and name != "1"]
        return []

    def kill_others(self) -> None:
        """Through descriptors of the container's own /proc, so that no reused number can name a process outside."""
        for pid in self._others():
            with suppress(FileNotFoundError, ProcessLookupError), ExitStack() as opened:
                opened.callback(os.close, process := os.open(pid, FOLDER, dir_fd=self._proc))
                signal.pidfd_send_signal(process, signal.SIGKILL)

    def unharmed(self) -> set[str]:
        """The processes, other than the first, that are neither ending nor about to."""
        found = set()
        for pid in self._others():
            with suppress(OSError), open(os.open(f"{pid}/stat", os.O_RDONLY, dir_fd=self._proc), "rb") as file:
                fields = file.read().rpartition(b")")[2].split()
                if not (int(fields[6]) & _EXITING or int(fields[28]) >> (signal.SIGKILL - 1) & 1):
                    found.add(pid)
        return found

    def gauges(self) -> Gauges:
        spaces = map(os.fstatvfs, (self.scratch, self._tmp))
        return Gauges(
            forks_refused=self.counter("forks_refused") or 0,
            oom_kills=self.counter("oom_kills") or 0,
            disk_full=any(not space.f_bavail or not space.f_favail for space in spaces),
        )
