"""Where the runs of this process stand. The keeper and the fleet write here, and any thread reads without waiting."""

from collections import Counter
from collections.abc import Iterable

from vulnhunt.store.rows import Status

_ENDED_MAX = 2000


class StatusCache:
    """It shows only what is committed, and is no part of any run's state."""

    def __init__(self) -> None:
        self.live: dict[str, Status] = {}  # in the order of acceptance
        self.full = ""  # why the last commit failed
        self.conducting: set[str] = set()
        self.stuck: dict[str, str] = {}  # why a run's ending could not be written
        self.endings = Counter[str]()  # by reason, or "complete"
        self.totals = Counter[str]()  # of agents, tokens and millionths of a dollar
        self.restarts = 0  # of conductors
        self._ended: dict[str, Status] = {}

    def get(self, run_id: str) -> Status | None:
        return self.live.get(run_id) or self._ended.get(run_id)

    def reset(self, unfinished: Iterable[Status]) -> None:
        self.live = {status.run_id: status for status in unfinished}

    def post(self, status: Status) -> None:
        before = self.live.get(status.run_id, status)
        self.totals["agents"] += status.agents_spent - before.agents_spent
        self.totals["tokens"] += status.tokens - before.tokens
        self.totals["microusd"] += round((status.cost_usd - before.cost_usd) * 1e6)
        if status.run_status == "in_progress":
            self.live[status.run_id] = status
        elif self.live.pop(status.run_id, None):
            self.endings[status.incomplete_reason or "complete"] += 1
            self._ended[status.run_id] = status
            if len(self._ended) > _ENDED_MAX:
                del self._ended[next(iter(self._ended))]
