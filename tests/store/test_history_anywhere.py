"""What a repository's earlier runs give a later one, when each command runs on a host that has never seen them."""

import itertools
import os
import pwd
from pathlib import Path

import pytest

from tests.support.repositories import FIXED, SUSPECTS, Repository, compared, vulnhunt
from tests.support.stores import home_at
from vulnhunt.service.access import user_of

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database_url")]


@pytest.fixture
def new_host(tmp_path, monkeypatch):
    homes = (tmp_path / f"host-{number}" for number in itertools.count())
    return lambda: monkeypatch.setenv("VULNHUNT_HOME", str(next(homes)))


def test_history_triage_and_comparison_follow_a_repository_from_host_to_host(tmp_path, new_host):
    repo = Repository(tmp_path)
    first = repo.audit("--fail-on", "lead")
    new_host()
    (standing,) = vulnhunt("audit", repo.root, "--no-sandbox", "--skip-unchanged", "--json").json
    assert (first.code, standing["run_id"], standing["unchanged"]) == (1, first.id, True)
    assert standing["user"] == pwd.getpwuid(os.geteuid()).pw_name
    new_host()
    decided = vulnhunt("triage", repo.root, first.detail.fingerprint[:9], "--as", "accepted", "--reason", "Staff only.")
    assert decided.code == 0
    new_host()
    second = repo.audit("--fail-on", "lead")
    assert (second.code, second.folder.name, len(second.metadata.prior_run_paths)) == (0, "run-2", 1)
    new_host()
    repo.commit({"store.py": FIXED})
    third = repo.audit("--diff", repo.first)
    new_host()
    assert (compared(first.id, second.id), compared(second.id, third.id)) == (["still_present"], ["fixed"])
    assert vulnhunt("status", first.id, "--out", tmp_path / "copy").code == 0
    assert (tmp_path / "copy/REPORT.md").read_text() == first.report


def test_transcripts_are_read_on_a_host_that_never_had_them(tmp_path, new_host):
    repo = Repository(tmp_path)
    run, silent = repo.audit("--profile", "quick", model=SUSPECTS), repo.audit("--budget", "0")
    new_host()
    folder = Path(vulnhunt("status", run.id, "--transcripts", "--json").json)
    assert folder.is_relative_to(os.environ["VULNHUNT_HOME"]) and len(os.listdir(folder)) == run.metadata.agents_spent
    assert [vulnhunt("status", each, "--transcripts").code for each in (silent.id, "../runs")] == [2, 2]


def test_a_uid_with_no_account_is_nobody_on_any_other_host(home, monkeypatch):
    uid = max(each.pw_uid for each in pwd.getpwall()) + 1
    monkeypatch.setattr("socket.gethostname", lambda: "seven")
    assert (user_of(uid, home_at(home)), user_of(uid, None)) == (f"{uid}@seven", str(uid))
