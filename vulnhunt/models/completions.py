"""Chat Completions, as vLLM, llama.cpp, Ollama and OpenRouter speak it."""

from collections import defaultdict
from typing import Any

import orjson

from vulnhunt.models.interface import Model, ModelTurn, Prompt
from vulnhunt.models.wire import NOTHING, Json, Reader, StreamError, arguments_text, usage_with_details

_REASONING = ("reasoning", "reasoning_content")


def request(model: Model, prompt: Prompt) -> Json:
    # Many chat templates allow one system message only.
    messages: list[object] = [{"role": "system", "content": "\n\n".join(prompt.system)}] if prompt.system else []
    for turn in prompt.turns:
        if isinstance(turn, ModelTurn):
            messages.append(orjson.Fragment(turn.raw) if turn.raw else _assistant(turn))
            continue
        for result in turn.results:
            text = f"Error: {result.text}" if result.is_error else result.text
            messages.append({"role": "tool", "tool_call_id": result.call_id, "content": text or NOTHING})
        if turn.text or not turn.results:
            _say(messages, turn.shared + turn.text or NOTHING)
    if model.marks_boundaries:
        _mark_boundaries(messages, prompt)
    body: Json = {"model": model.model, "stream": True, "stream_options": {"include_usage": True}}
    body[model.output_field] = model.output_tokens
    if model.effort:
        body["reasoning_effort"] = model.effort
    if prompt.tools:
        body["tools"] = [
            {
                "type": "function",
                "function": {"name": t.name, "description": t.description, "parameters": orjson.Fragment(t.schema)},
            }
            for t in prompt.tools
        ]
    return body | {"messages": messages}


def _mark_boundaries(messages: list[object], prompt: Prompt) -> None:
    """As over Messages: after each shared block, at the end of this request, and at the end of the last."""
    shared: list[Json] = []
    ends: list[Json] = []
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        if isinstance(message, dict) and message["role"] != "assistant":
            texts = prompt.system if message["role"] == "system" else (message["content"],)
            if prompt.shared and message["role"] == "user" and not ends:
                texts = (prompt.shared, message["content"].removeprefix(prompt.shared))
            message["content"] = [{"type": "text", "text": text} for text in texts if text.strip()] or NOTHING
            if message["content"] is NOTHING:
                continue
            if message["role"] == "system":
                shared = message["content"]
            elif not isinstance(following, dict) or following["role"] == "assistant":
                ends += message["content"]
    for part in shared[-2:] + ends[-2:]:
        part["cache_control"] = {"type": "ephemeral"}


def _say(messages: list[object], text: str) -> None:
    """A reminder may follow the user's last message directly, and many chat templates refuse two in a row."""
    if messages and isinstance(last := messages[-1], dict) and last["role"] == "user":
        last["content"] += f"\n\n{text}"
    else:
        messages.append({"role": "user", "content": text})


def _assistant(turn: ModelTurn) -> Json:
    message: Json = {"role": "assistant", "content": turn.text or (None if turn.calls else NOTHING)}
    if turn.calls:
        message["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments_text(call)}}
            for call in turn.calls
        ]
    return message


class CompletionsReader(Reader):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._texts: defaultdict[str, list[str]] = defaultdict(list)
        self._details: list[Json] = []
        self._calls: list[Json] = []
        self._call_at: dict[object, Json] = {}

    def feed(self, event: Json) -> None:
        self.usage = usage_with_details(event.get("usage"), "prompt_tokens", "completion_tokens") or self.usage
        if event.get("error"):
            raise StreamError(event)
        for choice in (event.get("choices") or ())[:1]:
            if choice.get("error"):
                raise StreamError(choice)
            self._take(choice.get("delta") or choice.get("message") or {})
            if reason := choice.get("finish_reason"):
                self._finish(reason, choice.get("native_finish_reason"))

    def feed_whole(self, document: Json) -> None:
        self.feed(document)

    def _take(self, delta: Json) -> None:
        for key in ("content", "refusal", *_REASONING):
            if piece := delta.get(key):
                self.began = True
                self._texts[key].append(_plain(piece))
        for detail in delta.get("reasoning_details") or ():
            self.began = True
            self._take_detail(detail)
        for piece in delta.get("tool_calls") or ():
            self.began = True
            self._take_call(piece)

    def _take_detail(self, detail: Json) -> None:
        """OpenRouter streams a reasoning block in pieces, and wants it back whole."""
        last = self._details[-1] if self._details else {}
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(detail.get("type", ""))
        if key and (last.get("type"), last.get("index")) == (detail["type"], detail.get("index")):
            joined = (last.get(key) or "") + (detail.get(key) or "")
            last.update({name: value for name, value in detail.items() if value} | {key: joined})
        else:
            self._details.append(detail)

    def _take_call(self, piece: Json) -> None:
        function = piece.get("function") or {}
        call = self._call_at.get(piece.get("index"))
        if call is None and self._calls and not function.get("name"):
            # Some servers send a call's arguments under another index than its name.
            owner = next((each for each in self._calls if each["id"] and each["id"] == piece.get("id")), None)
            call = owner if piece.get("id") else self._calls[-1]
        # Some servers number every call 0, or not at all: a name under another id, or under none, starts a new one.
        another = (piece.get("id") or None) != call["id"] if call and piece.get("id") else piece.get("index") is None
        if call is None or (another and function.get("name")):
            call = self._call_at[piece.get("index")] = {"id": None, "name": None, "arguments": [], "extra": None}
            self._calls.append(call)
        call["id"] = call["id"] or piece.get("id")
        call["name"] = call["name"] or function.get("name")
        call["extra"] = call["extra"] or piece.get("extra_content")  # Gemini's signature of its reasoning
        if arguments := function.get("arguments"):
            call["arguments"].append(arguments if isinstance(arguments, str) else orjson.dumps(arguments).decode())

    def _finish(self, reason: str, native: object) -> None:
        self.began = self.ended = True
        if reason == "content_filter" or native == "refusal" or "refusal" in self._texts:
            self._refuse("".join(self._texts.get("refusal", ())) or "content filter")
        elif reason in ("length", "model_length"):
            self._truncate()
        elif reason in ("error", "abort", "insufficient_system_resource"):
            self.stop = "interrupted", f"the server ended the reply early ({reason})"

    def turn(self) -> ModelTurn:
        calls = tuple(self._call(call["id"], call["name"], "".join(call["arguments"])) for call in self._calls)
        text = "".join(self._texts.get("content", ()))
        message = _assistant(ModelTurn(text=text, calls=calls))
        for sent, call in zip(message.get("tool_calls", ()), self._calls, strict=True):
            if call["extra"]:
                sent["extra_content"] = call["extra"]
        message |= {key: "".join(self._texts[key]) for key in _REASONING if key in self._texts}
        if self._details:
            message["reasoning_details"] = self._details
        return ModelTurn(text=text, calls=calls, raw=orjson.dumps(message))


def _plain(content: Any) -> str:
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)
