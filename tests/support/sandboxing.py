"""A real broker for tests, and a view of the containers that belong to it."""

import json
import os
import socket
from contextlib import asynccontextmanager
from http.client import HTTPConnection
from urllib.parse import quote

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
async def running_broker(state, target, settings=None, owner="test", engine=None):
    broker = Broker(state, settings or Settings(), owner=owner, engine=engine)
    async with Supervisor() as supervisor:
        yield Client(broker, supervisor.spawn("broker", broker, capacity=256), state, target)
