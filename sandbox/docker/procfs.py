"""A running container as the host's kernel shows it: its scratch, and the counters of its control groups."""

import os
import signal
from contextlib import ExitStack, suppress
from pathlib import Path

from msgspec import Struct

from sandbox import host
from sandbox.interface import SandboxError
from sandbox.promotion import FOLDER

# counter: (file under cgroup v1, file under v2, key)
_COUNTERS = {
    "processes": ("pids/pids.current", "pids.current", ""),
    "forks_refused": ("pids/pids.events", "pids.events", "max"),
    "oom_kills": ("memory/memory.oom_control", "memory.events", "oom_kill"),
    "throttled": ("cpu/cpu.stat", "cpu.stat", "nr_throttled"),
}
_EXITING = 0x4  # among a process's flags


class Gauges(Struct, frozen=True, kw_only=True):
    forks_refused: int
    oom_kills: int
    disk_full: bool


class Procfs:
    """Opened before any command runs. Reading it touches only the kernel's memory, so it needs no thread."""

    def __init__(self, pid: int, container_id: str) -> None:
        try:
            ours = container_id in Path(f"/proc/{pid}/cgroup").read_text()
            if not ours or os.stat(f"/proc/{pid}").st_uid != host.users()[0][0]:
                raise ProcessLookupError(0, "its process is not the one we see under that number and user")
            with ExitStack() as opened:
                folders = []
                for path in ("scratch", "tmp", "proc", "sys/fs/cgroup"):
                    folders.append(os.open(f"/proc/{pid}/root/{path}", FOLDER))
                    opened.callback(os.close, folders[-1])
                self.scratch, self._tmp, self._proc, self._cgroup = folders
                self.close = opened.pop_all().close
        except OSError as error:
            raise SandboxError(
                f"promotion cannot be enforced, because a container's scratch cannot be opened ({error.strerror}). "
                "The engine must share this kernel, process table and user ids: not remote, in a VM, or rootless"
            ) from None

    def counter(self, name: str) -> int | None:
        *files, key = _COUNTERS[name]
        for path in files:
            with suppress(OSError, ValueError), open(os.open(path, os.O_RDONLY, dir_fd=self._cgroup)) as file:
                words = file.read().split()
                return int(words[words.index(key) + 1] if key else words[0])
        return None

    def unharmed(self) -> set[str]:
        """The processes, other than the first, that are neither ending nor about to."""
        found = set()
        with suppress(OSError):
            for pid in filter(str.isdigit, os.listdir(self._proc)):
                with suppress(OSError), open(os.open(f"{pid}/stat", os.O_RDONLY, dir_fd=self._proc), "rb") as file:
                    fields = file.read().rpartition(b")")[2].split()
                    if not (int(fields[6]) & _EXITING or int(fields[28]) >> (signal.SIGKILL - 1) & 1):
                        found.add(pid)
        return found - {"1"}

    def gauges(self) -> Gauges:
        spaces = map(os.fstatvfs, (self.scratch, self._tmp))
        return Gauges(
            forks_refused=self.counter("forks_refused") or 0,
            oom_kills=self.counter("oom_kills") or 0,
            disk_full=any(not space.f_bavail or not space.f_favail for space in spaces),
        )
