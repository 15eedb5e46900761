"""One bubblewrap process that is held open. Its warden starts each command, so that none pays for new namespaces."""

import os
import signal
import socket
import subprocess
from contextlib import AsyncExitStack, suppress

import anyio
import anyio.to_thread

from sandbox.bubblewrap import request
from sandbox.container import PATIENCE_S, POLL_S, UNKILLABLE, Outcome, Output, Parts, RunningContainer, bounded
from sandbox.engine import Lost, Unkillable
from sandbox.interface import Ending

_CHUNK = 1 << 16


class Warden:
    """Our side of a container's first process. Closing `resources` ends it."""

    def __init__(self, argv: list[str], inherited: list[int], owner: tuple[int, int], resources: AsyncExitStack):
        self._socket, theirs = socket.socketpair()
        resources.enter_context(self._socket).setblocking(False)
        self._pidfd: int | None = None
        self.busy = True  # it owes us an answer, and the first says that it has started
        self.status = 0
        with theirs:
            self.pipes: dict[int, tuple[int, int]] = {}
            for stream in (1, 2):
                self.pipes[stream] = reading, writing = os.pipe()
                resources.callback(os.close, reading)
                resources.callback(os.close, writing)
                os.set_blocking(reading, False)
                if os.geteuid() == 0:
                    os.fchown(writing, *owner)  # or /dev/stdout could not be opened
            # Not from a worker thread: the signal that ends it when we die is sent when the starting thread does.
            self._process = subprocess.Popen(
                argv,
                stdin=theirs.fileno(),
                stdout=self.pipes[1][1],
                stderr=self.pipes[2][1],
                pass_fds=inherited,
                cwd="/",
                env=helper_variables(),
                start_new_session=True,
            )
        resources.push_async_callback(self._remove)

    def identify(self, pid: int) -> None:
        self._pidfd = os.pidfd_open(pid)

    def stop(self) -> None:
        if self._pidfd is None:
            self._process.kill()
        else:  # bubblewrap then ends by itself, after the last process of the container
            with suppress(ProcessLookupError):
                signal.pidfd_send_signal(self._pidfd, signal.SIGKILL)

    async def _remove(self) -> None:
        self._socket.shutdown(socket.SHUT_RDWR)
        self.stop()
        with anyio.CancelScope(shield=True), suppress(subprocess.TimeoutExpired):
            await anyio.to_thread.run_sync(self._process.wait, PATIENCE_S)
        if self._pidfd is not None:
            os.close(self._pidfd)

    async def send(self, line: bytes) -> None:
        self.busy = True
        while line:
            try:
                line = line[self._socket.send(line) :]
            except BlockingIOError:
                await anyio.wait_writable(self._socket)

    async def answer(self) -> None:
        """Wait for `status`. If this is cancelled, the answer is still owed."""
        await anyio.wait_readable(self._socket)
        with suppress(OSError, ValueError):
            self.status, self.busy = int(self._socket.recv(16)), False
            return
        raise Lost("the sandbox's container has stopped")

    def read(self, stream: int) -> bytes:
        """Some of what has been printed, or nothing."""
        with suppress(BlockingIOError):
            return os.read(self.pipes[stream][0], _CHUNK)
        return b""


def helper_variables() -> dict[str, str]:
    """What our own Python may need to start."""
    return {name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ}


class BubblewrapContainer(RunningContainer):
    def __init__(self, parts: Parts, warden: Warden) -> None:
        super().__init__(parts)
        self._warden = warden

    async def _run(self, argv: list[str], output: Output, timeout_s: float) -> Outcome:
        warden = self._warden
        try:
            with bounded("the sandbox's container is gone", Lost, shield=True):
                for _, writing in warden.pipes.values():
                    os.set_blocking(writing, True)  # commands share the pipes, and Node leaves them otherwise
                await warden.send(request.line(argv))
            started = anyio.current_time()
            cut = await self._collect(output, timeout_s)
            duration_s, status = anyio.current_time() - started, warden.status
        finally:
            await self._finish()
            fits = [output.add(stream, self._rest(stream)) for stream in (1, 2)]
        return cut or (None if all(fits) else "output_limit"), 128 + signal.SIGKILL if cut else status, duration_s

    async def _collect(self, output: Output, timeout_s: float) -> Ending | None:
        """Read until the command has ended or the container has, or name the limit that came first."""
        cut: Ending | None = "timeout"

        async def read(stream: int) -> None:
            nonlocal cut
            while output.add(stream, self._warden.read(stream)):
                await anyio.wait_readable(self._warden.pipes[stream][0])
            cut = "output_limit"
            readers.cancel_scope.cancel()

        with anyio.move_on_after(timeout_s):
            async with anyio.create_task_group() as readers:
                readers.start_soon(read, 1)
                readers.start_soon(read, 2)
                with suppress(Lost):  # `_finish` meets it again
                    await self._warden.answer()
                cut = None
                readers.cancel_scope.cancel()
        return cut

    def _rest(self, stream: int) -> bytes:
        """What is still in a pipe, now that nothing writes to it."""
        return b"".join(iter(lambda: self._warden.read(stream), b""))

    async def _finish(self) -> None:
        try:
            if self._warden.busy or self.counter("processes") != 1:
                await self._clear()
        except Lost as lost:
            # A cancelled asker hears nothing of this, so the next one must; and nothing may run on meanwhile.
            self._lost = str(lost)
            self._warden.stop()
            raise

    async def _kill(self) -> None:
        """A warden that waits for a command reads nothing, so that command is killed from here."""
        if not self._warden.busy:
            await self._warden.send(b"\n")
        while True:
            with anyio.move_on_after(POLL_S):
                return await self._warden.answer()
            try:
                self.procfs.kill_others()
            except PermissionError:
                raise Unkillable(UNKILLABLE) from None
