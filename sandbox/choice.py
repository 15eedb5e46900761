"""Which engine runs the sandbox."""

import importlib
import os
import shutil
import socket
from pathlib import Path

import anyio.to_thread

from sandbox import docker
from sandbox.engine import Engine
from sandbox.interface import SandboxError
from sandbox.settings import Settings


def chosen(settings: Settings) -> str:
    if settings.engine != "auto":
        return settings.engine
    # Whoever names an engine wants that one, and should hear that it is down.
    if os.environ.get("DOCKER_HOST"):
        return "docker"
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(docker.SOCKET)
        except BlockingIOError:  # it is there, and busy
            pass
        except OSError as error:
            if shutil.which("bwrap"):
                return "bubblewrap"
            denied = isinstance(error, PermissionError)
            why = "no permission to use Docker" if denied else "no Docker engine answers"
            raise SandboxError(
                f"{why} at {docker.SOCKET}, and bubblewrap is not installed: `sudo apt install bubblewrap`, "
                f"or {'join the docker group' if denied else 'start Docker'}"
            ) from None
    return "docker"


async def load(name: str, state: Path, settings: Settings, owner: str) -> Engine:
    # Docker's client takes half a second to import, which the event loop should not sit through.
    await anyio.to_thread.run_sync(importlib.import_module, f"sandbox.{name}.engine")
    if name == "docker":
        from sandbox.docker.engine import DockerEngine

        return DockerEngine(state, settings, owner)
    from sandbox.bubblewrap.engine import BubblewrapEngine

    return BubblewrapEngine(state, settings, owner)
