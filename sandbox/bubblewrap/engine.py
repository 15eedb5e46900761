"""What this host must offer, and the making of containers on it."""

import json
import os
import resource
import shutil
from collections.abc import Callable
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path

import anyio
import anyio.to_thread

from sandbox import host
from sandbox.bubblewrap import advice, cgroups, filter, request
from sandbox.bubblewrap.container import BubblewrapContainer, Warden, helper_variables
from sandbox.container import Parts, RunningContainer, bounded
from sandbox.engine import Environment, Host, Lost, Spec
from sandbox.interface import SandboxError
from sandbox.local import LocalEngine
from sandbox.procfs import Procfs
from sandbox.settings import HOST, Settings

_DESCRIPTORS = 8192  # a container takes about 16, and the usual limit is 1,024


class BubblewrapEngine(LocalEngine):
    name = "bubblewrap"

    def __init__(self, state: Path, settings: Settings, owner: str) -> None:
        super().__init__(state, settings, owner)
        self._program, self._filter = "", b""
        self._cgroups: dict[str, Path] = {}

    def _connected(self) -> bool:
        return bool(self._cgroups)

    async def _reconnect(self) -> None:
        if (program := shutil.which("bwrap")) is None:
            raise SandboxError("bubblewrap is not installed: `sudo apt install bubblewrap`")
        with bounded("cannot prepare this host for bubblewrap"):
            self._program, self._filter = os.path.abspath(program), await anyio.to_thread.run_sync(filter.compiled)
            parents = await anyio.to_thread.run_sync(cgroups.parents)
            await anyio.to_thread.run_sync((await self._own()).others_alive)
            await anyio.to_thread.run_sync(cgroups.sweep, parents)
            soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _DESCRIPTORS)), hard))
        memory_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._host = Host(epoch=self._host.epoch + 1, cpus=len(os.sched_getaffinity(0)), memory_bytes=memory_bytes)
        self._cgroups = parents

    async def _disconnect(self) -> None:
        self._cgroups = {}

    async def _find(self, name: str) -> Environment:
        if name != HOST:
            raise SandboxError(
                f"there is no toolchain {name!r}: name {HOST!r}, or one that `vulnhunt sandbox build` printed. "
                "An image needs the Docker engine"
            )
        with bounded("cannot get the host's toolchain"):
            return await anyio.to_thread.run_sync(host.environment, self.state)

    def _advice(self, error: SandboxError) -> str | None:
        return advice.on_failure(str(error))

    async def _launch(
        self, spec: Spec, mounts: list[tuple[str, str]], resources: AsyncExitStack
    ) -> tuple[Procfs, Callable[[Parts], RunningContainer]]:
        groups = resources.enter_context(ExitStack())  # entered first, as they can go only after the warden
        with bounded("bubblewrap cannot start a container", shield=True):
            warden, pid = await self._warden(spec, mounts, resources)
            # Nothing but the warden's own script has run so far.
            limited = await anyio.run_process(request.limiting(pid, spec.limits), check=False, env=helper_variables())
            if limited.returncode:
                raise SandboxError(f"the limits on files cannot be enforced: {_last_words(limited.stderr)}")
            folders = await anyio.to_thread.run_sync(cgroups.confine, pid, spec.limits, self._cgroups, groups)
            if _is_root(pid):
                raise SandboxError("nothing is run, because commands would be root on the host")
            return Procfs(pid, folders), lambda parts: BubblewrapContainer(parts, warden)

    async def _warden(self, spec: Spec, mounts: list[tuple[str, str]], resources: AsyncExitStack) -> tuple[Warden, int]:
        inherited: list[int] = []
        with ExitStack() as opened:

            def carry(content: bytes) -> str:
                inherited.append(descriptor := os.memfd_create("sandbox"))
                opened.callback(os.close, descriptor)
                os.pwrite(descriptor, content, 0)
                return str(descriptor)

            options = ["--seccomp", carry(self._filter), "--info-fd", info := carry(b"")]
            argv = await anyio.to_thread.run_sync(request.command_line, self._program, spec, mounts, options, carry)
            warden = Warden(argv, inherited, host.users()[0], resources)
            with suppress(Lost):
                await warden.answer()
                warden.identify(pid := json.loads(os.pread(int(info), 4096, 0))["child-pid"])
                return warden, pid
        raise SandboxError(f"bubblewrap cannot start a container: {_last_words(warden.read(2))}")


def _last_words(printed: bytes) -> str:
    return " ".join(printed.decode(errors="replace").split())[-500:].rstrip(".") or "it gave no reason"


def _is_root(pid: int) -> bool:
    """By the host's ids, which a command cannot see."""
    rows = map(str.split, Path(f"/proc/{pid}/status").read_text().splitlines())
    return any(row[0] == "Uid:" and "0" in row for row in rows)
