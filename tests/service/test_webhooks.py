"""Real daemons send to a receiver on loopback, which checks signatures with the Standard Webhooks library."""

import base64
import signal
import tempfile
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import orjson
import pytest
import standardwebhooks

from bench.model_server import ModelServer
from tests.support.daemons import SOURCE, Gate, Installation, model_table, target, until
from tests.support.stores import rows_at
from vulnhunt.errors import InputError
from vulnhunt.method.index.events import Event, Mention, of_daily_ceiling
from vulnhunt.service.config import Webhook
from vulnhunt.service.webhooks import hooks_of

SECRET = f"whsec_{base64.b64encode(b'0123456789abcdefghijklmn').decode()}"
FIXED = SOURCE.replace("""'" + request.args["owner"] + "'\"""", '?"').replace(
    "(query)", '(query, [request.args["owner"]])'
)


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        event = standardwebhooks.Webhook(SECRET).verify(body, dict(self.headers))
        status = self.server.status
        self.server.got.append((self.path, status, event))
        if self.path == "/silent":
            self.server.ended.wait()
            return
        self.send_response(status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture
def receiver():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.status, server.ended = [], 204, threading.Event()
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield server
        server.ended.set()
        server.shutdown()


def events(receiver, kind):
    return [event for path, status, event in receiver.got if (path, status) == ("/all", 204) and event["type"] == kind]


@contextmanager
def installed(receiver, *names, more=""):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder, "secret").write_text(f"{SECRET}\n")
        table = '[webhooks.{0}]\nurl = "http://127.0.0.1:{1}/{0}"\nsecret_file = "{2}/secret"\n'
        hooks = "".join(table.format(name, receiver.server_port, folder) for name in names)
        with Installation(folder, f"{hooks}\n{more}").serving() as daemon:
            yield daemon


@pytest.mark.slow
def test_events_are_signed_hold_no_source_and_outlast_a_failing_receiver_and_a_kill(receiver):
    receiver.status = 503
    with installed(receiver, "silent", "all") as daemon:
        first = daemon.wait(daemon.submit(app := target(daemon.folder / "app")))
        until(lambda: any("webhook all" in line["message"] for line in daemon.log()))
        until(lambda: "/silent" in [path for path, *_ in receiver.got])
        Path(app, "app.py").write_text(FIXED)
        assert daemon.wait(daemon.submit(app))["run_status"] == "complete"
        daemon.stop(signal.SIGKILL)
        receiver.status = 204
        daemon.start()
        new, fixed = (until(lambda kind=kind: events(receiver, kind))[0] for kind in ("findings.new", "findings.fixed"))
        (finding,) = daemon.get("/v1/findings?state=fixed")
    assert [each["id"] for each in (*new["findings"], *fixed["findings"])] == [finding["id"]] * 2
    assert new["run_id"] == first["run_id"] and ("/all", 503, new) in receiver.got
    assert not any(text in str(receiver.got) for text in ("SELECT", "execute", finding["title"]))


@pytest.mark.slow
def test_a_ceiling_and_an_incomplete_run_are_told_once_by_two_daemons(receiver, database_url):
    with ModelServer(Gate("recon")) as server, ExitStack() as stack:
        more = f"{model_table(server)}\n[fleet]\ndaily_cost = 5\n"
        one, other = (stack.enter_context(installed(receiver, "all", more=more)) for _ in range(2))
        app = target(one.folder / "app")
        run_ids = [one.submit(app, model="m", max_cost=4, repo_id=name) for name in "abcde"]
        assert until(lambda: events(receiver, "ceiling.reached"))[0]["limit_usd"] == 5
        for run_id in reversed(run_ids):
            one.cancel(run_id)
        until(lambda: len(events(receiver, "run.incomplete")) >= len(run_ids))
        until(lambda: b'events_owed{hook="all"} 0.0' in other.get("/metrics"))
    assert sorted(each["run_id"] for each in events(receiver, "run.incomplete")) == sorted(run_ids)
    assert len(receiver.got) == len(run_ids) + 1


def test_a_delivery_is_taken_by_one_and_a_hook_gets_nothing_from_before_it_was_named(home, either_store):
    with rows_at(home) as rows:
        rows.index.name_hooks(["h"], "2026-01-02", "")
        for day in "2026-01-01", "2026-01-03", "2026-01-03":
            rows.index.announce(of_daily_ceiling(day, 5), "2026-01-03")
        delivery = rows.index.due("h", "2026-01-03")
        assert (delivery.event.timestamp, rows.index.owed()) == ("2026-01-03", {"h": 1})
        assert [rows.index.move_delivery(delivery, "2026-01-04") for _ in range(2)] == [True, False]
        assert rows.index.due("h", "2026-01-03") is None and rows.index.due("h", "2026-01-04")
        rows.index.name_hooks([], "2026-02-01", "2026-01-25")
        assert rows.index.owed() == {}


def test_the_slack_form_is_filtered_and_a_files_name_stays_text():
    (hook,) = hooks_of({"h": Webhook(url="https://chat.example/x", form="slack", grades=("high",))})
    about = {"cwe": 89, "family": "query", "file": "`<!channel>\n<http://a|b>.py", "line": 1, "reopened": False}
    high, low = (Mention(id=grade, grade=grade, **about) for grade in ("high", "low"))
    both, unwanted = (
        hook.body(Event(id="e", type="findings.new", timestamp="t", repo="r", findings=each))
        for each in ((high, low), (low,))
    )
    assert unwanted is None
    assert orjson.loads(both)["text"] == (
        "New in `r`: 1 confirmed finding\n"
        "• high: CWE-89 (query) at `'&lt;!channel&gt; &lt;http://a|b&gt;.py:1`, id high"
    )


@pytest.mark.parametrize(
    ("settings", "secret", "cause"),
    [
        ({}, SECRET, "url_file"),
        ({"url": "ftp://chat.example/token"}, SECRET, "https://"),
        ({"url": "https://me:token@chat.example/"}, SECRET, "password"),
        ({"url": "https://chat.example:x/token"}, SECRET, "https://"),
        ({"url_file": "token"}, SECRET, "relative"),
        ({"url": "https://chat.example/token"}, None, "secret_file"),
        ({"url": "https://chat.example/"}, "token", "16 bytes"),
        ({"url": "https://chat.example/"}, "whsec_token!", "base64"),
    ],
)
def test_a_bad_hook_is_refused_without_showing_its_secrets(tmp_path, settings, secret, cause):
    (file := tmp_path / "secret").write_text(secret or "")
    with pytest.raises(InputError, match=cause) as caught:
        hooks_of({"h": Webhook(secret_file=secret and str(file), **settings)})
    assert "webhooks.h" in str(caught.value) and "token" not in str(caught.value)
