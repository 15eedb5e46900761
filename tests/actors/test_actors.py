import anyio
import pytest

from actors import (
    Address,
    Crashed,
    GaveUp,
    Message,
    Policy,
    Pool,
    Refused,
    Request,
    Stopped,
    Supervisor,
    TimedOut,
    supervise,
)

pytestmark = pytest.mark.anyio

AT_ONCE = Policy(backoff_s=0)


class Add(Message, frozen=True):
    amount: int


class Total(Request[int], frozen=True):
    pass


class Boom(Request[None], frozen=True):
    pass


class Job(Request[str], frozen=True):
    group: str
    name: str = ""


async def counter(inbox):
    total = 0
    async for letter in inbox:
        match letter.message:
            case Add(amount):
                total += amount
            case Total():
                letter.answer(total)
            case Boom():
                raise RuntimeError("boom")


async def test_messages_are_handled_in_order():
    async with Supervisor() as supervisor:
        address = supervisor.spawn("counter", counter, capacity=2)
        for amount in range(10):
            await address.tell(Add(amount))
        assert await address.ask(Total(), timeout_s=5) == 45


async def test_a_full_mailbox_makes_senders_wait_and_a_cancelled_send_sends_nothing():
    address = Address("counter", capacity=1)
    await address.tell(Add(1))
    with anyio.move_on_after(0.02) as waited:
        await address.tell(Add(10))
    assert waited.cancelled_caught
    async with address.open() as inbox:
        assert [letter.message for letter in inbox.drain(9)] == [Add(1)]
    address.close()


async def test_a_crash_fails_the_held_ask_and_the_next_life_reads_what_waited():
    async with Supervisor() as supervisor:
        address = supervisor.spawn("counter", counter, capacity=8, policy=AT_ONCE)
        await address.tell(Add(5))
        with pytest.raises(Crashed):
            await address.ask(Boom(), timeout_s=5)
        await address.tell(Add(1))
        assert await address.ask(Total(), timeout_s=5) == 1
        assert address.restarts == 1


async def test_an_ask_times_out_and_names_the_actor():
    async with Supervisor() as supervisor:
        address = supervisor.spawn("sleeper", lambda inbox: anyio.sleep_forever(), capacity=1)
        with pytest.raises(TimedOut, match="sleeper did not answer Total"):
            await address.ask(Total(), timeout_s=0.01)


async def test_a_stopped_actor_fails_waiting_and_later_asks():
    address = Address("nobody", capacity=1)

    async def ask():
        with pytest.raises(Stopped):
            await address.ask(Total(), timeout_s=5)

    async with anyio.create_task_group() as askers:
        askers.start_soon(ask)
        askers.start_soon(ask)
        await anyio.wait_all_tasks_blocked()
        assert address.depth == 2
        address.close()
    await ask()


async def test_a_child_is_cancelled_when_its_asker_stops_waiting():
    stopped = anyio.Event()

    async def slow():
        try:
            await anyio.sleep_forever()
        finally:
            stopped.set()

    async def actor(inbox):
        async for letter in inbox:
            inbox.start(letter, slow)

    async with Supervisor() as supervisor:
        address = supervisor.spawn("slow", actor, capacity=1)
        async with anyio.create_task_group() as asker:
            asker.start_soon(lambda: address.ask(Total(), timeout_s=60))
            await anyio.wait_all_tasks_blocked()
            asker.cancel_scope.cancel()
        with anyio.fail_after(5):
            await stopped.wait()
        assert address.restarts == 0


async def test_a_refusal_reaches_the_asker_and_any_other_error_crashes_the_actor():
    async def work(message):
        raise Refused("no") if isinstance(message, Total) else ValueError("bug")

    async def actor(inbox):
        async for letter in inbox:
            inbox.start(letter, work, letter.message)

    async with Supervisor() as supervisor:
        address = supervisor.spawn("picky", actor, capacity=1, policy=AT_ONCE)
        with pytest.raises(Refused, match="no"):
            await address.ask(Total(), timeout_s=5)
        with pytest.raises(Crashed):
            await address.ask(Boom(), timeout_s=5)


@pytest.mark.parametrize(
    ("restart", "crashes", "lives"), [("temporary", 9, 1), ("transient", 0, 1), ("transient", 2, 3)]
)
async def test_restart_policies(restart, crashes, lives):
    lived = []

    async def life():
        lived.append(None)
        if len(lived) <= crashes:
            raise RuntimeError

    await supervise("child", life, Policy(restart=restart, backoff_s=0))
    assert len(lived) == lives


async def test_restarts_back_off_and_then_give_up(monkeypatch):
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)

    async def life():
        raise ValueError("again")

    monkeypatch.setattr(anyio, "sleep", sleep)
    with pytest.raises(GaveUp, match=r"child failed 5 times .*ValueError: again"):
        await supervise("child", life, Policy(restarts_max=4, window_s=1000, backoff_s=1, backoff_max_s=5))
    assert pauses == [1, 2, 4, 5]


async def test_crashes_outside_the_window_are_forgiven():
    lived = []

    async def life():
        lived.append(None)
        await anyio.sleep(0.01)
        if len(lived) < 5:
            raise RuntimeError

    await supervise("child", life, Policy(restart="transient", restarts_max=1, window_s=0.005, backoff_s=0))
    assert len(lived) == 5


async def test_an_actor_past_its_intensity_ends_the_supervisor():
    async def returns(inbox):
        pass

    with pytest.RaisesGroup(GaveUp):
        async with Supervisor() as supervisor:
            other = supervisor.spawn("counter", counter, capacity=1)
            supervisor.spawn("quitter", returns, capacity=1, policy=AT_ONCE)
            await anyio.sleep_forever()
    with pytest.raises(Stopped):
        await other.tell(Add(1))


async def test_actors_stop_last_first_even_when_cancelled():
    seen = []

    async def user(inbox):
        try:
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                seen.append(await first.ask(Total(), timeout_s=5))

    with anyio.CancelScope() as scope:
        async with Supervisor() as supervisor:
            first = supervisor.spawn("counter", counter, capacity=1)
            supervisor.spawn("user", user, capacity=1)
            await first.tell(Add(7))
            await anyio.wait_all_tasks_blocked()
            scope.cancel()
            await anyio.sleep_forever()
    assert seen == [7]


async def test_a_pool_keeps_its_size_and_groups_take_turns():
    started, go = [], anyio.Event()

    async def work(job):
        started.append(job.group + job.name)
        await go.wait()

    pool = Pool(work, size=1, waiting_max=10, group=lambda job: job.group)
    async with Supervisor() as supervisor, anyio.create_task_group() as askers:
        address = supervisor.spawn("pool", pool, capacity=1)
        for job in (Job("a", "1"), Job("a", "2"), Job("a", "3"), Job("a", "4"), Job("b", "1"), Job("b", "2")):
            askers.start_soon(lambda job=job: address.ask(job, timeout_s=5))
            await anyio.wait_all_tasks_blocked()
        assert (pool.running, pool.waiting) == (1, 5)
        go.set()
    assert started == ["a1", "a2", "b1", "a3", "b2", "a4"]


async def test_a_job_that_crashes_or_is_abandoned_costs_only_itself():
    async def work(job):
        if job.name == "hang":
            await anyio.sleep_forever()
        return str(1 // len(job.name))

    async with Supervisor() as supervisor:
        address = supervisor.spawn("pool", Pool(work, size=1, waiting_max=0, group=lambda job: job.group), capacity=1)
        with pytest.raises(Crashed, match="ZeroDivisionError"):
            await address.ask(Job("a"), timeout_s=5)
        with pytest.raises(TimedOut):
            await address.ask(Job("a", "hang"), timeout_s=0.02)
        assert await address.ask(Job("a", "x"), timeout_s=5) == "1"
        assert address.restarts == 0


async def test_a_pool_that_is_full_stops_reading():
    pool = Pool(lambda job: anyio.sleep_forever(), size=1, waiting_max=1, group=lambda job: job.group)
    async with Supervisor() as supervisor:
        address = supervisor.spawn("pool", pool, capacity=1)
        for _ in range(3):
            await address.tell(Job("a"))
        await anyio.wait_all_tasks_blocked()
        assert (pool.running, pool.waiting, address.depth) == (1, 1, 1)
