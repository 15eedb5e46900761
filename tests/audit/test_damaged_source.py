"""A worker that dies, or a snapshot that is damaged, is never a result."""

import os
import signal
from pathlib import Path

import pytest

from bench.model_server import ModelServer
from tests.source import failing
from tests.support.daemons import Gate, Installation, model_table, target, until
from tests.support.repositories import Repository
from vulnhunt.analyst import analysis
from vulnhunt.reports.reading import read_run
from vulnhunt.source.surveying import whole

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("module", "work"), [(analysis, "follow"), (analysis, "check_routes"), (whole, "link")])
def test_a_worker_that_is_killed_every_time_leaves_the_run_incomplete(tmp_path, monkeypatch, module, work):
    monkeypatch.setattr(module, work, failing.killed)
    route = "from flask import Flask\napp = Flask(__name__)\n@app.get('/')\ndef index():\n    return 'ok'\n"
    run = Repository(tmp_path, {"app.py": route}).audit()
    assert (run.code, run.metadata.incomplete_reason) == (4, "agent_failures")
    assert "app.py" in run.metadata.incomplete_detail
    assert [(file.state == "read", file.lines_read) for file in run.run.files if file.path == "app.py"] == [(False, 0)]


def test_every_file_and_folder_of_a_snapshot_is_synced(tmp_path, home, monkeypatch):
    synced, fsync = set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda fd: (synced.add(os.readlink(f"/proc/self/fd/{fd}")), fsync(fd)))
    snapshot = home / "snapshots" / Repository(tmp_path).audit().id
    names = ("..", ".", "manifest.json", "tree", "tree/store.py", "tree/tools", "tree/tools/clock.py")
    assert {os.path.realpath(snapshot / name) for name in names} <= synced


@pytest.mark.parametrize(("pattern", "named"), [("tree/*.py", ".py"), ("manifest.json", "snapshot")])
def test_a_run_does_not_resume_on_zeros(tmp_path, pattern, named):
    gate = Gate("hunter")
    with ModelServer(gate) as server, Installation(tmp_path, model_table(server)).serving() as daemon:
        run_id = daemon.submit(target(tmp_path / "app"), model="m")
        until(lambda: gate.waiting)
        daemon.stop(signal.SIGKILL)
        file = next(Path(tmp_path).glob(f"**/snapshots/{run_id}/{pattern}"))
        file.write_bytes(bytes(file.stat().st_size))
        gate.shut.clear()
        daemon.start()
        status = daemon.wait(run_id)
    assert (status["run_status"], status["incomplete_reason"]) == ("incomplete", "internal_error")
    detail = read_run(Path(status["output_dir"])).metadata.incomplete_detail
    assert named in detail and "damaged" in detail
