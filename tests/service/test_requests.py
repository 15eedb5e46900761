"""The socket's routes, and what requests that are not well behaved get."""

import resource
import signal
import socket
import stat
from contextlib import ExitStack, suppress
from pathlib import Path

import anyio
import orjson
import pytest
from prometheus_client.parser import text_string_to_metric_families

import vulnhunt
from tests.support.daemons import Installation, target, until
from vulnhunt.reports.checking import check
from vulnhunt.service.listener import USER_CONNECTIONS_MAX

pytestmark = pytest.mark.slow

POST = b"POST /v1/audits HTTP/1.1\r\nHost: x\r\n"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Installation(tmp_path_factory.mktemp("api"), "[fleet]\nrequest_s = 1").serving() as daemon:
        daemon.app = target(daemon.folder / "app")
        daemon.ended = daemon.wait(daemon.submit(daemon.app))
        yield daemon
        assert daemon.stop(signal.SIGINT) == 0


def rest_of(connection):
    """All that comes until the daemon closes it."""
    received = b""
    with suppress(ConnectionError):
        while chunk := connection.recv(1 << 16):
            received += chunk
    return received


def test_with_no_configured_users_the_socket_and_state_are_private(daemon):
    assert stat.S_IMODE(daemon.socket.stat().st_mode) == 0o600
    assert stat.S_IMODE(daemon.home.stat().st_mode) == 0o700


@pytest.mark.parametrize(
    ("method", "path", "body", "status", "words"),
    [
        ("POST", "/v1/audits", b"", 400, "body"),
        ("POST", "/v1/audits", b'{"target": ', 400, "body"),
        ("POST", "/v1/audits", b'{"target": "\xff"}', 400, "body"),
        ("POST", "/v1/audits", b'{"target": "/\\ud800"}', 400, "body"),
        pytest.param("POST", "/v1/audits", b"[" * 100_000, 400, "body", id="deep"),
        ("POST", "/v1/audits", [], 400, "length >= 1"),
        ("POST", "/v1/audits", {"target": "/x", "budgt": 3}, 400, "Did you mean 'budget'"),
        ("POST", "/v1/audits", {"target": "/x", "budget": -1}, 400, "budget"),
        ("POST", "/v1/audits", {"target": "/x", "model_url": "http://127.0.0.1:1/v1"}, 400, "unknown field"),
        ("POST", "/v1/audits", {"target": "/x", "model": "openai:any"}, 403, "--local"),
        ("POST", "/v1/audits", {"target": "relative"}, 400, "absolute"),
        ("POST", "/v1/audits", {"target": "/a\0b"}, 400, "absolute"),
        ("POST", "/v1/audits", {"target": "/no/such/folder"}, 400, "does not exist"),
        ("POST", "/v1/audits", {"target": "/" + "a" * 4000}, 400, "does not exist"),
        ("POST", "/v1/triage", {"target": "/x"}, 400, "fingerprint"),
        ("GET", "/v1/audits?limit=0", None, 400, "limit"),
        ("GET", "/v1/audits?before=%ff", None, 400, "before"),
        ("GET", "/v1/audits/none", None, 404, "no run"),
        ("GET", "/v1/audits/none/events", None, 404, "no run"),
        ("GET", "/v1/audits/none/events?after=x", None, 400, "after"),
        ("POST", "/v1/audits/none/cancel", None, 404, "no run"),
        ("DELETE", "/v1/audits", None, 405, "GET, POST"),
        ("GET", "/", None, 404, "route"),
    ],
)
def test_a_bad_request_gets_an_error_that_names_the_cause(daemon, method, path, body, status, words):
    code, answer = daemon.request(method, path, body)
    assert code == status and words in answer["error"]["message"] and answer["error"]["code"]


@pytest.mark.parametrize(
    "path", ["../../../vulnhunt.db", "%2e%2e/%2e%2e/%2e%2e/vulnhunt.db", "/etc/passwd", "a%00", "."]
)
def test_no_file_outside_a_run_folder_is_served(daemon, path):
    assert daemon.request("GET", f"/v1/audits/{daemon.ended['run_id']}/files/{path}")[0] == 404


def test_oversized_malformed_half_sent_and_slow_requests_end_while_others_are_served(daemon):
    expected = {
        b"": b"",
        b"GET /v1/hea": b"",
        POST + b"Content-Len": b"",
        POST + b'Content-Length: 100\r\n\r\n{"target"': b"408",
        POST + b"Transfer-Encoding: chunked\r\n\r\n5\r\nab": b"408",
        POST + b"Content-Length: 99999999999\r\n\r\n": b"413",
        POST + b"Content-Length: -1\r\n\r\n": b"400",
        POST + b"Transfer-Encoding: chunked\r\n\r\nzz\r\n": b"400",
        POST + b"X: " + b"x" * 20_000 + b"\r\n\r\n": b"400",
        POST + b"X: x\r\n" * 1000 + b"\r\n": b"400",
        b"\x16\x03\x01\x00\xff" * 20 + b"\r\n\r\n": b"400",
    }
    with ExitStack() as opened:
        connections = {sent: opened.enter_context(daemon.connect()) for sent in expected}
        for sent, connection in connections.items():
            connection.sendall(sent)
        dripping = opened.enter_context(daemon.connect())
        dripping.sendall(POST + b"X: ")

        def drip():
            assert daemon.status(daemon.ended["run_id"]) == daemon.ended
            try:
                dripping.sendall(b"x")
            except ConnectionError:
                return True

        until(drip, timeout_s=30)
        assert {sent: rest_of(connection)[9:12] for sent, connection in connections.items()} == expected
    with daemon.connect() as endless:
        endless.sendall(POST + b"Transfer-Encoding: chunked\r\n\r\n")
        with suppress(ConnectionError):
            for _ in range(80):
                endless.sendall(b"10000\r\n" + b" " * 0x10000 + b"\r\n")
        assert rest_of(endless)[9:12] == b"413"
    with daemon.connect() as quitter:
        quitter.sendall(POST + b"Content-Length: 100\r\n\r\n{")
        quitter.shutdown(socket.SHUT_WR)
        assert b"201" not in rest_of(quitter)


def test_a_client_that_does_not_read_is_dropped(daemon):
    big = Path(daemon.ended["output_dir"], "big")
    big.write_bytes(bytes(8 << 20))
    try:
        with daemon.connect() as deaf:
            deaf.sendall(f"GET /v1/audits/{daemon.ended['run_id']}/files/big HTTP/1.1\r\nHost: x\r\n\r\n".encode())

            def dropped():
                try:
                    deaf.send(b"")
                except ConnectionError:
                    return True

            until(dropped, timeout_s=30)
            assert 0 < len(rest_of(deaf)) < 8 << 20
    finally:
        big.unlink()


def test_one_users_connections_are_limited_and_leave_nothing_behind(tmp_path):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with Installation(tmp_path, "[fleet]\nrequest_s = 600").serving() as daemon:
        descriptors = Path(f"/proc/{daemon.process.pid}/fd")
        daemon.get("/v1/health")
        with ExitStack() as opened:
            first, *_, last = (opened.enter_context(daemon.connect()) for _ in range(USER_CONNECTIONS_MAX + 5))
            assert rest_of(last) == b""
            first.sendall(b"GET /v1/health HTTP/1.0\r\n\r\n")
            assert rest_of(first)[9:12] == b"200"
        until(lambda: len(list(descriptors.iterdir())) < 50)
        assert daemon.get("/v1/health")["state"] == "ok"


def test_an_idempotency_key_gives_the_same_run_and_refuses_another_order(daemon):
    order, key = {"target": daemon.app, "budget": 0, "repo_id": "keyed"}, {"Idempotency-Key": "build-7"}
    first, again = (daemon.request("POST", "/v1/audits", order, key)[1] for _ in range(2))
    assert first["run_id"] == again["run_id"]
    code, answer = daemon.request("POST", "/v1/audits", order | {"budget": 1}, key)
    assert code == 409 and first["run_id"] in answer["error"]["message"]
    assert [each.name for each in Path(first["output_dir"]).parent.iterdir()] == ["run-1"]


def test_one_bad_order_of_several_starts_none(daemon):
    before = {each["run_id"] for each in daemon.get("/v1/audits")}
    orders = [{"target": daemon.app}] * 5 + [{"target": daemon.app, "scope": ["ap.py"]}]
    code, answer = daemon.request("POST", "/v1/audits", orders)
    assert code == 400 and "Did you mean 'app.py'" in answer["error"]["message"]
    assert {each["run_id"] for each in daemon.get("/v1/audits")} == before
    assert {each.name for each in (daemon.home / "snapshots").iterdir()} <= before


def test_events_resume_by_sequence_number(daemon):
    path = f"/v1/audits/{daemon.ended['run_id']}/events"
    news = [orjson.loads(line) for line in daemon.get(path).splitlines()]
    assert [each["seq"] for each in news] == list(range(1, len(news) + 1)) and news[-1]["phase"] == "ended"
    assert [orjson.loads(line) for line in daemon.get(f"{path}?after=2").splitlines()] == news[2:]
    assert daemon.get(f"{path}?after=9999") == b""


def test_metrics_parse_and_count(daemon):
    families = text_string_to_metric_families(daemon.get("/metrics").decode())
    samples = {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}
    assert samples["vulnhunt_audits_ended_total", "complete"] >= 1
    assert samples["vulnhunt_invocations_total",] >= daemon.ended["agents_spent"] > 0
    assert samples["vulnhunt_restarts_total", "keeper"] == samples["vulnhunt_sandboxes",] == 0
    assert ("vulnhunt_mailbox_depth", "keeper") in samples


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_the_public_client(daemon, tmp_path, backend):
    async def use():
        async with vulnhunt.Client(daemon.socket) as client:
            order = vulnhunt.Order(target=daemon.app, no_sandbox=True, repo_id=backend)
            (accepted,) = await client.submit(order)
            assert (await client.wait(accepted.run_id)).leads == 1
            newest, older = await client.runs(limit=2)
            assert newest.run_id == accepted.run_id and await client.runs(before=newest.run_id, limit=1) == (older,)
            await vulnhunt.fetch(client, accepted.run_id, tmp_path / "copy")
            assert not check(tmp_path / "copy", daemon.home / "snapshots").errors

            (fingerprint,) = orjson.loads((tmp_path / "copy/finding-details.json").read_bytes())
            about = {"target": daemon.app, "repo_id": backend, "state": "accepted", "reason": "Internal only."}
            with pytest.raises(vulnhunt.NotFound, match="Did you mean"):
                await client.decide(vulnhunt.Decision(fingerprint=f"{fingerprint}x", **about))
            decided = await client.decide(vulnhunt.Decision(fingerprint=fingerprint, **about))
            (again,) = await client.submit(order)
            await client.wait(again.run_id)
            details = orjson.loads(Path(again.output_dir, "finding-details.json").read_bytes())
            assert vulnhunt.Triage(**details[fingerprint]["triage"]) == decided and decided.suppresses
        with pytest.raises(vulnhunt.Unreachable):
            async with vulnhunt.Client(tmp_path / "none") as client:
                await client.health()

    anyio.run(use, backend=backend)


def test_the_stub_names_what_the_package_exports():
    lines = Path(vulnhunt.__file__).with_suffix(".pyi").read_text().splitlines()
    homes = {line.split()[-1]: line.split()[1] for line in lines if line.startswith("from ")}
    assert homes == {name: getattr(vulnhunt, name).__module__ for name in vulnhunt.__all__}
