"""The connection to Docker, and the making and removing of our own containers."""

import json
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import aiohttp
import anyio
import anyio.to_thread
from aiodocker import Docker, DockerError
from msgspec.structs import replace

from sandbox import host
from sandbox.container import Parts, RunningContainer
from sandbox.docker import SOCKET, advice, images
from sandbox.docker.container import DockerContainer, hang_up, patiently
from sandbox.docker.request import container_request, differences
from sandbox.engine import Environment, Host, Spec
from sandbox.interface import Control, SandboxError
from sandbox.local import LocalEngine
from sandbox.procfs import Procfs
from sandbox.settings import Settings

STATE_LABEL, OWNER_LABEL = "vulnhunt.state", "vulnhunt.owner"
_API_MIN = (1, 41)
_HELLO_S = 10.0

log = logging.getLogger(__name__)


def state_label(state: Path) -> str:
    """The same folder name on another file system, as in another container, is another state."""
    status = state.stat()
    return sha256(os.fsencode(f"{state.resolve()}:{status.st_ino}")).hexdigest()[:16]


class DockerEngine(LocalEngine):
    name = "docker"
    client: Docker

    def __init__(self, state: Path, settings: Settings, owner: str) -> None:
        super().__init__(state, settings, owner)
        self._connection = AsyncExitStack()
        self._events: aiohttp.ClientResponse | None = None
        self._info: dict[str, Any] = {}
        self._labels: dict[str, str] = {}

    def _connected(self) -> bool:
        """A stream of events on which nothing ever comes: it ends when the engine does."""
        return self._events is not None and not self._events.content.is_eof() and not self._events.content.exception()

    async def _reconnect(self) -> None:
        address = os.environ.get("DOCKER_HOST") or f"unix://{SOCKET}"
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
        await self._own()
        with patiently(f"cannot use the state folder {self.state}"):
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

    async def _disconnect(self) -> None:
        if self._ownership is not None:
            with suppress(SandboxError):
                await self._sweep()
        self._events = None
        await self._connection.aclose()

    async def _find(self, name: str) -> Environment:
        return await images.find(self.client, self.state, name)

    async def prove(self, environment: Environment) -> tuple[Control, ...]:
        tried, hint = await super().prove(environment), advice.on_survivors(self._info)
        return tuple(
            replace(each, evidence=f"{each.evidence}. {hint}")
            if hint and each.name == "no survivors" and not each.enforced
            else each
            for each in tried
        )

    def _advice(self, error: SandboxError) -> str | None:
        return advice.on_failure(self._info)

    async def _launch(
        self, spec: Spec, mounts: list[tuple[str, str]], resources: AsyncExitStack
    ) -> tuple[Procfs, Callable[[Parts], RunningContainer]]:
        name = f"vulnhunt-{secrets.token_hex(8)}"
        # A request that is given up half way may still be carried out, after the removal that should undo it.
        with patiently("Docker cannot start a container", shield=True):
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
        return _procfs(record["State"]["Pid"], record["Id"]), lambda parts: DockerContainer(parts, container, warden)


def _procfs(pid: int, container_id: str) -> Procfs:
    try:
        ours = container_id in Path(f"/proc/{pid}/cgroup").read_text()
        if not ours or os.stat(f"/proc/{pid}").st_uid != host.users()[0][0]:
            raise ProcessLookupError(0, "its process is not the one we see under that number and user")
        return Procfs(pid, [f"/proc/{pid}/root/sys/fs/cgroup"])
    except OSError as error:
        raise SandboxError(
            f"promotion cannot be enforced, because a container's scratch cannot be opened ({error.strerror}). "
            "The engine must share this kernel, process table and user ids: not remote, in a VM, or rootless"
        ) from None


async def _greet(session: aiohttp.ClientSession, address: str) -> tuple[aiohttp.ClientResponse, dict[str, Any]]:
    try:
        with anyio.fail_after(_HELLO_S):
            async with session.get("http://localhost/info", raise_for_status=True) as response:
                version, info = response.headers.get("Api-Version", "0.0"), await response.json()
            never = {"filters": json.dumps({"type": ["container"], "event": ["never"]})}
            events = await session.get("http://localhost/events", params=never, raise_for_status=True)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        if isinstance(getattr(error, "os_error", None), PermissionError):
            raise SandboxError(
                f"no permission to use Docker at {address}: join the docker group, or {advice.INSTEAD}"
            ) from None
        raise SandboxError(f"no Docker engine answers at {address}: start one, or {advice.INSTEAD}") from None
    if tuple(map(int, version.split("."))) < _API_MIN:
        events.close()
        raise SandboxError(f"the engine speaks API {version}: the sandbox needs Docker 20.10 or later")
    return events, info
