"""What users stored with each released format still opens whole. The folders beside this file are never edited.

Each holds a state folder with one ended run, one triage decision, and a second run whose process was killed during
record verification.
"""

import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest

from tests.support import stores
from tests.support.repositories import vulnhunt
from vulnhunt.method.index.queries import FindingQuery
from vulnhunt.method.index.rows import STATES
from vulnhunt.reports.reading import read_run
from vulnhunt.service import config
from vulnhunt.service.interface import open_service
from vulnhunt.service.projects import parse_project

FORMATS = sorted(Path(__file__).parent.glob("format-*"))
pytestmark = pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)


@pytest.fixture
def restored(stored, home):
    return stores.restored(stored, home)


def test_a_run_folder_validates_and_reads_whole(stored):
    (folder,) = stored.glob("home/runs/*/run-1")
    assert vulnhunt("validate", folder, "--json").json["errors"] == []
    run = read_run(folder)
    assert [
        (record.verdict, len(detail.receipts)) for record, detail in zip(run.findings, run.details, strict=True)
    ] == [("confirmed", 3)]


def test_the_database_keeps_its_runs_its_decisions_and_the_work_in_progress(restored):
    (repository,) = restored.glob("runs/*")
    killed, ended = (read_run(repository / name).metadata.run_id for name in ("run-2", "run-1"))
    with stores.writers(restored) as (store, _):
        rows = store.load(killed).rows
        assert store.load(ended).status.confirmed == 1
        assert [each.reason for each in store.decisions(repository.name).values()] == ["Only staff can reach it."]
    assert [(each.stage, len(each.receipts)) for each in rows.candidates] == [("reviewing", 3)]

    assert vulnhunt("status", "--json").code == 0
    run = read_run(repository / "run-2")
    assert (run.metadata.incomplete_reason, run.metadata.agents_spent) == ("internal_error", len(rows.tickets))
    assert (len(run.ledger), len(run.metadata.unvalidated)) == (len(rows.works), 1)
    assert vulnhunt("validate", repository / "run-2", "--json").json["errors"] == []


def test_its_findings_and_decisions_show_with_no_new_audit(restored):
    async def ask():
        async with open_service() as service:
            return await service.findings(FindingQuery(state=STATES)), await service.decisions(), await service.repos()

    (finding,), (decided,), (repo,) = (page.items for page in anyio.run(ask))
    assert (finding.state, finding.severity is None) == ("accepted", False)
    assert (decided.id, decided.triage.reason) == (finding.id, "Only staff can reach it.")
    assert (repo.last_whole.run_id, repo.dismissed, repo.runs_unreadable) == (finding.run_id, 1, 0)


def test_a_newer_database_is_refused_and_left_alone(restored):
    with closing(sqlite3.connect(restored / "vulnhunt.db")) as database:
        database.execute("PRAGMA user_version = 999")
    before = (restored / "vulnhunt.db").read_bytes()
    for command in (["status"], ["audit", restored / "snapshots"]):
        done = vulnhunt(*command)
        assert done.code == 2 and "newer vulnhunt" in " ".join(done.err.split())
    assert (restored / "vulnhunt.db").read_bytes() == before


def test_the_configuration_loads(stored, monkeypatch):
    monkeypatch.setenv("VULNHUNT_CONFIG", str(stored / "config.toml"))
    assert config.load().access.operators
    for file in stored.glob("project.toml"):
        assert parse_project(file.read_bytes(), file.name).exclude == {"legacy/": "Retired."}
