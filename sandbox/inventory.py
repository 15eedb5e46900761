"""The tools and packages of an environment."""

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from hashlib import sha256
from importlib.resources import files
from pathlib import Path

import anyio
import anyio.to_thread
import msgspec
from msgspec.structs import replace

from sandbox import host
from sandbox.commands import command
from sandbox.engine import Container, Environment, Spec
from sandbox.interface import Limits, SandboxError, Toolchain

_INVENTORY = files(__package__).joinpath("inventory.sh").read_text()


async def with_inventory(
    environment: Environment, start: Callable[[Spec], Awaitable[Container]], state: Path, empty: Path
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
