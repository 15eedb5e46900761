"""Lets one request fill a server's prompt cache before the others that share its prefix are sent.

An entry can be read only once the reply to the request that writes it has begun. Requests that are sent together would
each pay to write it.
"""

import math
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import anyio
from msgspec.structs import replace

from vulnhunt.models.interface import Model, Prompt
from vulnhunt.models.pricing import estimate_tokens

WAIT_MAX_S = 30.0
_KEPT_S = 270.0  # the shortest lifetime that vendors give an entry is five minutes from its last use
_CACHED_TOKENS_MIN = 512  # no vendor caches less


class Prefixes:
    """Those of one model at one address."""

    def __init__(self) -> None:
        self._cached_until: dict[int, float] = {}
        self._writing: dict[int, anyio.Event] = {}

    @asynccontextmanager
    async def turn(self, model: Model, prompt: Prompt) -> AsyncIterator[Callable[[], None]]:
        """Wait while another request writes this prefix. Gives what to call when the reply begins."""
        key, written = hash((prompt.tools, prompt.system, prompt.shared)), anyio.Event()
        if model.marks_boundaries and estimate_tokens(replace(prompt, turns=())) >= _CACHED_TOKENS_MIN:
            with anyio.move_on_after(WAIT_MAX_S):
                while key in self._writing:  # if the writer fails, the first to wake takes its place
                    await self._writing[key].wait()
            if self._cached_until.get(key, -math.inf) <= anyio.current_time():
                self._writing.setdefault(key, written)

        def release() -> None:
            if self._writing.get(key) is written:
                self._writing.pop(key).set()

        def begin() -> None:
            now = anyio.current_time()
            if key not in self._cached_until:
                self._cached_until = {each: until for each, until in self._cached_until.items() if until > now}
            self._cached_until[key] = now + _KEPT_S
            release()

        try:
            yield begin
        finally:
            release()
