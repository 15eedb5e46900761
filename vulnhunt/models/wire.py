"""What the three wire protocols have in common: how calls are written and how a stream is read."""

import random
from abc import ABC, abstractmethod
from typing import Any, Literal, TypeAlias

import orjson

from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Call, Model, ModelTurn

Json: TypeAlias = dict[str, Any]

# Servers refuse a conversation that holds an empty message.
NOTHING = "(empty)"
_TOKENS_MAX = 1 << 32


class StreamError(Exception):
    """The server reported an error inside a successful response."""

    def __init__(self, document: Json) -> None:
        self.body = orjson.dumps(document)


class Reader(ABC):
    """Gathers one reply from its events. A malformed event raises whatever it trips over."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.began = False  # the model has started, so the request is billed
        self.ended = False  # the server has said why the reply ends
        self.usage: Usage | None = None
        self.stop: tuple[Literal["truncated", "refused", "overflow", "interrupted"], str] | None = None
        self._ids: set[str] = set()

    @abstractmethod
    def feed(self, event: Json) -> None: ...

    @abstractmethod
    def feed_whole(self, document: Json) -> None:
        """Take the reply of a server that does not stream."""

    @abstractmethod
    def turn(self) -> ModelTurn: ...

    def _truncate(self) -> None:
        self.stop = "truncated", f"the reply reached the output limit of {self.model.output_tokens:,} tokens"

    def _refuse(self, why: object) -> None:
        self.stop = "refused", str(why or "no reason was given")

    def _call(self, call_id: object, name: object, arguments: object) -> Call:
        """Some servers give no ids, or the same one twice, and some give arguments as an object."""
        if not isinstance(call_id, str) or not call_id or call_id in self._ids:
            call_id = f"call_{random.getrandbits(64):016x}"
        self._ids.add(call_id)
        written = arguments if isinstance(arguments, str) else orjson.dumps(arguments or {}).decode()
        return Call(call_id, str(name or "unnamed"), written.strip() or "{}")


def arguments_object(call: Call) -> Json:
    """Servers parse the calls that are sent back to them, and refuse the conversation over a broken one."""
    try:
        parsed = orjson.loads(call.arguments)
        orjson.dumps([[[[[[[[parsed]]]]]]]])  # it must still be writable at its depth in a request
    except (orjson.JSONDecodeError, orjson.JSONEncodeError):
        return {}
    return parsed if isinstance(parsed, dict) else {}


def arguments_text(call: Call) -> str:
    return call.arguments if arguments_object(call) else "{}"


def count(document: Json | None, key: str) -> int:
    value = document.get(key) if isinstance(document, dict) else None
    return int(value) if isinstance(value, int | float) and 0 <= value < _TOKENS_MAX else 0


def usage_with_details(usage: Json | None, input_key: str, output_key: str) -> Usage | None:
    """Usage in OpenAI's two forms. No prompt is empty, so an input of zero means that nobody counted."""
    if not usage or not (total := count(usage, input_key)):
        return None
    details = usage.get(f"{input_key}_details")
    cached = min(count(details, "cached_tokens"), total)
    return Usage(
        requests=1,
        input_tokens=total,
        cached_tokens=cached,
        cache_write_tokens=min(count(details, "cache_write_tokens"), total - cached),
        # Some servers leave reasoning out of the output count and in the total.
        output_tokens=max(count(usage, output_key), count(usage, "total_tokens") - total),
    )
