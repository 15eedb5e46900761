"""The keeper alone, on a real database and real folders."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from actors import Crashed, TimedOut
from tests.simulation.fleet import story
from tests.support.stores import keeping
from vulnhunt.audit import messages
from vulnhunt.audit.postings import Accept, Apply, SetAside
from vulnhunt.audit.quotas import QueueFull, Unaffordable
from vulnhunt.method.contract.submissions import Recon
from vulnhunt.method.state import events
from vulnhunt.method.state.budget import Stop
from vulnhunt.store.home import Home
from vulnhunt.store.interface import Full, KeyReused, StoreError, UnknownRun

pytestmark = pytest.mark.anyio


def admission(run_id, **spec):
    return story(run_id, [], **spec).admission


async def ask(at, message):
    return await at.keeper.ask(message, timeout_s=30)


async def with_an_agent(at, run_id):
    status = await ask(at, Accept(admission(run_id)))
    await ask(at, Apply(run_id, events.Started(toolchain=None)))
    await ask(at, Apply(run_id, events.Issued("recon", ("product",))))
    return Path(status.output_dir)


def settled(*names):
    kept = tuple(events.Artifact(events.artifact_path("recon-1", name), b"kept") for name in names)
    return events.Settled(ticket="recon-1", result=Recon(summary="Small."), artifacts=kept, transcript="Said.")


async def together(at, *requests):
    """In one commit. Each answer, or its error."""
    answers = [None] * len(requests)

    async def one(index):
        try:
            answers[index] = await ask(at, requests[index])
        except Exception as error:
            answers[index] = error

    async with anyio.create_task_group() as tasks:
        for index in range(len(requests)):
            tasks.start_soon(one, index)
    return answers


def states(at, *run_ids):
    return [ticket.state for run_id in run_ids for ticket in at.rows.load(run_id).rows.tickets]


async def test_what_is_answered_is_stored_and_what_is_refused_changes_nothing(home, either_store):
    async with keeping(home) as at:
        await with_an_agent(at, "a")
        before = at.rows.load("a")
        with pytest.raises(events.Illegal):
            await ask(at, Apply("a", events.WaveOpened()))
        with pytest.raises(Crashed):
            await ask(at, Apply("a", replace(settled(), ticket="nobody")))
        with pytest.raises(UnknownRun):
            await ask(at, messages.Read("b"))
        assert (at.rows.load("a"), at.keeper.restarts) == (before, 0)
        view = await ask(at, messages.Read("a"))
    async with keeping(home) as at:
        assert await ask(at, messages.Read("a")) == view
        assert [(each.run_id, each.agents_running) for each in await ask(at, messages.Unfinished())] == [("a", 1)]


async def test_a_kept_file_may_have_the_longest_name(home, either_store):
    async with keeping(home) as at:
        folder = await with_an_agent(at, "a")
        await ask(at, Apply("a", settled("n" * 255)))
    assert (folder / events.artifact_path("recon-1", "n" * 255)).read_bytes() == b"kept"


@pytest.mark.parametrize("names", [["n" * 256], ["file", "file/inside"], ["nul\0"]])
async def test_a_file_that_cannot_be_written_fails_only_its_run(home, either_store, names):
    async with keeping(home) as at:
        for run_id in "abc":
            await with_an_agent(at, run_id)
        answers = await together(at, Apply("a", settled()), Apply("b", settled(*names)), Apply("c", settled("x")))
        assert [isinstance(each, StoreError) for each in answers] == [False, True, False]
        assert states(at, *"abc") == ["done", "open", "done"]
        assert [each.state for each in (await ask(at, messages.Read("b"))).tickets] == ["open"]
        assert (at.keeper.restarts, at.statuses.full()) == (0, "")


async def test_a_row_that_cannot_be_written_fails_only_its_run(home):
    async with keeping(home) as at:
        for run_id in "abc":
            await with_an_agent(at, run_id)
        with closing(sqlite3.connect(Home(home).database)) as db:
            db.execute(
                "CREATE TRIGGER no BEFORE UPDATE ON runs WHEN old.run_id = 'b' BEGIN SELECT raise(ABORT, 'not b'); END"
            )
        _, error, _ = await together(at, *(Apply(run_id, settled()) for run_id in "abc"))
        assert type(error) is StoreError and "not b" in str(error)
        assert states(at, *"abc") == ["done", "open", "done"]


async def test_a_full_database_is_shown_until_the_write_succeeds(home):
    async with keeping(home) as at:
        await with_an_agent(at, "a")
        large = Apply("a", replace(settled(), result=Recon(summary="long " * 10_000)))
        at.rows._db.run("PRAGMA max_page_count = 1")
        with pytest.raises(Full) as raised:
            await ask(at, large)
        assert at.statuses.get("a").waiting == at.statuses.full() == str(raised.value)
        at.rows._db.run("PRAGMA max_page_count = 100000")
        await ask(at, large)
        assert (states(at, "a"), at.statuses.full()) == (["done"], "")


async def test_an_order_is_accepted_once_and_a_run_number_is_never_used_again(home, either_store):
    def again(run_id, **changes):
        return Accept(replace(admission(run_id), repo_folder="a", **changes))

    async with keeping(home) as at:
        first = await ask(at, again("a"))
        assert await ask(at, again("a")) == await ask(at, again("retry", idempotency_key="a")) == first
        with pytest.raises(KeyReused):
            await ask(at, again("other", idempotency_key="a", order_digest="another"))
        shutil.rmtree(first.output_dir)
        assert [Path(each.output_dir).name for each in (first, await ask(at, again("b")))] == ["run-1", "run-2"]


async def test_reserved_places_count_and_only_runs_that_were_not_accepted_lose_their_snapshots(home):
    sweep = messages.Sweep(snapshots_before="2000", transcripts_before="2000")
    async with keeping(home, queued_max=2) as at:
        await ask(at, messages.Reserve(("a", "b")))
        with pytest.raises(QueueFull):
            await ask(at, messages.Reserve(("c",)))
        for name in ("a", "b", "orphan"):
            Home(home).tree(name).mkdir(parents=True)
        await ask(at, sweep)
        assert sorted(each.name for each in Home(home).snapshots.iterdir()) == ["a", "b"]
        await ask(at, Accept(admission("a")))
        assert at.statuses.counts() == {"queued": 1, "preparing": 1}
        await ask(at, messages.Withdraw(("a", "b")))
        assert [each.name for each in Home(home).snapshots.iterdir()] == ["a"]
        await ask(at, messages.Reserve(("c",)))


async def test_runs_wait_in_order_for_room_under_the_daily_ceiling(home, either_store):
    async with keeping(home, daily_microusd=100) as at:
        with pytest.raises(Unaffordable):
            await ask(at, Accept(admission("x", max_cost_microusd=101)))
        caps = {"a": 60, "b": 60, "c": 10}
        accepted = [await ask(at, Accept(admission(name, max_cost_microusd=cap))) for name, cap in caps.items()]
        assert [each.held for each in accepted] == [False, True, True]
        with pytest.raises(events.Illegal):
            await ask(at, Apply("b", events.Started(toolchain=None)))
        assert await ask(at, SetAside()) == {"b", "c"}
        await ask(at, Apply("a", events.Ending("2026", Stop("cancelled", "No."))))
        await ask(at, Apply("a", events.Published()))
        assert await ask(at, SetAside()) == set()


async def test_a_follower_waits_for_news_and_a_run_with_no_snapshot_claims_nothing(home, either_store):
    async with keeping(home) as at:
        await with_an_agent(at, "a")
        last = (await ask(at, messages.Follow("a", 0)))[-1].seq
        with pytest.raises(TimedOut):
            await at.keeper.ask(messages.Follow("a", last), timeout_s=0.01)
        with pytest.raises(events.Illegal):
            await ask(at, messages.Publish("a"))
        await ask(at, Apply("a", events.Ending("2026", Stop("cancelled", "No."))))
        stop = await ask(at, messages.Publish("a"))
        news, _ = await together(at, messages.Follow("a", 10_000), Apply("a", events.Published(stop)))
        assert news[-1].phase == "ended" and await ask(at, messages.Follow("a", news[-1].seq)) == ()
        assert (at.statuses.get("a").incomplete_reason, at.statuses.endings) == (
            "internal_error",
            {"internal_error": 1},
        )
