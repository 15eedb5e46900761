"""One container: an exec for each command, and nothing left running between them."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import aiohttp
import anyio
from aiodocker import DockerError, containers
from aiodocker.execs import Exec
from aiodocker.stream import Stream

from sandbox import host
from sandbox.container import Outcome, Output, Parts, RunningContainer, bounded
from sandbox.engine import Lost
from sandbox.interface import Ending, SandboxError


@contextmanager
def patiently(what: str, error: type[SandboxError] = SandboxError, *, shield: bool = False) -> Iterator[None]:
    """Bound the wait for the engine, and turn its failures into `error`."""
    try:
        with bounded(what, error, shield=shield):
            yield
    except DockerError as failure:
        raise error(f"{what}: {failure.message.strip()}") from None
    # The last two are how the client meets a connection that has been closed under it.
    except (aiohttp.ClientError, AssertionError, RuntimeError) as failure:
        raise error(f"{what}: {str(failure) or 'the connection was lost'}") from None


class DockerContainer(RunningContainer):
    def __init__(self, parts: Parts, container: containers.DockerContainer, warden: Stream) -> None:
        super().__init__(parts)
        self._container, self._warden = container, warden

    async def _run(self, argv: list[str], output: Output, timeout_s: float) -> Outcome:
        with patiently("the sandbox's container is gone", Lost):
            process = await self._container.exec(argv, user="{}:{}".format(*host.users()[1]))
        stream = process.start()
        try:
            # Not cancellable, because a command that starts after the clean-up would be left running.
            with patiently("the command could not be started", Lost, shield=True):
                await stream.__aenter__()
            started = anyio.current_time()
            cut = await self._collect(stream, output, timeout_s)
            duration_s = anyio.current_time() - started
        finally:
            await hang_up(stream)
            status, killed = await self._finish(process)
        if killed and not cut:
            raise Lost("the command's output broke off while it was still running")
        return cut, status, duration_s

    async def _collect(self, stream: Stream, output: Output, timeout_s: float) -> Ending | None:
        """Read to the end of the output, or name the limit that came first."""
        with anyio.move_on_after(timeout_s):
            try:
                while message := await stream.read_out():
                    if not output.add(1 if message.stream == 1 else 2, message.data):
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

    async def _kill(self) -> None:
        with patiently("the sandbox's container is gone", Lost, shield=True):
            await self._warden.write_in(b"\n")
            if await self._warden.read_out() is None:
                raise Lost("the sandbox's container has stopped")


async def hang_up(stream: Stream) -> None:
    """Close a stream, also one that the engine has closed. This does not wait, so it works when cancelled."""
    try:
        await stream.close()
    except (AssertionError, OSError, RuntimeError):
        return
