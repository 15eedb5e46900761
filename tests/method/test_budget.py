import pytest
from hypothesis import given
from hypothesis import strategies as st

from vulnhunt.method.state import budget
from vulnhunt.method.state.budget import Account, Reserves


def standard(**fields):
    return Account(profile="standard", budget=40, recon_unstarted=0, **fields)


def test_forty_buys_two_critics_eleven_verifiers_and_twenty_three_hunters():
    assert budget.first_wave(40, "standard") == (Reserves(critics=2, validation=11), 23)


def test_known_candidates_are_reserved_before_the_share_is_taken():
    assert budget.reserve(standard(spent=20, waiting=4)) == Reserves(2, 8 + 3)


def test_hunters_give_way_when_candidates_need_more_than_the_reserve():
    affordable = [
        budget.hunters_affordable(standard(spent=12, reserves=Reserves(2, 11), waiting=n)) for n in (0, 4, 8, 20)
    ]
    assert affordable == [15, 15, 8, 0]


def test_a_record_check_that_was_set_aside_is_kept_from_others():
    account = standard(spent=39, set_aside=1)
    assert budget.refusal(account, "reviewer", promised=True) is None
    assert budget.refusal(account, "reviewer", promised=False) == "validation_budget_exhausted"
    assert budget.refusal(account, "verifier", promised=False) == "validation_budget_exhausted"


def test_a_repeated_critic_does_not_draw_on_validation():
    assert (
        budget.refusal(standard(spent=29, reserves=Reserves(0, 11)), "critic", promised=False)
        == "critic_budget_exhausted"
    )
    assert budget.refusal(standard(spent=28, reserves=Reserves(0, 11)), "critic", promised=False) is None


@pytest.mark.parametrize(("total", "allowed"), [(9, False), (10, True)])
def test_reconnaissance_is_repeated_only_if_the_rest_can_still_be_funded(total, allowed):
    account = Account(profile="standard", budget=total, spent=4, recon_unstarted=0)
    assert (budget.refusal(account, "recon", promised=False) is None) == allowed


def test_hunters_may_use_sixty_percent_of_what_reconnaissance_leaves():
    account = standard(max_cost_microusd=1100, cost_microusd=600, recon_microusd=100, hunters_microusd=500)
    assert [budget.may_hold(account, "hunter", worst) for worst in (100, 101)] == ["now", "never"]
    assert [budget.may_hold(account, "verifier", worst) for worst in (500, 501)] == ["now", "never"]


def test_the_ceiling_is_reached_only_when_nothing_is_in_flight():
    assert budget.may_hold(standard(max_cost_microusd=100, held_microusd=60), "critic", 50) == "later"


@given(st.integers(1, 300), st.sampled_from(["quick", "standard", "deep"]))
def test_the_proposed_budget_is_the_least_that_fits(hunters, profile):
    least = budget.least_budget(hunters, profile)
    assert budget.gate(least, profile) is None
    assert budget.first_wave(least - 1, profile)[1] < hunters <= budget.first_wave(least, profile)[1]
