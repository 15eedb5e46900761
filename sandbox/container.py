"""What a container does alike on every engine. Its first process, the *warden*, kills all others when asked."""

import signal
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

import anyio
import anyio.to_thread

from sandbox import promotion
from sandbox.commands import encoded
from sandbox.engine import FLOOD_FACTOR, Command, Lost, Spec, Unkillable
from sandbox.interface import Ending, Execution, File, Promoted, SandboxError
from sandbox.procfs import Gauges, Procfs
from sandbox.settings import Settings

PATIENCE_S = 60.0  # for any one answer of a busy engine
POLL_S = 0.005
UNKILLABLE = "a command's processes cannot be killed, so their container was stopped"
_KILL_S = 1.0  # a process that is as alive after being killed for so long is not getting the signal

# Arguments: folder, standard input, command. The command is the first choice of the out-of-memory killer. Killing
# what it leaves behind closes the output pipes, for which the engine would otherwise wait seconds.
_WRAPPER = """
echo 1000 2>/dev/null >/proc/self/oom_score_adj
(cd "$1" && unset OLDPWD && exec <"$2" && shift 2 && exec "$@")
status=$?; kill -9 -1 2>/dev/null; exit $status
"""
_EMPTY_ENVIRONMENT = ("/usr/bin/env", "-i")  # the engine and the image add variables of their own
_DISK_ERRORS = (b"No space left on device", b"File too large")

Outcome: TypeAlias = tuple[Ending | None, int, float]  # the limit that cut a command short, its status, its seconds


@contextmanager
def bounded(what: str, error: type[SandboxError] = SandboxError, *, shield: bool = False) -> Iterator[None]:
    """Bound a wait, and turn the system's failures into `error`."""
    try:
        with anyio.fail_after(PATIENCE_S, shield=shield):
            yield
    except TimeoutError:
        raise error(f"{what}: no answer within {PATIENCE_S:g} s") from None
    except OSError as failure:
        raise error(f"{what}: {str(failure) or 'the connection was lost'}") from None


class Output:
    def __init__(self, room: int) -> None:
        self.streams, self._room = {1: bytearray(), 2: bytearray()}, room

    def add(self, stream: int, data: bytes) -> bool:
        """False once there is too much."""
        self.streams[stream] += data
        self._room -= len(data)
        return self._room >= 0


@dataclass(frozen=True)
class Parts:
    spec: Spec
    settings: Settings
    procfs: Procfs
    artifacts: int | None
    resources: AsyncExitStack  # closing them removes the container


class RunningContainer(ABC):
    """A `Container`."""

    def __init__(self, parts: Parts) -> None:
        self.procfs, self._artifacts, self._resources = parts.procfs, parts.artifacts, parts.resources
        self._spec, self._settings = parts.spec, parts.settings
        self._promoted_bytes = 0
        self._lost: str | None = None

    @abstractmethod
    async def _run(self, argv: list[str], output: Output, timeout_s: float) -> Outcome:
        """However this ends, it calls `_clear`, and stops the container if that fails."""

    @abstractmethod
    async def _kill(self) -> None:
        """Have the warden signal every other process once."""

    def counter(self, name: str) -> int | None:
        return self.procfs.counter(name)

    async def write(self, files: tuple[File, ...]) -> None:
        # Also shows that the container lives: the scratch of a dead one would take the files without complaint.
        await self._clear()
        for file in files:
            await anyio.to_thread.run_sync(promotion.write, self.procfs.scratch, file.path, encoded(file.content), True)

    async def run(self, command: Command) -> Execution:
        if self._lost:
            raise Lost(self._lost)
        variables = [f"{name}={value}" for name, value in command.env]
        wrapped = ["/bin/sh", "-c", _WRAPPER, "sh", command.folder, command.stdin, *command.argv]
        before, output = self.procfs.gauges(), Output(self._spec.limits.output_bytes * FLOOD_FACTOR)
        cut, status, duration_s = await self._run(
            [*_EMPTY_ENVIRONMENT, *variables, *wrapped], output, command.timeout_s
        )
        stdout, stderr = bytes(output.streams[1]), bytes(output.streams[2])
        return Execution(
            ending=_ending(cut, status, stderr, before, self.procfs.gauges()),
            exit_status=None if cut else status,
            stdout=stdout,
            stderr=stderr,
            truncated=cut == "output_limit",
            duration_s=duration_s,
        )

    async def _clear(self) -> None:
        """Kill every process but the warden, until the kernel counts it alone."""
        if self._lost:
            raise Lost(self._lost)
        seen: dict[str, float] = {}
        with bounded("the sandbox's container is gone", Lost, shield=True):
            while True:
                now = anyio.current_time()
                await self._kill()
                if self.procfs.counter("processes") in (1, None):
                    return
                seen = {pid: seen.get(pid, anyio.current_time()) for pid in self.procfs.unharmed()}
                if any(now - since > _KILL_S for since in seen.values()):
                    raise Unkillable(UNKILLABLE)
                await anyio.sleep(POLL_S)

    async def promote(self, paths: tuple[str, ...]) -> tuple[tuple[Promoted, ...], tuple[tuple[str, str], ...]]:
        promoted: list[Promoted] = []
        refused: list[tuple[str, str]] = []
        for path in dict.fromkeys(paths):
            room = min(self._settings.artifact_bytes, self._settings.artifacts_total_bytes - self._promoted_bytes)
            try:
                if self._artifacts is None:
                    raise SandboxError("this lease has no artifacts folder")
                promoted.append(
                    await anyio.to_thread.run_sync(promotion.promote, self.procfs.scratch, self._artifacts, path, room)
                )
                self._promoted_bytes += promoted[-1].size
            except SandboxError as reason:
                refused.append((path, str(reason)))
        return tuple(promoted), tuple(refused)

    async def remove(self) -> None:
        with anyio.CancelScope(shield=True):
            await self._resources.aclose()


def _ending(cut: Ending | None, status: int, stderr: bytes, before: Gauges, after: Gauges) -> Ending:
    """A limit that was hit comes before the timeout that it may have caused."""
    if after.oom_kills > before.oom_kills:
        return "out_of_memory"
    if after.forks_refused > before.forks_refused:
        return "process_limit"
    # The kernel counts no refused writes, and a program may delete what it wrote: hence the look at its last words.
    complained = status != 0 and any(text in stderr[-1000:] for text in _DISK_ERRORS)
    if (after.disk_full and not before.disk_full) or status == 128 + signal.SIGXFSZ or complained:
        return "disk_limit"
    return cut or "exited"
