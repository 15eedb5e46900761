"""`--skip-unchanged`, `--budget auto` and `plan --targets-file`."""

import os
import time
from pathlib import Path
from unittest import mock

import pytest

from tests.source.targets import commit
from tests.support.repositories import APP, FIXED, SUSPECTS, Repository, vulnhunt

pytestmark = pytest.mark.slow


def skipping(repository, *flags):
    done = vulnhunt("audit", repository.root, "--no-sandbox", "--json", "--skip-unchanged", "--fail-on", "lead", *flags)
    return done.code, done.json[0]["unchanged"]


def test_an_unchanged_target_starts_no_run_and_is_still_judged(home, tmp_path):
    repository = Repository(tmp_path, APP | {".gitignore": "*.log\n"})
    first = repository.audit()
    (repository.root / "ignored.log").write_text("noise")
    assert skipping(repository) == (1, True)
    assert [each["run_id"] for each in vulnhunt("status", "--json").json] == [first.id]
    assert os.listdir(home / "snapshots") == [first.id]
    assert skipping(repository, "--profile", "quick") == (1, False)
    repository.commit({"store.py": FIXED})
    assert skipping(repository, "--profile", "quick") == (0, False)
    os.symlink("/elsewhere.py", repository.root / "more.py")
    assert skipping(repository, "--profile", "quick") == (4, False)


def test_an_incomplete_or_edited_run_does_not_stand(home, tmp_path):
    repository = Repository(tmp_path)
    assert skipping(repository, "--budget", "3") == skipping(repository, "--budget", "3") == (4, False)
    (repository.audit().folder / "findings.json").write_text("[]")
    assert skipping(repository) == (1, False)


def test_a_decision_that_is_new_or_has_expired_takes_a_new_run(home, tmp_path):
    repository = Repository(tmp_path)
    fingerprint, until = repository.audit().detail.fingerprint, time.strftime("%F", time.gmtime(time.time() + 86_400))
    assert not vulnhunt(
        "triage", repository.root, fingerprint, "--as", "accepted", "--reason", "r", "--until", until
    ).code
    time.sleep(1)  # times are kept to the second
    assert [skipping(repository), skipping(repository)] == [(0, False), (0, True)]
    with mock.patch("vulnhunt.service.intake.now", lambda: "2999-01-01T00:00:00Z"):
        assert skipping(repository)[1] is False


def test_an_automatic_budget_is_the_plans_and_pays_for_the_run(home, tmp_path):
    repository = Repository(tmp_path)
    planned = vulnhunt(
        "plan", repository.root, "--model", "compatible:x", "--model-url", "http://127.0.0.1:9/v1", "--json"
    )
    audited = repository.audit("--budget", "auto", model=SUSPECTS)
    assert (audited.code, audited.metadata.budget) == (0, planned.json["automatic_budget"])
    assert planned.json["budget"] == 40 != audited.metadata.budget
    assert repository.audit("--budget", "auto").metadata.budget is None
    assert vulnhunt("audit", repository.root, "--budget", "lots").code == 2


@pytest.fixture
def priced():
    model = 'protocol = "compatible"\nmodel = "x"\nurl = "http://127.0.0.1:9/v1"\nprice = { input = 3, output = 15 }'
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(f'model = "m"\nbudget = "auto"\n[models.m]\n{model}\n')


def test_a_list_costs_what_its_targets_cost_alone(priced, tmp_path):
    commit(tmp_path / "one", APP)
    commit(tmp_path / "two", {f"part{index}/code.py": f"x = '{'y' * 20_000}'\n" for index in range(12)})
    (tmp_path / "list").write_text("one\nmissing\ntwo\n")
    listed = vulnhunt("plan", "--targets-file", tmp_path / "list", "--json")
    alone = [vulnhunt("plan", tmp_path / name, "--json").json for name in ("one", "two")]
    assert listed.code == 4 and "missing" in listed.err and listed.json == [each | {"units": []} for each in alone]
    assert alone[0]["budget"] < alone[1]["budget"]
    assert all(each["estimated_cost_usd"] == each["whole_cost_usd"] > 0 for each in alone)
    total = vulnhunt("plan", "--targets-file", tmp_path / "list").out.strip().split("\n")[-1]
    assert f"${sum(each['estimated_cost_usd'] for each in alone):.2f}" in total


@pytest.mark.parametrize("ceiling", [0.5, 2.5, 3.0])
def test_an_estimate_never_passes_the_ceiling(priced, tmp_path, ceiling):
    commit(tmp_path / "one", APP)
    plan = vulnhunt("plan", tmp_path / "one", "--max-cost", ceiling, "--json").json
    assert plan["estimated_cost_usd"] <= ceiling
    is_whole = (plan["hunters_funded"], plan["candidates_funded"]) == (plan["hunters_needed"], plan["hunters_needed"])
    assert is_whole == (plan["whole_cost_usd"] <= ceiling)
