"""What an engine does alike, whichever program makes its containers on this host."""

import os
import secrets
import shutil
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import anyio
import anyio.to_thread
from msgspec.structs import replace

from sandbox import controls, host, promotion, toolchains
from sandbox.commands import TEMPORARY, encoded, path_parts
from sandbox.container import Parts, RunningContainer, bounded
from sandbox.engine import TARGET, Environment, Host, Spec
from sandbox.interface import Control, SandboxError
from sandbox.inventory import with_inventory
from sandbox.owners import Ownership
from sandbox.procfs import Procfs
from sandbox.settings import HOST, Settings

_HOSTS = "127.0.0.1 localhost sandbox\n::1 localhost\n"


class LocalEngine(ABC):
    """An `Engine`."""

    name: str

    def __init__(self, state: Path, settings: Settings, owner: str) -> None:
        self.state, self.settings, self._owner = state.absolute(), settings, owner
        self._connecting, self._finding = anyio.Lock(), anyio.Lock()
        self._ownership: Ownership | None = None
        self._host = Host(epoch=0, cpus=1, memory_bytes=0)
        self._containers: set[RunningContainer] = set()

    @abstractmethod
    def _connected(self) -> bool: ...

    @abstractmethod
    async def _reconnect(self) -> None:
        """Calls `_own`, removes what was left behind, and sets `_host`."""

    @abstractmethod
    async def _disconnect(self) -> None: ...

    @abstractmethod
    async def _find(self, name: str) -> Environment:
        """Of a toolchain that `sandbox build` did not make, with no inventory yet."""

    @abstractmethod
    async def _launch(
        self, spec: Spec, mounts: list[tuple[str, str]], resources: AsyncExitStack
    ) -> tuple[Procfs, Callable[[Parts], RunningContainer]]:
        """Start a warden, which closing `resources` removes. `mounts` come after the environment's and the target."""

    @abstractmethod
    def _advice(self, error: SandboxError) -> str | None:
        """What may mend a host on which a first container failed so."""

    async def connect(self) -> Host:
        if not self._connected():
            async with self._connecting:
                if not self._connected():
                    await self._reconnect()
        return self._host

    async def _own(self) -> Ownership:
        if self._ownership is None:
            with bounded(f"cannot use the state folder {self.state}", shield=True):
                self._ownership = await anyio.to_thread.run_sync(Ownership, self.state, self._owner)
        return self._ownership

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as removals:
                for box in tuple(self._containers):
                    removals.start_soon(box.remove)
            await self._disconnect()
            if self._ownership is not None:
                await anyio.to_thread.run_sync(self._ownership.end)
            self._ownership = None

    async def environment(self, name: str | None, target: str | None = None) -> Environment:
        with bounded("cannot look for the target's toolchain"):
            name = (
                name
                or await anyio.to_thread.run_sync(toolchains.name_for, self.state, target)
                or self.settings.toolchain
            )
        built = toolchains.NAME.fullmatch(name)
        # The inventory is taken before the proof, so built packages, which run code as Python starts, stay out of it.
        async with self._finding:
            environment = await self._find(HOST if built else name)
            async with self._trying() as empty:
                environment = await with_inventory(environment, self.start, self.state, empty)
        if built:
            environment = await anyio.to_thread.run_sync(toolchains.environment, self.state, name, environment)
        return replace(environment, toolchain=replace(environment.toolchain, engine=self.name))

    async def prove(self, environment: Environment) -> tuple[Control, ...]:
        async with self._trying() as folder:
            return await controls.prove(self.start, environment, self.settings.limits, folder)

    @asynccontextmanager
    async def _trying(self) -> AsyncIterator[Path]:
        """A folder for containers of our own, whose failure is the host's doing."""
        async with AsyncExitStack() as resources:
            folder = await self.folder(resources)
            try:
                yield folder
            except SandboxError as error:
                if advice := self._advice(error):
                    raise SandboxError(f"{error}. {advice}") from None
                raise

    async def folder(self, resources: AsyncExitStack) -> Path:
        """An empty folder that containers can read, deleted with `resources` or after our death."""
        assert self._ownership is not None
        folder = self._ownership.folder / secrets.token_hex(8)

        async def delete() -> None:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(shutil.rmtree, folder, True)

        resources.push_async_callback(delete)
        with bounded(f"cannot write in {self.state}"):
            await anyio.Path(folder).mkdir()
            await anyio.Path(folder).chmod(0o755)
        return folder

    async def start(self, spec: Spec) -> RunningContainer:
        async with AsyncExitStack() as resources:
            folder = await self.folder(resources)
            with bounded("cannot prepare a container's files"):
                mounts = await anyio.to_thread.run_sync(_stage, spec, folder)
                artifacts = None
                if spec.artifacts is not None:
                    await anyio.Path(spec.artifacts).mkdir(parents=True, exist_ok=True)
                    resources.callback(os.close, artifacts := os.open(spec.artifacts, promotion.FOLDER))
            procfs, make = await self._launch(spec, mounts, resources)
            resources.callback(procfs.close)
            with bounded("cannot write in scratch"), host.sandbox_user():
                os.mkdir(os.path.basename(TEMPORARY), dir_fd=procfs.scratch)
            parts = Parts(spec, self.settings, procfs, artifacts, resources.pop_all())
        self._containers.add(box := make(parts))
        parts.resources.callback(self._containers.discard, box)
        return box


def _stage(spec: Spec, folder: Path) -> list[tuple[str, str]]:
    """Write the files that are mounted one by one, and say where each goes."""
    target = Path(spec.target)
    if not target.is_absolute() or not target.is_dir():
        raise SandboxError(f"the target {spec.target} is not the absolute path of a folder")
    replaced = {file.path: encoded(file.content) for file in spec.replaced}
    files = {"/etc/hosts": (_HOSTS.encode(), 0o644)}
    for path in sorted({*replaced, *spec.decoys}):
        original = target.resolve().joinpath(*path_parts(path))
        if os.path.realpath(original) != str(original) or not original.is_file():
            raise SandboxError(f"{path!r} cannot be replaced: it is not a regular file of the target")
        content = replaced[path] if path in replaced else original.read_bytes()
        files[f"{TARGET}/{path}"] = content, original.stat().st_mode & 0o755 | 0o444
    mounts = []
    for number, (at, (content, mode)) in enumerate(files.items()):
        (staged := folder / str(number)).write_bytes(content)
        staged.chmod(mode)
        mounts.append((str(staged), at))
    return mounts
