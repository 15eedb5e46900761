"""What particular servers and gateways need."""

import anyio
import msgspec
import orjson
import pytest
from msgspec.structs import replace

from bench.model_server import Answer, Call, Error, ModelServer, PromptCache
from tests.models import audits
from tests.models.gateways import PROMPT, Network, gateway, in_order, on_a_virtual_clock, served
from vulnhunt.errors import InputError
from vulnhunt.models.interface import Model, Reply, Result, UserTurn
from vulnhunt.models.specs import resolve, resumed

SECRET = "s3cret/0123456789+abcdef"
EXTRAS = {
    "headers": {"X-Gate-Auth": "Bearer ${GATE}", "X-Title": "Our audits"},
    "query": {"api-version": "2025-04-01", "sig": "${GATE}"},
    "body": {"metadata": {"token": "${GATE}"}},
}
LONG = replace(PROMPT, system=("The rules. " * 1000, "The target."))


@pytest.mark.anyio
async def test_extras_are_sent_and_their_secrets_are_hidden_when_quoted_back(protocol, monkeypatch):
    monkeypatch.setenv("GATE", SECRET)
    monkeypatch.setenv("MY_KEY", "the-key")
    script = in_order(Answer(f"It is {SECRET}."), Error(403, f"{SECRET} at ?sig=s3cret%2F0123456789%2Babcdef"))
    async with served(protocol, script, key_env="MY_KEY", key_header="API-Key", **EXTRAS) as (client, server):
        reply, failure = await client.complete(), await client.complete()
    request = server.requests[0]
    assert request.headers["api-key"] == "the-key" and "authorization" not in request.headers
    assert (request.headers["x-gate-auth"], request.headers["x-title"]) == (f"Bearer {SECRET}", "Our audits")
    assert request.query == {"api-version": "2025-04-01", "sig": SECRET}
    assert request.json["metadata"] == {"token": SECRET}
    assert reply.turn.text == "It is [key]." and "[key] at ?sig=[key]" in failure.detail


@pytest.mark.slow
def test_a_secret_is_in_no_file_that_an_audit_leaves(tmp_path):
    (tmp_path / "gate").write_text(SECRET)
    script = in_order(Answer("Ready."), Error(400, f"who is {SECRET}?"))
    (work := tmp_path / "work").mkdir()
    with ModelServer(script) as server:
        table = audits.table("compatible", server.url, f'headers = {{ X-Key = "${{file:{tmp_path}/gate}}" }}')
        _, (run,) = audits.finish(audits.start(work, [audits.target(work, "app")], {"m": table}))
    assert server.requests[-1].headers["x-key"] == SECRET and r"who is \[key\]?" in run.report
    assert not [path for path in work.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]


@pytest.mark.anyio
async def test_a_secret_that_is_not_set_is_named_and_nothing_is_sent():
    async with served("compatible", in_order(Answer()), **EXTRAS) as (client, server):
        failure = await client.complete()
    assert (failure.kind, server.served) == ("unavailable", 0) and "GATE" in failure.detail


def test_extras_stay_with_their_address_and_survive_storage():
    model = Model(protocol="compatible", model="m", url="http://127.0.0.1:1/v1", **EXTRAS)
    for spec in ("ours", "compatible:m"):
        moved = resolve(spec, {"ours": model}, "http://127.0.0.1:2/v1")
        assert moved == Model(protocol="compatible", model="m", url="http://127.0.0.1:2/v1")
        assert resumed(msgspec.Raw(msgspec.json.encode(moved)), [model]) == moved
    assert resumed(msgspec.Raw(msgspec.json.encode(model)), []) == model


@pytest.mark.parametrize(
    "settings",
    [
        {"headers": {"api-key": "hunter2"}},
        {"headers": {"X-A": "hunter2\r\nX-B: 1"}},
        {"headers": {"Host": "hunter2"}},
        {"headers": {"X-A": "${hunter2}"}},
        {"key_header": "api-key: hunter2"},
        {"query": {"key": "hunter2"}},
        {"body": {"user": {"password": "hunter2"}}},
        {"body": {"max_tokens": 1 << 20}},
        {"body": {"seed": 1 << 70}},
    ],
)
def test_extras_that_would_leak_or_break_a_request_are_refused(settings):
    with pytest.raises(InputError) as raised:
        resolve("ours", {"ours": Model(protocol="openai", model="m", **settings)}, None)
    assert "hunter2" not in str(raised.value)


@pytest.mark.anyio
async def test_thinking_is_asked_for_in_the_body_and_fits_the_preflight():
    body = {"thinking": {"type": "enabled", "budget_tokens": 2048}, "output_config": {"other": 1}}
    async with served("anthropic", in_order(Answer("Hi.")), body=body, effort="high") as (client, server):
        await client.preflight()
    sent = server.requests[0].json
    assert sent["thinking"] == body["thinking"] and sent["max_tokens"] > 2048
    assert sent["output_config"] == {"effort": "high", "other": 1}


@pytest.mark.anyio
async def test_a_model_that_refuses_max_tokens_gets_the_other_field_from_then_on():
    refusal = Error(400, "'max_tokens' is not supported. Use 'max_completion_tokens'.", code="unsupported_parameter")
    async with served("compatible", lambda r: refusal if "max_tokens" in r.json else Answer("Hi.")) as (client, server):
        assert [(await client.complete()).turn.text for _ in range(2)] == ["Hi.", "Hi."]
    assert [request.json.get("max_completion_tokens") for request in server.requests] == [None, 16_000, 16_000]


@pytest.mark.anyio
@pytest.mark.parametrize(("name", "marks"), [("anthropic/claude-x", [2, 0, 0, 0, 1, 0, 0, 1]), ("qwen", [0] * 8)])
async def test_claude_gets_cache_marks_over_chat_completions(name, marks):
    async with served("compatible", in_order(Answer(calls=[Call("read_file")] * 2))) as (client, server):
        prompt = PROMPT
        for _ in range(3):
            turn = (await client.complete(prompt, model=replace(client.model, model=name))).turn
            results = UserTurn(results=tuple(Result(call.id, "lines") for call in turn.calls))
            prompt = replace(prompt, turns=(*prompt.turns, turn, results))
    assert [orjson.dumps(each).count(b"cache_control") for each in server.requests[2].json["messages"]] == marks
    assert server.requests[2].system == "The rules.\n\nThe target."


@pytest.mark.anyio
async def test_arguments_under_another_index_belong_to_the_call_before():
    pieces = [
        {"index": 0, "id": "a", "function": {"name": "read_file"}},
        {"index": 1, "function": {"arguments": '{"path":'}},
        {"index": 2, "function": {"arguments": '"a.py"}'}},
        {"index": 1, "id": "b", "function": {"name": "search"}},
        {"index": 3, "id": "b", "function": {"arguments": '{"pattern":"x"}'}},
    ]
    choices = [*({"delta": {"tool_calls": [piece]}} for piece in pieces), {"finish_reason": "tool_calls"}]
    body = b"".join(b"data: %s\n\n" % orjson.dumps({"choices": [choice]}) for choice in choices)
    stream = Error(200, headers={"content-type": "text/event-stream"}, body=body)
    async with served("compatible", in_order(stream)) as (client, _):
        calls = (await client.complete()).turn.calls
    assert [(c.name, c.arguments) for c in calls] == [("read_file", '{"path":"a.py"}'), ("search", '{"pattern":"x"}')]


@pytest.mark.anyio
@pytest.mark.parametrize("raw", ['{"error": {"message": "prompt is too long"}}', {"message": "prompt is too long"}])
async def test_the_error_behind_a_gateways_own_is_read(raw):
    body = {"error": {"code": 400, "message": "Provider returned error", "metadata": {"raw": raw}}}
    async with served("compatible", in_order(Error(400, body=body))) as (client, _):
        failure = await client.complete()
    assert failure.kind == "overflow" and "prompt is too long" in failure.detail


@pytest.mark.anyio
@pytest.mark.parametrize(("wait_s", "readers"), [(30, 3), (0, 0)])
async def test_agents_that_start_together_write_their_prefix_once(wait_s, readers, monkeypatch):
    monkeypatch.setattr("vulnhunt.models.prefixes.WAIT_MAX_S", wait_s)
    cache, arrived = PromptCache(), []

    async def script(request):
        arrived.append(request)
        while not wait_s and len(arrived) < 4:
            await anyio.sleep(0.01)
        return Answer("Hi.", delay_s=0.1)

    with ModelServer(script, cache=cache) as server:
        model = Model(protocol="anthropic", model="m", url=server.url)
        async with gateway(model) as client, anyio.create_task_group() as agents:
            for number in range(4):
                agents.start_soon(client.complete, replace(LONG, turns=(UserTurn(text=f"Unit {number}."),)))
    assert cache.repeated_bytes // len(LONG.system[0]) == readers


def test_when_the_first_request_fails_another_takes_its_place():
    network, outcomes = Network(lambda now: None if network.times[1:] else (400, {}, b"no")), []

    async def ask(client):
        outcomes.append(await client.complete(LONG))

    async def main():
        model = Model(protocol="compatible", model="claude", url="http://127.0.0.1/v1")
        async with gateway(model, transport=network) as client, anyio.create_task_group() as agents:
            for _ in range(4):
                agents.start_soon(ask, client)

    on_a_virtual_clock(main)
    assert [round(time - network.times[0], 2) for time in network.times] == [0, 0.01, 1.01, 1.01]
    assert [isinstance(each, Reply) for each in outcomes] == [False, True, True, True]
