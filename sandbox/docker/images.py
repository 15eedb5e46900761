"""From a toolchain's name to its environment: the host's, or an image. Nothing is pulled."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

import anyio
import anyio.to_thread
import msgspec
from aiodocker import Docker, DockerError
from msgspec.structs import replace

from sandbox import host
from sandbox.commands import command
from sandbox.docker.container import RunningContainer, patiently
from sandbox.engine import SCRATCH, TARGET, Environment, Spec
from sandbox.interface import Limits, SandboxError, Toolchain
from sandbox.settings import HOST

# Of an image's variables, only those that say where its tools are.
_IMAGE_VARIABLES = re.compile(
    r"PATH|LD_LIBRARY_PATH|PYTHONPATH|NODE_PATH|VIRTUAL_ENV|GOROOT|GOPATH|(JAVA|GEM|RUSTUP|CARGO)_HOME"
)
_INVENTORY = files(__package__).joinpath("inventory.sh").read_text()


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


async def with_inventory(
    environment: Environment, start: Callable[[Spec], Awaitable[RunningContainer]], state: Path, empty: Path
) -> Environment:
    """Fill in the tools and packages, as the sandbox itself sees them. They are remembered until they may differ."""
    stamp = await anyio.to_thread.run_sync(host.stamp)
    key = sha256(msgspec.json.encode((environment, stamp, _INVENTORY))).hexdigest()[:24]
    memo = anyio.Path(state / "inventories" / f"{key}.json")
    with suppress(OSError, msgspec.DecodeError):
        return replace(environment, toolchain=msgspec.json.decode(await memo.read_bytes(), type=Toolchain))
    container = await start(Spec(environment=environment, limits=Limits(), target=str(empty)))
    try:
        listing = await container.run(command(environment, ("sh", "-c", _INVENTORY), 60))
    finally:
        await container.remove()
    text = listing.stdout.decode(errors="replace")
    if listing.exit_status != 0:
        raise SandboxError(f"the toolchain cannot run a shell script, which needs sh, env and coreutils: {text[:300]}")
    tools = re.findall(r"^tool (\S+) .*?(\d+\.\d+(?:\.\d+)?)", text, re.MULTILINE)
    # Of two copies of a package, Python imports the first.
    found = re.findall(r"^package (\S+) (\S+)$", text, re.MULTILINE)
    packages = {re.sub(r"[-_.]+", "-", name).lower(): version for name, version in reversed(found)}
    toolchain = replace(environment.toolchain, tools=tuple(sorted(tools)), packages=tuple(sorted(packages.items())))
    with suppress(OSError):
        await memo.parent.mkdir(exist_ok=True)
        await memo.write_bytes(msgspec.json.encode(toolchain))
    return replace(environment, toolchain=toolchain)
