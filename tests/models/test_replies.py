"""Replies and errors in the forms that real servers give, and in forms that none should."""

import email.utils
import time
from copy import deepcopy

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import astuple

from bench import model_wire
from bench.model_server import PROTOCOLS, Answer, Call, Error
from tests.models.gateways import PROMPT, Network, in_order, on_a_virtual_clock, served
from vulnhunt.models.endpoints import Endpoint
from vulnhunt.models.events import EventSplitter
from vulnhunt.models.exchange import Exchange
from vulnhunt.models.interface import Model, Reply
from vulnhunt.models.protocols import request_body
from vulnhunt.models.rejections import classify


def stream(*events):
    body = b"".join(b"data: %s\n\n" % orjson.dumps(event) for event in events)
    return Error(200, body=body, headers={"content-type": "text/event-stream"})


def chunk(finish_reason=None, **delta):
    return {"choices": [{"delta": delta, "finish_reason": finish_reason}]}


async def outcome_of(protocol, answer, **settings):
    async with served(protocol, in_order(answer), **settings) as (client, _):
        return await client.complete()


@given(st.sampled_from([b"\n", b"\r\n", b"\r"]), st.lists(st.integers(0, 70)))
def test_events_are_the_same_however_the_bytes_arrive(newline, cuts):
    whole = ': hello\n\nevent: x\ndata: {"a":"\u2028é"}\n\ndata:one\ndata: two\n\ndata: cut'.encode()
    whole, splitter, edges = whole.replace(b"\n", newline), EventSplitter(), [0, *sorted(cuts), None]
    events = [event for i in range(len(edges) - 1) for event in splitter.feed(whole[edges[i] : edges[i + 1]])]
    assert events == ['{"a":"\u2028é"}'.encode(), b"one\ntwo"]


@pytest.mark.parametrize(
    ("status", "error", "headers", "kind"),
    [
        (429, {"type": "rate_limit_error", "details": {"error_code": "enforced_spend_limit_reached"}}, {}, "no_credit"),
        (429, {"type": "rate_limit_error", "details": {"error_code": "ramp_limit_exceeded"}}, {}, "rate_limited"),
        (400, {"message": "You have reached your specified workspace API usage limits."}, {}, "no_credit"),
        (429, {"code": "project_spend_limit_exceeded"}, {}, "no_credit"),
        (402, {"code": 402}, {}, "no_credit"),
        (402, {"code": 402}, {"retry-after": "5"}, "rate_limited"),
        (429, {"message": "Request too large for m on tokens per min"}, {}, "overflow"),
        (400, {"code": 400, "type": "exceed_context_size_error"}, {}, "overflow"),
        (400, {"message": "This model's maximum context length is 8192 tokens."}, {}, "overflow"),
        (400, {"code": "cyber_policy"}, {}, "refused"),
        (403, {"message": "m requires moderation. Your input was flagged"}, {}, "refused"),
        (403, "Forbidden", {}, "unauthorized"),
        (400, "model 'm' not found", {}, "not_found"),
        (408, None, {}, "server_error"),
        (503, {}, {"x-should-retry": "false"}, "invalid"),
        (400, {}, {"x-should-retry": "true"}, "server_error"),
        (200, {"code": 502}, {}, "overloaded"),
        (200, {"type": "overloaded_error"}, {}, "overloaded"),
        (200, {"type": "insufficient_quota"}, {}, "no_credit"),
    ],
)
def test_the_body_decides_before_the_status(status, error, headers, kind):
    assert classify(status, headers, orjson.dumps({"error": error})).kind == kind


def test_retry_after_is_read_in_each_form():
    def wait_s(**headers):
        return classify(429, {name.replace("_", "-"): value for name, value in headers.items()}, b"").wait_s

    assert wait_s(retry_after="7", retry_after_ms="250") == 0.25
    assert wait_s(retry_after=email.utils.formatdate(time.time() + 100, usegmt=True)) == pytest.approx(100, abs=10)
    assert [wait_s(retry_after=value) for value in ("7", "inf", "nan", "-1", "soon")] == [7, 3600, None, None, None]


@pytest.mark.anyio
@pytest.mark.parametrize("numbering", [{}, {"index": 0}])
async def test_calls_that_share_an_index_or_have_none_stay_apart(numbering):
    calls = [numbering | {"id": name, "function": {"name": name, "arguments": {"n": 1}}} for name in "ab"]
    reply = await outcome_of("compatible", stream(chunk(tool_calls=calls), chunk("stop")))
    assert [(call.name, call.arguments) for call in reply.turn.calls] == [("a", '{"n":1}'), ("b", '{"n":1}')]


@pytest.mark.anyio
async def test_calls_that_share_an_id_get_their_own(protocol):
    reply = await outcome_of(protocol, Answer(calls=[Call("a", id="same"), Call("b", id="same")]))
    ids = {call.id for call in reply.turn.calls}
    assert len(ids) == 2 and all(each.encode() in reply.turn.raw for each in ids)


@pytest.mark.anyio
async def test_reasoning_details_are_kept_whole():
    piece = {"type": "reasoning.text", "index": 0}
    pieces = [piece | {"text": "Look "}, piece | {"text": "first."}, piece | {"signature": "s"}]
    reply = await outcome_of("compatible", stream(*(chunk(reasoning_details=[p]) for p in pieces), chunk("stop")))
    assert orjson.loads(reply.turn.raw)["reasoning_details"] == [piece | {"text": "Look first.", "signature": "s"}]


@pytest.mark.anyio
async def test_a_server_that_does_not_stream_is_understood(protocol):
    said = {"type": "message", "content": [{"type": "output_text", "text": "Whole."}]}
    body = {
        "anthropic": {"content": [{"type": "text", "text": "Whole."}], "stop_reason": "end_turn"},
        "openai": {"status": "completed", "output": [said]},
        "compatible": {"choices": [{"message": {"content": "Whole."}, "finish_reason": "stop"}]},
    }[protocol]
    assert (await outcome_of(protocol, Error(200, body=body))).turn.text == "Whole."


@pytest.mark.anyio
async def test_a_completed_response_that_used_the_whole_limit_is_truncated():
    assert (await outcome_of("openai", Answer("Cut sho", usage=(10, 64)), output_tokens=64)).kind == "truncated"


@pytest.mark.anyio
async def test_anthropics_three_input_counts_are_added_and_an_unknown_ending_is_no_answer():
    usage = {"input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20}
    ending = {
        "delta": {"stop_reason": "schema_enforcement_failed"},
        "usage": {"input_tokens": None, "output_tokens": 7},
    }
    events = {"type": "message_start", "message": {"usage": usage}}, {"type": "message_delta"} | ending
    failure = await outcome_of("anthropic", stream(*events, {"type": "message_stop"}))
    counted = failure.usage
    assert (counted.input_tokens, counted.cached_tokens, counted.cache_write_tokens) == (125, 100, 20)
    assert (failure.kind, counted.output_tokens, counted.estimated) == ("interrupted", 7, False)


def places(node):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield node, key
        if isinstance(child, dict | list):
            yield from places(child)


@settings(max_examples=400)
@given(st.sampled_from(PROTOCOLS), st.data())
@pytest.mark.slow
def test_no_mangled_stream_crashes_the_gateway(protocol, data):
    model = Model(protocol=protocol, model="m", url="http://127.0.0.1/v1")
    request = model_wire.read_request(protocol, request_body(model, PROMPT), {}, 0)
    content, ending = model_wire.STREAMS[protocol](request, Answer("Hi.", [Call("a", {"b": 1}, "c")], "Hm."), 1)
    events = orjson.loads(orjson.dumps([event for event in content + ending if isinstance(event, dict)]))
    for _ in range(data.draw(st.integers(1, 3))):
        node, key = data.draw(st.sampled_from(list(places(events))))
        node[key] = data.draw(
            st.sampled_from([None, True, -1, 1e300, "", "x", [], [[1]], {}, {"error": 1}]).map(deepcopy)
        )
    network = Network(lambda now: (200, {}, stream(*events).body))

    async def exchange():
        return await Exchange(model, PROMPT, Endpoint(model), lambda: None).run(network)

    outcome = on_a_virtual_clock(exchange)
    if isinstance(outcome, Reply):
        assert all(isinstance(field, str) for call in outcome.turn.calls for field in astuple(call))
        assert outcome.usage.input_tokens > 0 and outcome.usage.output_tokens >= 0
    else:
        assert outcome.detail
