"""A real broker for tests, and a view of the containers that belong to it."""

import json
import os
import re
import socket
from contextlib import asynccontextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote

from msgspec.structs import replace

from actors import Supervisor
from sandbox.broker import Broker
from sandbox.docker.engine import STATE_LABEL, state_label
from sandbox.interface import Execute, Lease
from sandbox.settings import Settings

ENGINE = (os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock").removeprefix("unix://")


def docker(method, path, body=None):
    connection = HTTPConnection("localhost")
    connection.sock = socket.socket(socket.AF_UNIX)
    connection.sock.connect(ENGINE)
    try:
        connection.request(method, path, body, {"Content-Type": "application/json"})
        return connection.getresponse().read()
    finally:
        connection.close()


def containers(state):
    """Those of one state folder, running or not."""
    filters = quote(json.dumps({"label": [f"{STATE_LABEL}={state_label(state)}"]}))
    return json.loads(docker("GET", f"/containers/json?all=1&filters={filters}"))


def processes(state):
    """The host's number for each process in a container of this state folder, on any engine, and its number inside."""
    found, mark = {}, "/".join((*state.parts[-2:], "owners"))
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            numbers = re.search(r"NSpid:(.*)", (folder / "status").read_text(errors="replace"))[1].split()
            if len(numbers) > 1 and mark in (folder / "mountinfo").read_text():
                found[int(folder.name)] = int(numbers[-1])
    return found


def held(state, on):
    """One entry for each container of this state folder."""
    return containers(state) if on == "docker" else [pid for pid, inside in processes(state).items() if inside == 1]


def write_tree(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


class Client:
    def __init__(self, broker, address, state, target):
        self.broker, self.address, self.state, self.target = broker, address, state, target

    def lease(self, name="a", **fields):
        return Lease(**{"id": name, "group": "g", "target": str(self.target), "toolchain": "host"} | fields)

    async def ask(self, message):
        return await self.address.ask(message, timeout_s=200)

    async def sh(self, script, lease=None, **fields):
        return await self.ask(Execute(lease=lease or self.lease(), argv=("sh", "-c", script), **fields))


@asynccontextmanager
async def running_broker(state, target, settings=None, owner="test", engine=None, on="docker"):
    broker = Broker(state, replace(settings or Settings(), engine=on), owner=owner, engine=engine)
    async with Supervisor() as supervisor:
        yield Client(broker, supervisor.spawn("broker", broker, capacity=256), state, target)
