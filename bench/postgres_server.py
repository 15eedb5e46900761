"""A real PostgreSQL server that tests and benchmarks start for themselves."""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

PASSWORD = "correct-horse-battery"
SETTINGS = "fsync = off\nshared_buffers = 32MB\nmax_connections = 200\nlisten_addresses = '127.0.0.1'\n"


def programs():
    """The folder of the server's programs, or None."""
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"), key=lambda path: float(path.parts[-3]))
    found = shutil.which("initdb") or next(reversed(packaged), None)
    return found and Path(found).resolve().parent


class Cluster:
    """Its user `vulnhunt` is no superuser, and needs the password over TCP. The socket in `folder` trusts anyone."""

    def __init__(self, settings=""):
        self._settings = settings
        self._names = (f"test{number}" for number in itertools.count())
        nobody = pwd.getpwnam("nobody")
        self._as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []} if os.geteuid() == 0 else {}
        self.process = None

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="vulnhunt-postgres-", dir="/tmp"))
        self.folder.chmod(0o755)
        self.give(self.folder)
        self.data = self.folder / "data"
        options = ["-U", "postgres", "-E", "UTF8", "--no-locale", "--no-sync", "--auth-host=scram-sha-256"]
        command = [programs() / "initdb", *options, "--auth-local=trust", self.data]
        subprocess.run(command, check=True, capture_output=True, cwd="/", **self._as)
        with (self.data / "postgresql.conf").open("a") as file:
            file.write(f"{SETTINGS}unix_socket_directories = '{self.folder}'\n{self._settings}\n")
        # Below the ports that the kernel hands out, so that no client takes it while the server restarts.
        for self.port in range(20_000 + os.getpid() % 10_000, 32_000):
            with socket.socket() as probe, suppress(OSError):
                probe.bind(("127.0.0.1", self.port))
                break
        self.start()
        self.sql(f"CREATE ROLE vulnhunt LOGIN PASSWORD '{PASSWORD}'")
        return self

    def __exit__(self, *_):
        self.stop(signal.SIGQUIT)
        shutil.rmtree(self.folder)

    def give(self, path):
        if self._as:
            os.chown(path, self._as["user"], self._as["group"])

    def start(self):
        import psycopg

        if self.process is None:
            with (self.folder / "log").open("ab") as log:
                command = [programs() / "postgres", "-D", self.data, "-p", str(self.port)]
                self.process = subprocess.Popen(command, stdout=log, stderr=log, cwd="/", **self._as)
        while True:
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with suppress(psycopg.OperationalError):
                return self.sql("SELECT 1")
            time.sleep(0.05)

    def stop(self, how=signal.SIGINT):
        """SIGQUIT is a crash."""
        if self.process is not None:
            self.process.send_signal(how)
            self.process.wait()
            self.process = None

    def restart(self, how=signal.SIGINT):
        self.stop(how)
        self.start()

    def sql(self, statement, url="/postgres"):
        """As the superuser, in the database that the URL names."""
        import psycopg

        where = {"host": str(self.folder), "port": self.port, "dbname": url.rpartition("/")[2]}
        with psycopg.connect(**where, user="postgres", autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def new_database(self, options=""):
        self.sql(f"CREATE DATABASE {(name := next(self._names))} OWNER vulnhunt STRATEGY file_copy {options}")
        return f"postgresql://vulnhunt:{PASSWORD}@127.0.0.1:{self.port}/{name}"
