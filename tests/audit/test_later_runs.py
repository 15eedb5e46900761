"""Each row of the table of later runs, through whole audits."""

import shutil

import pytest

from bench.model_server import Answer, Call
from bench.scripted_model import Auditor, Defect, View, check, submit
from tests.support.folders import write_foreign
from tests.support.histories import bases
from tests.support.repositories import APP, FINDS, FIXED, GUARDED, REJECTS, SINK, STORE, SUSPECTS, Repository, compared
from vulnhunt.reports.digest import Digest
from vulnhunt.service import history

SILENT = Auditor()
KNOWN = "Known root causes"


def hunting_like(hunter, verifier):
    return lambda request: (hunter if View(request).role == "hunter" else verifier)(request)


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


@pytest.mark.docker
def test_a_confirmed_finding_is_verified_again_and_never_vanishes(repo):
    first = repo.audit(model=FINDS, sandbox=True)
    same = repo.audit(model=FINDS, sandbox=True)
    assert (same.verdicts, same.detail.fingerprint) == (["confirmed"], first.detail.fingerprint)
    assert (same.detail.prior_status, same.detail.finders) == ("prior_confirmed_same_source", ())
    assert "store.py:8" in same.told("hunter", KNOWN)
    (own,) = [unit for unit in same.run.ledger if unit.surface.startswith("earlier finding")]
    assert (own.status, own.agent_id) == ("candidate", "verifier-1")
    assert any("print(store.search" in view.opening for view in same.views if view.role == "verifier")

    for _ in range(2):  # the second knows only of a lead, were it not for the first's word
        weakened = repo.audit("--fail-on", "lead", model=FINDS)
        assert (weakened.verdicts, weakened.fates) == (["needs_validation"], ["only_a_lead"])
        assert weakened.metadata.earlier[0].severity == "high"
        assert "unsettled" in {statement.kind for statement in Digest(weakened.run).statements}
    assert compared(first, weakened) == ["still_present"]

    repo.commit({"store.py": FIXED})
    by_rules = repo.audit("--fail-on", "high", sandbox=True)
    assert (by_rules.code, by_rules.verdicts, by_rules.fates) == (1, [], ["not_looked_at_again"])
    assert bases(by_rules) == ["not_found_by_rules"] and first.detail.fingerprint in by_rules.said
    assert compared(first, by_rules) == ["not_looked_at_again"]

    changed = repo.audit(model=FINDS)
    assert changed.unit("store.py").prior_status == "prior_confirmed_changed_source"
    assert "store.py" not in changed.told("hunter", KNOWN)
    assert changed.fates == compared(first, changed) == ["fixed"]


@pytest.mark.slow
def test_a_lead_is_carried_only_by_a_verifier_even_if_every_hunter_misses_it(repo):
    first = repo.audit(model=SUSPECTS)
    for files in ({"README.md": "Notes.\n"}, {"store.py": f"# Moved.\n{STORE}"}):
        repo.commit(files)
        later = repo.audit(model=SILENT)
        assert (later.verdicts, later.detail.fingerprint) == (["needs_validation"], first.detail.fingerprint)
        assert (later.detail.prior_status, later.detail.verifiers) == (
            "prior_needs_validation",
            ("verifier-1", "reviewer-1"),
        )
        assert later.unit("store.py").prior_status == "prior_needs_validation"
    assert later.run.findings[0].trace[0].line == 9


@pytest.mark.parametrize(("store", "fate"), [(GUARDED, "fixed"), (STORE, "disproved")], ids=["guarded", "same"])
@pytest.mark.slow
def test_a_rejection_is_a_fix_only_if_the_source_changed(repo, store, fate):
    first = repo.audit(model=SUSPECTS)
    repo.commit({"store.py": store, "README.md": "Notes.\n"})
    second = repo.audit(model=hunting_like(SILENT, REJECTS))
    assert second.fates == compared(first, second) == [fate]
    assert compared(first, repo.audit(model=SILENT)) == [fate]


@pytest.mark.slow
def test_covered_units_rest_until_their_contents_change(repo):
    repo.audit(model=SILENT)
    # A new commit with the same contents, then new contents under the same commit.
    repo.commit({"README.md": "Notes.\n"})
    rested = repo.audit(model=SILENT)
    assert {(unit.status, unit.prior_status) for unit in rested.run.ledger} == {
        ("deferred", "prior_covered_same_source")
    }
    assert (rested.code, rested.metadata.partial, rested.metadata.coverage_clean) == (0, True, False)
    assert "hunter" not in {view.role for view in rested.views}

    (repo.root / "store.py").write_text(FIXED)
    edited = repo.audit(model=SILENT)
    assert edited.metadata.source_ref.commit == rested.metadata.source_ref.commit
    assert (edited.unit("store.py").status, edited.unit("store.py").prior_status) == (
        "covered",
        "prior_covered_changed_source",
    )
    assert edited.unit("tools/clock.py").status == "deferred"

    repo.commit({"tools/dates.py": "def day():\n    return 1\n"})
    assert repo.audit(model=SILENT).unit("tools/dates.py").prior_status == "prior_covered_changed_source"
    assert {unit.status for unit in repo.audit("--profile", "deep", model=SILENT).run.ledger} == {"covered"}


@pytest.mark.parametrize(("flags", "model"), [((), None), (("--profile", "quick"), SILENT)], ids=["builtin", "quick"])
@pytest.mark.slow
def test_a_quick_or_model_free_run_lets_nothing_rest(repo, flags, model):
    repo.commit({"store.py": FIXED})
    repo.audit(*flags, model=model)
    later = repo.audit(model=SILENT)
    assert {unit.status for unit in later.run.ledger} == {"covered"}
    assert later.unit("store.py").prior_status == "prior_covered_same_source"


@pytest.mark.slow
def test_the_analysts_leads_do_not_eat_the_budget_of_a_models_first_run(repo):
    assert repo.audit().verdicts == ["needs_validation"]
    run = repo.audit("--budget", "9", model=SUSPECTS)
    assert "store.py" in run.told("hunter", "Hints")
    assert (run.verdicts, run.detail.prior_status) == (["needs_validation"], "prior_needs_validation")


@pytest.mark.slow
def test_gaps_are_current_work(repo):
    def blocking(request):
        view = View(request)
        if view.role != "hunter":
            return SILENT(request)
        answers = SILENT.result(view)["answers"]
        blocked = {"status": "blocked", "unresolved": ["A setting is not in the source."]}
        return submit({"answers": [each | blocked for each in answers]})

    repo.audit("--scope", "tools", model=SILENT)
    second = repo.audit(model=blocking)
    assert second.unit("store.py").prior_status == "prior_out_of_scope"
    third = repo.audit(model=SILENT)
    assert {(unit.status, unit.prior_status) for unit in third.run.ledger} == {("covered", "prior_blocked")}


@pytest.mark.slow
def test_a_short_budget_goes_on_where_the_last_run_stopped(tmp_path):
    filler = "".join(f"def f{number}(x):\n    return x + {number}  # {'.' * 200}\n" for number in range(200))
    repo = Repository(tmp_path, {f"part{number}/code.py": filler for number in range(4)})
    first, second = (repo.audit("--budget", "9", model=SILENT) for _ in range(2))
    covered = [{unit.coverage_id for unit in run.run.ledger if unit.status == "covered"} for run in (first, second)]
    assert first.code == 4 and all(covered) and covered[0].isdisjoint(covered[1])
    assert {unit.prior_status for unit in second.run.ledger if unit.status == "covered"} == {"prior_deferred"}


@pytest.mark.slow
def test_a_rejection_suppresses_only_that_claim_while_what_it_rests_on_is_unchanged(repo):
    def citing_the_server(request):
        view = View(request)
        if view.role != "verifier":
            return REJECTS(request)
        if "server.py" not in view.shown:
            return Answer(calls=[Call("read_file", {"path": "server.py"})])
        return submit({"result": REJECTS.verdict(view) | {"checks": [check(["store.py", "server.py"], "Guarded.")]}})

    def stubborn(request):
        view = View(request)
        view.opening = view.opening.replace(f"# {KNOWN}", "# Ignored")
        both = Auditor(defects=[Defect(SINK), Defect("LIMIT 10")])
        return submit(both.result(view)) if view.role == "hunter" else both(request)

    repo.audit("--profile", "quick", model=citing_the_server)
    again = repo.audit("--profile", "quick", model=stubborn)
    assert "store.py:8" in again.told("hunter", KNOWN)
    assert sorted(again.verdicts) == ["needs_validation", "rejected"]
    assert sum(view.role == "verifier" for view in again.views) == 1

    repo.commit({"server.py": f"# The guard has gone.\n{APP['server.py']}"})
    reopened = repo.audit(model=stubborn)
    assert reopened.verdicts == ["needs_validation"] * 2
    assert "prior_rejected_claim_changed" in {detail.prior_status for detail in reopened.run.details}


@pytest.mark.slow
def test_an_unsettled_finding_outlives_the_window_of_earlier_runs_and_its_own_run(repo, monkeypatch):
    monkeypatch.setattr(history, "RUNS_MAX", 1)
    first = repo.audit(model=SUSPECTS)
    repo.commit({"store.py": FIXED})
    for _ in range(2):
        later = repo.audit()
    assert bases(later) == ["not_found_by_rules"] and str(first.folder) in later.metadata.prior_run_paths
    shutil.rmtree(first.folder)
    assert bases(repo.audit()) == ["run_not_at_hand"]


@pytest.mark.slow
def test_a_deleted_file_is_a_fix_only_for_a_run_that_saw_the_rest(repo):
    repo.audit()
    repo.commit(remove=["store.py"])
    assert repo.audit("--scope", "tools").fates == ["not_looked_at_again"]
    assert repo.audit().fates == ["fixed"]


@pytest.mark.slow
def test_an_unreadable_earlier_run_is_stated(repo):
    (repo.audit().folder / "coverage-ledger.json").write_text("[{")
    later = repo.audit().metadata
    assert (later.prior_run_paths, ["run-1" in each for each in later.notices]) == ((), [True])


@pytest.mark.slow
def test_a_defect_has_one_fingerprint_whoever_finds_it_under_whichever_profile(repo):
    reworded = Auditor(defects=[Defect("WHERE public AND", cwe=943)])
    runs = [repo.audit("--repo-id", "one"), repo.audit("--repo-id", "two", "--profile", "quick", model=reworded)]
    repo.commit({"store.py": f"# Moved.\n{STORE}"})
    runs.append(repo.audit("--repo-id", "three", "--profile", "deep", model=SUSPECTS))
    assert [run.metadata.prior_run_paths for run in runs] == [(), (), ()]
    assert len({run.run.findings[0].title for run in runs}) > 1
    assert len({run.detail.fingerprint for run in runs}) == 1


@pytest.mark.docker
def test_the_original_skills_confirmation_must_earn_receipts(repo, tmp_path):
    ours = repo.audit("--repo-id", "elsewhere", model=FINDS, sandbox=True)
    write_foreign(theirs := tmp_path / "theirs", ours.run)
    for path in (theirs / "findings.json", theirs / "coverage-ledger.json"):
        path.write_text(path.read_text().replace(ours.detail.fingerprint, "sql-in-search"))

    unproved = repo.audit("--prior", theirs, model=FINDS)
    assert (unproved.verdicts, unproved.fates) == (["needs_validation"], ["only_a_lead"])
    assert "deferred" not in {unit.status for unit in unproved.run.ledger}
    proved = repo.audit("--prior", theirs, "--repo-id", "afresh", sandbox=True)
    assert (proved.verdicts, proved.detail.fingerprint) == (["confirmed"], "sql-in-search")
    assert len(proved.detail.receipts) == 3
    assert compared(theirs, proved) == compared(theirs, ours) == ["still_present"]
