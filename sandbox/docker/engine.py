"""The connection to Docker, and the making and removing of our own containers."""

import json
import logging
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import aiohttp
import anyio
import anyio.to_thread
from aiodocker import Docker, DockerError
from msgspec.structs import replace

from sandbox import controls, host, promotion, toolchains
from sandbox.commands import TEMPORARY, encoded, path_parts
from sandbox.docker import advice, images
from sandbox.docker.container import RunningContainer, hang_up, patiently
from sandbox.docker.procfs import Procfs
from sandbox.docker.request import HOSTS, container_request, differences
from sandbox.engine import TARGET, Environment, Host, Spec
from sandbox.interface import Control, SandboxError
from sandbox.owners import Ownership
from sandbox.settings import HOST, Settings

STATE_LABEL, OWNER_LABEL = "vulnhunt.state", "vulnhunt.owner"
_API_MIN = (1, 41)
_HELLO_S = 10.0

log = logging.getLogger(__name__)


def state_label(state: Path) -> str:
    """The same folder name on another file system, as in another container, is another state."""
    status = state.stat()
    return sha256(os.fsencode(f"{state.resolve()}:{status.st_ino}")).hexdigest()[:16]


class DockerEngine:
    client: Docker

    def __init__(self, state: Path, settings: Settings, owner: str) -> None:
        self.state, self.settings, self._owner = state.absolute(), settings, owner
        self._connecting = anyio.Lock()
        self._connection = AsyncExitStack()
        self._ownership: Ownership | None = None
        self._events: aiohttp.ClientResponse | None = None
        self._host = Host(epoch=0, cpus=1, memory_bytes=0)
        self._info: dict[str, Any] = {}
        self._labels: dict[str, str] = {}
        self._containers: dict[str, RunningContainer] = {}
        self._finding = anyio.Lock()

    async def connect(self) -> Host:
        if not self._connected():
            async with self._connecting:
                if not self._connected():
                    await self._reconnect()
        return self._host

    def _connected(self) -> bool:
        """A stream of events on which nothing ever comes: it ends when the engine does."""
        return self._events is not None and not self._events.content.is_eof() and not self._events.content.exception()

    async def _reconnect(self) -> None:
        address = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
        if not address.startswith("unix://"):
            raise SandboxError("DOCKER_HOST must be a unix:// socket: promotion cannot be enforced on a remote engine")
        self._events = None
        with anyio.CancelScope(shield=True):
            await self._connection.aclose()
        # No limit on connections: each container holds one, and a removal must never wait behind them.
        connector = aiohttp.UnixConnector(address.removeprefix("unix://"), limit=0)
        session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
        self._connection.push_async_callback(session.close)
        self.client = Docker("unix://localhost", connector=connector, session=session)
        events, info = await _greet(session, address)
        self._connection.callback(events.close)
        if self._ownership is None:
            with patiently(f"cannot use the state folder {self.state}", shield=True):
                self._ownership = await anyio.to_thread.run_sync(Ownership, self.state, self._owner)
                self._labels = {STATE_LABEL: state_label(self.state), OWNER_LABEL: self._owner}
        await self._sweep()
        self._host = Host(epoch=self._host.epoch + 1, cpus=info["NCPU"], memory_bytes=info["MemTotal"])
        self._events, self._info = events, info

    async def _sweep(self) -> None:
        assert self._ownership is not None
        with patiently("cannot list containers"):
            wanted = json.dumps({"label": [f"{STATE_LABEL}={self._labels[STATE_LABEL]}"]})
            found = await self.client.containers.list(all=True, filters=wanted)
            # Asked after the listing, so that an owner who starts meanwhile is not taken for dead.
            alive = await anyio.to_thread.run_sync(self._ownership.others_alive)
        async with anyio.create_task_group() as removals:
            for container in found:
                if container["Labels"].get(OWNER_LABEL) not in alive:
                    removals.start_soon(self._delete, container.id)

    async def _delete(self, name: str) -> None:
        self._containers.pop(name, None)
        try:
            with patiently(f"cannot remove container {name}", shield=True):
                while not self.client.session.closed:
                    try:
                        await self.client.containers.container(name).delete(force=True, v=True)
                        return
                    except DockerError as error:
                        if error.status == 404:
                            return
                        if error.status != 409:  # the engine is removing it already
                            raise
                    await anyio.sleep(0.02)
        except SandboxError as error:
            log.warning("%s; it is left to the next sweep", error)

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            async with anyio.create_task_group() as removals:
                for box in tuple(self._containers.values()):
                    removals.start_soon(box.remove)
            if self._ownership is not None:
                with suppress(SandboxError):
                    await self._sweep()
                await anyio.to_thread.run_sync(self._ownership.end)
            self._ownership = self._events = None
            await self._connection.aclose()

    async def environment(self, name: str | None, target: str | None = None) -> Environment:
        with patiently("cannot look for the target's toolchain"):
            name = (
                name
                or await anyio.to_thread.run_sync(toolchains.name_for, self.state, target)
                or self.settings.toolchain
            )
        built = toolchains.NAME.fullmatch(name)
        # The inventory is taken before the proof, so built packages, which run code as Python starts, stay out of it.
        async with self._finding, AsyncExitStack() as resources:
            environment = await images.find(self.client, self.state, HOST if built else name)
            empty = await self.folder(resources)
            with self._advising():
                environment = await images.with_inventory(environment, self.start, self.state, empty)
        return (
            await anyio.to_thread.run_sync(toolchains.environment, self.state, name, environment)
            if built
            else environment
        )

    async def prove(self, environment: Environment) -> tuple[Control, ...]:
        async with AsyncExitStack() as resources:
            folder = await self.folder(resources)
            with self._advising():
                tried = await controls.prove(self.start, environment, self.settings.limits, folder)
        hint = advice.on_survivors(self._info)
        return tuple(
            replace(each, evidence=f"{each.evidence}. {hint}")
            if hint and each.name == "no survivors" and not each.enforced
            else each
            for each in tried
        )

    @contextmanager
    def _advising(self) -> Iterator[None]:
        try:
            yield
        except SandboxError as error:
            if hint := advice.on_failure(self._info):
                raise SandboxError(f"{error}. {hint}") from None
            raise

    async def folder(self, resources: AsyncExitStack) -> Path:
        """An empty folder that containers can read, deleted with `resources` or after our death."""
        assert self._ownership is not None
        folder = self._ownership.folder / secrets.token_hex(8)

        async def delete() -> None:
            with anyio.CancelScope(shield=True):
                await anyio.to_thread.run_sync(shutil.rmtree, folder, True)

        resources.push_async_callback(delete)
        with patiently(f"cannot write in {self.state}"):
            await anyio.Path(folder).mkdir()
            await anyio.Path(folder).chmod(0o755)
        return folder

    async def start(self, spec: Spec) -> RunningContainer:
        name = f"vulnhunt-{secrets.token_hex(8)}"
        async with AsyncExitStack() as resources:
            folder = await self.folder(resources)
            # A request that is given up half way may still be carried out, after the removal that should undo it.
            with patiently("Docker cannot start a container", shield=True):
                mounts = await anyio.to_thread.run_sync(_stage, spec, folder)
                artifacts = None
                if spec.artifacts is not None:
                    await anyio.Path(spec.artifacts).mkdir(parents=True, exist_ok=True)
                    resources.callback(os.close, artifacts := os.open(spec.artifacts, promotion.FOLDER))
                request = container_request(spec, mounts, self._labels)
                resources.push_async_callback(self._delete, name)
                container = await self.client.containers.create(request, name=name)
                warden = container.attach(stdin=True, stdout=True)
                resources.push_async_callback(hang_up, warden)
                await warden.__aenter__()
                await container.start()
                if await warden.read_out() is None:
                    raise SandboxError("the container stopped at once: a toolchain needs a working /bin/sh")
                record = await container.show()
                if found := differences(request, record):
                    raise SandboxError(f"Docker's record of the container is not as asked: {'; '.join(found)}")
                procfs = Procfs(record["State"]["Pid"], record["Id"])
                resources.callback(procfs.close)
                os.mkdir(temporary := os.path.basename(TEMPORARY), dir_fd=procfs.scratch)
                os.chown(temporary, host.users()[1][0], -1, dir_fd=procfs.scratch)
            self._containers[name] = RunningContainer(
                container, warden, procfs, artifacts, spec, self.settings, resources.pop_all()
            )
            return self._containers[name]


async def _greet(session: aiohttp.ClientSession, address: str) -> tuple[aiohttp.ClientResponse, dict[str, Any]]:
    try:
        with anyio.fail_after(_HELLO_S):
            async with session.get("http://localhost/info", raise_for_status=True) as response:
                version, info = response.headers.get("Api-Version", "0.0"), await response.json()
            never = {"filters": json.dumps({"type": ["container"], "event": ["never"]})}
            events = await session.get("http://localhost/events", params=never, raise_for_status=True)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if isinstance(getattr(error, "os_error", None), PermissionError):
            raise SandboxError(f"no permission to use Docker at {address}: join the docker group") from None
        raise SandboxError(f"no Docker engine answers at {address}: start one, or set DOCKER_HOST") from None
    if tuple(map(int, version.split("."))) < _API_MIN:
        events.close()
        raise SandboxError(f"the engine speaks API {version}: the sandbox needs Docker 20.10 or later")
    return events, info


def _stage(spec: Spec, folder: Path) -> list[tuple[str, str]]:
    """Write the files that are mounted one by one, and say where each goes."""
    target = Path(spec.target)
    if not target.is_absolute() or not target.is_dir():
        raise SandboxError(f"the target {spec.target} is not the absolute path of a folder")
    replaced = {file.path: encoded(file.content) for file in spec.replaced}
    files = {"/etc/hosts": (HOSTS.encode(), 0o644)}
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
