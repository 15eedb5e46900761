"""`audit`, `status`, `watch` and `cancel` as clients of a real daemon."""

import os
import pty
import signal
import subprocess
import sys
from contextlib import suppress

import orjson
import pytest

from bench.model_server import ModelServer
from tests.support.daemons import Gate, Installation, finish, model_table, target, until
from vulnhunt.cli.targets import read_targets
from vulnhunt.errors import InputError
from vulnhunt.reports.checking import check

pytestmark = pytest.mark.slow

QUICK = ("--no-sandbox", "--profile", "quick")


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    folder, gate = tmp_path_factory.mktemp("cli"), Gate()
    with ModelServer(gate) as server, Installation(folder, model_table(server)).serving() as daemon:
        daemon.gate = gate
        yield daemon


def test_audit_rides_out_a_restart_and_writes_its_own_copy(daemon, tmp_path):
    daemon.gate.shut = {"critic"}
    flags = ("--model", "m", "--out", tmp_path / "out", "--fail-on", "lead", "--json")
    audit = daemon.command("audit", target(tmp_path / "app"), *QUICK, *flags)
    until(lambda: daemon.gate.waiting and (tmp_path / "out/run-metadata.json").exists())
    daemon.stop(signal.SIGKILL)
    daemon.gate.shut.clear()
    daemon.start()
    done = finish(audit)
    (status,) = orjson.loads(done.stdout)
    assert (done.returncode, status["output_dir"]) == (1, str(tmp_path / "out"))
    assert done.stderr.count("hunter-1") == 1 and not check(tmp_path / "out", daemon.home / "snapshots").errors
    assert orjson.loads(daemon.run("status", tmp_path / "out", "--json").stdout) == [daemon.status(status["run_id"])]


def test_ctrl_c_cancels_the_daemons_runs(daemon, tmp_path):
    daemon.gate.shut = {"critic"}
    audit = daemon.command("audit", *(target(tmp_path / name) for name in "ab"), *QUICK, "--model", "m", "--json")
    until(lambda: daemon.gate.waiting == 2)
    audit.send_signal(signal.SIGINT)
    done = finish(audit)
    assert (
        done.returncode == 4 and [each["incomplete_reason"] for each in orjson.loads(done.stdout)] == ["cancelled"] * 2
    )


def test_a_sweep_is_detached_watched_and_cancelled(daemon, tmp_path):
    daemon.gate.shut = {"critic"}
    target(tmp_path / "shop")
    target(tmp_path / "my \x1b[31m[bold]app")
    (tmp_path / "list").write_text("# nightly\nshop\ngone\n./shop/\nmy \x1b[31m[bold]app  # a space\n")
    sweep = ("audit", "--targets-file", tmp_path / "list", "--detach", "--model", "m", *QUICK)
    refused = daemon.run(*sweep)
    assert refused.returncode == 2 and "Line 3" in refused.stderr and not refused.stdout
    detached = daemon.run(*sweep, "--keep-going")
    assert detached.returncode == 4 and "gone is not audited" in detached.stderr
    first, second = detached.stdout.split()
    until(lambda: daemon.gate.waiting == 2)

    terminal, its_end = pty.openpty()
    live = daemon.command("watch", stdout=its_end, env={"TERM": "xterm", "COLUMNS": "110"})
    os.close(its_end)
    screen = b""
    while not (first.encode() in screen and second.encode() in screen and b"[bold]app" in screen):
        screen += os.read(terminal, 1 << 16)
    live.send_signal(signal.SIGINT)
    with suppress(OSError):
        while os.read(terminal, 1 << 16):
            pass
    os.close(terminal)
    assert finish(live).returncode == 0 and b"2 running" in screen and b"my \x1b[31m" not in screen

    fleet, one = daemon.command("watch", "--json"), daemon.command("watch", second)
    assert first in fleet.stderr.readline() + fleet.stderr.readline()
    assert daemon.run("cancel", first).stdout.startswith(f"Cancelled {first}")
    daemon.gate.shut.clear()
    followed, watched = finish(one), finish(fleet)
    assert followed.returncode == 0 and "Leads (not confirmed" in followed.stdout
    endings = {each["run_id"]: each["incomplete_reason"] for each in orjson.loads(watched.stdout)}
    assert (watched.returncode, endings) == (4, {first: "cancelled", second: None})


def test_a_git_url_with_a_ref(daemon, tmp_path):
    app = target(tmp_path / "app")
    git = ["git", "-C", app, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for step in (
        ["init"],
        ["add", "."],
        ["commit", "-m", "one"],
        ["tag", "v1"],
        ["rm", "app.py"],
        ["commit", "-m", "two"],
    ):
        subprocess.run(git + step, check=True, capture_output=True)
    assert daemon.wait(daemon.submit(f"file://{app}", ref="v1"))["leads"] == 1


def test_a_client_loads_none_of_the_runtime(daemon):
    script = """
import atexit, sys
from vulnhunt.cli import app, audit, cancel, watch
atexit.register(lambda: print(*sys.modules, file=sys.stderr))
app.main()
"""
    done = subprocess.run([sys.executable, "-c", script, "status"], env=daemon.env, capture_output=True, text=True)
    slow = {"aiohttp", "aiodocker", "sqlite3", "jinja2", "ast_grep_py", "prometheus_client", "vulnhunt.service.runtime"}
    assert done.stdout.startswith("Daemon:") and "httpx" in done.stderr.split() and not slow & set(done.stderr.split())


def test_with_no_daemon_detach_exits_5_and_status_makes_nothing(tmp_path):
    place = Installation(tmp_path)
    detached = place.run("audit", target(tmp_path / "app"), "--detach")
    assert detached.returncode == 5 and "vulnhunt serve" in detached.stderr
    assert orjson.loads(place.run("status", "--json").stdout) == [] and not place.home.exists()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_targets_file_as_people_save_it(tmp_path, encoding):
    lines = ["# ours", "", " caf\u00e9\u00a0", '"a # b"  # quoted', "/srv/c#\t# tab", "git@git.example:team/app.git"]
    (tmp_path / "list").write_bytes("\r\n".join(lines).encode(encoding))
    expected = [f"{tmp_path}/caf\u00e9", f"{tmp_path}/a # b", "/srv/c#", "git@git.example:team/app.git"]
    assert [each.target for each in read_targets(tmp_path / "list")] == expected


@pytest.mark.parametrize(
    ("content", "words"), [(b"# none\n", "no target"), (b"a\ncaf\xe9\n", "Line 2"), ("ab".encode("utf-16-le"), "NUL")]
)
def test_a_targets_file_that_cannot_be_used_says_why(tmp_path, content, words):
    (tmp_path / "list").write_bytes(content)
    with pytest.raises(InputError, match=words):
        read_targets(tmp_path / "list")
