"""The bank, on a real keeper and a virtual clock."""

import anyio
import pytest
import trio.testing

from actors import Supervisor, TimedOut
from tests.simulation.fleet import story
from tests.support.stores import keeping
from vulnhunt.audit.asking import insist
from vulnhunt.audit.bank import Bank, Draw, Hold, Post, Unfunded, Unsure
from vulnhunt.audit.postings import Accept
from vulnhunt.formats.run import Usage
from vulnhunt.method.state import events
from vulnhunt.method.state.rows import TOPICS
from vulnhunt.store.interface import Full, StoreError

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


async def begun(at, **spec):
    await insist(at.bank, Accept(story("a", [], **spec).admission))
    await insist(at.bank, Post("a", events.Started(toolchain=None)))


def draw(topic, promised=True):
    return Draw(run_id="a", role="recon", subject=(topic,), promised=promised)


def hold(ticket, microusd):
    return Hold(run_id="a", ticket=ticket, role="recon", usage=Usage(), worst_microusd=microusd)


async def test_draws_at_the_same_moment_never_take_what_checking_needs(home):
    answers = []

    async def one(request):
        try:
            answers.append(await insist(at.bank, request))
        except Unfunded:
            answers.append(None)

    async with keeping(home) as at:
        await begun(at, budget=9, profile="quick")
        async with anyio.create_task_group() as tasks:
            for request in (*(draw(f"focus {number}", False) for number in range(10)), *map(draw, TOPICS)):
                tasks.start_soon(one, request)
        stored = [each.id for each in at.rows.load("a").rows.tickets]
    # Of 9, a critic, a hunter and a verifier are kept back.
    assert sorted(filter(None, answers)) == sorted(stored) and len(stored) == 6


async def test_a_hold_waits_for_requests_in_flight_and_is_refused_only_when_none_is_left(home):
    async with keeping(home) as at, anyio.create_task_group() as tasks:
        await begun(at, max_cost_microusd=1000)
        first, second = [await insist(at.bank, draw(topic)) for topic in TOPICS[:2]]
        await insist(at.bank, hold(first, 600))
        tasks.start_soon(insist, at.bank, hold(second, 600))
        await anyio.sleep(60)
        assert [each.held_microusd for each in at.rows.load("a").rows.tickets] == [600, 0]
        await insist(at.bank, Post("a", events.Metered(first, Usage(cost_microusd=300), 0)))
        await anyio.sleep(1)
        assert [each.held_microusd for each in at.rows.load("a").rows.tickets] == [0, 600]
        await insist(at.bank, Post("a", events.Metered(second, Usage(cost_microusd=300), 0)))
        with pytest.raises(Unfunded) as refused:
            await insist(at.bank, hold(first, 401))
        assert (refused.value.reason, at.rows.money("2026-01-01").spent) == ("cost_ceiling_reached", 600)


async def test_a_new_bank_reads_the_account_back(home):
    async with keeping(home) as at, Supervisor() as supervisor:
        await begun(at, max_cost_microusd=1000)
        first, second = [await insist(at.bank, draw(topic)) for topic in TOPICS[:2]]
        await insist(at.bank, hold(first, 600))
        with pytest.raises(TimedOut):
            await insist(supervisor.spawn("new", Bank(at.keeper), capacity=1), hold(second, 600))


async def test_a_keeper_that_does_not_answer_leaves_the_bank_unsure(home):
    async with keeping(home) as at:
        await begun(at)
        at.keeper.close()
        with pytest.raises(Unsure):
            await insist(at.bank, draw("product"))


@pytest.mark.parametrize("fault", [Full, StoreError])
async def test_a_full_disk_is_waited_out_and_other_faults_are_not(home, monkeypatch, fault):
    def commit(updates, day):
        if anyio.current_time() < mended:
            raise fault("no")
        real(updates, day)

    async with keeping(home) as at:
        await begun(at)
        real, mended = at.rows.commit, anyio.current_time() + 1000
        monkeypatch.setattr(at.rows, "commit", commit)
        if fault is Full:
            assert await insist(at.bank, draw("product")) == "recon-1"
        else:
            with pytest.raises(StoreError):
                await insist(at.bank, draw("product"), repeats=3)
        assert len(at.rows.load("a").rows.tickets) == (fault is Full)
