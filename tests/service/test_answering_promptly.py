"""What the daemon keeps away from its actors' loop, or from its process, gives the same answers."""

import anyio
import pytest
from msgspec.structs import replace

from tests.support.repositories import Repository, vulnhunt
from tests.support.runs import make_run
from tests.support.stores import rows_at
from vulnhunt.reports.folder import render
from vulnhunt.service import rendering
from vulnhunt.service.stored_runs import open_stored_runs
from vulnhunt.source.worker import WorkerFailed
from vulnhunt.store.home import Home
from vulnhunt.store.rows import Selection

pytestmark = pytest.mark.slow


@pytest.mark.anyio
async def test_a_worker_renders_the_same_files_and_its_failure_costs_none(monkeypatch):
    async def watched(*arguments, **options):
        answers.append(await isolated(*arguments, **options))
        raise WorkerFailed("crashed")

    run, answers, isolated = make_run(), [], rendering.isolated
    monkeypatch.setattr(rendering, "isolated", watched)
    assert [await anyio.to_thread.run_sync(rendering.render_in_worker, run)] == answers == [render(run)]


def test_an_ended_run_is_recounted_at_once_with_any_process_s_triage_unless_it_is_not_indexed(tmp_path, home):
    async def check():
        with open_stored_runs(Home(home)) as stored, rows_at(home) as rows:
            (status,) = rows.find(Selection())
            assert stored.recounted_at_once(status) == status and status.leads == 1
            decide = ("triage", repo.root, run.detail.fingerprint, "--as", "accepted", "--reason", "Staff only.")
            assert (await anyio.to_thread.run_sync(vulnhunt, *decide)).code == 0
            assert stored.recounted_at_once(status) == replace(status, leads=0, dismissed=1)
            rows._db.run("UPDATE runs SET indexed = 0")
            assert stored.recounted_at_once(status) is None

    run = (repo := Repository(tmp_path)).audit()
    anyio.run(check)
