"""What the daemon keeps away from its actors' loop, or from its process, gives the same answers."""

import anyio
import pytest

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


def test_an_ended_run_is_recounted_at_once_with_any_triage_or_else_not_at_all(tmp_path, home):
    def recounted(run, *, indexed):
        rows._db.run("UPDATE runs SET indexed = ? WHERE run_id = ?", indexed, run.id)
        status = stored.recounted_at_once(*rows.find(Selection(run_id=run.id)))
        return status and (status.leads, status.dismissed)

    run = (repo := Repository(tmp_path)).audit()
    with open_stored_runs(Home(home)) as stored, rows_at(home) as rows:
        assert [recounted(run, indexed=each) for each in (0, 1)] == [(1, 0), (1, 0)]
        assert vulnhunt("triage", repo.root, run.detail.fingerprint, "--as", "accepted", "--reason", "Staff.").code == 0
        assert [recounted(run, indexed=each) for each in (0, 1)] == [None, (0, 1)]
        later = repo.audit()
        rows._db.run("DELETE FROM triage")  # as if the project file had dismissed it
        assert recounted(later, indexed=0) is None
