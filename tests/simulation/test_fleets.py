from unittest import mock

import pytest

from tests.simulation.fleet import Simulation
from vulnhunt.method import settlement
from vulnhunt.method.contract import proof
from vulnhunt.method.state import budget

pytestmark = pytest.mark.slow

SEEDS, PER_TEST = 200, 20


@pytest.mark.parametrize("first", range(0, SEEDS, PER_TEST))
def test_every_audit_of_every_fleet_keeps_the_rules(first):
    runs = [run for seed in range(first, first + PER_TEST) for run in Simulation(seed).run()]
    endings = {run.metadata.incomplete_reason for run in runs}
    assert None in endings and len(endings) > 3, "these seeds exercise too little"


def test_a_seed_reproduces_its_run_event_by_event():
    def trace(seed):
        simulation = Simulation(seed)
        simulation.run()
        return simulation.observer.trace.hexdigest()

    traces = [trace(seed) for seed in (3, 4, 5)]
    assert traces == [trace(seed) for seed in (3, 4, 5)]
    assert len(set(traces)) == 3


def hunters_ignore_the_reserve():
    return mock.patch.object(budget, "hunters_affordable", lambda account: account.balance)


def receipts_are_not_judged():
    return mock.patch.object(proof, "shortfalls", lambda *_: ())


def records_are_not_reviewed():
    real = settlement._next_stage

    def hasty(draft, candidate, ticket, judged):
        return settlement.replace(real(draft, candidate, ticket, judged), stage="final", set_aside=False)

    return mock.patch.object(settlement, "_next_stage", hasty)


def holds_are_always_granted():
    return mock.patch.object(budget, "may_hold", lambda *_: "now")


@pytest.mark.parametrize(
    "plant",
    [
        hunters_ignore_the_reserve,
        receipts_are_not_judged,
        records_are_not_reviewed,
        holds_are_always_granted,
    ],
)
def test_a_planted_bug_is_caught_and_its_seed_named(plant):
    with plant(), pytest.raises(AssertionError, match=r"seed \d+ failed: python -m tests.simulation.fleet \d+"):
        for seed in range(SEEDS):
            Simulation(seed).run()
