"""How much one agent may use, and how a model's context is shared out."""

from typing import Annotated

from msgspec import Meta, Struct, structs

from vulnhunt.agents.interface import Capacity
from vulnhunt.models.interface import Model
from vulnhunt.models.pricing import BYTES_PER_TOKEN, size

_SOURCE_SHARE = 0.4  # of the room; the rest is for line numbers, instructions and what the agent reads next
_OUTPUT_TOKENS_PER_UNIT = 200
_DEFAULT_OUTPUT_TOKENS = Model(protocol="compatible", model="").output_tokens


class AgentLimits(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The `[agents]` table of the configuration. Every limit is per invocation."""

    turns: Annotated[int, Meta(ge=2)] = 60
    tokens: Annotated[int, Meta(ge=1000)] = 3_000_000  # input and output of all requests, cached or not
    time_s: Annotated[float, Meta(gt=0)] = 3600.0
    wait_s: Annotated[float, Meta(gt=0)] = 86_400.0  # for one reply, with its time in a queue or behind a pause
    tool_output_bytes: Annotated[int, Meta(ge=1000)] = 32_000
    hunter_units: Annotated[int, Meta(ge=1, le=1000)] = 80
    hunter_source_bytes: Annotated[int, Meta(ge=1000)] = 120_000


def fitted(model: Model) -> Model:
    """Servers count the output limit against the context, so a small context cannot keep the default one."""
    share = 4 if model.output_tokens == _DEFAULT_OUTPUT_TOKENS else 2
    if share * model.output_tokens <= model.context_tokens:
        return model
    return structs.replace(model, output_tokens=max(1, model.context_tokens // 4))


def room_tokens(model: Model) -> int:
    return model.context_tokens - model.output_tokens


def tokens_in(text: str | bytes) -> int:
    return size(text) // BYTES_PER_TOKEN + 1


def capacity(model: Model, limits: AgentLimits, prefix_tokens: int) -> Capacity:
    free = room_tokens(model) - prefix_tokens
    return Capacity(
        units=max(1, min(limits.hunter_units, min(model.output_tokens, free // 2) // _OUTPUT_TOKENS_PER_UNIT)),
        source_bytes=max(1000, min(limits.hunter_source_bytes, int(free * BYTES_PER_TOKEN * _SOURCE_SHARE))),
    )
