"""Mostly of runs that did not know of each other, as those of two CI jobs do not."""

import pytest
from msgspec.structs import replace

from bench.scripted_model import Auditor
from tests.support.folders import write_foreign, write_run
from tests.support.repositories import FIXED, SERVER, STORE, SUSPECTS, Repository, compared, vulnhunt
from tests.support.runs import make_hostile_run, make_run

APART = ("--repo-id", "another-job")
RENAMED = {"notes.py": f"# Renamed.\n{STORE}", "server.py": SERVER.replace("store", "notes")}


@pytest.mark.parametrize(
    ("model", "files", "flags", "later", "state"),
    [
        (None, {"store.py": FIXED}, (), None, "fixed"),
        (None, RENAMED, (), None, "still_present"),
        (None, {"store.py": FIXED}, ("--scope", "tools"), None, "not_looked_at_again"),
        (SUSPECTS, {"store.py": FIXED}, (), None, "not_looked_at_again"),
        (SUSPECTS, {"store.py": f"# Moved.\n{STORE}"}, (), Auditor(), "not_looked_at_again"),
        (SUSPECTS, {"README.md": "Notes.\n"}, (), Auditor(), "not_looked_at_again"),
    ],
    ids=["fix", "rename", "out of scope", "rules after a model", "a model misses it", "same source"],
)
@pytest.mark.slow
def test_absence_alone_is_never_a_fix(tmp_path, model, files, flags, later, state):
    repo = Repository(tmp_path)
    before = repo.audit(model=model)
    repo.commit(files, remove=["store.py"] * (files is RENAMED))
    assert compared(before, repo.audit(*APART, *flags, model=later)) == [state]


@pytest.mark.slow
def test_it_takes_run_ids_and_says_why(tmp_path):
    repo = Repository(tmp_path)
    before, after = repo.audit(), repo.audit("--scope", "tools")
    done = vulnhunt("compare", before.id, after.id)
    assert done.code == 0 and "Not looked at again: 1" in done.out and "Fixed: 0" in done.out
    (result,) = vulnhunt("compare", before.id, after.id, "--json").json["not_looked_at_again"]
    assert (result["fingerprint"], result["basis"]) == (before.detail.fingerprint, "out_of_scope")
    assert result["fingerprint"] in done.out and result["reason"] in done.out
    assert compared(after, repo.audit()) == ["still_present"]
    for wrong in ("20200101-000000-abcdef", tmp_path, tmp_path / "missing"):
        assert vulnhunt("compare", before.id, wrong).code == 2


def test_the_original_skills_folders_have_no_hashes_so_nothing_in_them_is_fixed(tmp_path):
    run = make_run(confirmed=3, leads=0, rejected=0)
    write_foreign(tmp_path / "before", replace(run, findings=run.findings[:2]))
    write_foreign(tmp_path / "after", replace(run, findings=run.findings[1:]))
    assert compared(tmp_path / "before", tmp_path / "after") == ["new", "still_present", "not_looked_at_again"]


def test_hostile_text_stays_text(tmp_path):
    write_run(tmp_path / "run", make_hostile_run())
    done = vulnhunt("compare", tmp_path / "run", tmp_path / "run")
    assert "Still present" in done.out and "<img" in done.out and all(map(str.isprintable, done.out.split("\n")))
