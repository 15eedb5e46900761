"""Which results of two runs are the same. Whether one is fixed is in test_outcomes."""

import pytest
from msgspec.structs import replace

from tests.support.histories import APP, COMMENTED, DELETED, GUARDED, MOVED, RESTYLED, SINK, STORE, audit, confirmed
from tests.support.runs import with_detail, with_metadata
from vulnhunt.formats.run import FileCoverage, Triage
from vulnhunt.method.history.compare import compare

FIRST = audit(APP, finds=SINK)
RESTYLED_SINK = "    run((sql + name))"


def states(before, after):
    return [each.state for each in compare(before, after)]


def foreign(run):
    return with_metadata(replace(run, details=(), files=()), model="", verifier_model="", rules="")


@pytest.mark.parametrize(
    ("files", "sink", "place"),
    [
        (COMMENTED, SINK, ("store.py", 5)),
        (MOVED, SINK, ("notes.py", 4)),
        (DELETED | {"notes.py": COMMENTED["store.py"]}, SINK, ("notes.py", 5)),
        (APP | {"store.py": STORE.replace("search", "find")}, SINK, ("store.py", 4)),
        (RESTYLED, RESTYLED_SINK, ("store.py", 4)),
        (DELETED | {"notes.py": RESTYLED["store.py"]}, RESTYLED_SINK, ("notes.py", 4)),
    ],
    ids=["lines moved", "file renamed", "renamed and edited", "function renamed", "restyled", "renamed and restyled"],
)
def test_runs_that_did_not_know_of_each_other_agree_on_a_root_cause(files, sink, place):
    (result,) = compare(FIRST, audit(files, finds=sink))
    assert (result.state, (result.file, result.line)) == ("still_present", place)


def test_a_defect_elsewhere_is_new_and_a_rejection_is_no_result():
    assert states(FIRST, audit(GUARDED | {"other.py": "def other():\n    return 2\n"}, finds="    return 2")) == [
        "fixed",
        "new",
    ]
    rejected = audit(APP, finds=SINK, verdict="rejected", model="m")
    assert states(rejected, audit(APP)) == states(audit(APP), rejected) == []
    assert states(rejected, FIRST) == ["new"]


def test_a_weaker_result_is_still_present_as_the_later_run_has_it():
    (result,) = compare(confirmed(FIRST), audit(APP, finds=SINK))
    assert (result.state, result.basis, result.severity) == ("still_present", "not_confirmed_again", None)


def test_what_the_earlier_run_left_unsettled_is_neither_new_nor_lost():
    scoped = audit(APP, FIRST, scope=("tools",))
    assert states(scoped, audit(APP, finds=SINK)) == ["still_present"]
    assert states(scoped, audit(GUARDED)) == ["not_looked_at_again"]
    assert states(scoped, audit(GUARDED, FIRST, scoped)) == ["fixed"]


def test_a_later_runs_fix_counts_only_if_the_source_differs_between_the_two():
    fixed = audit(GUARDED, FIRST)
    assert states(audit(GUARDED, finds=SINK, model="m"), fixed) == ["not_looked_at_again"]


def test_a_fix_that_format_1_took_from_silence_alone_is_not_repeated():
    before, after = (with_metadata(run, rules="") for run in (FIRST, audit(COMMENTED, FIRST)))
    assert after.metadata.earlier[0].fate == "fixed"
    assert [(each.state, each.basis) for each in compare(before, after)] == [("not_looked_at_again", "other_rules")]


def test_a_file_that_is_gone_is_no_fix_while_it_may_be_where_nobody_looked():
    later = audit(DELETED)
    skipped = FileCoverage(path="store.py", state="skipped", reason="too large")
    assert states(FIRST, replace(later, files=(*later.files, skipped))) == ["not_looked_at_again"]
    arrived = audit(DELETED | {"notes.py": "def other():\n    pass\n"})
    assert states(FIRST, arrived) == ["fixed"]
    blocked = tuple(replace(unit, status="blocked") for unit in arrived.ledger)
    assert states(FIRST, replace(arrived, ledger=blocked)) == ["not_looked_at_again"]
    assert states(FIRST, audit(DELETED, model="m")) == ["not_looked_at_again"]


def test_with_no_hashes_results_are_matched_by_their_sink_and_nothing_is_fixed():
    theirs = foreign(replace(FIRST, findings=(replace(FIRST.findings[0], fingerprint="theirs"),)))
    assert states(theirs, FIRST) == ["still_present"]
    assert states(theirs, audit(GUARDED)) == states(FIRST, foreign(audit(GUARDED))) == ["not_looked_at_again"]
    assert states(theirs, audit(APP, finds=SINK, verdict="rejected", model="m")) == ["disproved"]


def test_a_decision_that_holds_is_shown():
    triage = Triage(state="accepted", reason="r", author="a", decided_at="2026-01-05")
    decided = with_detail(FIRST, FIRST.findings[0].fingerprint, triage=triage)
    assert [compare(*runs)[0].suppressed for runs in ((FIRST, decided), (decided, FIRST))] == [True, False]
