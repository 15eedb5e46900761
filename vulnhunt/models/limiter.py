"""The limits of one model, shared by every audit that uses it.

A request first waits for one of `concurrency` turns, which the groups share fairly, and keeps it through its retries.
Each attempt then passes the gate. When the server pushes back, the gate shuts for everyone, and reopens for a single
request. Each request that the model starts on lets two more through, so the load doubles back and never storms.
Where hosts share the model, an attempt that has passed the gate still needs a permit.
"""

import math
import random
from collections import Counter

import anyio

from actors.turns import Turns
from vulnhunt.models.interface import Failure, Model, ModelState
from vulnhunt.models.prefixes import Prefixes
from vulnhunt.models.specs import describe

BACKOFF_S = 0.5
BACKOFF_MAX_S = 30.0


def backoff_s(failures: int) -> float:
    return min(BACKOFF_S * 2.0 ** min(failures - 1, 16), BACKOFF_MAX_S) * random.uniform(0.75, 1)


class Limiter:
    def __init__(self, model: Model, shared_as: str = "") -> None:
        self.shared_as = shared_as
        self.errors = Counter[str]()
        self.paused = ""
        self.is_well = False  # the last request reached the model
        self.proven = False  # a real turn has been answered, so the settings are right
        self.takes_boundaries = True
        self.takes_max_tokens = True
        self.prefixes = Prefixes()
        self.setbacks = 0  # times the gate has shut since the model last started on a request
        self.troubled_since = 0.0
        self.round = 0  # counts the times the gate has shut
        self.verdicts = 0  # counts the times that everyone waiting was turned away
        self._verdict = Failure("exhausted", "")
        self._name = describe(model)
        self.turns = Turns(model.concurrency)
        self.spacing_s = 0.0
        self._in_flight = 0
        self._gate = anyio.Lock(fast_acquire=True)
        self._changed = anyio.Event()
        self._shut_until = -math.inf
        self._next_start = -math.inf
        self._window = math.inf
        self._unanswered = 0

    def tighten(self, model: Model) -> None:
        """Two entries of the configuration may name one model. The stricter limits hold for both."""
        self.turns.resize(min(self.turns.size, model.concurrency))
        if model.requests_per_minute:
            self.spacing_s = max(self.spacing_s, 60 / model.requests_per_minute)

    def state(self) -> ModelState:
        return ModelState(
            model=self._name,
            in_flight=self._in_flight,
            waiting=self.turns.taken + self.turns.waiting - self._in_flight,
            paused=self.paused,
            errors=tuple(sorted(self.errors.items())),
        )

    async def admit(self, verdicts_seen: int, patience_s: float) -> "Attempt | Failure":
        """Wait until a request may be sent, or until there is no point. An attempt must be closed."""
        async with self._gate:
            while self.verdicts == verdicts_seen:
                now = anyio.current_time()
                if self._shut_until - now > patience_s and not self.paused:
                    wait_s = self._shut_until - now
                    return Failure("exhausted", f"the server asks for a wait of {wait_s:.0f} s, more than timeout_s")
                opens = max(self._shut_until, self._next_start)
                if now >= opens and self._unanswered < self._window:
                    self._next_start = now + self.spacing_s
                    return Attempt(self)
                self._changed = anyio.Event()
                with anyio.CancelScope(deadline=opens if now < opens else math.inf):
                    await self._changed.wait()
        return self._verdict

    def shut(self, attempt: "Attempt", wait_s: float | None) -> float:
        """Hold everyone back, and say for how long. Requests that bounce together are one setback."""
        now = anyio.current_time()
        if attempt.round == self.round:
            self.troubled_since = self.troubled_since if self.setbacks else now
            self.round += 1
            self.setbacks += 1
            self._window = 1
            wait_s = wait_s or backoff_s(self.setbacks)
        if wait_s:
            self._shut_until = max(self._shut_until, now + wait_s)
        self._changed.set()
        return wait_s or 0

    def give_way(self, wait_s: float) -> None:
        """The server has pushed back on another host."""
        self._shut_until = max(self._shut_until, anyio.current_time() + wait_s)
        self._window = 1
        self._changed.set()

    def turn_away(self, failure: Failure) -> None:
        """Answer everyone who waits with `failure`, so that each need not find it out. Later requests try afresh."""
        self._verdict = failure
        self.verdicts += 1
        self.setbacks = 0
        self._changed.set()


class Attempt:
    """One request between the gate and the end of its reply."""

    def __init__(self, limiter: Limiter) -> None:
        self.round = limiter.round
        self._limiter = limiter
        self._unanswered = True
        self._sent = False
        limiter._unanswered += 1

    def send(self) -> None:
        self._sent = True
        self._limiter._in_flight += 1

    def begin(self) -> None:
        """The model has started on it. That is news only if it was sent since the gate last shut."""
        limiter = self._limiter
        if self.round == limiter.round:
            limiter.paused, limiter.setbacks = "", 0
            limiter._window += 1
        self._answer()

    def close(self) -> None:
        self._limiter._in_flight -= self._sent
        self._answer()

    def _answer(self) -> None:
        if self._unanswered:
            self._unanswered = False
            self._limiter._unanswered -= 1
            self._limiter._changed.set()
