"""Tokens and money. A price per million tokens in dollars is also a price per token in microdollars."""

import functools
import math
from fractions import Fraction

from msgspec.structs import replace

from vulnhunt.formats.run import Usage
from vulnhunt.models.interface import Model, ModelTurn, Price, Prompt
from vulnhunt.models.protocols import request_body

BYTES_PER_TOKEN = 3  # source code with line numbers is denser than prose
# A server adds text of its own, such as instructions for calling tools, and bills it as input.
_ADDED_TOKENS_MAX = 2048
_CACHE_WRITE_FACTOR = Fraction(5, 4)  # the surcharge for the default cache lifetime, the only one that we ask for


@functools.cache
def _rates(price: Price) -> tuple[Fraction, Fraction, Fraction, Fraction]:
    """Input, cached input, cache write and output, exactly as they were typed."""
    fresh = Fraction(str(price.input))
    cached = fresh if price.cached_input is None else Fraction(str(price.cached_input))
    written = fresh * _CACHE_WRITE_FACTOR if price.cache_write is None else Fraction(str(price.cache_write))
    return fresh, cached, written, Fraction(str(price.output))


def cost_microusd(price: Price, usage: Usage) -> int:
    fresh, cached, written, output = _rates(price)
    fresh_tokens = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
    cache = usage.cached_tokens * cached + usage.cache_write_tokens * written
    return math.ceil(fresh_tokens * fresh + cache + usage.output_tokens * output)


def worst_case_microusd(model: Model, prompt: Prompt) -> int:
    """The most that one request can cost: each byte a token at the dearest rate, and a full reply. 0 if unpriced."""
    if model.price is None:
        return 0
    *inputs, output = _rates(model.price)
    tokens = len(request_body(model, prompt)) + _ADDED_TOKENS_MAX
    return math.ceil(tokens * max(inputs) + model.output_tokens * output)


def estimate_tokens(prompt: Prompt) -> int:
    """About how many input tokens `prompt` is, erring high for English and code."""
    total = sum(len(tool.name) + size(tool.description) + len(tool.schema) for tool in prompt.tools)
    total += sum(map(size, prompt.system))
    for turn in prompt.turns:
        if isinstance(turn, ModelTurn):
            total += len(turn.raw) or size(turn.text) + sum(size(call.arguments) for call in turn.calls)
        else:
            total += size(turn.shared) + size(turn.text)
            total += sum(len(result.call_id) + size(result.text) for result in turn.results)
    return math.ceil(total / BYTES_PER_TOKEN)


def priced(model: Model, usage: Usage) -> Usage:
    if model.price is None:
        return replace(usage, unpriced=True)
    return replace(usage, cost_microusd=cost_microusd(model.price, usage))


def size(text: str | bytes) -> int:
    """In bytes."""
    return len(text) if isinstance(text, bytes) or text.isascii() else len(text.encode(errors="replace"))
