"""Where the runs of this process stand, as last committed. The keeper writes it, and any thread reads it at once."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

from msgspec.structs import replace

from vulnhunt.audit.keeper.lease import Lease
from vulnhunt.method.state.rows import Audit
from vulnhunt.store.hosts import Host
from vulnhunt.store.rows import HELD, QUEUED, Status

_ENDED_MAX = 2000


class Statuses(Protocol):
    """The readers' side."""

    def get(self, run_id: str) -> Status | None:
        """With why it waits. None for a run of another process, or one that ended long ago."""

    def stuck(self, run_id: str) -> str:
        """Why the run cannot go on until somebody mends the store."""

    def full(self) -> str:
        """Why some run cannot be written for lack of room."""

    def counts(self) -> Counter[str]:
        """How many runs are `preparing`, `held`, `queued` and `running`. All but the first count every host's."""

    def hosts(self) -> tuple[Host, ...]:
        """The daemons of a shared database, as last heard of."""

    def out_of_touch(self) -> str:
        """Why a shared database cannot be used."""

    @property
    def endings(self) -> Mapping[str, int]:
        """By reason, or "complete"."""

    @property
    def totals(self) -> Mapping[str, int]:
        """Of `agents`, `tokens` and `microusd`."""


class StatusCache:
    def __init__(self, lease: Lease | None) -> None:
        self._lease = lease
        self.live: dict[str, Status] = {}  # in the order of acceptance
        self.reserved: set[str] = set()
        self.conducted: dict[str, str] = {}  # with why its ending is stuck, if it is
        self.no_room: dict[str, str] = {}  # why each one's last write failed
        self.endings = Counter[str]()
        self.totals = Counter[str]()
        self._ended: dict[str, Status] = {}

    def get(self, run_id: str) -> Status | None:
        if (status := self.live.get(run_id)) is None:
            return self._ended.get(run_id)
        why = self.stuck(run_id) or self.out_of_touch() or {"held": HELD, "queued": QUEUED}.get(self._state(status))
        return replace(status, waiting=why) if why else status

    def stuck(self, run_id: str) -> str:
        return self.no_room.get(run_id) or self.conducted.get(run_id, "")

    def full(self) -> str:
        return next(iter(self.no_room.copy().values()), "")

    def counts(self) -> Counter[str]:
        preparing = Counter(preparing=len(self.reserved))
        if self._lease is None or not self._lease.is_daemon:
            return Counter(map(self._state, self.live.copy().values())) + preparing
        beat = self._lease.last
        running, queued = sum(each.running for each in beat.hosts), sum(each.count for each in beat.waiting)
        return Counter(running=running, queued=queued, held=beat.held) + preparing

    def unfinished(self) -> int:
        return self.counts().total() if self._lease else len(self.live) + len(self.reserved)

    def hosts(self) -> tuple[Host, ...]:
        return self._lease.last.hosts if self._lease else ()

    def out_of_touch(self) -> str:
        return self._lease.trouble if self._lease else ""

    def _state(self, status: Status) -> str:
        is_taken = self._lease is not None and self._lease.is_daemon
        if is_taken or status.run_id in self.conducted or status.phase == "reporting":
            return "running"
        return "held" if status.held else "queued"

    def reset(self, unfinished: Iterable[Status]) -> None:
        self.live = {status.run_id: status for status in unfinished}

    def drop(self, run_id: str) -> None:
        """It is no longer this process's."""
        for runs in (self.live, self.conducted, self.no_room):
            runs.pop(run_id, None)

    def post(self, status: Status) -> None:
        run_id, before = status.run_id, self.live.get(status.run_id, status)
        self.no_room.pop(run_id, None)
        self.totals["agents"] += status.agents_spent - before.agents_spent
        self.totals["tokens"] += status.tokens - before.tokens
        self.totals["microusd"] += round((status.cost_usd - before.cost_usd) * 1e6)
        if status.run_status == "in_progress":
            self.live[run_id] = status
        elif run_id in self.live:
            self.endings[status.incomplete_reason or "complete"] += 1
            self._ended[run_id] = status
            del self.live[run_id]
            self.conducted.pop(run_id, None)
            if len(self._ended) > _ENDED_MAX:
                del self._ended[next(iter(self._ended))]


def status_of(before: Status, audit: Audit) -> Status:
    tally, progress = audit.tally, audit.progress
    ended = progress.phase == "ended"
    return replace(
        before,
        phase=progress.phase,
        wave=progress.wave,
        held=before.held and not ended,
        ended_at=progress.ended_at if ended else None,
        run_status="in_progress" if not ended else "incomplete" if progress.ending else "complete",
        incomplete_reason=progress.ending.reason if ended and progress.ending else None,
        agents_spent=len(audit.tickets),
        agents_running=tally["open"],
        tokens=tally["tokens"],
        cost_usd=tally["cost"] / 1e6,
        units=len(audit.works) - tally["unit:out_of_scope"] - tally["unit:not_applicable"],
        units_examined=tally["unit:covered"] + tally["unit:candidate"],
        units_open=tally["unit:planned"] + tally["unit:in_progress"],
        candidates_open=len(audit.candidates) - tally["stage:final"] - tally["stage:merged"],
        confirmed=tally["verdict:confirmed"],
        leads=tally["verdict:needs_validation"],
        rejected=tally["verdict:rejected"],
    )
