"""Runs that are well formed and still untrue: what the two formats leave unchecked, as rules 59 and 60."""

import re
import shutil

import pytest
from msgspec.structs import replace

from tests.support.folders import write_foreign, write_run, write_snapshot
from tests.support.runs import make_refused_run, make_run, make_unfinished_run, make_unit, with_detail, with_metadata
from vulnhunt.formats.run import Unvalidated
from vulnhunt.method.target import classes
from vulnhunt.reports.checking import check

RUN = make_run(confirmed=1, units=18)
CONFIRMED, DETAIL = next(pair for pair in zip(RUN.findings, RUN.details, strict=True) if pair[1].receipts)
REJECTED = next(record for record in RUN.findings if record.verdict == "rejected")
RECEIPT = DETAIL.receipt_paths[1]
PATH = CONFIRMED.trace[0].file
LINE = DETAIL.excerpts[1].lines[3]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def checked(tmp_path, folder):
    return lambda path=folder: check(path, tmp_path / "snapshots")


def fails(outcome, pattern):
    assert not outcome.valid
    assert any(re.search(pattern, error) for error in outcome.errors), outcome.errors


def detailed(**changes):
    return with_detail(RUN, CONFIRMED.fingerprint, **changes)


def reproduced(**changes):
    return detailed(reproduction=replace(DETAIL.reproduction, **changes))


def receipted(index, **changes):
    receipts = list(DETAIL.receipts)
    receipts[index] = replace(receipts[index], **changes)
    return detailed(receipts=tuple(receipts))


def with_unit(unit, run=RUN):
    return replace(run, ledger=tuple(sorted((*run.ledger, unit), key=lambda each: each.coverage_id)))


def without_host(record):
    return replace(RUN, ledger=tuple(unit for unit in RUN.ledger if record.fingerprint not in unit.result_fingerprints))


def with_lines(line):
    def moved(places):
        return tuple(replace(place, line=line) for place in places)

    findings = (replace(each, trace=moved(each.trace), evidence=moved(each.evidence)) for each in RUN.findings)
    return replace(RUN, findings=tuple(findings))


STRAY = replace(make_unit(PATH, classes.WILDCARD, "covered"), status="candidate", result_fingerprints=("stray",))
LEFT = Unvalidated(fingerprint="stray", title="Left", file=PATH, line=8, reason="cancelled")
UNTRUE = {
    "rule-59-record-on-no-unit": (without_host(REJECTED), "is on no unit"),
    "rule-59-candidate-dropped": (with_unit(STRAY), '"stray" has no record'),
    "rule-60-unknown-class": (with_unit(make_unit(PATH, "OURS.md#Billing", "covered")), "is no class"),
    "rule-60-line-past-the-end": (with_lines(12), "cites line 12 .* has 11 lines"),
    "rule-60-every-line-is-1": (with_lines(1), "cites line 1 .* no excerpt"),
    "rule-60-file-never-read": (
        with_unit(make_unit("scripts/backup.py", classes.CHAINS, "covered")),
        "claims a review",
    ),
    "rule-60-nothing-executed": (detailed(reproduction=None, receipts=(), receipt_paths=()), "has no reproduction"),
    "two-receipts": (detailed(receipts=DETAIL.receipts[:2], receipt_paths=DETAIL.receipt_paths[:2]), "three trials"),
    "failure-never-seen": (receipted(1, failure_text_seen=False), "failure_text did not appear"),
    "line-never-ran": (receipted(1, trace=replace(DETAIL.receipts[1].trace, seen="not_run")), "not seen to run"),
    "other-line-watched": (receipted(1, trace=replace(DETAIL.receipts[1].trace, line=1)), "did not watch"),
    "trace-removed": (receipted(1, trace=None), "did not watch"),
    "echo": (receipted(1, failure_text_in_input=True), "any echo"),
    "echo-hidden": (reproduced(failure_text="OR NOT"), "failure text is in the input"),
    "flag-without-output": (receipted(1, output="nothing"), "not in its output"),
    "nothing-emptied": (receipted(2, replaced=()), "every traced file emptied"),
    "source-replaced": (receipted(1, replaced=(PATH,)), "not run on the real source"),
    "other-snapshot": (receipted(0, snapshot="0"), "another snapshot"),
    "other-input": (reproduced(hostile_input="x"), "hostile receipt is for another input"),
    "other-files": (reproduced(files=()), "for other files"),
    "other-command": (reproduced(command="true"), "another command"),
    "receipt-on-no-check": (
        detailed(receipt_paths=("agents/x/artifacts/r", *DETAIL.receipt_paths[1:])),
        "no local check",
    ),
    "finder-verifies": (detailed(verifiers=("hunter-1", "reviewer-1")), "both found and verified"),
    "one-verifier-twice": (detailed(verifiers=("verifier-1", "verifier-1")), "1 of the 2"),
    "rejected-by-nobody": (with_detail(RUN, REJECTED.fingerprint, verifiers=()), "0 of the 1"),
    "artifact-unrecorded": (with_metadata(RUN, artifacts=()), "has no hash"),
    "over-budget": (with_metadata(RUN, budget=9), "from a budget of 9"),
    "over-ceiling": (with_metadata(RUN, max_cost_usd=0.5), "under a ceiling"),
    "complete-with-planned": (with_unit(make_unit(PATH, classes.CHAINS, "planned")), "is planned, but"),
    "complete-with-started": (with_unit(make_unit(PATH, classes.CHAINS, "in_progress")), "is in_progress, but"),
    "complete-with-unfunded": (with_unit(make_unit(PATH, classes.CHAINS, "deferred", reason="cancelled")), "was left"),
    "complete-with-unvalidated": (with_metadata(with_unit(STRAY), unvalidated=(LEFT,)), "has unvalidated"),
    "complete-with-no-agent": (make_refused_run(run_status="complete", incomplete_reason=None), "no agent ran"),
    "incomplete-with-no-reason": (with_metadata(RUN, run_status="incomplete"), "no incomplete_reason"),
    "scoped-but-not-partial": (with_metadata(RUN, partial=False), "must be partial"),
    "unvalidated-but-recorded": (
        make_unfinished_run(unvalidated=(replace(LEFT, fingerprint=CONFIRMED.fingerprint),)),
        "lists it as unvalidated",
    ),
    "not-ended": (with_metadata(RUN, run_status="in_progress"), "has not ended"),
}
TRUE = {
    "complete": RUN,
    "hostile": make_run(hostile=True),
    "unfinished": make_unfinished_run(),
    "refused": make_refused_run(),
    "quick": with_metadata(detailed(verifiers=("verifier-1",)), profile="quick"),
    "one-rejects": with_detail(RUN, REJECTED.fingerprint, verifiers=("verifier-3",)),
    "own-class": with_metadata(
        with_unit(make_unit(PATH, "OURS.md#Billing", "covered")), operator_class_files=("OURS.md",)
    ),
}


@pytest.mark.parametrize("run", TRUE.values(), ids=TRUE)
def test_a_true_run_passes_with_nothing_skipped(tmp_path, folder, checked, run):
    write_run(folder, run)
    write_snapshot(tmp_path / "snapshots", run)
    outcome = checked()
    assert (outcome.valid, outcome.errors, outcome.skipped) == (True, (), ())
    assert (outcome.findings, outcome.units) == (len(run.findings), len(run.ledger))


@pytest.mark.parametrize(("run", "error"), UNTRUE.values(), ids=UNTRUE)
def test_an_untrue_run_fails(folder, checked, run, error):
    write_run(folder, run)
    fails(checked(), error)


def link_to_a_copy(path):
    shutil.move(path, path.with_name("copy"))
    path.symlink_to("copy")


def rewrite(old, new):
    return lambda path: path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "damage", "error"),
    [
        (RECEIPT, lambda path: path.unlink(), "artifact .*receipt-hostile.json: is missing"),
        (RECEIPT, rewrite("dummy", "other"), "does not have the hash"),
        (RECEIPT, link_to_a_copy, "is a link"),
        ("agents", link_to_a_copy, "behind a link"),
        ("finding-details.json", rewrite("milk, eggs", "bread"), "differs from its artifact"),
        ("run-metadata.json", rewrite(RECEIPT, "../outside"), "not a path inside"),
        ("run-metadata.json", rewrite("_version", "_v"), "vulnhunt did not write"),
        ("run-metadata.json", rewrite('"agents_spent": 15', '"agents_spent": 0'), "units were examined"),
    ],
)
def test_a_folder_edited_afterwards_fails(folder, checked, name, damage, error):
    damage(write_run(folder, RUN) / name)
    fails(checked(), error)


@pytest.mark.parametrize(
    ("shown", "agrees"),
    [
        (LINE.replace("body", "[masked]").replace("public", "[masked]"), True),
        (LINE[:20] + "…", True),
        (LINE[:14] + "[mas…", True),
        (LINE.replace("body", "title"), False),
        (LINE[:20], False),
        (LINE.replace("body", "[masked]") + ";", False),
        (LINE.replace("body", "[masked]").replace("FROM", "INTO").replace("public", "[masked]"), False),
        ("other…", False),
    ],
)
def test_an_excerpt_may_differ_from_the_snapshot_only_by_masks_and_cuts(tmp_path, folder, checked, shown, agrees):
    excerpts = tuple(
        replace(each, lines=tuple(shown if line == LINE else line for line in each.lines)) for each in DETAIL.excerpts
    )
    write_run(folder, detailed(excerpts=excerpts))
    assert "snapshot is not on this machine" in checked().skipped[0]
    write_snapshot(tmp_path / "snapshots", RUN)
    assert ["excerpt of line 9" in error for error in checked().errors] == ([] if agrees else [True])


def test_the_skills_folder_passes_and_lists_what_cannot_be_checked(folder, checked):
    write_foreign(folder, RUN)
    outcome = checked()
    assert (outcome.valid, outcome.kind) == (True, "foreign_run")
    assert "Receipts" in outcome.skipped[0]


@pytest.mark.parametrize(
    ("run", "error"),
    [
        (with_lines(1), "every line number is 1"),
        (replace(RUN, details=()), "receipt-benign.json: is missing"),
        (without_host(REJECTED), "is on no unit"),
        (make_unfinished_run(), "calls itself complete"),
    ],
)
def test_the_skills_folder_fails_on_substance_too(folder, checked, run, error):
    write_foreign(folder, run)
    fails(checked(), error)


def test_one_file_is_checked_as_far_as_its_surroundings_allow(tmp_path, folder, checked):
    write_foreign(folder, replace(with_lines(1), details=()))
    fails(checked(folder / "findings.json"), "every line number is 1")
    fails(checked(folder / "coverage-ledger.json"), "is missing")
    outcome = checked((folder / "coverage-ledger.json").rename(tmp_path / "copy.json"))
    assert (outcome.valid, outcome.kind) == (True, "ledger")
    assert "not in a run folder" in outcome.skipped[-1]
