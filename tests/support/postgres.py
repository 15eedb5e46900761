"""Databases on a real PostgreSQL, and a wire to it that can be cut."""

import select
import socket
import threading
from contextlib import suppress

import pytest

from bench.postgres_server import Cluster, programs


class Wire:
    """A relay on loopback. `cut_at(text)` breaks the next connection whose client sends that text."""

    def __init__(self, port):
        self._to = port
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self._cut = None
        self.is_down = False

    def __enter__(self):
        threading.Thread(target=self._accept, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.is_down = True
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def through(self, url):
        return url.replace(f":{self._to}/", f":{self.port}/") + "?sslmode=disable"

    def cut_at(self, text, *, delivered, stay_down=False):
        self._cut = (text, delivered, stay_down)

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=[self._listener.accept()[0]], daemon=True).start()

    def _carry(self, client):
        with suppress(OSError), client, socket.create_connection(("127.0.0.1", self._to)) as server:
            for each in (client, server):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while not self.is_down:
                for source in select.select([client, server], [], [], 0.1)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if source is client and self._cut and self._cut[0] in data:
                        (_, delivered, self.is_down), self._cut = self._cut, None
                        if delivered:
                            server.sendall(data)
                            server.recv(1 << 16)
                        return
                    (server if source is client else client).sendall(data)


@pytest.fixture(scope="session")
def postgres():
    pytest.importorskip("psycopg", reason="the extra `postgres` is not installed")
    if not programs():
        pytest.skip("PostgreSQL's server is not installed")
    with Cluster() as cluster:
        yield cluster


@pytest.fixture
def database_url(postgres, monkeypatch):
    """An empty database, which commands and daemons use."""
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", url := postgres.new_database())
    yield url
    postgres.start()
    postgres.sql(f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def either_store(request):
    if request.param == "postgres":
        request.getfixturevalue("database_url")
    return request.param
