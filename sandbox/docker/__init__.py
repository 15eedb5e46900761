"""The engine, on Docker. Importing this package is free; importing its modules loads the client."""

import importlib
from pathlib import Path

import anyio.to_thread

from sandbox.engine import Engine
from sandbox.settings import Settings


async def load(state: Path, settings: Settings, owner: str) -> Engine:
    # The client takes half a second to import, which the event loop should not sit through.
    await anyio.to_thread.run_sync(importlib.import_module, "sandbox.docker.engine")
    from sandbox.docker.engine import DockerEngine

    return DockerEngine(state, settings, owner)
