"""The conductor, with the real keeper and bank, and pools whose agents do what the test says."""

import anyio
import pytest
import trio.testing
from msgspec.structs import replace

from actors import Crashed, Supervisor
from sandbox.interface import SandboxError
from tests.simulation.agents import SimulatedAgents, check
from tests.simulation.fleet import library, story
from tests.support.stores import at_once, keeping
from vulnhunt.audit.asking import insist
from vulnhunt.audit.bank import Draw, Post
from vulnhunt.audit.conductor import Conductor, Wiring
from vulnhunt.audit.messages import Read
from vulnhunt.audit.postings import Accept
from vulnhunt.method.contract import submissions as said
from vulnhunt.method.state import events
from vulnhunt.models.interface import Failure
from vulnhunt.store.home import Home

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


def finds_nothing(job):
    if job.role == "recon":
        return said.Recon(summary="Small.")
    if job.role == "critic":
        return events.Criticised(critique=said.Critique(assessment="Enough."))
    answer = said.Answer(units=job.subject, status="covered", checks=(check(["app0.py"]),))
    return events.Hunted(hunt=said.Hunt(answers=(answer,)))


async def conducted(home, agent=finds_nothing, preflight=None, configured=lambda model: (), **spec):
    """The state once a conductor has returned, what each actor was asked, and how many conductors it took."""
    told, asked, conductors = story("a", [], **spec), [], 0

    def actor(name, answer):
        async def behaviour(inbox):
            async for letter in inbox:
                asked.append(letter.message)
                inbox.start(letter, answer, letter.message)

        return supervisor.spawn(name, behaviour, capacity=64)

    async def invoke(job):
        draw = Draw(run_id="a", role=job.role, subject=job.subject, promised=job.promised)
        ticket = await insist(at.bank, draw)
        served = tuple(each for unit in getattr(job.assignment, "units", ()) for each in unit.ranges)
        await insist(at.bank, Post("a", events.Settled(ticket=ticket, result=agent(job), served=served)))

    async def no_engine(_):
        raise SandboxError("no engine")

    async with keeping(home) as at, Supervisor() as supervisor:
        await insist(at.bank, Accept(told.admission))
        wiring = Wiring(
            keeper=at.keeper,
            bank=at.bank,
            hunters=actor("hunters", invoke),
            verifiers=actor("verifiers", invoke),
            broker=actor("broker", no_engine),
            gateway=actor("gateway", lambda _: at_once(lambda: preflight)),
            agents=SimulatedAgents(None, 0, 100),
            library=library(),
            models=configured(told.model),
            home=Home(home),
            open_source=lambda _: at_once(lambda: told.source),
            offload=at_once,
            now=lambda: "2026-01-01T00:00:00Z",
        )
        while True:
            conductors += 1
            try:
                await Conductor(wiring, told.admission).conduct()
                return await insist(at.keeper, Read("a")), asked, conductors
            except Crashed:
                await anyio.sleep(1)


def roles(view):
    return [each.role if each.state == "done" else each.state for each in view.tickets]


@pytest.mark.parametrize(("profile", "critics"), [("quick", 1), ("standard", 2)])
async def test_the_phases_come_in_order_and_a_missing_sandbox_is_said_first(home, profile, critics):
    view, asked, _ = await conducted(home, profile=profile)
    assert [type(each).__name__ for each in asked[:3]] == ["Preflight", "Prepare", "Invoke"]
    assert roles(view) == ["recon"] * 4 + ["hunter"] + ["critic"] * critics
    assert (view.progress.phase, view.progress.ending, view.progress.no_sandbox) == ("reporting", None, "no engine")


async def test_a_budget_under_the_gate_asks_nobody_anything(home):
    view, asked, _ = await conducted(home, budget=6)
    assert (view.progress.ending.reason, asked) == ("budget_cannot_fund_reconnaissance_and_reserves", [])


async def test_a_model_that_fails_preflight_starts_no_agent(home):
    view, _, _ = await conducted(home, preflight=Failure("unavailable", "retired"))
    assert (view.progress.ending.reason, view.tickets) == ("model_unavailable", ())


async def test_a_new_conductor_repeats_only_the_work_that_was_lost(home):
    crashes = ["hunter"]

    def agent(job):
        if job.role in crashes:
            raise RuntimeError(crashes.pop())
        return finds_nothing(job)

    view, _, conductors = await conducted(home, agent, profile="quick")
    assert (roles(view), conductors, view.progress.ending) == (["recon"] * 4 + ["lost", "hunter", "critic"], 2, None)


@pytest.mark.parametrize("role", ["hunter", "critic"])
async def test_work_that_three_agents_fail_is_given_up_and_the_run_is_incomplete(home, role):
    view, _, _ = await conducted(
        home, lambda job: events.Failed("failed", "no") if job.role == role else finds_nothing(job)
    )
    assert (roles(view).count("failed"), view.progress.ending.reason) == (3, "agent_failures")


async def test_a_resumed_run_has_the_limits_that_are_configured_today(home):
    _, asked, _ = await conducted(home, configured=lambda model: (replace(model, concurrency=99),))
    assert {asked[0].model.concurrency, asked[-1].context.verifier_model.concurrency} == {99}
