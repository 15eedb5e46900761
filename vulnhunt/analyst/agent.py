"""The built-in analyst as an agent: it fills every role, through the same tools and gates as a model."""

from collections.abc import Awaitable, Callable, Sequence
from typing import assert_never

import anyio
from msgspec.structs import asdict

from vulnhunt.agents.interface import AgentFailed, Capacity, ToolError, Tools
from vulnhunt.analyst.interface import Analysis
from vulnhunt.analyst.roles import critic, hunter, recon, verifier
from vulnhunt.analyst.roles.leads import Leads
from vulnhunt.method.contract.assignments import (
    Assignment,
    Criticise,
    HuntUnits,
    Pointer,
    Reconnoitre,
    ReviewRecord,
    UnitBrief,
    Validate,
)
from vulnhunt.method.state.events import HuntByRules
from vulnhunt.source import version
from vulnhunt.source.interface import Source

_SNAPSHOTS_MAX = 16  # a daemon's one analyst serves audit after audit


async def _analyse(source: Source) -> Analysis:
    from vulnhunt.analyst.analysis import analyse  # the parser and the rules load only when a target is analysed

    return await analyse(source)


class _Slot:
    def __init__(self) -> None:
        self.lock = anyio.Lock()
        self.leads: Leads | None = None


class Analyst:
    """Its answers depend on the snapshot and the assignment alone: nothing passes from one invocation to the next."""

    capacity = Capacity(units=500, source_bytes=256 << 20)

    def __init__(self, analyse: Callable[[Source], Awaitable[Analysis]] = _analyse) -> None:
        self._analyse = analyse
        self._rules: str | None = version.AT_START
        self._slots: dict[tuple[str, str], _Slot] = {}

    async def declines(self, source: Source, units: Sequence[UnitBrief]) -> dict[str, str]:
        leads = await self._leads(source)
        return {unit.handle: hunter.no_rules(source, unit) for unit in units if not leads.rules_for(source, unit)}

    async def failed_on(self, source: Source) -> dict[str, str]:
        leads = await self._leads(source)
        return {path: leads.skipped[path] for path in leads.analysis.failed}

    async def hints(self, source: Source) -> tuple[Pointer, ...]:
        """Its leads, for model hunters. One that leaves its handler is also pointed at from its entry point."""
        hints, analysis = [], (await self._leads(source)).analysis
        for lead in (*analysis.leads, *analysis.notes):
            cause, entry = lead.root_cause, lead.trace[0]
            text = f"{lead.title} (CWE-{lead.cwe})"
            hints.append(Pointer(cause.file, cause.line, f"{text}: {cause.description}"))
            if lead.entry_point and not lead.entry_point.range.holds(cause.file, cause.line):
                hints.append(Pointer(entry.file, entry.line, f"{text}: leads to {cause.file}:{cause.line}"))
        return tuple(hints)

    async def work(self, assignment: Assignment, tools: Tools) -> None:
        leads = await self._leads(tools.source)
        try:
            match assignment:
                case Reconnoitre():
                    await tools.submit(recon.reconnoitre(assignment, tools.source, tools.briefing, leads))
                case HuntUnits():
                    hunt = await hunter.hunt(assignment, tools, leads)
                    await tools.submit(HuntByRules(**asdict(hunt), rules=self._rules))
                case Criticise():
                    await tools.submit(critic.criticise(assignment, tools.source, tools.briefing, leads))
                case Validate():
                    await verifier.validate(assignment, tools, leads)
                case ReviewRecord():
                    await tools.submit(await verifier.review(assignment, tools, leads))
                case _:
                    assert_never(assignment)
        except ToolError as error:
            # Asking again would give the same answer.
            raise AgentFailed("failed", f"The built-in analyst's result was refused: {error}") from error

    async def _leads(self, source: Source) -> Leads:
        key = (str(source.root), source.manifest.source_ref.snapshot)
        slot = self._slots[key] = self._slots.pop(key, _Slot())
        if len(self._slots) > _SNAPSHOTS_MAX:
            del self._slots[next(iter(self._slots))]
        async with slot.lock:
            if slot.leads is None:
                analysis = await self._analyse(source)
                self._rules = self._rules and await anyio.to_thread.run_sync(version.in_force)
                slot.leads = Leads(analysis)
            return slot.leads
