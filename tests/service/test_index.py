"""The index of findings follows real audits, on both stores."""

from datetime import date

import anyio
import pytest

from tests.support.daemons import Installation, until
from tests.support.repositories import APP, FIXED, STORE, Repository
from vulnhunt import Decisions, FindingQuery, NotFound, RepoQuery
from vulnhunt.audit.keeper import actor
from vulnhunt.method.index.rows import STATES
from vulnhunt.service import index_access, indexing
from vulnhunt.service.interface import open_service

pytestmark = pytest.mark.slow


def ask(method, *arguments):
    async def call():
        async with open_service() as service:
            return await getattr(service, method)(*arguments)

    return anyio.run(call)


def only():
    (finding,) = ask("findings", FindingQuery(state=STATES)).items
    return finding


def test_a_finding_is_seen_triaged_fixed_and_reopened(tmp_path, either_store):
    repo = Repository(tmp_path)
    first = repo.audit()
    finding = only()
    assert (finding.state, finding.file, finding.cwe, finding.run_id) == ("open", "store.py", 89, first.id)
    assert ask("finding", finding.id).detail == first.detail

    ask("decide_all", Decisions(ids=(finding.id,), state="accepted", reason="Only staff."))
    status, overview = ask("status", first.id), ask("overview")
    assert (status.leads, status.dismissed, overview.open.leads, overview.dismissed) == (0, 1, 0, 1)
    ask("decide_all", Decisions(run=first.id, names=("L1",), state="open", reason="Not only."))
    assert [each.leads for each in ask("runs")] == [1]

    repo.commit({"store.py": FIXED})
    repo.audit("--scope", "store.py")
    assert only().state == "open"
    repo.audit()
    assert (only().state, ask("overview").fixed_7_days) == ("fixed", 1)
    repo.commit({"store.py": STORE})
    last = repo.audit()
    kinds = [each.kind for each in ask("finding", finding.id).history]
    assert kinds == ["first_seen", "triaged", "triaged", "fixed", "reopened"]
    (listed,) = ask("repos").items
    assert (listed.runs, listed.last_whole.run_id, listed.open.leads) == (4, last.id, 1)
    assert [each.leads for each in ask("overview").days[-3::2]] == [0, 1]


def test_a_pull_request_neither_opens_nor_closes_a_finding(tmp_path):
    repo = Repository(tmp_path, APP | {"store.py": FIXED})
    repo.audit()
    broken = repo.commit({"store.py": STORE})
    pull = repo.audit("--diff", repo.first)
    assert pull.verdicts == ["needs_validation"] and ask("findings").items == ()
    repo.audit()
    repo.commit({"store.py": FIXED})
    assert repo.audit("--diff", broken).fates == ["fixed"]
    assert only().state == "open"


def test_a_decision_ends_after_its_last_day_with_no_new_audit(tmp_path, monkeypatch):
    Repository(tmp_path).audit()
    ask("decide_all", Decisions(ids=(only().id,), state="accepted", reason="For now.", until=date(2999, 1, 1)))
    for now, state in ("2999-01-01T23:59:59Z", "accepted"), ("2999-01-02T00:00:00Z", "open"):
        for module in actor, indexing, index_access:
            monkeypatch.setattr(module, "now", lambda now=now: now)
        assert only().state == state
    assert [len(ask("repos", RepoQuery(stale_days=7)).items), ask("overview").stale] == [1, 1]


def test_a_run_whose_folder_is_gone_counts_as_no_audit_until_it_is_restored(tmp_path, home, monkeypatch):
    with monkeypatch.context() as patched:
        patched.setattr(indexing.Indexing, "catch_up", lambda *_: anyio.sleep(0))
        run = Repository(tmp_path).audit()
        assert ask("overview").runs_not_indexed == 1
    run.folder.rename(tmp_path / "away")
    overview = ask("overview")
    assert (overview.runs_not_indexed, overview.runs_unreadable, overview.never_audited) == (0, 1, 1)
    with pytest.RaisesGroup(NotFound, flatten_subgroups=True):
        ask("findings", FindingQuery(repo="another"))

    (tmp_path / "away").rename(run.folder)
    with Installation(home.parent).serving() as daemon:
        until(lambda: daemon.get("/v1/findings"))
        assert [(each["runs"], each["runs_unreadable"]) for each in daemon.get("/v1/repos")] == [(1, 0)]
