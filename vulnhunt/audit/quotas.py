"""How much a process takes on. Each model has room of its own, so that one which is paused holds up no other."""

from collections.abc import Iterable
from dataclasses import dataclass

from actors import Refused
from vulnhunt.models.interface import Model

_AUDITS_MIN, _AUDITS_MAX = 16, 512
_AGENTS_MIN, _AGENTS_MAX = 16, 768
_BUILTIN_AGENTS = 64


class QueueFull(Refused):
    pass


class Unaffordable(Refused):
    """The audit could never be admitted under the daily money ceiling."""


@dataclass(frozen=True, kw_only=True)
class Quotas:
    audits_at_once: int | None = None  # for each choice of models; by default, as many as keep them busy
    large_audits_at_once: int = 8  # of those; this bounds memory, and leaves the rest of the window to small ones
    agents_at_once: int | None = None  # hunters, and again verifiers, for each model
    queued_max: int | None = None  # runs in progress, started or not
    daily_microusd: int | None = None

    def window(self, models: Iterable[Model | None]) -> int:
        """A running audit always has a request to make, so one audit for each seat of a model fills them all."""
        seats = max((each.concurrency for each in models if each), default=0)
        return self.audits_at_once or min(max(seats, _AUDITS_MIN), _AUDITS_MAX)

    def agents(self, model: Model | None) -> int:
        """Half as many again as the model has seats, for time spent in tools. More would only wait, with tickets."""
        usual = min(max(model.concurrency * 3 // 2, _AGENTS_MIN), _AGENTS_MAX) if model else _BUILTIN_AGENTS
        return self.agents_at_once or usual

    def check_queue(self, unfinished: int, more: int) -> None:
        if self.queued_max is not None and unfinished + more > self.queued_max:
            raise QueueFull(
                f"The queue holds {unfinished} audits of at most {self.queued_max}, so it has no room for {more} more. "
                "Try again later, or have the operator raise `fleet.queued_max`."
            )

    def check_cap(self, cap_microusd: int | None) -> None:
        if self.daily_microusd is None:
            return
        ceiling = f"the daily ceiling of ${self.daily_microusd / 1e6:g}"
        if cap_microusd is None:
            raise Unaffordable(f"Under {ceiling}, an audit with a model needs a cap of its own. Give --max-cost.")
        if cap_microusd > self.daily_microusd:
            raise Unaffordable(f"A cap of ${cap_microusd / 1e6:g} can never fit under {ceiling}. Lower --max-cost.")
