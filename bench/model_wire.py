"""The server's side of the three protocols, to and from one neutral form. It shares no code with the product."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import orjson


@dataclass(frozen=True)
class Call:
    name: str
    arguments: Any = field(default_factory=dict)  # an object; a str is sent as it is, JSON or not
    id: str = ""  # the server makes one up

    @property
    def written(self) -> str:
        return self.arguments if isinstance(self.arguments, str) else orjson.dumps(self.arguments).decode()


@dataclass(frozen=True)
class Result:
    call_id: str
    text: str
    is_error: bool = False


@dataclass
class Turn:
    role: Literal["user", "model"]
    text: str = ""
    calls: list[Call] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)


@dataclass
class Request:
    protocol: str
    model: str
    tools: tuple[str, ...]
    system: str
    turns: list[Turn]
    output_tokens: int
    body: bytes
    headers: Mapping[str, str]
    time: float  # of arrival, by time.monotonic
    query: Mapping[str, str] = field(default_factory=dict)

    @cached_property
    def json(self) -> dict:
        return orjson.loads(self.body)

    @property
    def is_preflight(self) -> bool:
        return self.tools == ("ping",)


@dataclass(frozen=True)
class Error:
    """An HTTP error in the protocol's own form, or with exactly `body`."""

    status: int
    message: str = "scripted error"
    type: str = "api_error"
    code: str | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | dict | None = None


@dataclass(frozen=True)
class Answer:
    text: str = ""
    calls: Sequence[Call] = ()
    reasoning: str = ""
    ending: Literal["done", "refusal", "truncated"] = "done"
    # In place of the last events: silence, a closed connection, or a body that ends in good order.
    fault: Literal["stall", "cut", "unfinished"] | None = None
    error: Error | None = None  # sent inside the stream, after any content
    usage: tuple[int, int] | bool = True  # (input, output) tokens; True is a token for four bytes; False is none
    cached_tokens: int = 0  # part of the input
    delay_s: float = 0.0


def error_of(kind: str, protocol: str, **headers: str) -> Error:
    """The error that this protocol's servers give for no_credit, rate_limit, retired, bad_key or overflow."""
    anthropic, others = {
        "no_credit": (
            (400, "Your credit balance is too low to access the API.", "invalid_request_error", None),
            (429, "You exceeded your current quota.", "insufficient_quota", "credit_balance_exhausted"),
        ),
        "rate_limit": (
            (429, "Too many requests.", "rate_limit_error", None),
            (429, "Too many requests.", "requests", "rate_limit_exceeded"),
        ),
        "retired": (
            (404, "model: retired", "not_found_error", None),
            (404, "The model does not exist.", "invalid_request_error", "model_not_found"),
        ),
        "bad_key": (
            (401, "invalid key", "authentication_error", None),
            (401, "Incorrect API key provided.", "invalid_request_error", "invalid_api_key"),
        ),
        "overflow": (
            (400, "prompt is too long: 9 tokens > 8 maximum", "invalid_request_error", None),
            (400, "The input is too long.", "invalid_request_error", "context_length_exceeded"),
        ),
    }[kind]
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return Error(*(anthropic if protocol == "anthropic" else others), headers=named)


def _text(content: str | list | None) -> str:
    return content if isinstance(content, str) else "\n\n".join(part["text"] for part in content or ())


def _result(call_id: str, content: str | list) -> Result:
    text = _text(content)
    return Result(call_id, text.removeprefix("Error: "), text.startswith("Error: "))


def read_request(protocol: str, body: bytes, headers: Mapping[str, str], time: float) -> Request:
    document = orjson.loads(body)
    system, turns = [_text(document["system"])] if "system" in document else [], []

    def turn(role: str) -> Turn:
        role = "model" if role == "assistant" else "user"
        if not turns or turns[-1].role != role:
            turns.append(Turn(role))
        return turns[-1]

    for item in document["input" if protocol == "openai" else "messages"]:
        role, kind = item.get("role"), item.get("type")
        if role in ("system", "developer"):
            system.append(_text(item["content"]))
        elif role == "tool":
            turn("user").results.append(_result(item["tool_call_id"], item["content"]))
        elif kind == "function_call_output":
            turn("user").results.append(_result(item["call_id"], item["output"]))
        elif kind == "function_call":
            turn("assistant").calls.append(Call(item["name"], orjson.loads(item["arguments"]), item["call_id"]))
        elif role:
            _read_message(item, turn(role))
    tools = tuple(tool.get("function", tool)["name"] for tool in document.get("tools", ()))
    limit = document.get("max_tokens") or document.get("max_completion_tokens") or document["max_output_tokens"]
    return Request(protocol, document["model"], tools, "\n\n".join(system), turns, limit, body, headers, time)


def _read_message(message: dict, turn: Turn) -> None:
    content = message.get("content") or ()
    for block in [{"type": "text", "text": content}] if isinstance(content, str) else content:
        if block["type"] == "tool_use":
            turn.calls.append(Call(block["name"], block["input"], block["id"]))
        elif block["type"] == "tool_result":
            turn.results.append(Result(block["tool_use_id"], _text(block["content"]), block.get("is_error", False)))
        else:
            turn.text += block.get("text", "")
    for call in message.get("tool_calls", ()):
        turn.calls.append(Call(call["function"]["name"], orjson.loads(call["function"]["arguments"]), call["id"]))


def _tokens(request: Request, answer: Answer) -> tuple[int, int]:
    if isinstance(answer.usage, tuple):
        return answer.usage
    if answer.ending == "truncated":
        return len(request.body) // 4, request.output_tokens
    written = len(answer.text) + len(answer.reasoning) + sum(len(call.written) for call in answer.calls)
    return len(request.body) // 4, min(written // 4 + 1, request.output_tokens - 1)


def _halves(text: str) -> list[str]:
    return [half for half in (text[: len(text) // 2], text[len(text) // 2 :]) if half]


def _anthropic_error(error: Error) -> dict:
    details = {"details": {"error_code": error.code}} if error.code else {}
    return {"type": "error", "error": {"type": error.type, "message": error.message} | details, "request_id": "req_1"}


def _openai_error(error: Error) -> dict:
    return {"error": {"message": error.message, "type": error.type, "param": None, "code": error.code}}


def _messages_stream(request: Request, answer: Answer, number: int) -> tuple[list, list]:
    total, output = _tokens(request, answer) if answer.usage else (0, 0)
    usage = {"input_tokens": total - answer.cached_tokens, "cache_read_input_tokens": answer.cached_tokens}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": request.model, "content": []}
    events = [{"type": "message_start", "message": message | {"usage": usage | {"output_tokens": min(output, 1)}}}]
    blocks = []
    if answer.reasoning:
        deltas = [{"type": "thinking_delta", "thinking": half} for half in _halves(answer.reasoning)]
        deltas.append({"type": "signature_delta", "signature": f"sealed-{number}"})
        blocks.append(({"type": "thinking", "thinking": "", "signature": ""}, deltas))
    if answer.text:
        blocks.append(({"type": "text", "text": ""}, [{"type": "text_delta", "text": h} for h in _halves(answer.text)]))
    for call in answer.calls:
        deltas = [{"type": "input_json_delta", "partial_json": half} for half in _halves(call.written)]
        blocks.append(({"type": "tool_use", "id": call.id, "name": call.name, "input": {}}, deltas))
    for index, (block, deltas) in enumerate(blocks):
        events.append({"type": "content_block_start", "index": index, "content_block": block})
        events += [{"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas]
        events.append({"type": "content_block_stop", "index": index})
    if answer.error:
        return events if blocks else [], [_anthropic_error(answer.error)]
    done = "tool_use" if answer.calls else "end_turn"
    delta = {"stop_reason": {"done": done, "refusal": "refusal", "truncated": "max_tokens"}[answer.ending]}
    if answer.ending == "refusal":
        delta["stop_details"] = {"type": "refusal", "category": "cyber", "explanation": REFUSAL}
    ending = {"type": "message_delta", "delta": delta, "usage": {"output_tokens": output}}
    return events, [ending, {"type": "message_stop"}]


def _responses_items(answer: Answer, number: int) -> list[dict]:
    items = []
    if answer.reasoning:
        summary = [{"type": "summary_text", "text": answer.reasoning}]
        items.append(
            {"type": "reasoning", "id": f"rs_{number}", "summary": summary, "encrypted_content": f"sealed-{number}"}
        )
    parts = [{"type": "output_text", "text": answer.text, "annotations": []}] if answer.text else []
    if answer.ending == "refusal":
        parts.append({"type": "refusal", "refusal": REFUSAL})
    if parts:
        message = {"type": "message", "id": f"msg_{number}", "role": "assistant", "status": "completed"}
        items.append(message | {"content": parts, "phase": "commentary" if answer.calls else "final_answer"})
    for call in answer.calls:
        item = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.name}
        items.append(item | {"arguments": call.written, "status": "completed"})
    return items


def _responses_stream(request: Request, answer: Answer, number: int) -> tuple[list, list]:
    response = {"id": f"resp_{number}", "object": "response", "created_at": 0, "model": request.model, "output": []}
    response |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": [], "status": "in_progress"}
    events = [{"type": "response.created", "response": response}]
    items = _responses_items(answer, number)
    for index, item in enumerate(items):
        blank = {"reasoning": {"encrypted_content": None}, "message": {"content": []}}.get(item["type"])
        added = item | (blank or {"arguments": ""})
        events.append({"type": "response.output_item.added", "output_index": index, "item": added})
        piece = {"type": "response.function_call_arguments.delta", "output_index": index, "item_id": item["id"]}
        events += [piece | {"delta": half} for half in _halves(item.get("arguments", ""))]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    final = response | {"output": items, "status": "completed"}
    if answer.ending == "truncated":
        final |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if answer.usage:
        total, output = _tokens(request, answer)
        final["usage"] = {
            "input_tokens": total,
            "input_tokens_details": {"cached_tokens": answer.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": output,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": total + output,
        }
    last = {"type": f"response.{final['status']}", "response": final}
    if error := answer.error:
        last = {"type": "error", "code": error.code or error.type, "message": error.message, "param": None}
    numbered = [event | {"sequence_number": index} for index, event in enumerate([*events, last])]
    return numbered[:-1], numbered[-1:]


def _completions_stream(request: Request, answer: Answer, number: int) -> tuple[list, list]:
    head = {"id": f"chatcmpl-{number}", "object": "chat.completion.chunk", "created": 0, "model": request.model}
    deltas = [{"role": "assistant"}]
    deltas += [{"reasoning_content": half} for half in _halves(answer.reasoning)]
    deltas += [{"content": half} for half in _halves(answer.text)]
    for index, call in enumerate(answer.calls):
        opening = {"index": index, "id": call.id, "type": "function", "function": {"name": call.name, "arguments": ""}}
        pieces = [{"index": index, "function": {"arguments": half}} for half in _halves(call.written)]
        deltas += [{"tool_calls": [piece]} for piece in (opening, *pieces)]
    if answer.ending == "refusal":
        deltas.append({"refusal": REFUSAL})
    events = [head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]} for delta in deltas]
    if answer.error:
        return events, [_openai_error(answer.error)]
    reason = "length" if answer.ending == "truncated" else "tool_calls" if answer.calls else "stop"
    ending = [head | {"choices": [{"index": 0, "delta": {}, "finish_reason": reason}]}]
    if answer.usage:
        total, output = _tokens(request, answer)
        usage = {"prompt_tokens": total, "completion_tokens": output, "total_tokens": total + output}
        usage["prompt_tokens_details"] = {"cached_tokens": answer.cached_tokens}
        ending.append(head | {"choices": [], "usage": usage})
    return events, [*ending, b"[DONE]"]


REFUSAL = "This request is declined."
# Each gives a reply's events in two parts: its content, and the events that end it.
STREAMS = {"anthropic": _messages_stream, "openai": _responses_stream, "compatible": _completions_stream}
ERRORS = {"anthropic": _anthropic_error, "openai": _openai_error, "compatible": _openai_error}
