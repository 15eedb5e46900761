"""Several processes on one state folder, and what the dead among them leave."""

import signal
from pathlib import Path

import anyio
import orjson
import pytest
from msgspec.structs import replace

from bench.model_server import ModelServer
from tests.support.daemons import Gate, Installation, finish, model_table, target, until
from tests.support.stores import writers
from vulnhunt import Order
from vulnhunt.reports.checking import check
from vulnhunt.reports.reading import read_run
from vulnhunt.service.config import Config, Retention
from vulnhunt.service.local import LocalService
from vulnhunt.service.runtime import open_runtime
from vulnhunt.store.home import Home
from vulnhunt.store.locks import ProcessLock

pytestmark = pytest.mark.slow


def test_one_off_audits_run_side_by_side_and_each_reaches_an_ending(tmp_path):
    gate = Gate("critic")
    with ModelServer(gate) as server:
        place, app = Installation(tmp_path, model_table(server)), target(tmp_path / "app")
        flags = ("--model", "m", "--no-sandbox", "--profile", "quick", "--repo-id")
        audits = {name: place.command("audit", app, *flags, name) for name in ("killed", "cancelled", "spared")}
        try:
            until(lambda: gate.waiting == 3)
            audits["killed"].kill()
            finish(audits["killed"])
            runs = {each["repo"]: each for each in orjson.loads(place.run("status", "--json").stdout)}
            assert [runs[name]["run_status"] for name in audits] == ["incomplete", "in_progress", "in_progress"]
            folder = Path(runs["killed"]["output_dir"])
            assert "was killed" in (folder / "REPORT.md").read_text()
            assert not check(folder, place.home / "snapshots").errors

            assert place.run("cancel", runs["cancelled"]["output_dir"]).stdout.startswith("Cancelled")
            assert finish(audits["cancelled"]).returncode == 4
            gate.shut.clear()
            assert finish(audits["spared"]).returncode == 0
        finally:
            for audit in audits.values():
                audit.kill()
    assert [each.name for each in (place.home / "snapshots").iterdir()] == [runs["spared"]["run_id"]]


def test_a_state_folder_has_one_daemon_whose_runs_can_be_cancelled_while_it_is_down(tmp_path):
    gate = Gate("recon")
    with ModelServer(gate) as server, Installation(tmp_path, model_table(server)).serving() as daemon:
        app = target(tmp_path / "app")
        cancelled, kept = (daemon.submit(app, model="m") for _ in range(2))
        second = daemon.run("serve")
        assert second.returncode == 2 and "Another daemon" in second.stderr
        assert daemon.status(kept)["run_status"] == "in_progress"
        daemon.stop(signal.SIGKILL)

        assert daemon.run("cancel", cancelled).stdout.startswith("Cancelled")
        shown = daemon.run("status").stdout
        assert "No daemon answers" in shown and "1 waiting: its daemon is not running" in shown
        gate.shut.clear()
        daemon.start()
        assert [daemon.wait(each)["incomplete_reason"] for each in (cancelled, kept)] == ["cancelled", None]


@pytest.mark.anyio
async def test_retention_and_the_sweep_of_orphans(tmp_path, home):
    def kept(kind):
        return {each.name for each in (home / kind).iterdir()}

    async def visit(**days):
        async with open_runtime(Config(retention=Retention(**days))):
            pass

    async with open_runtime(Config()) as runtime:
        service = LocalService(runtime)
        (status,) = await service.submit(Order(target=target(tmp_path / "app"), no_sandbox=True))
        assert [news async for news in service.follow(status.run_id)]
    (home / "transcripts" / status.run_id).mkdir(exist_ok=True)

    # One process is between snapshot and acceptance, and another died there.
    living = await anyio.to_thread.run_sync(ProcessLock, Home(home), "local-living")
    living.claim("taking")
    for name in "taking", "orphan":
        (home / "snapshots" / name / "tree").mkdir(parents=True)
    run = read_run(Path(status.output_dir))
    unborn = replace(run, metadata=replace(run.metadata, run_id="orphan", run_status="in_progress"))
    with writers(home) as (_, files):
        folder = Path(files.allot(Path(status.output_dir).parent.name, 0, unborn))
    await visit()
    assert kept("snapshots") == {status.run_id, "taking"} and not folder.exists()

    living.close()
    await visit(snapshot_days=0)
    assert (kept("snapshots"), kept("transcripts")) == (set(), {status.run_id})
    await visit(transcript_days=0)
    assert not kept("transcripts") and not check(Path(status.output_dir), home / "snapshots").errors
    async with open_runtime(Config()) as runtime:
        assert (await LocalService(runtime).cancel(status.run_id)).run_status == "complete"
