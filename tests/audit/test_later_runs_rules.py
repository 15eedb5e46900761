"""An upgrade that changes the built-in rules, with a real second copy of the package."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import vulnhunt
from tests.support.histories import bases
from tests.support.repositories import APP, FIXED, STORE, Audited, Done, Repository, compared
from vulnhunt.source import version

PACKAGE = Path(vulnhunt.__file__).parent


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(PACKAGE, tmp_path / "upgraded/vulnhunt"))


def append(path):
    path.parent.mkdir(exist_ok=True)
    with path.open("a") as file:
        file.write("\n")


@pytest.mark.slow
def test_a_narrowed_rule_does_not_fix_a_defect(tmp_path, copy):
    store = STORE.replace("text = '{words}'", "rowid = {words}")  # which only one rule finds
    repo = Repository(tmp_path, APP | {"store.py": store})
    first = repo.audit()
    assert (first.verdicts, first.metadata.rules) == (["needs_validation"], version.AT_START)
    for rules in copy.glob("**/rules/*.toml"):
        rules.write_text(re.sub("execute|<unknown function>", "no_such_call", rules.read_text()))
    repo.commit({"store.py": f"# A comment.\n{store}"})

    command = [sys.executable, "-m", "vulnhunt", "audit", repo.root, "--json", "--local", "--no-sandbox"]
    done = subprocess.run([*command, "--fail-on", "lead"], cwd=copy.parent, capture_output=True, text=True)
    later = Audited(Done(done.returncode, done.stdout, done.stderr), ())
    assert later.metadata.rules == version.digest_of(copy) != first.metadata.rules
    assert (later.code, later.verdicts, bases(later)) == (1, [], ["other_rules"])
    assert compared(first, later) == ["not_looked_at_again"]


@pytest.mark.slow
def test_a_fix_made_during_an_upgrade_is_settled_by_auditing_the_old_commit_again(tmp_path, monkeypatch):
    repo = Repository(tmp_path)
    with monkeypatch.context() as older:
        older.setattr(version, "AT_START", "older")
        first = repo.audit()
    repo.commit({"store.py": FIXED})
    assert bases(repo.audit()) == ["other_rules"]
    assert repo.audit("--ref", first.metadata.source_ref.commit).verdicts == ["needs_validation"]
    assert repo.audit().fates == ["fixed"]


@pytest.mark.slow
def test_a_process_whose_files_changed_under_it_records_no_digest(tmp_path, copy, monkeypatch):
    repo = Repository(tmp_path)
    repo.audit()
    repo.commit({"store.py": FIXED})
    append(next(copy.glob("analyst/rules/*.toml")))
    monkeypatch.setattr(version, "_PACKAGE", copy)
    later = repo.audit()
    assert (later.metadata.rules, bases(later)) == ("", ["other_rules"])


def test_the_digest_covers_what_decides_a_lead_and_not_the_reports(copy):
    digests = [version.digest_of(copy)]
    assert digests == [version.AT_START]
    for pattern in ("analyst/rules/*.toml", "analyst/flow/*.py", "source/surveying/*.py", "method/target/*.py"):
        append(next(copy.glob(pattern)))
        digests.append(version.digest_of(copy))
    append(copy / "a_new_package/module.py")
    digests.append(version.digest_of(copy))
    assert len(set(digests)) == len(digests)
    append(copy / "reports/wording.py")
    assert version.digest_of(copy) == digests[-1]


def test_a_change_that_keeps_a_files_size_and_date_is_noticed(copy, monkeypatch):
    monkeypatch.setattr(version, "_RECENT_NS", 0)
    before, dates = version.digest_of(copy), (file := next(copy.glob("analyst/rules/*.toml"))).stat()
    while file.stat().st_ctime_ns == dates.st_ctime_ns:
        file.write_bytes(bytes(dates.st_size))
        os.utime(file, ns=(dates.st_atime_ns, dates.st_mtime_ns))
    assert version.digest_of(copy) != before


@pytest.mark.slow
@pytest.mark.parametrize(("is_new", "basis"), [(False, "statement_gone"), (True, "not_examined")])
def test_a_call_that_no_known_input_reaches_holds_up_a_fix_only_if_it_is_new(tmp_path, is_new, basis):
    helper = {"jobs.py": "import store\n\n\ndef run(text):\n    return store.db.execute(f'SELECT {text}')\n"}
    repo = Repository(tmp_path, APP | ({} if is_new else helper))
    repo.audit()
    repo.commit({"store.py": FIXED} | helper)
    later = repo.audit()
    assert any("jobs.py:5" in why for why in later.unit("store.py").unresolved)
    assert [each.basis for each in later.metadata.earlier if each.file == "store.py"] == [basis]
