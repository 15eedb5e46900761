"""The gateway against a real server on loopback."""

import asyncio
import itertools
import logging
import os
import socket
import subprocess
import sys
from pathlib import Path

import anyio
import orjson
import pytest
from msgspec.structs import replace

from bench.model_server import Answer, Call, Error, ModelServer, error_of
from tests.models.gateways import PRICE, PROMPT, gateway, in_order, served
from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Model, Reply, Result, UserTurn

pytestmark = [pytest.mark.anyio, pytest.mark.usefixtures("quick_retries")]
KEY = "sk-0123456789abcdefghijklmnop"
USUAL = {"anthropic": "ANTHROPIC_API_KEY", "openai": "OPENAI_API_KEY", "compatible": "VULNHUNT_MODEL_KEY"}


def answered(prompt, turn):
    results = tuple(Result(call.id, f"lines of {call.id}") for call in turn.calls)
    return replace(prompt, turns=(*prompt.turns, turn, UserTurn(results=results)))


async def test_parallel_calls_come_back_priced_and_reasoning_is_replayed(protocol):
    calls = [Call("read_file", {"path": "a\u2028é.py"}, "one"), Call("read_file", {"path": "b.py"}, "two")]
    answer = Answer("Reading.", calls, "Look first.", usage=(1000, 100), cached_tokens=400)
    async with served(protocol, in_order(answer), price=PRICE) as (client, server):
        reply = await client.complete()
        await client.complete(answered(PROMPT, reply.turn))
    assert reply.turn.text == "Reading."
    assert [Call(call.name, orjson.loads(call.arguments), call.id) for call in reply.turn.calls] == calls
    cost = 600 * 3 + 120 + 100 * 15
    assert reply.usage == Usage(requests=1, input_tokens=1000, cached_tokens=400, output_tokens=100, cost_microusd=cost)
    second = server.requests[1]
    assert (second.system, second.tools) == ("The rules.\n\nThe target.", ("read_file",))
    assert second.turns[1].calls == calls
    assert [(r.call_id, r.text) for r in second.turns[2].results] == [("one", "lines of one"), ("two", "lines of two")]
    assert b"Look first." in second.body
    assert protocol == "compatible" or b'"sealed-1"' in second.body
    assert protocol != "openai" or second.json["store"] is False


async def test_each_turn_extends_the_last_and_agents_share_a_prefix(protocol):
    async with served(protocol, in_order(Answer(calls=[Call("read_file")], reasoning="Hm."))) as (client, server):
        prompt = PROMPT
        for _ in range(4):
            prompt = answered(prompt, (await client.complete(prompt)).turn)
        await client.complete(replace(PROMPT, turns=(UserTurn(text="Another assignment."),)))
    marker = b',"cache_control":{"type":"ephemeral"}'
    *turns, other = [request.body.replace(marker, b"") for request in server.requests]
    assert all(later.startswith(earlier.removesuffix(b"]}")) for earlier, later in itertools.pairwise(turns))
    assert turns[0].startswith(other[: other.index(b"The target.")] + b"The target.")
    last = server.requests[3].json
    if protocol == "anthropic":
        assert all("cache_control" in block for block in last["system"])
        marked = ["cache_control" in message["content"][-1] for message in last["messages"]]
        assert marked == [False, False, False, False, True, False, True]
    if protocol == "openai":
        assert all("prompt_cache_breakpoint" in part for part in last["input"][0]["content"])
        assert len({request.json["prompt_cache_key"] for request in server.requests}) == 1


async def test_a_model_that_rejects_cache_boundaries_is_asked_without_them_from_then_on():
    def script(request):
        if b"prompt_cache_breakpoint" in request.body:
            return Error(400, "prompt_cache_breakpoint is not supported on this model", "invalid_request_error")
        return Answer("Fine.")

    async with served("openai", script) as (client, server):
        assert [(await client.complete()).turn.text for _ in range(2)] == ["Fine.", "Fine."]
    assert server.served == 3


async def test_broken_arguments_reach_the_agent_and_not_the_server(protocol):
    async with served(protocol, in_order(Answer(calls=[Call("read_file", '{"path": ')]))) as (client, server):
        turn = (await client.complete()).turn
        await client.complete(answered(PROMPT, turn))
    assert turn.calls[0].arguments == '{"path":'
    assert server.requests[1].turns[1].calls[0].arguments == {}


async def test_chat_templates_get_roles_that_alternate():
    async with served("compatible", in_order(Answer())) as (client, server):
        await client.complete(replace(PROMPT, turns=(UserTurn(text="Begin."), UserTurn(text="Be brief."))))
    assert [m["content"] for m in server.requests[0].json["messages"][1:]] == ["Begin.\n\nBe brief."]


async def test_a_file_name_that_is_not_utf8_can_be_sent(protocol):
    async with served(protocol, in_order(Answer("Fine."))) as (client, server):
        await client.complete(replace(PROMPT, turns=(UserTurn(text="caf\udce9.py"),)))
    assert (server.requests[0].turns[0].text, server.requests[0].tools) == ("caf?.py", ("read_file",))


async def test_each_protocol_reads_only_its_own_variable(protocol, monkeypatch):
    for name, variable in USUAL.items():
        monkeypatch.setenv(variable, f"key-for-{name}")
    async with served(protocol, in_order(Answer())) as (client, server):
        await client.complete()
        monkeypatch.delenv(USUAL[protocol])
        await client.complete()
    assert [r.headers.get("authorization") for r in server.requests] == [f"Bearer key-for-{protocol}", None]


@pytest.mark.parametrize(("protocol", "suffix"), [("anthropic", ""), ("openai", "/v1/")])
async def test_the_usual_variable_gives_the_address(protocol, suffix, monkeypatch):
    with ModelServer(in_order(Answer("Here."))) as server:
        monkeypatch.setenv(f"{protocol.upper()}_BASE_URL", server.url.removesuffix("/v1") + suffix)
        async with gateway(Model(protocol=protocol, model="m")) as client:
            assert (await client.complete()).turn.text == "Here."


async def test_a_key_file_is_found_among_systemds_credentials_and_may_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    async with served("compatible", in_order(Answer()), key_file="key") as (client, server):
        for content in (b"first\n", b"\xef\xbb\xbfsecond\r\n"):
            (tmp_path / "key").write_bytes(content)
            await client.complete()
    assert [request.headers["authorization"] for request in server.requests] == ["Bearer first", "Bearer second"]


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"key_env": "UNSET_KEY"}, "there is no key in UNSET_KEY"),
        ({"key_env": KEY}, "not the key"),
        ({"key_env": "TWO_LINES"}, "one word"),
        ({"key_file": "key"}, "systemd passed no credentials"),
        ({"key_file": "{}/missing"}, "No such file"),
        ({"key_file": "{}/fifo"}, "not a regular file"),
    ],
)
async def test_a_missing_key_is_explained_and_nothing_is_sent(settings, said, tmp_path, monkeypatch):
    os.mkfifo(tmp_path / "fifo")
    monkeypatch.setenv("TWO_LINES", f"{KEY}\nx-other: 1")
    settings = {name: value.format(tmp_path) for name, value in settings.items()}
    async with served("openai", in_order(Answer()), **settings) as (client, server):
        failure = await client.preflight()
    assert (failure.kind, server.served) == ("unavailable", 0)
    assert said in failure.detail and KEY not in failure.detail


async def test_a_key_that_the_server_quotes_goes_no_further(protocol, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv(USUAL[protocol], KEY)
    script = in_order(
        Error(500, f"{'x' * 580}{KEY}"),
        Error(401, f"Bad key {KEY}\x1b[2J\n", headers={"x-request-id": KEY}),
        Answer("Some", error=Error(500, KEY)),
        Answer(KEY, [Call("read_file", {"path": KEY})]),
    )
    async with served(protocol, script) as (client, _):
        denied, broken, reply = [await client.complete() for _ in range(3)]
        shown = repr((denied, broken, reply.turn.text, reply.turn.calls, await client.state()))
    assert KEY[:9] not in shown + "".join(r.getMessage() for r in caplog.records if r.name.startswith("vulnhunt"))
    assert USUAL[protocol] in denied.detail and "Bad key [key]" in denied.detail and denied.detail.isprintable()


async def test_a_redirect_is_not_followed(protocol):
    with ModelServer(in_order(Answer())) as elsewhere:
        redirect = Error(307, headers={"location": f"{elsewhere.url}/messages"})
        async with served(protocol, in_order(redirect)) as (client, _):
            failure = await client.complete()
    assert (failure.kind, elsewhere.served) == ("unavailable", 0)
    assert "redirect" in failure.detail


async def test_a_reply_is_bounded(protocol):
    async with served(protocol, in_order(Answer("x" * (5 << 20))), output_tokens=100) as (client, _):
        failure = await client.complete()
    assert failure.kind == "interrupted" and "bytes" in failure.detail


async def test_an_overflow_is_not_retried(protocol):
    async with served(protocol, in_order(error_of("overflow", protocol))) as (client, server):
        assert ((await client.complete()).kind, server.served) == ("overflow", 1)


async def test_a_server_error_is_retried_a_few_times(protocol):
    async with served(protocol, in_order(Error(500), Error(529), Answer("At last."), Error(500))) as (client, server):
        assert (await client.complete()).turn.text == "At last."
        failure = await client.complete()
        assert (await client.state()).errors == (("overloaded", 1), ("server_error", 5))
    assert (failure.kind, failure.usage, server.served) == ("exhausted", Usage(), 7)


async def test_a_rejected_request_ends_the_audit_only_if_no_turn_has_worked(protocol):
    async with served(protocol, in_order(Error(400), Answer("Fine."), Error(400))) as (client, _):
        first, _, third = [await client.complete() for _ in range(3)]
    assert (first.kind, third.kind) == ("unavailable", "exhausted")


async def test_a_web_page_is_not_a_reply(protocol):
    page = Error(200, body=b"<html>Sign in</html>", headers={"content-type": "text/html"})
    async with served(protocol, in_order(page)) as (client, _):
        assert f"not in the {protocol} protocol" in (await client.preflight()).detail


async def test_a_closed_port_fails_preflight():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/v1"
        async with gateway(Model(protocol="compatible", model="m", url=url)) as client:
            failure = await client.preflight()
    assert failure.kind == "unavailable" and url in failure.detail


@pytest.mark.parametrize("answer", [Answer(), Answer("No.", ending="refusal"), Answer("Wel", ending="truncated")])
async def test_any_reply_passes_preflight(protocol, answer):
    async with served(protocol, in_order(answer)) as (client, server):
        assert await client.preflight() is None
    assert server.requests[0].is_preflight and len(server.requests[0].body) < 1000


@pytest.mark.slow
async def test_256_requests_are_carried_at_once():
    all_here = asyncio.Event()

    async def script(request):
        if server.in_flight == 256:
            all_here.set()
        await all_here.wait()
        return Answer("Together.")

    async def ask():
        replies.append(await client.complete())

    replies = []
    async with served("compatible", script, concurrency=256) as (client, server), anyio.create_task_group() as tasks:
        for _ in range(300):
            tasks.start_soon(ask)
    assert server.in_flight_max == 256
    assert [type(reply) for reply in replies] == [Reply] * 300


def test_a_gateway_that_is_never_asked_imports_no_http_client():
    code = "import sys, vulnhunt.models.gateway as g; g.Gateway(wait_for_credit=True); sys.exit('httpx' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parents[2]).returncode == 0
