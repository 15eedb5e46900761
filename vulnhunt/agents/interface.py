"""What an agent is, and all that it is handed."""

from collections.abc import Sequence
from typing import Literal, Protocol

from msgspec import Struct

from sandbox.interface import Execution, File
from vulnhunt.formats.run import Usage
from vulnhunt.method.contract.assignments import Assignment, Briefing, UnitBrief
from vulnhunt.method.contract.submissions import Submission
from vulnhunt.method.target.lines import Pieces
from vulnhunt.method.target.survey import Range
from vulnhunt.source.interface import Source

SUBMITS_MAX = 3


class ToolError(Exception):
    """The agent asked for something that it cannot have. The message tells it why."""


class AgentFailed(Exception):
    """The invocation ends with no result."""

    def __init__(self, kind: Literal["failed", "refused", "model_unavailable", "cost_ceiling"], detail: str) -> None:
        super().__init__(detail)
        self.kind = kind


class Tools(Protocol):
    """Bound to one ticket. It records what it serves, and holds submissions to that record."""

    @property
    def source(self) -> Source:
        """For the survey and for analysis. Nothing read this way counts as served."""

    @property
    def briefing(self) -> Briefing: ...

    @property
    def pieces(self) -> Pieces:
        """Where to record the part of a line that was shown. It may be cited, but covers nothing."""

    async def read(self, lines: Range) -> tuple[str, ...]:
        """Serve these lines, as far as the file has them."""

    async def write_scratch(self, file: File) -> None:
        """For hunters and phase-3 verifiers, when the briefing has a toolchain."""

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        """Run `command` with sh in this agent's sandbox. The number is what a check cites."""

    async def submit(self, submission: Submission) -> None:
        """Raises `ToolError` with what was wrong, or `AgentFailed` at the third. A `Confirm` is replayed here."""

    async def hold(self, worst_microusd: int) -> None:
        """Set a request's worst case aside before sending it. May wait; raises `AgentFailed` at the ceiling."""

    async def charge(self, usage: Usage) -> None:
        """Replace the hold with what the request used."""

    def record(self, speaker: str, text: str) -> None:
        """Add to the transcript that is kept for the operator."""


class Capacity(Struct, frozen=True, kw_only=True):
    """The most that one hunter of this kind should be given."""

    units: int
    source_bytes: int


class Agent(Protocol):
    @property
    def capacity(self) -> Capacity: ...

    async def declines(self, source: Source, units: Sequence[UnitBrief]) -> dict[str, str]:
        """The handles of units that it has no means to examine, each with the reason."""

    async def failed_on(self, source: Source) -> dict[str, str]:
        """The files on which its own processing of the snapshot crashed or ran out of time, each with the reason."""

    async def work(self, assignment: Assignment, tools: Tools) -> None:
        """Return once `tools.submit` has accepted a result, or raise `AgentFailed`."""
