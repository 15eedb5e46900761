# mypy: ignore-errors
"""Start the application that start.json describes, in the current folder, with its services and its data."""

import base64
import contextlib
import functools
import io
import json
import os
import re
import shlex
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
WORK = Path("/scratch/.application")
DATA = Path("/scratch/data")  # for folders that the application would have outside its own
EVENTS = WORK / "events"  # the observers and PostgreSQL all append to it, so it has what happened in order
STATE = HERE / "state.tar.xz.base64"
POSTGRESQL = {"PGHOST": "127.0.0.1", "PGUSER": "postgres"}
POSTGRESQL_OPTIONS = [
    *("fsync=off", "shared_buffers=16MB", "max_connections=50", "autovacuum=off", "jit=off"),
    *("dynamic_shared_memory_type=mmap", "unix_socket_directories=/tmp", "listen_addresses=localhost"),
    *("log_min_duration_statement=0", "log_line_prefix=postgresql ", "lc_messages=C"),
]


class NotStarted(Exception):
    pass


class Application:
    def __init__(self):
        self.start = json.loads((HERE / "start.json").read_text())
        self.root = Path.cwd()
        self.folder = self.root / self.start.get("folder", "")
        self.servers = []
        for folder in (WORK / "bin", DATA):
            folder.mkdir(parents=True, exist_ok=True)
        self.log, self.events = (WORK / "output").open("ab", 0), EVENTS.open("ab", 0)
        self.env = self.environment()

    def environment(self):
        env = dict(os.environ)
        for name in ("PYTHONPATH", "NODE_PATH"):  # the copy must hide the original
            paths = [f"{each}/" for each in env.get(name, "").split(":") if each]
            paths = [f"{self.root}{each[7:]}" if each.startswith("/target/") else each for each in paths]
            env[name] = ":".join(map(os.path.normpath, [self.folder, *paths]))
        env.update({**(POSTGRESQL if self.has("postgresql") else {}), **self.start.get("env", {})})
        env["VULNHUNT_ABSENT"] = " ".join(self.start.get("absent", ()))
        (WORK / "bin/python").write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
        (WORK / "bin/python").chmod(0o755)  # for a toolchain that has only `python3`
        # Last, so that the project file's variables cannot take the observer out.
        path, modules = env.get("PATH", os.defpath), env["PYTHONPATH"]
        return {**env, "PATH": f"{path}:{WORK}/bin", "PYTHONPATH": f"{HERE}/inside:{modules}"}

    def has(self, service):
        return service in self.start.get("services", ())

    def spawn(self, command, output=None, **variables):
        output = output or self.log
        options = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output, "env": {**self.env, **variables}}
        try:
            return subprocess.Popen(command, shell=isinstance(command, str), cwd=self.folder, **options)
        except OSError as error:
            raise NotStarted(f"{error.filename}: not found") from None

    def run(self, command):
        if self.spawn(command).wait():
            raise NotStarted(f"`{command}` failed")

    def output(self):
        """The end of what the commands and the application have printed."""
        with (WORK / "output").open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 12_000))
            return file.read().decode(errors="replace").replace(f"{self.root}/", "")

    def start_services(self):
        if self.has("redis"):
            self.servers.append(self.spawn(["redis-server", "--save", "", "--dir", str(WORK), "--loglevel", "warning"]))
            self.wait(self.servers[-1], lambda: 6379 in listeners(), "redis-server")
        if self.has("postgresql"):
            folder = WORK / "postgresql"
            if not folder.exists():
                self.run(f"initdb -D {folder} -U postgres -A trust -E UTF8 --no-locale -N --wal-segsize=1 >/dev/null")
            options = [f"--{each}" for each in POSTGRESQL_OPTIONS]
            self.servers.append(self.spawn(["postgres", "-D", str(folder), *options], self.events))
            status = folder / "postmaster.pid"
            self.wait(self.servers[-1], lambda: status.exists() and "\nready" in status.read_text(), "postgres")

    def stop_services(self):
        for server in self.servers:
            server.send_signal(2)
            server.wait()

    def stop(self):
        """So that it can be started again on the same ports."""
        while running := list(launched(self.servers)):
            for pid in running:
                with contextlib.suppress(OSError):
                    os.kill(pid, 9)
            time.sleep(0.04)
        self.stop_services()

    def wait(self, process, is_ready, name):
        """For as long as the sandbox allows. A program that leaves a server behind and ends well has not failed."""
        while not is_ready():
            if process.poll() is not None and (process.returncode or not any(launched(self.servers))):
                raise NotStarted(f"{name} ended with status {process.returncode} before it listened on a port")
            time.sleep(0.04)

    def prepare(self):
        """Give it the state that its set-up commands leave."""
        self.start_services()
        if not STATE.exists():
            for command in self.start.get("setup", ()):
                self.run(command)
            return
        with tarfile.open(fileobj=io.BytesIO(base64.b64decode(STATE.read_text()))) as archive:
            archive.extractall("/", **({"filter": "tar"} if hasattr(tarfile, "tar_filter") else {}))
        if self.has("postgresql"):
            self.run(f"psql -q -o /dev/null -f {WORK}/dump.sql postgres 2>/dev/null")

    def launch(self, case):
        """With an observer in each of its processes. Gives the address on which it listens."""
        (WORK / "case.json").write_text(json.dumps({**case, "root": str(self.root)}))
        (WORK / "turn").touch()
        options = self.env.get("NODE_OPTIONS", "")
        if (HERE / "inside/observe.js").exists():
            options += f" --require {HERE}/inside/observe.js"
        command = self.start.get("command") or f"python -m vulnhunt_serve {shlex.quote(self.start['app'])}"
        read_listeners.cache_clear()
        others, port = listeners(), self.start.get("port")
        process = self.spawn(command, VULNHUNT_WORK=str(WORK), NODE_OPTIONS=options.strip())
        found = {}

        def is_listening():
            found.update((each, host) for each, host in listeners().items() if each not in others)
            return port in found if port else found

        self.wait(process, is_listening, "it")
        return found[port or min(found)], port or min(found)


def listeners():
    """The ports on which this sandbox accepts TCP connections, each with an address to connect to."""
    counts = "".join(each.read_text() for each in Path("/proc/net").glob("sockstat*"))
    return read_listeners(tuple(re.findall(r"(TCP6?): inuse ([1-9]\d*)", counts)), int(time.monotonic()))


@functools.lru_cache(1)
def read_listeners(counts, second):
    """The kernel takes milliseconds to list them, so it is asked only when their number changes, or once a second."""
    found = {}
    for name, family, loopback in (("tcp6", socket.AF_INET6, "::1"), ("tcp", socket.AF_INET, "127.0.0.1")):
        if name.upper() in dict(counts):
            for line in Path("/proc/net", name).read_text().splitlines()[1:]:
                _, local, _, state = line.split()[:4]
                if state == "0A":
                    words, port = local.split(":")
                    packed = b"".join(
                        int(words[at : at + 8], 16).to_bytes(4, sys.byteorder) for at in range(0, len(words), 8)
                    )
                    found[int(port, 16)] = socket.inet_ntop(family, packed) if any(packed) else loopback
    return found


def launched(servers):
    """The application's processes, also those that run without their parent."""
    known = {1, os.getpid(), os.getppid(), *(each.pid for each in servers)}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if int(path.parent.name) not in known and b"VULNHUNT_WORK=" in path.read_bytes():
                yield int(path.parent.name)
