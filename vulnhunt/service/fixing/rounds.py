"""From a finding to a patch or a reason. In each round a fresh fixer writes, and a fresh challenger attacks."""

import shutil
from collections.abc import Awaitable, Callable, Mapping, Set
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import anyio
from msgspec.structs import replace

from actors import Address
from sandbox.interface import Line
from vulnhunt.agents.interface import AgentFailed, ToolError
from vulnhunt.agents.limits import AgentLimits
from vulnhunt.agents.patching import Brief, converse
from vulnhunt.agents.reader import no_such_path, plain_path
from vulnhunt.agents.toolset import Extra
from vulnhunt.audit.allowance import Allowance
from vulnhunt.formats.fixes import Attempt, Result
from vulnhunt.formats.project import Tests
from vulnhunt.formats.records import Confirmed
from vulnhunt.formats.terms import visible
from vulnhunt.method.contract import fixing
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.contract.fixing import Challenge, Inputs, Proposal
from vulnhunt.method.target.masking import Masker
from vulnhunt.models.interface import GatewayMessage, Model
from vulnhunt.service.fixing.challenges import Contest
from vulnhunt.service.fixing.tools import PatchingTools
from vulnhunt.service.fixing.trials import Finding, Runner, moved, told
from vulnhunt.source.interface import SourceError
from vulnhunt.source.patches import Change, as_diff, changes_of, copy_snapshot
from vulnhunt.source.reader import open_source

_CHALLENGERS_MAX = 2  # of one patch; the second only if the first came to no result
_AGENTS_OWN = ("failed", "refused")  # faults that the next agent need not meet


@dataclass(frozen=True, kw_only=True)
class Shared:
    """What the findings of one command have in common."""

    model: Model
    verifier_model: Model
    gateway: Address[GatewayMessage]
    limits: AgentLimits
    allowance: Allowance
    briefing: Briefing
    facts: tuple[tuple[str, str], ...]
    masker: Masker
    tests: Tests | None
    project_paths: Set[str]
    rounds: int
    scratch: Path  # where the patched copy is made
    say: Callable[[str], None]
    keep_transcript: Callable[[str, str], None]


@dataclass
class Candidate:
    """A patch that has passed all but its challenger."""

    changes: Mapping[str, Change]
    diff: bytes
    runner: Runner
    contest: Contest


@dataclass
class Rounds:
    shared: Shared
    record: Confirmed
    finding: Finding
    places: tuple[Line, ...]  # the record's others, where they are now
    attempts: list[Attempt] = field(default_factory=list)
    candidate: Candidate | None = None
    _refuting: list[Challenge] = field(default_factory=list)  # every later patch must pass these too

    async def run(self) -> tuple[Result, str]:
        """With `patched`, the patch is `candidate`. Raises `Undecided`, or `AgentFailed` if no agent can go on."""
        outcome: tuple[Result, str] = ("undecided", "No fixer ran.")
        for _ in range(self.shared.rounds):
            before = len(self.attempts)
            failure = await self._write()
            if self.candidate:
                outcome = await self._challenge(self.candidate)
                if outcome[0] != "refused":
                    break
            elif not failure:
                return "refused", f"The fixer gave no patch: {self.attempts[-1].summary}"
            elif self.attempts[before:]:
                outcome = "refused", self.attempts[-1].refusal
            elif not self.attempts:
                outcome = "undecided", f"The fixer came to no result: {failure}"
        return outcome

    def _brief(self, **more: Any) -> Brief:
        finding, facts = self.finding, self.shared.facts
        return Brief(
            record=self.record, facts=facts, reproduction=finding.reproduction, is_analysts=finding.is_analysts, **more
        )

    @property
    def _lines(self) -> tuple[Line, ...]:
        return self.finding.watch.cause, *self.finding.watch.steps, *self.places

    async def _write(self) -> str:
        """Why the fixer failed, if it did."""
        shared, finding, self.candidate = self.shared, self.finding, None
        agent = shared.allowance.draw("fixer", followers=1)
        shared.say(f"{agent} is writing a patch")

        async def accept(proposal: Proposal) -> None:
            self.attempts.append(Attempt(fixer=agent, summary=proposal.summary))
            try:
                self.candidate = await self._try(proposal) if proposal.edits else None
            except (ToolError, SourceError) as error:
                self._note(refusal=str(error))
                shared.say(f"refused: {str(error).splitlines()[0]}")
                raise ToolError(str(error)) from None

        refused = tuple((each.diff, each.refusal) for each in self.attempts if each.diff)[-3:]
        receipts = (finding.benign, finding.hostile)
        brief = self._brief(role="fixer", lines=self._lines, receipts=receipts, tests=shared.tests, refused=refused)
        brief = replace(brief, benign_was_refused=finding.benign_was_refused)
        return await self._converse(agent, brief, shared.model, finding.original, accept, {})

    async def _try(self, proposal: Proposal) -> Candidate:
        """Raises `ToolError` or `SourceError` with why the patch is refused."""
        shared, finding, original = self.shared, self.finding, self.finding.original
        source = original.source
        edits = [replace(each, path=plain_path(each.path)) for each in proposal.edits]
        for edit in edits:
            if edit.path not in source.files:
                raise ToolError(f"{no_such_path(source, edit.path)} A patch can change only files that the target has.")
            if why := fixing.off_limits(source.files[edit.path], shared.tests, shared.project_paths):
                raise ToolError(f"A patch may not change {visible(edit.path)}: {why}.")

        def make() -> tuple[dict[str, Change], bytes]:
            changes = changes_of(source.root, edits)
            shutil.rmtree(shared.scratch, ignore_errors=True)
            copy_snapshot(source.root, source.manifest, shared.scratch / str(len(self.attempts)), changes)
            return changes, as_diff(changes, source.manifest.source_ref)

        changes, diff = await anyio.to_thread.run_sync(make)
        self._note(diff=diff.decode(errors="replace"))
        patched = await open_source(shared.scratch / str(len(self.attempts)))
        runner = Runner("patched", patched, original.broker, original.toolchain)
        contest = Contest(
            finding, runner, changes, shared.briefing.startups, shared.masker, has_places=bool(self.places)
        )
        try:
            if refusal := await finding.refusal(runner, changes):
                raise ToolError(refusal)
            for challenge in self._refuting:
                await contest.replay(challenge)
            if contest.refusal:
                raise ToolError(contest.refusal)
            if shared.tests and not fixing.passes(receipt := await runner.test(shared.tests)):
                raise ToolError(f"The target's tests fail with this patch.\nTheir trial {told(receipt)}")
        finally:
            self._note(trials=tuple(runner.tried))
        return Candidate(changes, diff, runner, contest)

    async def _challenge(self, candidate: Candidate) -> tuple[Result, str]:
        shared, contest, changes = self.shared, candidate.contest, candidate.changes
        lines = (
            *(moved(each, changes) for each in self._lines),
            *(Line(path, n) for path, each in changes.items() for n in each.starts),
        )
        receipts = tuple(await self.finding.pair(candidate.runner, changes))
        brief = self._brief(role="challenger", lines=lines, receipts=receipts, diff=self.attempts[-1].diff)
        extras = {"try_inputs": Extra(Inputs, contest.try_inputs)}
        try:
            for _ in range(_CHALLENGERS_MAX):
                self._note(challenger=(agent := shared.allowance.draw("challenger")))
                shared.say(f"the patch passed its trials, and {agent} is trying to get round it")
                failure = await self._converse(
                    agent, brief, shared.verifier_model, candidate.runner, contest.accept, extras
                )
                if contest.refusal or not failure:
                    break
        finally:
            harnesses, trials = tuple(contest.harnesses.values()), tuple(candidate.runner.tried)
            self._note(refusal=contest.refusal, assessment=contest.assessment, harnesses=harnesses, trials=trials)
        if contest.evidence:
            shared.say(f"refused: {contest.refusal.splitlines()[0]}")
            self._refuting.append(contest.evidence)
            return "refused", contest.refusal
        if failure:
            return "undecided", f"No challenger put the patch to a real test, so it is not handed over: {failure}"
        self._note(attacks_held=contest.attacks_held, uses_kept=contest.uses_kept)
        return "patched", self.attempts[-1].summary

    async def _converse(
        self,
        agent: str,
        brief: Brief,
        model: Model,
        runner: Runner,
        accept: Callable[[Any], Awaitable[None]],
        extras: Mapping[str, Extra],
    ) -> str:
        """Why the agent failed, if it did."""
        shared = self.shared
        tools = PatchingTools(runner, shared.briefing, shared.allowance)
        try:
            await converse(brief, model, shared.gateway, shared.limits, tools, accept, extras)
        except AgentFailed as failure:
            if failure.kind not in _AGENTS_OWN:
                raise
            return str(failure) or failure.kind
        finally:
            await tools.close()
            shared.keep_transcript(agent, shared.masker.text("".join(tools.transcript)))
        return ""

    def _note(self, **fields: Any) -> None:
        self.attempts[-1] = replace(self.attempts[-1], **fields)
