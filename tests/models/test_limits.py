"""Limits, retries and pauses, with the real gateway on a virtual clock."""

import itertools
import random

import anyio
import orjson
import pytest
import trio.testing
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.models.gateways import PROMPT, REPLY, Network, gateway, on_a_virtual_clock
from vulnhunt.models.interface import Model, Reply, UserTurn
from vulnhunt.models.transport import TransportError

MODEL = Model(protocol="compatible", model="m", url="http://127.0.0.1/v1")
NO_CREDIT = 429, {}, b'{"error":{"type":"insufficient_quota","message":"Pay."}}'


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": trio.testing.MockClock(autojump_threshold=0)}


async def together(client, groups, **options):
    async def ask(group):
        outcomes.append(await client.complete(replace(PROMPT, turns=(UserTurn(text=group),)), group, **options))

    outcomes = []
    async with anyio.create_task_group() as tasks:
        for group in groups:
            tasks.start_soon(ask, group)
            await anyio.sleep(1e-6)
    return outcomes


def kinds(outcomes):
    return {"reply" if isinstance(outcome, Reply) else outcome.kind for outcome in outcomes}


@pytest.mark.anyio
async def test_groups_take_turns_within_the_concurrency():
    network = Network()
    async with gateway(replace(MODEL, concurrency=1), transport=network) as client:
        await together(client, "aaaaabbc")
    order = "".join(orjson.loads(body)["messages"][-1]["content"] for body in network.bodies)
    assert (order, network.open_max) == ("aabcabaa", 1)


@pytest.mark.anyio
async def test_requests_per_minute_holds_across_groups_and_retries():
    network = Network(lambda now: (500, {}, b"") if len(network.times) % 5 == 0 else None)
    async with gateway(replace(MODEL, requests_per_minute=30), transport=network) as client:
        assert kinds(await together(client, "abcd" * 5)) == {"reply"}
    assert min(later - earlier for earlier, later in itertools.pairwise(network.times)) == pytest.approx(2)


@pytest.mark.anyio
async def test_after_a_429_one_request_probes_and_the_load_comes_back():
    network = Network(lambda now: (429, {"retry-after": "10"}, b"") if now < 35 else None)
    async with gateway(replace(MODEL, concurrency=50), transport=network) as client:
        assert kinds(await together(client, map(str, range(300)))) == {"reply"}
    assert [round(time) for time in network.times[50:57]] == [10, 20, 30, 40, 41, 41, 42]
    assert anyio.current_time() < 55


@pytest.mark.anyio
@pytest.mark.parametrize("error", [(429, {}, b""), (529, {}, b""), (429, {"retry-after": "900"}, b"")])
async def test_endless_push_back_ends_the_whole_queue_within_the_timeout(error):
    network = Network(lambda now: error)
    async with gateway(MODEL, transport=network) as client:
        assert kinds(await together(client, "ab" * 100)) == {"exhausted"}
    assert anyio.current_time() < MODEL.timeout_s + 31 and len(network.times) < 45


@pytest.mark.anyio
@pytest.mark.parametrize(("daemon", "kind"), [(True, "reply"), (False, "unavailable")])
async def test_only_a_daemon_waits_minutes_for_a_server_to_come_back(daemon, kind):
    network = Network(lambda now: TransportError("refused", sent=False) if 1 <= now < 200 else None)
    async with gateway(MODEL, wait_for_credit=daemon, transport=network) as client:
        await client.complete()
        assert kinds(await together(client, "ab" * 20)) == {kind}


@pytest.mark.anyio
async def test_a_daemon_waits_hours_for_credit_and_probes_sparingly():
    async def watch():
        await anyio.sleep(3600)
        states.append(await client.state())

    states, network = [], Network(lambda now: NO_CREDIT if now < 7200 else None)
    async with gateway(MODEL, wait_for_credit=True, transport=network) as client, anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        assert kinds(await together(client, "ab" * 20)) == {"reply"}
        states.append(await client.state())
    assert [(s.waiting + s.in_flight, s.paused) for s in states] == [(40, "out of credit: HTTP 429: Pay."), (0, "")]
    assert len(network.times) < 400 and anyio.current_time() < 7250


@pytest.mark.anyio
async def test_a_trickle_meets_the_whole_deadline_and_is_not_sent_again():
    async def trickle():
        while True:
            yield b": waiting\n\n"
            await anyio.sleep(5)

    network = Network(lambda now: (200, {}, trickle()))
    async with gateway(replace(MODEL, idle_timeout_s=6), transport=network) as client:
        failure = await client.complete()
    assert (failure.kind, len(network.times), round(anyio.current_time())) == ("interrupted", 1, 600)


@pytest.mark.anyio
async def test_a_body_left_open_after_the_reply_does_not_hold_it_up():
    async def lingering():
        yield REPLY
        await anyio.sleep_forever()

    async with gateway(MODEL, transport=Network(lambda now: (200, {}, lingering()))) as client:
        assert (await client.complete()).turn.text == "Hi."
    assert anyio.current_time() < 6


@pytest.mark.anyio
async def test_a_connection_that_went_stale_is_retried():
    network = Network(lambda now: TransportError("disconnected") if now == 0 else None)
    async with gateway(MODEL, transport=network) as client:
        assert kinds([await client.complete()]) == {"reply"}


@pytest.mark.anyio
async def test_a_hosted_model_without_a_key_is_never_contacted():
    network = Network()
    async with gateway(Model(protocol="anthropic", model="m"), transport=network) as client:
        assert "Set ANTHROPIC_API_KEY" in (await client.preflight()).detail
    assert network.times == []


@settings(max_examples=20)
@given(st.integers(0, 2**32), st.integers(1, 6), st.booleans(), st.random_module())
@pytest.mark.slow
def test_whatever_fails_or_is_abandoned_every_seat_comes_back(seed, concurrency, daemon, _):
    chance = random.Random(seed)
    errors = [NO_CREDIT, (429, {"retry-after": "3"}, b""), (500, {}, b""), (503, {}, b""), (200, {}, b"data: {")]
    network = Network(lambda now: chance.choice([None] * 5 + [*errors, TransportError("x")]) if now < 60 else None)

    async def ask(client):
        await anyio.sleep(chance.uniform(0, 10))
        with anyio.move_on_after(chance.choice([0.005, 0.5, 1.01, 4, 1e5])):
            await client.complete(group=chance.choice("abc"))

    async def main():
        model = replace(MODEL, concurrency=concurrency)
        async with gateway(model, wait_for_credit=daemon, transport=network) as client:
            async with anyio.create_task_group() as tasks:
                for _ in range(30):
                    tasks.start_soon(ask, client)
            await anyio.sleep(100)
            assert anyio.current_time() < 1000
            assert kinds(await together(client, "a" * 30)) == {"reply"}
            state = await client.state()
        assert (state.in_flight, state.waiting, state.paused, network.open) == (0, 0, "", 0)
        assert network.open_max == concurrency

    on_a_virtual_clock(main)
