"""A real daemon in a process of its own, with an installation of its own, and ways to talk to it."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path

import anyio
import orjson

from bench.scripted_model import Auditor, Defect, View
from vulnhunt.reports.checking import check
from vulnhunt.store.home import Home
from vulnhunt.store.readers import open_readers

VULNHUNT = [sys.executable, "-m", "vulnhunt"]
SOURCE = """\
import sqlite3

from flask import Flask, request

app = Flask(__name__)


@app.route("/notes")
def notes():
    query = "SELECT * FROM notes WHERE owner = '" + request.args["owner"] + "'"
    return sqlite3.connect("notes.db").execute(query).fetchall()
"""
DEFECT = Defect("execute(query)")


def until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.03)
    return value


def target(folder, source=SOURCE):
    folder.mkdir(parents=True)
    (folder / "app.py").write_text(source)
    return str(folder)


def model_table(server, name="m", *lines):
    head = (f"[models.{name}]", 'protocol = "compatible"', f'model = "{name}"', f'url = "{server.url}"')
    return "\n".join((*head, "price = { input = 1, output = 1 }", "output_tokens = 2000", *lines, ""))


class Gate:
    """The honest auditor, whose agents of the roles in `shut` wait until those are taken out."""

    def __init__(self, *shut):
        self.shut = set(shut)
        self.waiting = 0
        self.auditor = Auditor(defects=[DEFECT])

    async def __call__(self, request):
        role = View(request).role
        self.waiting += role in self.shut
        waited = role in self.shut
        try:
            while role in self.shut:
                await anyio.sleep(0.02)
        finally:
            self.waiting -= waited
        return self.auditor(request)


class Installation:
    def __init__(self, folder, config="", home=None, name=""):
        self.folder = Path(folder)
        self.home, self.socket = home or self.folder / "home", self.folder / "s"
        self.name = name
        self.process = None
        self.configure(config)

    def configure(self, config):
        (self.folder / "config.toml").write_text(config)

    @property
    def env(self):
        places = {"HOME": self.home, "SOCKET": self.socket, "CONFIG": self.folder / "config.toml"}
        places |= {"HOST_NAME": self.name} if self.name else {}
        return os.environ | {f"VULNHUNT_{name}": str(path) for name, path in places.items()}

    def launch(self, *before, env=None, **options):
        with (self.folder / "log").open("ab") as log:
            command = [*before, *VULNHUNT, "serve"]
            self.process = subprocess.Popen(command, env=self.env | (env or {}), stderr=log, **options)

    def start(self):
        self.launch()
        self.wait_until_listening()

    def wait_until_listening(self):
        def answers():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with socket.socket(socket.AF_UNIX) as connection:
                return connection.connect_ex(str(self.socket)) == 0

        until(answers)

    def stop(self, how=signal.SIGTERM):
        self.process.send_signal(how)
        return self.process.wait(90)

    @contextmanager
    def serving(self, *, start=True):
        try:
            if start:
                self.start()
            yield self
        finally:
            if self.process and self.process.poll() is None:
                self.stop(signal.SIGKILL)
        crashes = [line["exception"] for line in self.log() if "exception" in line]
        assert not crashes, crashes[0]

    def log(self):
        return [orjson.loads(line) for line in (self.folder / "log").read_bytes().splitlines()]

    def command(self, *arguments, env=None, **options):
        streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.Popen([*VULNHUNT, *map(str, arguments)], env=self.env | (env or {}), **streams)

    def run(self, *arguments, **options):
        return finish(self.command(*arguments, **options))

    def connect(self):
        connection = socket.socket(socket.AF_UNIX)
        connection.connect(str(self.socket))
        connection.settimeout(90)
        return connection

    def request(self, method, path, body=None, headers=None):
        """The HTTP status, and the body, decoded if it is JSON."""
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = self.connect()
            content = body if body is None or isinstance(body, bytes) else orjson.dumps(body)
            connection.request(method, path, content, headers or {})
            response = connection.getresponse()
            content = response.read()
        is_json = response.headers.get_content_type() == "application/json"
        return response.status, orjson.loads(content) if is_json else content

    def get(self, path):
        code, body = self.request("GET", path)
        assert code == 200, body
        return body

    def submit(self, folder, **fields):
        order = {"target": folder, "no_sandbox": True, "profile": "quick"} | fields
        code, status = self.request("POST", "/v1/audits", order)
        assert code == 201, status
        return status["run_id"]

    def status(self, run_id):
        return self.get(f"/v1/audits/{run_id}")

    def wait(self, run_id):
        """The status of the run once it has ended, with a valid folder."""
        self.get(f"/v1/audits/{run_id}/events")
        status = self.status(run_id)
        assert status["run_status"] != "in_progress"
        assert not check(Path(status["output_dir"]), self.home / "snapshots").errors
        return status

    def cancel(self, run_id):
        assert self.request("POST", f"/v1/audits/{run_id}/cancel")[0] == 200

    def tickets(self, run_id):
        with open_readers(Home(self.home)) as (store, _):
            return store.load(run_id).rows.tickets


@contextmanager
def browsable(process):
    """The address that a process of `vulnhunt ui` prints."""
    try:
        yield process.stdout.readline().strip()
    finally:
        process.terminate()
        assert finish(process).returncode == 0


def finish(process):
    try:
        stdout, stderr = process.communicate(timeout=120)
    finally:
        process.kill()
    assert "Traceback" not in stderr and "internal error" not in stderr, stderr
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
