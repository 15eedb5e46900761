"""One of several real daemons in a benchmark, with a state folder of its own."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from typing import Any, TypeVar

import orjson

T = TypeVar("T")


def until(condition: Callable[[], T], what: str, patience_s: float = 300, pause_s: float = 0.1) -> T:
    deadline = time.monotonic() + patience_s
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Waited {patience_s:g} s in vain until {what}.")
        time.sleep(pause_s)
    return value


class Daemon:
    """With no `url` it uses SQLite. `before` is a command that runs it, in the same process."""

    def __init__(self, folder: Path, config: str, url: str = "", before: Sequence[str] = ()) -> None:
        folder.mkdir(parents=True)
        (folder / "config").write_text(config)
        self.folder, self.name = folder, folder.name
        self._command = [*before, sys.executable, "-m", "vulnhunt", "serve"]
        # A bare environment, so that no key or proxy of the caller's is used.
        self._env = {"PATH": f"{os.defpath}:/usr/sbin:/sbin", "HOME": str(folder), "VULNHUNT_HOST_NAME": self.name}
        self._env |= {f"VULNHUNT_{name.upper()}": str(folder / name) for name in ("home", "socket", "config")}
        self._env |= {"VULNHUNT_DATABASE_URL": url}

    def __enter__(self) -> "Daemon":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(self._command, env=self._env, stderr=log, start_new_session=True)

    def kill(self) -> None:
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def wait_until_ready(self) -> None:
        def answers() -> bool:
            if self.process.poll() is not None:
                raise SystemExit(f"The daemon {self.name} ended:\n{(self.folder / 'log').read_text()[-4000:]}")
            with socket.socket(socket.AF_UNIX) as connection:
                return connection.connect_ex(str(self.folder / "socket")) == 0

        until(answers, f"{self.name} answers")

    def ask(self, path: str, body: object = None) -> Any:
        """A POST if there is a body."""
        with closing(HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.settimeout(600)
            connection.sock.connect(str(self.folder / "socket"))
            connection.request(*(("GET", path) if body is None else ("POST", path, orjson.dumps(body))))
            response = connection.getresponse()
            answer = orjson.loads(response.read())
        if response.status >= 300:
            raise SystemExit(f"The daemon {self.name} answered {path} with {answer}.")
        return answer

    def crashes(self) -> list[str]:
        return [line for line in (self.folder / "log").read_text().splitlines() if '"exception"' in line]
