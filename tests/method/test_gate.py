"""The gate's rule, on every mix of examined and unexamined code, results and faults."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.runs import make_run, with_metadata
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.formats.doubts import INPUT_NOT_FOLLOWED, NO_INPUT_UNDERSTOOD
from vulnhunt.formats.records import LEVELS
from vulnhunt.formats.run import Alert, Triage, Unexamined, Urgency
from vulnhunt.method.gate import judge
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state import endings, ledger
from vulnhunt.method.state.rows import Progress, Spec
from vulnhunt.method.target.classes import INJECTION
from vulnhunt.method.target.lookup import Target
from vulnhunt.source.purposes import classify

LIBRARY = load_library(())
EMPTY = make_run(units=0, confirmed=0, leads=0, rejected=0)
RESULTS = make_run(units=0, confirmed=5, leads=2, rejected=1)
THRESHOLDS = st.sampled_from([*LEVELS, "lead"])
APPLICATION = ("api/views.py", "api/ping.php", "web/page.html", "cmd/main.go")
OTHERS = ("deploy.sh", "tests/test_a.php", "compose.yml", "README.md")
EXAMINED = {
    "covered": lambda work: ledger.answer(work, "covered", (), (), ()),
    "unchanged": lambda work: ledger.defer(work, "unchanged"),
    "no input": lambda work: ledger.answer(work, "blocked", (), (), [f"{NO_INPUT_UNDERSTOOD}a.py:1 has none."]),
}
LOST = {
    "crashed": lambda work: ledger.answer(work, "blocked", (), (), ["Its worker was killed."]),
    "crashed beside a lead": lambda work: ledger.answer(work, "candidate", (), ["vh-1"], ["Its worker was killed."]),
    "not followed": lambda work: ledger.answer(work, "blocked", (), (), [f"{INPUT_NOT_FOLLOWED}a.py:1 calls on."]),
    "agents failed": lambda work: ledger.defer(work, "agent_failures"),
    "no money": lambda work: ledger.defer(work, "cost_ceiling_reached"),
    "never assigned": lambda work: work,
}


def ledger_of(paths, spec):
    source = MemorySource(dict.fromkeys(paths, "anything\n"))
    kinds = {path: dict(zip(("language", "purpose"), classify(path, ""), strict=True)) for path in paths}
    manifest = replace(
        source.manifest, files=tuple(replace(each, **kinds[each.path]) for each in source.manifest.files)
    )
    return Planner(spec, Target(manifest, source.survey), LIBRARY).first_ledger()


@settings(max_examples=150)
@given(st.data(), st.sets(st.sampled_from(APPLICATION + OTHERS)), st.sets(st.sampled_from(APPLICATION)), THRESHOLDS)
def test_it_passes_exactly_when_no_application_code_in_scope_was_lost(data, paths, excluded, threshold):
    spec = Spec(target="t", repo="t", exclude=tuple(excluded))
    works, lost = ledger_of({*paths, "app.py"}, spec), set()
    planned = [index for index, work in enumerate(works) if work.unit.status == "planned"]
    fates = data.draw(
        st.dictionaries(st.sampled_from(planned), st.sampled_from([*EXAMINED, *LOST, "no rules"]), max_size=3)
    )
    for index in planned:
        fate, unit = fates.get(index, "covered"), works[index].unit
        works[index] = (EXAMINED | LOST).get(fate, lambda work: ledger.defer(work, "no_rules"))(works[index])
        if fate in LOST or (fate == "no rules" and unit.canonical_refs.attack_class == INJECTION):
            lost |= set(unit.starting_paths) - set(OTHERS)
    unexamined = endings.unexamined(spec, progress := Progress(final_critic_agreed=True), works)
    assert {path for each in unexamined for path in each.paths} == lost and not lost & excluded
    for confirmed_only in (False, True):
        run = with_metadata(EMPTY, unexamined=unexamined, confirmed_only=confirmed_only)
        assert judge(run, threshold).outcome == ("undecided" if lost else "passed")
    assert not (lost and endings.coverage_clean(spec, progress, works))


URGENCIES = st.none() | st.builds(
    Urgency, reason=st.just(""), route=st.just(""), guards=st.just(()), advice=st.just("")
)
DECISION = Triage(state="false-positive", reason="r", author="a", decided_at="2026-01-01")
STATES = st.sampled_from(
    [{}, {"predates_change": True}, {"triage": DECISION}, {"triage": replace(DECISION, reopened="It changed.")}]
)
FAULTS = {
    "run_status": "incomplete",
    "sandbox_faults": 1,
    "no_sandbox": "Docker is gone.",
    "unexamined": (Unexamined(("a.go",), "No rules."),),
    "alerts": (Alert(tool="t", rule="r", file="a.py", line=1, message="m"),),
}


@settings(max_examples=400)
@given(
    st.dictionaries(st.integers(0, 7), st.tuples(STATES, URGENCIES), max_size=3),
    st.sets(st.sampled_from(sorted(FAULTS)), max_size=1),
    THRESHOLDS,
    st.booleans(),
)
@pytest.mark.slow
def test_it_passes_exactly_when_nothing_meets_the_threshold_or_might(picked, faults, threshold, confirmed_only):
    records = tuple(RESULTS.findings[index] for index in picked)
    details = tuple(replace(RESULTS.details[at], **state, urgency=urgency) for at, (state, urgency) in picked.items())
    run = replace(EMPTY, findings=records, details=details)
    run = with_metadata(run, **{name: FAULTS[name] for name in faults}, confirmed_only=confirmed_only)

    def stops(record, detail):
        if record.verdict == "rejected" or detail.predates_change or detail.triage == DECISION:
            return False
        if threshold == "lead":
            return True
        severe, known = LEVELS[LEVELS.index(threshold) :], detail.urgency
        if record.verdict == "confirmed":
            return record.level in severe
        return not confirmed_only and (known is None or (known.traced and not known.tried and known.worst in severe))

    harmless = {"sandbox_faults", "no_sandbox"} if threshold == "lead" else {"alerts"}
    assert (judge(run, threshold).outcome == "passed") == (faults <= harmless and not any(map(stops, records, details)))


def test_new_results_come_first_and_then_the_most_severe():
    details = [replace(each, prior_status="prior_confirmed_same_source") for each in RESULTS.details]
    new = next(index for index, each in enumerate(RESULTS.findings) if each.level == "low")
    details[new] = replace(details[new], prior_status="new")
    met = judge(replace(RESULTS, details=tuple(details)), "low").met
    assert [each.severity for each in met] == ["low", "critical", "high", "medium"]
