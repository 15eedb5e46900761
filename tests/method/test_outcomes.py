"""The one rule for what became of an earlier result, as a later run applies it and as `compare` does."""

from typing import get_args

import pytest
from msgspec.structs import replace

from tests.support.histories import APP, BOUND, COMMENTED, DELETED, GUARDED, RESTYLED, SINK, audit, bases, confirmed
from tests.support.runs import with_detail, with_metadata
from vulnhunt.formats.run import Basis, Earlier
from vulnhunt.method.history.compare import compare
from vulnhunt.method.history.outcomes import conclude, resting_on
from vulnhunt.method.state.rows import Audit, Progress, Recalled, Spec
from vulnhunt.method.target.survey import Diff, Range

BY_RULES = audit(APP, finds=SINK)
BY_MODEL = audit(APP, finds=SINK, model="m")
RELEASED = with_metadata(BY_RULES, format_version=1, rules="")
OPEN = "not_looked_at_again"
CLOCK = Diff(base="main", changed=(Range("tools/clock.py", 1, 2),))

# The earlier run, the later source, what is particular to the later run, and the answer.
CASES = {
    "a guard, same rules": (BY_RULES, GUARDED, {}, "fixed", "rules_no_longer_match"),
    "file deleted, same rules": (BY_RULES, DELETED, {}, "fixed", "file_gone"),
    "nothing changed, same rules": (BY_RULES, APP, {}, OPEN, "may_stand"),
    "a comment, other rules": (BY_RULES, COMMENTED, {"rules": "B"}, OPEN, "other_rules"),
    "restyled, other rules": (BY_RULES, RESTYLED, {"rules": "B"}, OPEN, "other_rules"),
    "file deleted, other rules": (BY_RULES, DELETED, {"rules": "B"}, OPEN, "other_rules"),
    "nothing changed, other rules": (BY_RULES, APP, {"rules": "B"}, OPEN, "other_rules"),
    "no digest before": (RELEASED, COMMENTED, {}, OPEN, "other_rules"),
    "no digest in either": (RELEASED, RESTYLED, {"rules": ""}, OPEN, "other_rules"),
    "upgraded after planning": (BY_RULES, COMMENTED, {"hunted_by": "B"}, OPEN, "other_rules"),
    "upgraded back after planning": (BY_RULES, COMMENTED, {"rules": "B", "hunted_by": "A"}, OPEN, "other_rules"),
    "rules after a model": (BY_MODEL, BOUND, {}, OPEN, "not_found_by_rules"),
    "out of scope": (BY_RULES, GUARDED, {"scope": ("tools",)}, OPEN, "out_of_scope"),
    "hunter blocked": (BY_RULES, GUARDED, {"blocked": True}, OPEN, "not_examined"),
    "file deleted, scoped": (BY_RULES, DELETED, {"scope": ("tools",)}, OPEN, "may_have_moved"),
    "file deleted, a diff": (BY_RULES, DELETED, {"diff": CLOCK}, OPEN, "may_have_moved"),
    "file deleted, cancelled": (BY_RULES, DELETED, {"verdict": None}, OPEN, "may_have_moved"),
    "a model is silent": (BY_RULES, GUARDED, {"model": "m"}, OPEN, "may_stand"),
    "no verdict": (BY_RULES, COMMENTED, {"finds": SINK, "verdict": None}, OPEN, "no_verdict"),
    "rejected as it was": (
        BY_MODEL,
        APP,
        {"model": "m", "finds": SINK, "verdict": "rejected"},
        "disproved",
        "rejected",
    ),
    "rejected once guarded": (
        RELEASED,
        GUARDED,
        {"model": "m", "finds": SINK, "verdict": "rejected"},
        "fixed",
        "rejected_after_change",
    ),
}


@pytest.mark.parametrize(("before", "files", "options", "fate", "basis"), CASES.values(), ids=CASES)
def test_a_later_run_and_compare_agree_whether_or_not_the_run_was_told(before, files, options, fate, basis):
    told, untold = audit(files, before, **options), audit(files, **options)
    (earlier,) = told.metadata.earlier
    assert (earlier.fate, earlier.basis) == (fate, basis)
    assert earlier.closed_in == (told.metadata.run_id if fate != OPEN else "")
    for later in told, untold:
        assert [(each.state, each.basis) for each in compare(before, later)] == [(fate, basis)]


@pytest.mark.parametrize(
    ("before", "options"), [(BY_RULES, {}), (RELEASED, {"model": "m"}), (BY_MODEL, {"model": "m"})]
)
def test_a_statement_that_is_gone_is_fixed_for_a_hunter_that_could_have_found_it(before, options):
    later = audit(BOUND, before, **options)
    assert bases(later) == ["statement_gone"]
    assert [each.state for each in compare(before, later)] == ["fixed"]


def test_what_is_reported_again_has_no_fate_unless_it_is_weaker():
    assert bases(audit(COMMENTED, BY_RULES, finds=SINK)) == []
    (weaker,) = audit(COMMENTED, confirmed(BY_RULES), finds=SINK).metadata.earlier
    assert (weaker.fate, weaker.basis, weaker.severity) == ("only_a_lead", "not_confirmed_again", "high")


def test_new_rules_answer_for_a_defect_once_they_have_found_it_too():
    open_ = audit(GUARDED, RELEASED, rules="B")
    assert RELEASED.metadata.run_id in open_.metadata.earlier[0].reason
    again = audit(APP, RELEASED, open_, rules="B", finds=SINK)
    fixed = audit(GUARDED, RELEASED, open_, again, rules="B")
    assert bases(fixed) == ["rules_no_longer_match"]
    assert [each.state for each in compare(RELEASED, fixed)] == ["fixed"]


def test_only_the_rules_that_found_it_last_answer_for_it():
    better = audit(GUARDED, BY_RULES, rules="B", finds=SINK)
    assert bases(audit(COMMENTED, BY_RULES, better, rules="A")) == ["other_rules"]


@pytest.mark.parametrize("models", [{"model": "m"}, {"verifier_model": "m"}])
@pytest.mark.parametrize(("files", "basis"), [(GUARDED, "rejected_after_change"), (APP, "rejected")])
def test_what_other_rules_dropped_goes_to_a_models_verifier(models, files, basis):
    dropped = audit(files, BY_RULES, rules="B")
    assert bases(audit(files, BY_RULES, dropped, rules="B", verdict="rejected", **models)) == [basis]


def test_an_upgrade_does_not_reopen_what_was_shown_to_be_fixed():
    fixed = audit(GUARDED, BY_RULES)
    for files in GUARDED, GUARDED | {"store.py": GUARDED["store.py"] + "# More.\n"}:
        assert audit(files, BY_RULES, fixed, rules="B").metadata.earlier == fixed.metadata.earlier


@pytest.mark.parametrize(("seen", "basis"), [(APP, "rules_no_longer_match"), (GUARDED, "not_found_by_rules")])
def test_rules_do_not_answer_for_edited_source_in_which_only_a_model_found_it(seen, basis):
    model = audit(seen, BY_RULES, model="m", finds=SINK)
    assert bases(audit(COMMENTED, BY_RULES, model)) == [basis]


def test_rules_do_not_answer_for_what_a_models_verifier_noticed_in_their_run():
    before = with_detail(BY_RULES, BY_RULES.findings[0].fingerprint, finders=("verifier-1",))
    assert bases(audit(COMMENTED, before)) == ["not_found_by_rules"]


def test_a_run_that_lost_its_ledger_closes_nothing():
    earlier = Earlier(fingerprint="f", title="t", file="a.py", line=1, severity=None, recorded_in="r", in_scope=True)
    recalled = Recalled(earlier=earlier, source="rewritten", units=("lost",))
    view = replace(Audit(Spec(target="t", repo="r")).view(), progress=Progress(recalled=(recalled,)))
    assert [each.basis for each in conclude(view, BY_MODEL.metadata)] == ["not_examined"]


def test_every_basis_has_its_own_words():
    earlier = audit(GUARDED, BY_RULES).metadata.earlier[0]
    assert len({resting_on(basis, earlier).reason for basis in get_args(Basis)}) == len(get_args(Basis))
