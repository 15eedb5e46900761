"""Candidates become one, and no attacker and no place is lost by it."""

import pytest
from msgspec.structs import replace

from tests.method.test_transitions import CHECKS, SOURCE, SUSPECT, Walk, hunted, located
from tests.support.histories import APP, BOUND, SINK, STORE, Plan, audit
from vulnhunt.method import gate
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.history.diffs import predates
from vulnhunt.method.history.known import Known
from vulnhunt.method.history.locating import locate
from vulnhunt.method.history.recall import History, recall
from vulnhunt.method.state import events
from vulnhunt.method.state.rows import AtBase, Recalled
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.survey import Diff, Range

REJECT = said.Reject(checks=CHECKS, reason="No.", ground="does_not_happen")
TWICE = APP | {"tags.py": STORE.replace("search", "tagged")}


def varied(line, **fields):
    return locate(replace(located(line).claim, **fields), SOURCE.text, SOURCE.target, History(), Masker())


def validating(*found, merge=()):
    walk = Walk(profile="quick")
    walk.hunt(*found)
    walk.criticise("critic", merge=tuple(said.Merge(tuple(each.fingerprint for each in found)) for _ in merge))
    walk.do(events.Advanced("validation"))
    return walk


def standing(walk):
    candidates = walk.audit.view().candidates
    return sorted(([cite.line for cite in each.located.claim.causes], each.stage) for each in candidates)


@pytest.mark.parametrize("order", [1, -1])
def test_the_least_privileged_attacker_goes_first_and_the_next_is_judged_if_that_one_is_rejected(order):
    walk = validating(*[varied(2, access="privileged"), varied(2, access="anonymous")][::order])
    assert walk.candidate.located.claim.access == "anonymous"
    assert (walk.judge(REJECT), walk.candidate.located.claim.access) == ("proposed", "privileged")
    assert walk.judge(REJECT) == "final"


@pytest.mark.parametrize("by", ["hunter", "critic"])
@pytest.mark.parametrize(
    ("verdict", "corrected", "left"),
    [
        (SUSPECT, None, [([2, 3], "final")]),
        (SUSPECT, located(2), [([2], "final"), ([3], "proposed")]),
        (REJECT, None, [([2], "final"), ([3], "proposed")]),
        (replace(REJECT, everywhere=True), None, [([2, 3], "final")]),
    ],
)
def test_a_place_that_a_verdict_leaves_out_is_a_candidate_again(by, verdict, corrected, left):
    if by == "hunter":
        walk = validating(varied(2, places=(located(3).claim.root_cause,)))
    else:
        walk = validating(varied(3, access="signed_in"), varied(2, access="anonymous"), merge=[1])
    assert standing(walk) == [([2, 3], "proposed")]
    walk.judge(verdict, corrected=corrected)
    assert standing(walk) == left
    on_units = {each for work in walk.audit.works.values() for each in work.unit.result_fingerprints}
    assert on_units == {each.fingerprint for each in walk.audit.view().candidates}


@pytest.mark.parametrize("other", [varied(3, cwe=78), replace(located(3), prior_status="prior_needs_validation")])
def test_another_kind_of_defect_or_an_earlier_record_is_not_merged(other):
    with pytest.raises(events.Illegal):
        validating(located(2), other, merge=[1])


def test_a_way_in_that_no_earlier_run_disproved_is_judged():
    earlier = audit(APP, finds=SINK, model="m", verdict="rejected")
    walk = validating(replace(located(2), disproved=(earlier.findings[0], earlier.details[0])), located(2))
    assert walk.candidate.stage == "proposed"


def test_a_verifier_gets_the_checks_of_its_own_claim_alone():
    walk, own = Walk(), replace(CHECKS[0], result="About line 2.")
    settled = hunted(walk.issue("hunter", "u1"), ("u1",), located(2), located(3))
    first, second = settled.result.hunt.candidates
    hunt = replace(settled.result.hunt, candidates=(replace(first, checks=(own,)), second))
    walk.do(replace(settled, result=replace(settled.result, hunt=hunt)))
    assert [[check.result for check in each.checks] for each in walk.audit.candidates.values()] == [[own.result], []]
    assert [check.result for check in walk.audit.works["u1"].unit.local_checks] == ["Seen.", own.result]


@pytest.mark.parametrize(
    ("files", "places"),
    [
        (TWICE, [("store.py", 4), ("tags.py", 4)]),
        (TWICE | {"tags.py": f"# Moved.\n{TWICE['tags.py']}"}, [("store.py", 4), ("tags.py", 5)]),
        (TWICE | BOUND, [("tags.py", 4)]),
        ({"tags.py": TWICE["tags.py"]}, [("tags.py", 4)]),
    ],
)
def test_a_record_is_not_fixed_while_one_of_its_places_stands(files, places):
    first = audit(TWICE, finds=SINK, model="m")
    (record,) = (later := audit(files, first, model="m")).findings
    assert (record.fingerprint, later.metadata.earlier) == (first.findings[0].fingerprint, ())
    assert [(each.file, each.line) for each in record.evidence] == places


def test_a_place_in_scope_keeps_an_earlier_record_at_the_gate():
    first = audit(TWICE, finds=SINK, model="m")
    assert len(gate.results(audit(TWICE, first, scope=("tags.py",), verdict=None))) == 1
    assert gate.results(audit(TWICE, first, scope=("tools",))) == []


def test_a_new_or_edited_place_counts_for_a_diff_and_ends_a_triage_decision():
    once, twice = (audit(files, finds=SINK, model="m") for files in (APP, TWICE))
    record, known = twice.findings[0], AtBase(None, "search", places=2)
    assert predates(record, known, Lines())
    assert not predates(record, known, Lines([Range("tags.py", 4, 4)]))
    assert not predates(record, replace(known, places=1), Lines())
    assert once.details[0].anchor.trace_code != twice.details[0].anchor.trace_code
    assert Plan(TWICE, twice).carrier.recalled[0].earlier.trace_code == twice.details[0].anchor.trace_code


def test_a_way_in_that_a_diff_edits_counts_even_if_the_record_shows_another():
    run = audit(APP, finds=SINK, model="m")
    (cause,) = recall([("base", run)], Plan(APP).source.manifest).causes
    recalled = Recalled(earlier=cause.earlier, at_base=AtBase(None, "search"))
    known = Known([recalled], {}, Diff(base="main", changed=(Range("app.py", 3, 3),)), audit(APP).metadata)
    judged = (known.detail(run.findings[0], run.details[0], [located(line)]) for line in (2, 3))
    assert [each.predates_change for each in judged] == [True, False]
