"""Decisions in the project file."""

import pytest

from tests.support.repositories import APP, FIXED, STORE, Repository
from vulnhunt.errors import InputError
from vulnhunt.method.history.triage import pin_of
from vulnhunt.service.projects import parse_project

GATE = ("--fail-on", "lead", "--project", "audit.toml")
WHY = 'state = "accepted"\nreason = "Only staff can reach it."\n'
BY_PATH = f'[[triage]]\npath = "store.py"\ncwe = 89\n{WHY}'


@pytest.mark.slow
def test_a_pinned_decision_dismisses_its_result_until_the_code_changes(tmp_path):
    repo = Repository(tmp_path)
    detail = repo.audit().detail
    entry = f'[[triage]]\nfingerprint = "{detail.fingerprint}"\ncode = "{pin_of(detail.anchor)}"\n{WHY}'
    repo.commit({"audit.toml": entry})
    run = repo.audit(*GATE)
    assert (run.code, run.detail.triage.source) == (0, "audit.toml")
    assert "an accepted risk in audit.toml" in run.report.replace("\\", "")
    assert repo.audit("--fail-on", "lead").code == 1, "a file that nobody names steers nothing"

    repo.commit({"store.py": STORE.replace("def search(words):\n", "def search(words):\n    words = words.strip()\n")})
    run = repo.audit(*GATE)
    assert run.code == 1 and run.detail.triage.reopened


@pytest.mark.slow
@pytest.mark.parametrize("at_base", [{}, {"audit.toml": "format_version = 1\n"}], ids=["added", "edited"])
def test_a_pull_request_cannot_dismiss_its_own_finding(tmp_path, at_base):
    repo = Repository(tmp_path, APP | {"store.py": FIXED} | at_base)
    repo.commit({"store.py": STORE, "audit.toml": BY_PATH})
    run = repo.audit(*GATE, "--diff", repo.first)
    assert (run.code, run.detail.triage) == (1, None)
    assert repo.audit(*GATE).code == 0, "once it is merged, it counts"


@pytest.mark.slow
def test_a_decision_covers_no_other_path_or_kind_and_no_later_day(tmp_path):
    others = [BY_PATH.replace("store.py", "server.py"), BY_PATH.replace("89", "78"), f"{BY_PATH}until = 2001-01-01\n"]
    run = Repository(tmp_path, APP | {"audit.toml": "".join(others)}).audit(*GATE)
    assert (run.code, run.detail.triage.reopened) == (1, "The decision expired on 2001-01-01.")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (BY_PATH.replace("cwe = 89\n", ""), "entry 1 must have either a fingerprint, or both a path and a cwe"),
        (BY_PATH + f'[[triage]]\nfingerprint = "3f2a"\n{WHY}', "entry 2 must give a whole fingerprint"),
        (BY_PATH.replace("store.py", "../x"), "a path inside the target"),
        (BY_PATH.replace("Only staff can reach it.", " "), "must give a reason"),
        (BY_PATH.replace("reason", "raeson"), "Did you mean 'reason'"),
        (BY_PATH.replace("[[triage]]", "[triage]"), "must start with a line [[triage]]"),
        (BY_PATH.replace("89", '"CWE-89"'), "triage.cwe must be a number"),
        (BY_PATH * 201, "at most 200"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_entry_is_refused(text, words):
    with pytest.raises(InputError) as caught:
        parse_project(text.encode(), "audit.toml")
    assert words in str(caught.value)
