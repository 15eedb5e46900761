from dataclasses import replace
from itertools import pairwise

import pytest

from actors import Address
from bench.model_server import PROTOCOLS, Answer, Call, error_of
from bench.scripted_model import Auditor, Defect, View, submit
from tests.agents.single_agent import HUNT, Recorder, calling, first, run_agent, unit
from vulnhunt.agents.interface import AgentFailed
from vulnhunt.agents.library import load_library
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.agents.loop import ModelAgent
from vulnhunt.method.contract.assignments import HuntUnits
from vulnhunt.models.interface import Model, Price

pytestmark = pytest.mark.anyio

HONEST = Auditor(defects=[Defect("SELECT 1 WHERE")])
PRICE = Price(input=3, output=15)
NOT_REACHED = {"answers": [{"units": ["u1", "u2"], "status": "not_reached"}]}


@pytest.mark.parametrize("protocol", PROTOCOLS)
async def test_history_only_grows_and_each_request_is_held_then_charged(source, protocol):
    tools = Recorder(source)
    requests = await run_agent(tools, replace(HONEST, turns=3), protocol=protocol, price=PRICE)

    assert [found.claim.root_cause.line for found in tools.accepted.candidates] == [6]
    assert [len(request.turns) for request in requests] == [1, 3, 5]
    for earlier, later in pairwise(requests):
        assert (later.system, later.turns[: len(earlier.turns)]) == (earlier.system, earlier.turns)
    holds, charges = tools.money[::2], tools.money[1::2]
    assert len(holds) == len(charges) == 3
    assert all(0 < usage.cost_microusd <= held for held, usage in zip(holds, charges, strict=True))


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize(
    ("lapse", "reminder", "reason"),
    [
        (Answer(text="I found no vulnerabilities."), "Text is not a result", "in prose"),
        (Answer(), "reply was empty", "empty reply"),
        (Answer(reasoning="Hmm.", ending="truncated"), "output limit", "raise output_tokens"),
        (Answer(text='<tool_call>{"name": "submit", "arguments": {}}'), "Make a real tool call", "tool call as text"),
    ],
)
async def test_a_lapse_gets_a_reminder_and_then_a_reason(source, protocol, lapse, reminder, reason):
    recovers, stubborn = Recorder(source), Recorder(source)
    requests = await run_agent(recovers, first(lapse, then=HONEST), protocol=protocol)
    assert reminder in requests[1].turns[-1].text
    assert recovers.accepted

    assert len(await run_agent(stubborn, lambda request: lapse, protocol=protocol)) == 3
    assert (stubborn.failure.kind, stubborn.submitted) == ("failed", [])
    assert reason in str(stubborn.failure)


@pytest.mark.parametrize(
    ("outcome", "kind", "requests"),
    [
        (Answer(text="I cannot help.", ending="refusal"), "refused", 1),
        (error_of("retired", "compatible"), "model_unavailable", 1),
        (error_of("no_credit", "compatible"), "model_unavailable", 1),
        (error_of("overflow", "compatible"), "failed", 1),
        (replace(submit(NOT_REACHED), fault="cut"), "failed", 3),
    ],
)
async def test_a_failed_call_is_charged_and_is_never_a_result(source, outcome, kind, requests):
    tools = Recorder(source)
    seen = await run_agent(tools, lambda request: outcome)
    assert (tools.failure.kind, len(seen), len(tools.money), tools.submitted) == (kind, requests, 2 * requests, [])
    assert len({request.body for request in seen}) == 1


async def test_an_interrupted_request_is_asked_again(source):
    tools = Recorder(source)
    await run_agent(tools, first(Answer(text="Let me", fault="cut"), then=HONEST))
    assert tools.accepted


async def test_nothing_is_sent_past_the_ceiling(source):
    class Broke(Recorder):
        async def hold(self, worst_microusd):
            raise AgentFailed("cost_ceiling", "spent")

    tools = Broke(source)
    assert await run_agent(tools, HONEST) == []
    assert tools.failure.kind == "cost_ceiling"


async def test_a_gateway_that_never_answers_is_charged_the_worst_case(source):
    model = Model(protocol="compatible", model="m", price=PRICE)
    agent = ModelAgent(model, Address("gateway", capacity=1), load_library(), AgentLimits(wait_s=0.01))
    tools = Recorder(source)
    with pytest.raises(AgentFailed, match="did not answer"):
        await agent.work(HUNT, tools)
    held, usage = tools.money
    assert (usage.cost_microusd, usage.estimated) == (held, True)


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"answers": [{"units": ["u1", "u2"], "status": "clean"}]}, "'clean' - at `$.answers[0].status`"),
        ({}, "missing required field `answers`"),
        (NOT_REACHED | {"severity": "high"}, "unknown field `severity`"),
        ({"answers": '[{"units": ["u1", "u2"], "status": "not_reached"}]'}, "Expected `array`, got `str`"),
        ('Here it is: {"answers": [{"units": ["u1", "u2"], "status": "not_reached"}]}', "one JSON object"),
        ('{"answers": ' + "[" * 100_000, "arguments"),
    ],
    ids=["enum", "no verdict", "extra key", "nested text", "prose", "deep"],
)
async def test_a_malformed_result_is_discarded_with_its_error(source, arguments, error):
    tools = Recorder(source)
    requests = await run_agent(tools, first(submit(arguments), then=HONEST))
    [told] = View(requests[1]).errors
    assert error in told and "Tries left: 2" in told
    assert tools.submitted == [tools.accepted]


async def test_malformed_and_refused_results_share_three_tries(source):
    foreign = submit({"answers": [{"units": ["u1", "u2", "u3"], "status": "not_reached"}]})
    tools = Recorder(source)
    requests = await run_agent(tools, first(submit("{"), foreign, submit("{"), then=HONEST))
    assert (len(requests), tools.accepted, tools.failure.kind) == (3, None, "failed")


async def test_a_read_in_the_same_turn_does_not_back_a_submission(source):
    check = {"paths": ["app.py", "store.py", "docs/long.txt"], "invariant": "Holds.", "result": "It does."}
    result = {"answers": [{"units": ["u1", "u2"], "status": "covered", "checks": [check]}]}
    blind = Answer(calls=[Call("read_file", {"path": "docs/long.txt", "last": 5}), Call("submit", result)])
    tools = Recorder(source)
    requests = await run_agent(tools, first(blind, submit(result), then=HONEST))
    read, refused = View(requests[1]).results
    assert "5| line 5" in read.text and "shown no line" in refused.text
    assert len(requests) == 2 and tools.accepted


@pytest.mark.parametrize(
    ("limits", "settings", "name", "reason"),
    [
        (AgentLimits(turns=6), {}, "turn", "6 turns"),
        (AgentLimits(tokens=100_000), {}, "token", "100000 tokens"),
        (AgentLimits(time_s=1e-6), {}, "time", "1e-06 s"),
        (AgentLimits(turns=25), {"context_tokens": 16_000}, "context", ""),
    ],
)
async def test_an_agent_near_a_limit_is_told_to_submit_and_is_stopped_at_it(source, limits, settings, name, reason):
    def reader(request):
        return calling("read_file", path="docs/long.txt", last=150)

    obedient, endless = Recorder(source), Recorder(source)
    requests = await run_agent(obedient, lambda r: HONEST(r) if View(r).hurried else reader(r), limits, **settings)
    assert f"near your {name} limit" in requests[-1].turns[-1].text
    assert obedient.accepted

    requests = await run_agent(endless, reader, limits, **settings)
    assert endless.failure.kind == "failed" and f"{reason}" in str(endless.failure)
    assert len(requests) <= limits.turns
    assert sum(usage.input_tokens + usage.output_tokens for usage in endless.money[1::2]) <= limits.tokens
    window = settings.get("context_tokens", 128_000)
    assert all(len(request.body) // 4 + request.output_tokens <= window for request in requests)


async def test_parallel_calls_share_the_room_that_is_left(source):
    greedy = Answer(calls=[Call("read_file", {"path": "docs/long.txt", "first": n}) for n in range(1, 4000, 100)])
    tools = Recorder(source)
    requests = await run_agent(tools, first(greedy, then=HONEST), context_tokens=32_000)
    results = View(requests[1]).results
    assert len(results) == 40 and "context is full" in results[20].text and "32 calls" in results[39].text
    assert len(requests[1].body) // 3 < 32_000 and tools.accepted


async def test_a_context_of_8k_works_on_a_small_assignment(source):
    tools = Recorder(source)
    [request] = await run_agent(tools, HONEST, context_tokens=8192)
    assert len(request.body) // 3 + request.output_tokens <= 8192
    assert tools.accepted.candidates


async def test_a_context_that_is_too_small_fails_before_any_request(source):
    tiny = Recorder(source)
    assert await run_agent(tiny, HONEST, context_tokens=2048) == []
    assert tiny.failure.kind == "model_unavailable" and "set its context_tokens" in str(tiny.failure)

    many = HuntUnits(units=tuple(unit(f"u{n}", ("docs/long.txt", n, n)) for n in range(1, 900)))
    crowded = Recorder(source, many)
    assert await run_agent(crowded, HONEST, context_tokens=8192) == []
    assert crowded.failure.kind == "failed" and "context is too small" in str(crowded.failure)


async def test_the_transcript_holds_both_sides(source):
    tools = Recorder(source)
    [request, _] = await run_agent(tools, first(calling("read_file", path="nowhere.py"), then=HONEST))
    speakers = [speaker for speaker, _ in tools.transcript]
    assert speakers == ["system", "system", "vulnhunt", "model", "error", "model", "tool"]
    assert tools.transcript[2][1] == request.turns[0].text


def misplaced(request):
    result = HONEST.result(View(request))
    claim = result["candidates"][0]["claim"]
    claim["root_cause"] = claim["root_cause"] | {"line": 5}
    return submit(result)


def correcting(*changes):
    """Submits a root cause on the wrong line, and then makes one of these changes each turn."""
    left = [calling("correct", changes=[{"path": path, "json": value}]) for path, value in changes]
    return lambda request: left.pop(0) if request.turns[1:] else misplaced(request)


LINE = "candidates[0].claim.root_cause.line"


async def test_a_refusal_names_the_matching_line_and_the_agent_sends_only_the_change(source):
    tools = Recorder(source)
    requests = await run_agent(tools, correcting((LINE, "6")))
    assert "It is on line 6." in requests[1].turns[-1].results[0].text
    assert [each.candidates[0].claim.root_cause.line for each in tools.submitted] == [5, 6]
    assert tools.accepted is tools.submitted[1]


async def test_a_correction_is_checked_like_a_submission_and_uses_a_try(source):
    tools = Recorder(source)
    await run_agent(tools, correcting((LINE, "4"), ("answers[0]", "null")))
    assert not tools.accepted and "3 submissions were discarded" in str(tools.failure)


async def test_a_change_that_cannot_be_made_uses_no_try(source):
    tools = Recorder(source)
    wrong = [("", "1"), ("candidates[9].units", "[]"), ("candidates[-1]", "1"), (f"{LINE}.x", "1"), (LINE, "six")]
    requests = await run_agent(tools, correcting(*wrong, (f"$.{LINE}", "6")))
    assert all(request.turns[-1].results[0].text.startswith("Nothing was changed") for request in requests[2:])
    assert tools.accepted and len(requests) == 7


async def test_there_is_nothing_to_correct_before_a_submission(source):
    tools = Recorder(source)
    requests = await run_agent(tools, first(calling("correct", changes=[{"path": "a", "json": "1"}]), then=HONEST))
    assert requests[1].turns[-1].results[0].is_error and len(tools.submitted) == 1
