"""Anthropic's Messages protocol."""

from collections import defaultdict

import orjson

from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Call, Model, ModelTurn, Prompt, UserTurn
from vulnhunt.models.wire import NOTHING, Json, Reader, StreamError, arguments_object, count

VERSION = "2026-10-21"
_BOUNDARY = {"type": "ephemeral"}
_DELTA_FIELDS = {
    "text_delta": "text",
    "thinking_delta": "thinking",
    "signature_delta": "signature",
    "input_json_delta": "partial_json",
}


def request(model: Model, prompt: Prompt) -> Json:
    tools: list[Json] = [
        {"name": tool.name, "description": tool.description, "input_schema": orjson.Fragment(tool.schema)}
        for tool in prompt.tools
    ]
    system: list[Json] = [{"type": "text", "text": text} for text in prompt.system if text.strip()]
    messages: list[Json] = [
        {"role": "user", "content": _user(turn)}
        if isinstance(turn, UserTurn)
        else {"role": "assistant", "content": orjson.Fragment(turn.raw) if turn.raw else _assistant(turn)}
        for turn in prompt.turns
    ]
    # Four boundaries are allowed. Two end what agents share. One ends this request, and one is where the last
    # request ended: the server looks back only so far, and a turn of many parallel calls would hide it.
    # A first request has no last one, and marks the shared part of its turn.
    said = [message["content"] for message in messages if message["role"] == "user"]
    is_shared = len(said) == 1 and prompt.shared
    ends = said[0] if is_shared else [blocks[-1] for blocks in said]
    if model.cache_boundaries:
        for block in (system[-2:] or tools[-1:]) + ends[-2:]:
            block["cache_control"] = _BOUNDARY
    body: Json = {"model": model.model, "stream": True, "max_tokens": model.output_tokens}
    if model.effort:
        body["output_config"] = {"effort": model.effort}
    return body | {key: value for key, value in (("tools", tools), ("system", system), ("messages", messages)) if value}


def _user(turn: UserTurn) -> list[Json]:
    blocks: list[Json] = [
        {"type": "tool_result", "tool_use_id": r.call_id, "content": r.text or NOTHING, "is_error": r.is_error}
        for r in turn.results
    ]
    return blocks + _text(turn.shared) + _text(turn.text) or _text(NOTHING)


def _assistant(turn: ModelTurn) -> list[Json]:
    return _text(turn.text) + [_tool_use(call) for call in turn.calls] or _text(NOTHING)


def _text(text: str) -> list[Json]:
    return [{"type": "text", "text": text}] if text.strip() else []


def _tool_use(call: Call) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments_object(call)}


class MessagesReader(Reader):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._blocks: dict[int, Json] = {}
        self._pieces: defaultdict[tuple[int, str], list[str]] = defaultdict(list)
        self._counts: Json = {}
        self._has_reason = False

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "content_block_delta":
                if field := _DELTA_FIELDS.get(event["delta"]["type"]):
                    self._pieces[event["index"], field].append(event["delta"][field])
            case "content_block_start":
                self.began = True
                self._blocks[event["index"]] = event["content_block"]
            case "message_start":
                self.began = True
                self._count(event["message"].get("usage"))
            case "message_delta":
                self._count(event.get("usage"))
                self._finish(event["delta"])
            case "message_stop":
                self.ended = self._has_reason
            case _ if event.get("error"):
                raise StreamError(event)

    def feed_whole(self, document: Json) -> None:
        if document.get("error"):
            raise StreamError(document)
        self._blocks = dict(enumerate(document["content"]))
        self._count(document.get("usage"))
        self._finish(document)
        self.began, self.ended = True, self._has_reason

    def _count(self, usage: Json | None) -> None:
        self._counts |= {key: value for key, value in (usage or {}).items() if value is not None}
        cached = count(self._counts, "cache_read_input_tokens")
        written = count(self._counts, "cache_creation_input_tokens")
        if total := count(self._counts, "input_tokens") + cached + written:
            self.usage = Usage(
                requests=1,
                input_tokens=total,
                cached_tokens=cached,
                cache_write_tokens=written,
                output_tokens=count(self._counts, "output_tokens"),
            )

    def _finish(self, ending: Json) -> None:
        reason = ending.get("stop_reason")
        self._has_reason |= bool(reason)
        if reason == "refusal":
            details = ending.get("stop_details") or {}
            self._refuse(": ".join(str(details[key]) for key in ("category", "explanation") if details.get(key)))
        elif reason == "max_tokens":
            self._truncate()
        elif reason == "model_context_window_exceeded":
            self.stop = "overflow", "the reply reached the end of the model's context"
        elif reason not in (None, "end_turn", "tool_use", "stop_sequence"):
            self.stop = "interrupted", f"the server ended the reply early ({reason})"

    def turn(self) -> ModelTurn:
        for (index, field), pieces in self._pieces.items():
            self._blocks[index][field] = (self._blocks[index].get(field) or "") + "".join(pieces)
        kept, texts, calls = [], [], []
        for block in self._blocks.values():
            if block["type"] == "tool_use":
                arguments = block.get("partial_json") or block.get("input")
                calls.append(self._call(block.get("id"), block.get("name"), arguments))
                kept.append(_tool_use(calls[-1]))
            elif block["type"] == "text":
                texts.append(block["text"])
                kept += _text(block["text"])
            else:
                kept.append(block)
        if not any(block["type"] in ("text", "tool_use") for block in kept):
            kept += _text(NOTHING)
        return ModelTurn(text="".join(texts), calls=tuple(calls), raw=orjson.dumps(kept))
