"""Our requests and the scripted server's replies, held to the vendors' own types, so neither can share a mistake."""

import collections.abc
import types
import typing

import anthropic
import openai
import orjson
import pytest
import typing_extensions
from anthropic.types.message_create_params import MessageCreateParamsStreaming
from msgspec.structs import replace
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming
from openai.types.responses.response_create_params import ResponseCreateParamsStreaming

from bench.model_server import Answer, Call, ModelServer, error_of
from tests.models.gateways import PROMPT, in_order, served
from vulnhunt.models import interface, messages
from vulnhunt.models.protocols import request_body

PARAMS = {
    "anthropic": MessageCreateParamsStreaming,
    "openai": ResponseCreateParamsStreaming,
    "compatible": CompletionCreateParamsStreaming,
}
CALLS = [Call("read_file", {"path": "a.py"}), Call("read_file", {"path": "b\u2028.py"})]


def fits(value, hint):
    """Stricter than pydantic, which lets unknown keys through and checks an Iterable only when it is read."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return fits(value, arguments[0])
    if origin in (typing.Union, types.UnionType):
        return any(fits(value, each) for each in arguments)
    if origin is typing.Literal:
        return any(value == each and type(value) is type(each) for each in arguments)
    if origin in (list, collections.abc.Iterable, collections.abc.Sequence):
        return isinstance(value, list) and all(fits(each, arguments[0]) for each in value)
    if origin is dict:
        return isinstance(value, dict) and all(fits(each, arguments[1]) for each in value.values())
    if typing_extensions.is_typeddict(hint):
        fields = typing_extensions.get_type_hints(hint, include_extras=True)
        required = {name for name, field in fields.items() if typing.get_origin(field) is typing.Required}
        if not isinstance(value, dict) or not required <= value.keys() <= fields.keys():
            return False
        return all(fits(each, fields[name]) for name, each in value.items())
    return hint is object or type(value) is hint


@pytest.mark.anyio
async def test_every_request_of_a_conversation_has_the_sdks_type(protocol):
    # Chat Completions has no field for reasoning: it is echoed only to servers that add one.
    reasoning = "" if protocol == "compatible" else "Look first."
    answers = Answer("Reading.", CALLS, reasoning), Answer(), Answer(calls=[Call("read_file", "{oops")]), Answer("Done")
    async with served(protocol, in_order(Answer(), *answers), effort="high") as (client, server):
        assert await client.preflight() is None
        handmade = interface.ModelTurn(text="Hm.", calls=(interface.Call("c", "read_file", "{}"),))
        answered = interface.UserTurn(results=(interface.Result("c", ""),), text="Go on.")
        prompt = replace(PROMPT, turns=(*PROMPT.turns, handmade, answered))
        for _ in answers:
            turn = (await client.complete(prompt)).turn
            results = tuple(interface.Result(call.id, "no such file", True) for call in turn.calls)
            prompt = replace(prompt, turns=(*prompt.turns, turn, interface.UserTurn(results=results)))
    assert [fits(request.json, PARAMS[protocol]) for request in server.requests] == [True] * 5


def test_the_check_notices_a_wrong_request(protocol):
    body = request_body(interface.Model(protocol=protocol, model="m"), PROMPT)
    assert fits(orjson.loads(body), PARAMS[protocol])
    for right, wrong in ((b'"role":"user"', b'"role":"human"'), (b'"description"', b'"about"'), (b"16000", b'"9"')):
        assert not fits(orjson.loads(body.replace(right, wrong)), PARAMS[protocol])


def sdk(protocol, server):
    settings = {"api_key": "sk-test-key", "max_retries": 0, "_strict_response_validation": True}
    if protocol == "anthropic":
        return anthropic.Anthropic(base_url=server.url.removesuffix("/v1"), **settings)
    return openai.OpenAI(base_url=server.url, **settings)


def ask_sdk(protocol, server):
    """The text, calls, ending and input tokens, as the SDK gathers them from events that it validates."""
    turns = [{"role": "user", "content": "Hello."}]
    with sdk(protocol, server) as client:
        if protocol == "anthropic":
            with client.messages.stream(model="m", max_tokens=99, messages=turns) as stream:
                message = stream.get_final_message()
            text = "".join(block.text for block in message.content if block.type == "text")
            calls = [block.input for block in message.content if block.type == "tool_use"]
            return text, calls, message.stop_reason, message.usage.input_tokens + message.usage.cache_read_input_tokens
        if protocol == "openai":
            *_, last = client.responses.create(model="m", max_output_tokens=99, input=turns, stream=True)
            response = last.response
            calls = [orjson.loads(item.arguments) for item in response.output if item.type == "function_call"]
            return response.output_text, calls, response.status, response.usage.input_tokens
        state = ChatCompletionStreamState()
        for chunk in client.chat.completions.create(model="m", max_tokens=99, messages=turns, stream=True):
            state.handle_chunk(chunk)
        whole = state.current_completion_snapshot
        (choice,) = whole.choices
        calls = [orjson.loads(call.function.arguments) for call in choice.message.tool_calls or ()]
        return choice.message.content, calls, choice.finish_reason, whole.usage.prompt_tokens


@pytest.mark.parametrize(
    ("ending", "names"),
    [
        ("done", {"anthropic": "tool_use", "openai": "completed", "compatible": "tool_calls"}),
        ("truncated", {"anthropic": "max_tokens", "openai": "incomplete", "compatible": "length"}),
        ("refusal", {"anthropic": "refusal", "openai": "completed", "compatible": "tool_calls"}),
    ],
)
def test_the_sdks_read_the_scripted_servers_replies(protocol, ending, names):
    answer = Answer("Reading.", CALLS, "Look first.", ending, usage=(70, 9), cached_tokens=20)
    with ModelServer(in_order(answer)) as server:
        assert ask_sdk(protocol, server) == ("Reading.", [call.arguments for call in CALLS], names[protocol], 70)


@pytest.mark.parametrize("kind", ["no_credit", "rate_limit", "retired", "bad_key", "overflow"])
def test_the_sdks_read_the_scripted_servers_errors(protocol, kind):
    error = error_of(kind, protocol)
    with (
        ModelServer(in_order(error)) as server,
        pytest.raises((anthropic.APIStatusError, openai.APIStatusError)) as raised,
    ):
        ask_sdk(protocol, server)
    shape = anthropic.types.ErrorResponse if protocol == "anthropic" else openai.types.ErrorObject
    parsed = shape.model_validate(raised.value.body)
    assert (raised.value.status_code, getattr(parsed, "error", parsed).message) == (error.status, error.message)


@pytest.mark.anyio
async def test_we_authenticate_as_the_sdks_do(protocol, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-test-key")
    async with served(protocol, in_order(Answer("Hi.")), key_env="MY_KEY") as (client, server):
        await client.complete()
        ask_sdk(protocol, server)
    ours, theirs = (request.headers for request in server.requests)
    assert ours["authorization"] == theirs["authorization"]
    # Versions are dates, and a later SDK may ask for a later one.
    assert ours.get("anthropic-version", "") <= theirs.get("anthropic-version", "")
    assert ours.get("anthropic-version") == (messages.VERSION if protocol == "anthropic" else None)
