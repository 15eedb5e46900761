"""OpenAI's Responses protocol, with nothing stored at the vendor."""

import hashlib

import orjson

from vulnhunt.models.interface import Call, Model, ModelTurn, Prompt
from vulnhunt.models.wire import NOTHING, Json, Reader, StreamError, arguments_text, usage_with_details


def request(model: Model, prompt: Prompt) -> Json:
    items: list[object] = []
    if prompt.system:
        shared = _message("system", *prompt.system)
        _mark(model, shared["content"])
        items.append(shared)
    for turn in prompt.turns:
        if isinstance(turn, ModelTurn):
            # `raw` is an array of items, which are spliced into ours.
            items += [orjson.Fragment(turn.raw[1:-1])] if turn.raw else _assistant(turn)
            continue
        for result in turn.results:
            text = f"Error: {result.text}" if result.is_error else result.text
            items.append({"type": "function_call_output", "call_id": result.call_id, "output": text or NOTHING})
        if turn.shared:
            items.append(first := _message("user", turn.shared, turn.text or NOTHING))
            _mark(model, first["content"][:1])
        elif turn.text or not turn.results:
            items.append(_message("user", turn.text or NOTHING))
    body: Json = {"model": model.model, "stream": True, "store": False, "max_output_tokens": model.output_tokens}
    body["prompt_cache_key"] = _cache_key(prompt)
    if model.effort:
        body["reasoning"] = {"effort": model.effort}
    if prompt.tools:
        body["tools"] = [
            {
                "type": "function",
                "name": tool.name,
                "description": tool.description,
                "parameters": orjson.Fragment(tool.schema),
                "strict": False,  # strict schemas cannot have optional fields
            }
            for tool in prompt.tools
        ]
    return body | {"input": items}


def _mark(model: Model, parts: list[Json]) -> None:
    """The server puts a boundary at the end of each request, and newer models match at boundaries only."""
    for part in parts if model.cache_boundaries else ():
        part["prompt_cache_breakpoint"] = {"mode": "explicit"}


def _cache_key(prompt: Prompt) -> str:
    """Sends the requests that share a prefix to the same cache."""
    shared = "\0".join((*(tool.name for tool in prompt.tools), *prompt.system))
    return hashlib.sha256(shared.encode(errors="replace")).hexdigest()[:32]


def _message(role: str, *texts: str) -> Json:
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": text} for text in texts]}


def _assistant(turn: ModelTurn) -> list[Json]:
    said = {"type": "message", "role": "assistant", "content": turn.text or NOTHING}
    return ([said] if turn.text or not turn.calls else []) + [_function_call(call) for call in turn.calls]


def _function_call(call: Call) -> Json:
    return {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": arguments_text(call)}


class ResponsesReader(Reader):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._items: list[Json] = []

    def feed(self, event: Json) -> None:
        match event.get("type"):
            case "response.output_item.added" | "response.output_text.delta":
                self.began = True
            case "response.output_item.done":
                self.began = True
                self._items.append(event["item"])
            case "response.refusal.delta":
                self.began = True
                self._refuse("")
            case "response.completed" | "response.incomplete" | "response.failed" as ending:
                self.feed_whole({"status": ending.removeprefix("response.")} | event["response"])
            case kind if kind == "error" or event.get("error"):
                raise StreamError(event)

    def feed_whole(self, document: Json) -> None:
        self.usage = usage_with_details(document.get("usage"), "input_tokens", "output_tokens")
        if document.get("error") or document["status"] == "failed":
            raise StreamError({"error": document.get("error") or "the response failed"})
        self.began = self.ended = True
        self._items = self._items or document.get("output") or []
        reason = (document.get("incomplete_details") or {}).get("reason")
        refusals = [part["refusal"] for part in self._parts() if part["type"] == "refusal"]
        if refusals or reason == "content_filter":
            self._refuse(" ".join(refusals) or "content filter")
        # llama.cpp calls a reply that it cut short "completed".
        elif reason == "max_output_tokens" or (self.usage and self.usage.output_tokens >= self.model.output_tokens):
            self._truncate()
        elif document["status"] != "completed":
            self.stop = "interrupted", f"the server ended the reply early ({reason or document['status']})"

    def _parts(self) -> list[Json]:
        return [part for item in self._items if item["type"] == "message" for part in item.get("content") or ()]

    def turn(self) -> ModelTurn:
        kept, calls = [], []
        for item in self._items:
            if item["type"] == "function_call":
                calls.append(self._call(item.get("call_id"), item.get("name"), item.get("arguments")))
                kept.append(item | _function_call(calls[-1]))
            # Nothing is stored, so the server could not look up a reasoning item that is only an id.
            elif item["type"] != "reasoning" or item.get("encrypted_content") or item.get("content"):
                kept.append(item)
        while kept and kept[-1]["type"] == "reasoning":  # refused without the item that it led to
            kept.pop()
        text = "".join(part["text"] for part in self._parts() if part["type"] == "output_text")
        return ModelTurn(text=text, calls=tuple(calls), raw=orjson.dumps(kept) if kept else b"")
