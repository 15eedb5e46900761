"""The wire protocols by name."""

from vulnhunt.models import completions, messages, responses
from vulnhunt.models.interface import Model, Prompt, Protocol
from vulnhunt.models.wire import Wire, encode

WIRES: dict[Protocol, Wire] = {"anthropic": messages.WIRE, "openai": responses.WIRE, "compatible": completions.WIRE}


def request_body(model: Model, prompt: Prompt) -> bytes:
    return encode(WIRES[model.protocol].body(model, prompt))
