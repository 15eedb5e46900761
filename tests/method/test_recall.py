"""What earlier runs knew, folded into one history and held against today's files."""

from unittest.mock import ANY

import pytest
from msgspec.structs import replace

from tests.support.histories import APP, COMMENTED, GUARDED, MOVED, SINK, Plan, audit, confirmed
from tests.support.runs import with_detail, with_metadata
from vulnhunt.method.state.rows import AtBase
from vulnhunt.method.target.survey import Diff, Range

LEAD = audit(APP, finds=SINK, model="m")
FINGERPRINT = LEAD.findings[0].fingerprint
REJECTED = audit(APP, finds=SINK, model="m", verdict="rejected")
CLOCK_EDITED = APP | {"tools/clock.py": "def later():\n    return 2\n"}


def cause(files, *earlier, **spec):
    return Plan(files, *earlier, **spec).history.by_fingerprint[FINGERPRINT]


@pytest.mark.parametrize(
    ("run", "files", "status"),
    [
        (confirmed(LEAD), CLOCK_EDITED, "prior_confirmed_same_source"),
        (confirmed(LEAD), MOVED, "prior_confirmed_same_source"),
        (confirmed(LEAD), COMMENTED, "prior_confirmed_changed_source"),
        (LEAD, COMMENTED, "prior_needs_validation"),
        (REJECTED, COMMENTED, "prior_rejected_claim_changed"),
    ],
)
def test_the_contents_of_its_own_files_decide_a_root_causes_status(run, files, status):
    assert cause(files, run).status == status


def test_a_file_that_the_verdict_rests_on_counts_as_its_source():
    assert not cause(CLOCK_EDITED, with_detail(LEAD, FINGERPRINT, reviewed=("tools/clock.py",))).same_source


def test_a_confirmation_stands_through_runs_that_make_a_lead_of_it_but_not_a_rejection():
    runs = [confirmed(LEAD)]
    for _ in range(2):
        runs.append(audit(APP, *runs, model="m"))
    assert (cause(APP, runs[-1]).severity, cause(APP, *runs, REJECTED).severity) == ("high", None)


def test_a_run_that_did_not_look_leaves_what_was_known():
    scoped = audit(APP, LEAD, model="m", scope=("tools",))
    plan = Plan(APP, LEAD, scoped)
    assert plan.history.by_fingerprint[FINGERPRINT].run_id == LEAD.metadata.run_id
    assert plan.history.seen(plan.work("store.py").unit).status == "prior_needs_validation"
    assert [each.fingerprint for each in Plan(APP, scoped).history.unsettled] == [FINGERPRINT]


def test_what_is_closed_remembers_who_closed_it_and_on_which_source():
    first = audit(APP, finds=SINK)
    fixed = audit(GUARDED, first)
    assert cause(GUARDED, first, fixed).closed.closed_in == fixed.metadata.run_id
    assert [cause(files, first, fixed).closed_on_same_source for files in (GUARDED, COMMENTED)] == [True, False]
    assert Plan(GUARDED, fixed).history.unsettled == ()


@pytest.mark.parametrize(("files", "stands"), [(CLOCK_EDITED, True), (COMMENTED, False), (MOVED, False)])
def test_a_rejection_answers_only_the_same_claim_on_the_same_source(files, stands):
    plan = Plan(files, REJECTED)
    assert bool(plan.located(SINK).disproved) == stands
    assert plan.located("    sql = 'SELECT'").disproved is None


def test_a_record_with_no_anchor_lends_its_fingerprint_to_a_claim_on_its_sink():
    theirs = replace(LEAD, findings=(replace(LEAD.findings[0], fingerprint="theirs"),), details=(), files=())
    plan = Plan(APP, with_metadata(theirs, model=""))
    assert (plan.located(SINK).fingerprint, plan.history.by_fingerprint["theirs"].same_source) == ("theirs", False)


def test_only_a_run_of_the_diffs_base_says_how_a_finding_stood_there():
    base = next(file.sha256 for file in LEAD.files if file.path == "store.py")
    diff = Diff(base="main", changed=(Range("store.py", 1, 1),), before=(("store.py", base),))
    of_branch = confirmed(audit(COMMENTED, LEAD, finds=SINK, model="m"))
    assert cause(COMMENTED, LEAD, of_branch, diff=diff).at_base == AtBase(None, "search", ANY)
    assert cause(COMMENTED, of_branch, diff=diff).at_base is None
    assert cause(COMMENTED, LEAD, REJECTED, diff=diff).at_base is None
