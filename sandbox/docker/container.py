"""One container: an exec for each command, and nothing left running between them."""

import os
import signal
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager

import aiohttp
import anyio
import anyio.to_thread
from aiodocker import DockerError
from aiodocker.containers import DockerContainer
from aiodocker.execs import Exec
from aiodocker.stream import Stream

from sandbox import host, promotion
from sandbox.commands import encoded
from sandbox.docker.procfs import Gauges, Procfs
from sandbox.engine import FLOOD_FACTOR, Command, Lost, Spec, Unkillable
from sandbox.interface import Ending, Execution, File, Promoted, SandboxError
from sandbox.settings import Settings

PATIENCE_S = 60.0  # for any one answer of a busy engine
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


@contextmanager
def patiently(what: str, error: type[SandboxError] = SandboxError, *, shield: bool = False) -> Iterator[None]:
    """Bound the wait for the engine, and turn its failures into `error`."""
    try:
        with anyio.fail_after(PATIENCE_S, shield=shield):
            yield
    except TimeoutError:
        raise error(f"{what}: no answer within {PATIENCE_S:g} s") from None
    except DockerError as failure:
        raise error(f"{what}: {failure.message.strip()}") from None
    # The last two are how the client meets a connection that has been closed under it.
    except (aiohttp.ClientError, OSError, AssertionError, RuntimeError) as failure:
        raise error(f"{what}: {str(failure) or 'the connection was lost'}") from None


class RunningContainer:
    """A `Container`. Closing `resources` removes it."""

    def __init__(
        self,
        container: DockerContainer,
        warden: Stream,
        procfs: Procfs,
        artifacts: int | None,
        spec: Spec,
        settings: Settings,
        resources: AsyncExitStack,
    ) -> None:
        self.procfs = procfs
        self._container, self._warden, self._artifacts = container, warden, artifacts
        self._spec, self._settings, self._resources = spec, settings, resources
        self._promoted_bytes = 0
        self._lost: str | None = None

    def counter(self, name: str) -> int | None:
        return self.procfs.counter(name)

    async def write(self, files: tuple[File, ...]) -> None:
        # Also shows that the container lives: the scratch of a dead one would take the files without complaint.
        await self._clear()
        owner = None if os.geteuid() else host.users()[1]
        for file in files:
            await anyio.to_thread.run_sync(
                promotion.write, self.procfs.scratch, file.path, encoded(file.content), owner
            )

    async def run(self, command: Command) -> Execution:
        if self._lost:
            raise Lost(self._lost)
        variables = [f"{name}={value}" for name, value in command.env]
        wrapped = ["/bin/sh", "-c", _WRAPPER, "sh", command.folder, command.stdin, *command.argv]
        before = self.procfs.gauges()
        with patiently("the sandbox's container is gone", Lost):
            process = await self._container.exec(
                [*_EMPTY_ENVIRONMENT, *variables, *wrapped], user="{}:{}".format(*host.users()[1])
            )
        stream = process.start()
        output = {1: bytearray(), 2: bytearray()}
        try:
            # Not cancellable, because a command that starts after the clean-up would be left running.
            with patiently("the command could not be started", Lost, shield=True):
                await stream.__aenter__()
            started = anyio.current_time()
            cut = await self._collect(stream, output, command.timeout_s)
            duration_s = anyio.current_time() - started
        finally:
            await hang_up(stream)
            status, killed = await self._finish(process)
        if killed and not cut:
            raise Lost("the command's output broke off while it was still running")
        stdout, stderr = bytes(output[1]), bytes(output[2])
        return Execution(
            ending=_ending(cut, status, stderr, before, self.procfs.gauges()),
            exit_status=None if cut else status,
            stdout=stdout,
            stderr=stderr,
            truncated=cut == "output_limit",
            duration_s=duration_s,
        )

    async def _collect(self, stream: Stream, output: dict[int, bytearray], timeout_s: float) -> Ending | None:
        """Read to the end of the output, or name the limit that came first."""
        room = self._spec.limits.output_bytes * FLOOD_FACTOR
        with anyio.move_on_after(timeout_s):
            try:
                while message := await stream.read_out():
                    output[1 if message.stream == 1 else 2] += message.data
                    if (room := room - len(message.data)) < 0:
                        return "output_limit"
            except (aiohttp.ClientError, OSError):
                raise Lost("the connection to the Docker engine broke during the command") from None
            return None
        return "timeout"

    async def _finish(self, process: Exec) -> tuple[int, bool]:
        """End the command and all that it started. Returns its exit status, and whether that was our doing."""
        running = False
        try:
            with patiently("the sandbox's container stopped during the command", Lost, shield=True):
                while (state := await process.inspect())["Running"] or state["ExitCode"] is None:
                    running = True
                    await self._clear()
                    await anyio.sleep(0.005)
                await self._clear()
        except Lost as lost:
            # A cancelled asker hears nothing of this, so the next one must; and nothing may run on meanwhile.
            self._lost = str(lost)
            await hang_up(self._warden)
            raise
        return state["ExitCode"], running and state["ExitCode"] == 128 + signal.SIGKILL

    async def _clear(self) -> None:
        """Have the warden kill every other process, until the kernel counts it alone."""
        if self._lost:
            raise Lost(self._lost)
        seen: dict[str, float] = {}
        with patiently("the sandbox's container is gone", Lost, shield=True):
            while True:
                now = anyio.current_time()
                await self._warden.write_in(b"\n")
                if await self._warden.read_out() is None:
                    raise Lost("the sandbox's container has stopped")
                if self.procfs.counter("processes") in (1, None):
                    return
                seen = {pid: seen.get(pid, anyio.current_time()) for pid in self.procfs.unharmed()}
                if any(now - since > _KILL_S for since in seen.values()):
                    raise Unkillable("a command's processes cannot be killed, so their container was stopped")
                await anyio.sleep(0.005)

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


async def hang_up(stream: Stream) -> None:
    """Close a stream, also one that the engine has closed. This does not wait, so it works when cancelled."""
    try:
        await stream.close()
    except (AssertionError, OSError, RuntimeError):
        return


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
