"""TLS, proxies and reuse of connections, against listeners on loopback."""

import os
import ssl
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.models.gateways import REPLY, gateway
from vulnhunt.models.interface import Model

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_retries")]


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith("_proxy") or name.startswith("SSL_CERT_"):
            monkeypatch.delenv(name)


@contextmanager
def listener(tls=None):
    """Its port, and (request target, client's port) for each request."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            self.rfile.read(int(self.headers["content-length"]))
            seen.append((self.path, self.client_address[1]))
            self.wfile.write(b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(REPLY), REPLY))

    seen = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, seen
        finally:
            server.shutdown()


async def ask(url, times=1):
    async with gateway(Model(protocol="compatible", model="m", url=url)) as client:
        return [await client.complete() for _ in range(times)][-1]


async def test_a_connection_is_used_again():
    with listener() as (port, seen):
        await ask(f"http://127.0.0.1:{port}/v1", times=3)
    assert (len(seen), len(set(seen))) == (3, 1)


async def test_a_certificate_must_be_trusted(tmp_path, monkeypatch):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test -days 1"
    options = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *options], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with listener(tls) as (port, seen):
        url = f"https://127.0.0.1:{port}/v1"
        assert "CERTIFICATE_VERIFY_FAILED" in (await ask(url)).detail
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "absent"))
        assert "CA settings" in (await ask(url)).detail
        assert seen == []
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert (await ask(url)).turn.text == "Hi."


async def test_a_proxy_is_used_except_for_loopback(monkeypatch):
    with listener() as (proxy_port, proxied), listener() as (port, direct):
        monkeypatch.setenv("HTTP_PROXY", f"127.0.0.1:{proxy_port}")
        await ask(f"http://model.localhost:{port}/v1")
        await ask(f"http://127.0.0.1:{port}/v1")
    assert [path for path, _ in proxied] == [f"http://model.localhost:{port}/v1/chat/completions"]
    assert [path for path, _ in direct] == ["/v1/chat/completions"]
