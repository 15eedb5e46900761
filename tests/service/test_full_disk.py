"""A state folder on a small tmpfs, which is filled to the last block while an audit runs."""

import sqlite3
import subprocess
from contextlib import closing, suppress
from pathlib import Path

import orjson
import pytest

from bench.model_server import ModelServer
from tests.support.daemons import Gate, Installation, finish, model_table, target, until
from vulnhunt.reports.checking import check

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path):
    (folder := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("a tmpfs cannot be mounted here")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    with suppress(OSError), (disk / "ballast").open("ab", buffering=0) as file:
        while file.write(bytes(4096)):
            pass


def is_sound(home):
    with closing(sqlite3.connect(home / "vulnhunt.db")) as database:
        return database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]


def test_the_daemon_stops_admitting_and_its_audits_wait_for_room(tmp_path, disk):
    gate = Gate("hunter")
    with ModelServer(gate) as server:
        config = f"{model_table(server)}[fleet]\nfree_bytes_min = 2_000_000"
        with Installation(tmp_path, config, home=disk / "home").serving() as daemon:
            app = target(tmp_path / "app")
            run_id = daemon.submit(app, model="m")
            until(lambda: gate.waiting)
            fill(disk)
            code, answer = daemon.request("POST", "/v1/audits", {"target": app})
            assert (code, answer["error"]["code"]) == (507, "disk_full") and "Make room" in answer["error"]["message"]
            gate.shut.clear()
            until(lambda: "Cannot write" in daemon.status(run_id)["waiting"])
            assert daemon.get("/v1/health")["state"] == "disk_full"
            assert daemon.request("POST", f"/v1/audits/{run_id}/cancel")[0] == 507
            refused = daemon.run("audit", app)
            assert refused.returncode == 5 and "full" in refused.stderr

            (disk / "ballast").unlink()
            assert daemon.wait(run_id)["run_status"] == "complete"
            assert {ticket.state for ticket in daemon.tickets(run_id)} == {"done"}
            assert b'vulnhunt_restarts_total{actor="conductors"} 0.0' in daemon.get("/metrics")

            # Once more, with a stop in the middle: that must not wait for room.
            gate.shut.add("critic")
            run_id = daemon.submit(app, model="m", repo_id="second")
            until(lambda: gate.waiting)
            fill(disk)
            gate.shut.clear()
            until(lambda: daemon.status(run_id)["waiting"])
            daemon.process.terminate()
            until(lambda: daemon.get("/v1/health")["state"] == "stopping")
            assert daemon.stop() == 0
            (disk / "ballast").unlink()
            daemon.start()
            assert daemon.wait(run_id)["leads"] == 1
    assert is_sound(daemon.home)


def test_a_report_that_does_not_fit_is_written_once_it_does(tmp_path, disk):
    gate, home = Gate("verifier"), tmp_path / "home"
    home.mkdir()
    (home / "runs").symlink_to(disk)
    with ModelServer(gate) as server:
        config = f"{model_table(server)}[fleet]\nfree_bytes_min = 0"
        with Installation(tmp_path, config).serving() as daemon:
            run_id = daemon.submit(target(tmp_path / "app"), model="m")
            until(lambda: gate.waiting)
            fill(disk)
            gate.shut.clear()
            until(lambda: "No space left" in daemon.status(run_id)["waiting"])
            assert daemon.status(run_id)["run_status"] == "in_progress"
            (disk / "ballast").unlink()
            assert daemon.wait(run_id)["run_status"] == "complete"


def test_a_one_off_audit_exits_with_a_clear_error_and_is_ended_later(tmp_path, disk):
    gate = Gate("hunter")
    with ModelServer(gate) as server:
        place = Installation(tmp_path, model_table(server), home=disk / "home")
        audit = place.command("audit", target(tmp_path / "app"), "--model", "m", "--no-sandbox")
        until(lambda: gate.waiting)
        fill(disk)
        gate.shut.clear()
        done = finish(audit)
    assert done.returncode == 5 and "Cannot write" in done.stderr and not done.stdout
    (disk / "ballast").unlink()
    (status,) = orjson.loads(place.run("status", "--json").stdout)
    assert status["incomplete_reason"] == "internal_error" and is_sound(place.home)
    assert not check(Path(status["output_dir"]), place.home / "snapshots").errors
