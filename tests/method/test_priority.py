from itertools import product

import pytest
from msgspec.structs import replace

from tests.support.histories import APP, SINK, audit
from tests.support.runs import make_run
from vulnhunt.analyst import rulebook
from vulnhunt.formats.records import LEVELS, NeedsValidation
from vulnhunt.method.priority import urgency_of
from vulnhunt.method.state.rows import Derivation, Reach
from vulnhunt.method.target.weaknesses import worst_of

LEAD = next(record for record in make_run().findings if isinstance(record, NeedsValidation))
OPEN, GUARDED = Reach(route="GET /a"), Reach(route="GET /a", guards=("login_required",))
FLOW = Derivation(traced=True, held=False)
CHECK, HELD = replace(FLOW, traced=False), replace(FLOW, held=True)


@pytest.mark.parametrize(
    ("cwe", "reach", "derived", "priority"),
    [
        (78, OPEN, FLOW, "P1"),
        (78, GUARDED, FLOW, "P1"),
        (78, Reach(route="GET /a", guards=("admin_required",)), FLOW, "P2"),
        (78, OPEN, replace(FLOW, unsure=True), "P2"),
        (601, GUARDED, replace(FLOW, unsure=True), "P3"),
        (79, None, CHECK, "P3"),
        (78, OPEN, HELD, "P2"),
        (918, None, None, "P1"),
        (918, GUARDED, None, "P2"),
        (918, Reach(route="main", is_local=True), None, "P2"),
        (918, OPEN, HELD, "P3"),
        (601, OPEN, FLOW, "P2"),
        (601, GUARDED, FLOW, "P3"),
        (798, None, CHECK, "P2"),
        (1004, None, CHECK, "P3"),
    ],
)
def test_priority_follows_the_kind_the_guard_and_what_was_tried(cwe, reach, derived, priority):
    assert urgency_of(LEAD, cwe, reach, derived).priority == priority


def test_what_the_gate_reads_is_lowered_by_no_guard_and_by_no_model():
    for cwe, reach in product((89, 78, 22, 862, 918, 9999, None), (None, OPEN, GUARDED)):
        urgency = urgency_of(replace(LEAD, trace=LEAD.trace[-1:]), cwe, reach)
        assert (urgency.traced, urgency.tried, urgency.worst in ("high", "critical")) == (True, False, True)
        assert urgency.advice


def test_a_committed_key_is_traced_only_from_an_entry_point():
    assert not urgency_of(replace(LEAD, trace=LEAD.trace[-1:]), 798, OPEN).traced
    assert urgency_of(LEAD, 798, OPEN).traced


def test_no_rule_can_confirm_more_than_the_worst_of_its_kind():
    for name, weakness in rulebook.weaknesses().items():
        assert LEVELS.index(worst_of(weakness.cwe)) >= LEVELS.index(weakness.severity), name


@pytest.mark.parametrize("stored", [True, False])
def test_a_lead_that_is_not_looked_at_again_keeps_its_urgency(stored):
    first = audit(APP, finds=SINK, model="a-model")
    (detail,) = first.details
    assert (detail.urgency.priority, detail.urgency.traced) == ("P1", True)
    first = first if stored else replace(first, details=(replace(detail, urgency=None),))
    (earlier,) = audit(APP, first, scope=("tools",)).metadata.earlier
    assert earlier.urgency == detail.urgency
