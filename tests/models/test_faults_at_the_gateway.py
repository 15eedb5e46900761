"""What users of similar tools report about models and money, as the gateway must answer it in each protocol."""

import time

import anyio
import pytest

from bench.model_server import Answer, Call, Error, error_of
from tests.models.gateways import PRICE, PROMPT, in_order, served
from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Failure, Reply
from vulnhunt.models.pricing import cost_microusd, estimate_tokens, worst_case_microusd

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_retries")]
SUBMIT = [Call("submit", {"answers": []})]


async def many(client, number):
    async def ask(group):
        outcomes.append(await client.complete(group=group))

    outcomes = []
    async with anyio.create_task_group() as tasks:
        for index in range(number):
            tasks.start_soon(ask, f"audit-{index}")
    return outcomes


async def until(condition):
    with anyio.fail_after(20):
        while not condition():
            await anyio.sleep(0.005)


@pytest.mark.parametrize(("kind", "advice"), [("retired", "the model's name"), ("bad_key", "No key was sent")])
async def test_a_retired_model_or_a_bad_key_fails_preflight_at_no_cost(protocol, kind, advice):
    async with served(protocol, in_order(error_of(kind, protocol))) as (client, server):
        failure = await client.preflight()
    assert (failure.kind, failure.usage, server.served) == ("unavailable", Usage(), 1)
    assert advice in failure.detail


async def test_a_refusal_after_a_whole_call_is_still_a_refusal(protocol):
    async with served(protocol, in_order(Answer("Well", SUBMIT, ending="refusal"))) as (client, server):
        failure = await client.complete()
    assert (failure.kind, failure.usage.requests, server.served) == ("refused", 1, 1)
    assert "This request is declined." in failure.detail


@pytest.mark.parametrize("said", ["", "Well"])
async def test_a_policy_error_in_the_stream_is_a_refusal(protocol, said):
    error = Error(400, "Flagged.", "invalid_request_error", "cyber_policy")
    async with served(protocol, in_order(Answer(said, error=error))) as (client, server):
        failure = await client.complete()
    assert (failure.kind, failure.usage.requests, server.served) == ("refused", bool(said), 1)


@pytest.mark.parametrize("in_stream", [False, True])
async def test_without_credit_a_one_off_queue_fails_at_once(protocol, in_stream):
    error = error_of("no_credit", protocol)
    script = in_order(Answer(error=error) if in_stream else error)
    async with served(protocol, script, concurrency=2) as (client, server):
        outcomes = await many(client, 30)
    assert {(each.kind, each.usage) for each in outcomes} == {("unavailable", Usage())}
    assert "out of credit" in outcomes[-1].detail and server.served < 10


async def test_without_credit_a_daemon_pauses_says_so_and_resumes(protocol):
    async def top_up():
        await until(lambda: server.served >= 6)
        states.append(await client.state())
        server.script = in_order(Answer(calls=SUBMIT))

    states, script = [], in_order(error_of("no_credit", protocol))
    async with served(protocol, script, wait_for_credit=True, concurrency=3) as (client, server):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(top_up)
            outcomes = await many(client, 12)
        states.append(await client.state())
    assert [type(each) for each in outcomes] == [Reply] * 12
    assert states[0].paused and dict(states[0].errors).keys() == {"no_credit"} and states[0].waiting >= 11
    assert (states[1].paused, states[1].waiting) == ("", 0)


async def test_many_audits_meet_429_together_and_wait_together(protocol):
    async def script(request):
        if server.served > 12:
            return Answer(calls=SUBMIT)
        await until(lambda: server.served >= 10)
        bounced.append(time.monotonic())
        return error_of("rate_limit", protocol, retry_after_ms="150")

    bounced = []
    async with served(protocol, script, concurrency=10) as (client, server):
        outcomes = await many(client, 30)
    assert ([type(each) for each in outcomes], server.served) == ([Reply] * 30, 42)
    probes = [request.time for request in server.requests[10:13]]
    assert all(probe - bounce >= 0.15 for probe, bounce in zip(probes, (bounced[0], *bounced[10:]), strict=True))


@pytest.mark.parametrize(("fault", "said"), [("stall", "idle_timeout_s"), ("cut", "broke"), ("unfinished", "last")])
async def test_a_stream_without_its_end_is_no_answer_and_is_charged(protocol, fault, said):
    settings = {"price": PRICE, "idle_timeout_s": 0.3 if fault == "stall" else 60}
    async with served(protocol, in_order(Answer(calls=SUBMIT, fault=fault)), **settings) as (client, server):
        failure = await client.complete()
        await until(lambda: server.served == 1 and server.in_flight == 0)
    assert (failure.kind, failure.usage.estimated) == ("interrupted", True) and said in failure.detail
    assert 16_000 * 15 < failure.usage.cost_microusd <= worst_case_microusd(client.model, PROMPT)


async def test_an_error_in_the_stream_is_retried_only_before_the_model_began(protocol):
    overloaded = Error(529, "Overloaded", "overloaded_error")
    async with served(protocol, in_order(Answer(error=overloaded), Answer("Wel", error=overloaded))) as (
        client,
        server,
    ):
        failure = await client.complete()
    assert (failure.kind, failure.usage.requests, server.served) == ("interrupted", 1, 2)


async def test_reasoning_that_uses_up_the_limit_is_truncation(protocol):
    script = in_order(Answer(reasoning="Let me think", ending="truncated", usage=(10, 500)))
    async with served(protocol, script, price=PRICE, output_tokens=500) as (client, _):
        failure = await client.complete()
    usage = Usage(requests=1, input_tokens=10, output_tokens=500, cost_microusd=7530)
    assert failure == Failure("truncated", "the reply reached the output limit of 500 tokens", usage)


async def test_no_sampling_parameter_is_sent_and_no_tool_is_forced(protocol):
    async with served(protocol, in_order(Answer())) as (client, server):
        await client.preflight()
        await client.complete()
    risky = {"temperature", "top_p", "top_k", "seed", "stop", "tool_choice", "thinking", "reasoning"}
    assert [risky & request.json.keys() for request in server.requests] == [set(), set()]


async def test_missing_usage_is_estimated_and_a_missing_price_is_marked(protocol):
    script = in_order(Answer("word " * 60, usage=False))
    async with served(protocol, script, price=PRICE) as (client, _):
        usage = (await client.complete()).usage
    assert (usage.estimated, usage.unpriced, usage.input_tokens) == (True, False, estimate_tokens(PROMPT))
    assert 100 <= usage.output_tokens < 200 and usage.cost_microusd == cost_microusd(PRICE, usage)
    async with served(protocol, in_order(Answer(usage=(9, 1)))) as (client, _):
        assert (await client.complete()).usage == Usage(requests=1, input_tokens=9, output_tokens=1, unpriced=True)


async def test_abandoned_requests_are_hung_up_and_waiting_ones_never_sent(protocol):
    async with served(protocol, in_order(Answer("Wel", fault="stall")), concurrency=3) as (client, server):
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(many, client, 9)
            await until(lambda: server.in_flight == 3)
            tasks.cancel_scope.cancel()
        await until(lambda: server.in_flight == 0)
        server.script = in_order(Answer("Again."))
        assert (await client.complete()).turn.text == "Again."
    assert server.served == 4
