"""What history does to a plan: which units rest, which go first, and which records a verifier gets."""

import pytest

from tests.support.histories import APP, BOUND, COMMENTED, DELETED, MOVED, SINK, Plan, audit, confirmed
from tests.support.runs import with_metadata
from vulnhunt.method.history import carry_over
from vulnhunt.method.target.survey import Diff, Range

CLEAN = with_metadata(audit(APP, model="m"), profile="standard")
BY_RULES, BY_MODEL = audit(APP, finds=SINK), audit(APP, finds=SINK, model="m")
MODEL = {"model": "m", "verifier_model": "m"}
WHOLE_FILE = Diff(base="main", changed=(Range("store.py", 1, 6),))


@pytest.mark.parametrize(
    ("earlier", "spec", "excuse"),
    [
        (CLEAN, MODEL, "unchanged"),
        (CLEAN, MODEL | {"profile": "deep"}, None),
        (CLEAN, MODEL | {"diff": WHOLE_FILE}, None),
        (CLEAN, {}, None),
        (with_metadata(CLEAN, profile="quick"), MODEL, None),
        (with_metadata(CLEAN, model="builtin"), MODEL, None),
    ],
    ids=["rests", "deep", "diff", "rules now", "quick before", "rules before"],
)
def test_an_unchanged_unit_rests_only_between_thorough_runs_of_a_model(earlier, spec, excuse):
    assert Plan(APP, earlier, **spec).work("store.py").excuse == excuse


def test_changed_source_goes_before_what_is_unchanged():
    plan = Plan(APP | {"tools/clock.py": "def later():\n    return 2\n"}, CLEAN)
    changed, same = plan.work("tools/clock.py"), plan.work("store.py")
    assert (changed.unit.prior_status, same.unit.prior_status) == (
        "prior_covered_changed_source",
        "prior_covered_same_source",
    )
    assert changed.rank < same.rank


@pytest.mark.parametrize(
    ("files", "source", "place"),
    [
        (APP, "same", ("store.py", 4)),
        (MOVED, "same", ("notes.py", 4)),
        (COMMENTED, "changed", ("store.py", 5)),
        (DELETED | {"notes.py": COMMENTED["store.py"]}, "changed", ("notes.py", 5)),
        (BOUND, "rewritten", ("store.py", 2)),
        (DELETED, "deleted", ("store.py", 1)),
    ],
)
def test_a_root_cause_is_recalled_where_it_is_today(files, source, place):
    plan = Plan(files, BY_MODEL, **MODEL)
    (recalled,) = plan.carrier.recalled
    assert (recalled.source, (recalled.earlier.file, recalled.earlier.line)) == (source, place)
    assert recalled.units == (() if source == "deleted" else (plan.work(place[0]).unit.coverage_id,))
    assert len(carry_over.to_revisit([recalled])) == (source in ("changed", "rewritten"))


@pytest.mark.parametrize(
    ("earlier", "files", "spec", "lines"),
    [
        (BY_MODEL, APP, MODEL, [4]),
        (BY_MODEL, COMMENTED, MODEL, [5]),
        (BY_MODEL, BOUND, MODEL, []),
        (BY_MODEL, COMMENTED, {}, []),
        (BY_MODEL, APP, MODEL | {"scope": ("tools",)}, []),
        (BY_MODEL, APP, MODEL | {"domain": "CLIENT-SIDE.md"}, []),
        (BY_RULES, APP, {}, []),
        (BY_RULES, APP, MODEL, []),
        (confirmed(BY_RULES), APP, {}, [4]),
        (confirmed(BY_RULES), COMMENTED, {}, []),
        (confirmed(BY_RULES), COMMENTED, MODEL, [5]),
    ],
)
def test_a_record_goes_to_a_verifier_who_can_judge_it_on_todays_lines(earlier, files, spec, lines):
    carried = Plan(files, earlier, **spec).carrier.candidates
    assert [each.located.claim.root_cause.line for each in carried] == lines
    assert all(each.fingerprint == earlier.findings[0].fingerprint and not each.finders for each in carried)


@pytest.mark.parametrize(
    ("earlier", "files", "skipped"),
    [
        (confirmed(BY_MODEL), APP, [("store.py", 4)]),
        (confirmed(BY_MODEL), COMMENTED, []),
        (BY_MODEL, APP, []),
        (audit(APP, finds=SINK, model="m", verdict="rejected"), MOVED, [("notes.py", 4)]),
        (audit(APP, finds=SINK, model="m", verdict="rejected"), COMMENTED, []),
    ],
)
def test_hunters_skip_only_what_was_settled_on_the_same_source(earlier, files, skipped):
    plan = Plan(files, earlier, **MODEL)
    assert [(each.file, each.line) for each in carry_over.to_skip(plan.history, plan.carrier.candidates)] == skipped


def test_what_is_unsettled_outlives_the_run_that_recorded_it():
    (recalled,) = Plan(APP, audit(APP, BY_RULES, scope=("tools",))).carrier.recalled
    assert (recalled.earlier.basis, recalled.earlier.in_scope) == ("run_not_at_hand", False)
