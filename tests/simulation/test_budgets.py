"""Budgets, profiles and candidate counts, with honest agents and no faults, so that the outcome can be foretold."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.simulation.fleet import Simulation, story

PROFILES = ["quick", "standard", "deep"]


def audit(kinds, **spec):
    simulation = Simulation(0, [story("run", kinds, **spec)], calm=True)
    (run,) = simulation.run()
    return run, simulation


@settings(max_examples=80)
@given(
    budget=st.integers(0, 45),
    profile=st.sampled_from(PROFILES),
    kinds=st.lists(st.sampled_from(["real", "false", "doubtful"]), max_size=9),
    views=st.integers(1, 3),
)
@pytest.mark.slow
def test_no_budget_is_passed_and_no_candidate_is_half_checked(budget, profile, kinds, views):
    # The simulation itself checks the reserves, the independence of verifiers and the two endings.
    run, simulation = audit(kinds, budget=budget, profile=profile, views=views)
    metadata = run.metadata
    assert metadata.agents_spent <= budget
    assert (simulation.server.requests["run"] == 0) == (budget < (7 if profile == "quick" else 9))
    judged = {check.agent_id for unit in run.ledger for check in unit.local_checks if "hunter" not in check.agent_id}
    assert judged == {agent for detail in run.details for agent in detail.verifiers}
    if metadata.unvalidated:
        assert metadata.incomplete_reason == "validation_budget_exhausted"
        assert budget - metadata.agents_spent < (1 if profile == "quick" else 2)
        first_unchecked = min(each.fingerprint for each in metadata.unvalidated)
        assert all(record.fingerprint < first_unchecked for record in run.findings)
    if metadata.run_status == "complete":
        assert len(run.findings) == len(kinds)


@pytest.mark.parametrize(
    ("profile", "budget", "reason", "least"),
    [
        ("quick", 5, "budget_cannot_fund_reconnaissance_and_reserves", 7),
        ("quick", 6, "budget_cannot_reserve_critics_and_validation", 7),
        ("standard", 6, "budget_cannot_fund_reconnaissance_and_reserves", 9),
        ("standard", 7, "budget_cannot_reserve_critics_and_validation", 9),
        ("deep", 8, "budget_cannot_reserve_critics_and_validation", 9),
    ],
)
def test_a_refusal_at_the_gate_names_the_least_that_would_run(profile, budget, reason, least):
    run, _ = audit(["real"], budget=budget, profile=profile)
    assert run.metadata.incomplete_reason == reason
    assert f"is {least}." in run.metadata.incomplete_detail


@pytest.mark.parametrize(("profile", "budget"), [("quick", 7), ("standard", 9)])
def test_the_least_budget_hunts_once_and_validates_what_it_finds(profile, budget):
    run, _ = audit(["doubtful"], budget=budget, profile=profile)
    assert [record.verdict for record in run.findings] == ["needs_validation"]
    assert run.metadata.agents_spent == budget
    assert run.metadata.incomplete_reason == "budget_cannot_reserve_critics_and_validation"
    assert "--budget" in run.metadata.notices[0]


def test_only_a_final_critic_makes_coverage_clean():
    (standard, _), (quick, _) = audit([]), audit([], profile="quick")
    assert (standard.metadata.coverage_clean, standard.metadata.partial) == (True, False)
    assert (quick.metadata.run_status, quick.metadata.coverage_clean, quick.metadata.partial) == (
        "complete",
        False,
        True,
    )
    assert [(each.role, each.agents) for each in standard.metadata.spending if each.role == "critic"] == [("critic", 2)]
