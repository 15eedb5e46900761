"""From a toolchain's name to its environment: the host's, or an image. Nothing is pulled."""

import re
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
from aiodocker import Docker, DockerError

from sandbox import host
from sandbox.docker.container import patiently
from sandbox.engine import SCRATCH, TARGET, Environment
from sandbox.interface import SandboxError, Toolchain
from sandbox.settings import HOST

# Of an image's variables, only those that say where its tools are.
_IMAGE_VARIABLES = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|NODE_PATH|VIRTUAL_ENV|GOROOT|GOPATH|(JAVA|GEM|RUSTUP|CARGO)_HOME"
)


async def find(client: Docker, state: Path, name: str) -> Environment:
    with patiently(f"cannot get the toolchain {name!r}"):
        if name == HOST:
            return await _host_kit(client, state)
        valid = re.fullmatch(r"[a-zA-Z0-9][\w.:/@-]{0,300}", name) and ".." not in name
        record = await _image(client, name) if valid else None
    if record is None:
        raise SandboxError(
            f"there is no toolchain {name!r}: name {HOST!r}, one that `vulnhunt sandbox build` printed, "
            "or an image that is on the engine already (none is ever pulled)"
        )
    config = record.get("Config") or {}
    env = {"PATH": "/usr/local/bin:/usr/bin:/bin"} | dict(
        entry.partition("=")[::2] for entry in config.get("Env") or ()
    )
    return Environment(
        toolchain=Toolchain(name=name),
        image=record["Id"],
        # The engine would back each with a writable volume of no fixed size.
        hidden=tuple(path for path in config.get("Volumes") or () if path not in (SCRATCH, TARGET, "/tmp")),
        env=tuple(pair for pair in env.items() if _IMAGE_VARIABLES.fullmatch(pair[0])),
    )


async def _image(client: Docker, name: str) -> dict[str, Any] | None:
    try:
        return await client.images.inspect(name)
    except DockerError as error:
        if error.status in (400, 404):
            return None
        raise


async def _host_kit(client: Docker, state: Path) -> Environment:
    environment = await anyio.to_thread.run_sync(host.environment, state)
    if await _image(client, environment.image) is None:
        repository, tag = environment.image.split(":")
        async with client.session.post(
            "http://localhost/images/create",
            params={"fromSrc": "-", "repo": repository, "tag": tag},
            data=host.image()[1],
            headers={"Content-Type": "application/x-tar"},
        ) as response:
            answer = await response.text()
        if await _image(client, environment.image) is None:
            raise SandboxError(f"Docker did not import the host toolchain's empty image: {answer[:300]}")
    return environment
