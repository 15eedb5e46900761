"""The wire protocols by name."""

import json
from collections.abc import Callable
from typing import NamedTuple

import orjson

from vulnhunt.models import completions, extras, messages, responses
from vulnhunt.models.interface import Model, Prompt, Protocol
from vulnhunt.models.wire import Json, Reader


class Wire(NamedTuple):
    path: str
    request: Callable[[Model, Prompt], Json]
    reader: Callable[[Model], Reader]


WIRES: dict[Protocol, Wire] = {
    "anthropic": Wire("/v1/messages", messages.request, messages.MessagesReader),
    "openai": Wire("/responses", responses.request, responses.ResponsesReader),
    "compatible": Wire("/chat/completions", completions.request, completions.CompletionsReader),
}


def request_body(model: Model, prompt: Prompt) -> bytes:
    body = extras.merged(WIRES[model.protocol].request(model, prompt), model.body)
    try:
        return orjson.dumps(body)
    except orjson.JSONEncodeError:
        # A file name that is not UTF-8 reaches us as lone surrogates, which no server accepts.
        text = json.dumps(body, ensure_ascii=False, separators=(",", ":"), default=_unfold)
        return text.encode(errors="replace")


def _unfold(fragment: orjson.Fragment) -> object:
    return orjson.loads(orjson.dumps(fragment))
