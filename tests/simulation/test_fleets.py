from unittest import mock

import pytest

from tests.simulation import workers
from tests.simulation.fleet import Simulation, analysts_story, story
from vulnhunt.method import gate, settlement
from vulnhunt.method.contract import proof
from vulnhunt.method.state import budget, endings
from vulnhunt.source import reader, readings, worker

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


def test_with_no_fault_a_harmless_target_passes_the_gate():
    runs = Simulation(0, [analysts_story("rules", "harmless"), story("model", ["false"])], calm=True).run()
    assert [gate.judge(run, "high").outcome for run in runs] == ["passed", "passed"]


async def without_failures(function, items, root, readers, timeout_s):
    answers = await worker.map_isolated(function, items, root, readers, timeout_s=timeout_s)
    return [[None] * len(readers) if isinstance(each, worker.WorkerFailed) else each for each in answers]


@pytest.mark.parametrize(
    ("kind", "owner", "name", "bug"),
    [
        ("in a handler", reader, "check_snapshot", lambda folder, manifest: None),
        ("in a handler", readings, "map_isolated", without_failures),
        ("across files", gate, "might_reach", lambda result, level: False),
        ("with no rules", endings, "unexamined", lambda *_: ()),
    ],
    ids=["damage is not seen", "a killed worker found nothing", "leads pass", "unexamined code passes"],
)
def test_a_planted_bug_that_opens_the_gate_is_caught(kind, owner, name, bug):
    def flip_a_bit_of_the_sink(folder, dice):  # chance takes a hundred seeds to hit it
        (folder / "tree/views.py").write_text(workers.TARGETS[kind]["views.py"].replace("system", "systel"))

    with (
        mock.patch.object(owner, name, bug),
        mock.patch.object(workers, "damage", flip_a_bit_of_the_sink),
        pytest.raises(AssertionError) as caught,
    ):
        for seed in range(SEEDS):
            each = analysts_story("run", kind)
            each.damaged = owner is reader
            Simulation(seed, [each], calm=each.damaged).run()
    assert "a planted defect passed" in str(caught.value.__cause__)
