"""The tools of one ticket. They record what the agent was served, and accept no result that says more."""

import math
from collections.abc import Mapping, Sequence
from itertools import islice
from typing import NoReturn

import anyio
import msgspec

from actors import Address
from sandbox.interface import Execution, File, Receipt
from vulnhunt.agents.interface import AgentFailed, ToolError
from vulnhunt.audit.agent_sandbox import AgentSandbox
from vulnhunt.audit.bank import BankMessage, Hold, Post, Unfunded
from vulnhunt.audit.context import Context, text_of
from vulnhunt.audit.messages import PATIENCE_S
from vulnhunt.formats.run import Role, Usage
from vulnhunt.method.contract import evidence, proof
from vulnhunt.method.contract.assignments import Assignment, Briefing, ReviewRecord, Validate
from vulnhunt.method.contract.submissions import Claim, Confirm, Critique, Hunt, Recon, Review, Submission, Validation
from vulnhunt.method.history.locating import locate, secret_lines
from vulnhunt.method.state import events
from vulnhunt.method.state.events import Artifact, Criticised, Failed, Hunted, Judged, Result
from vulnhunt.method.state.rows import Located
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.lookup import Unresolved
from vulnhunt.method.target.survey import Range
from vulnhunt.source.interface import Hit, Source, SourceError

SUBMITS_MAX = 3
# With no money ceiling, nothing depends on usage between settlements, and storing it each turn slows a fleet.
_METERING_S = 10.0
_PROBLEMS_MAX = 20
_TRIAL_OUTPUT_CHARS = 1500


class Toolbox:
    def __init__(
        self,
        context: Context,
        ticket: str,
        role: Role,
        assignment: Assignment,
        bank: Address[BankMessage],
        sandbox: AgentSandbox,
    ) -> None:
        self._context = context
        self._ticket = ticket
        self._role = role
        self._assignment = assignment
        self._bank = bank
        self._sandbox = sandbox
        self._masker = context.masker
        self._served = Lines()
        self._submits = 0
        self._usage = Usage()
        self._held_microusd = 0
        self._next_metering = anyio.current_time() + _METERING_S
        self._transcript: list[str] = []
        self._artifacts: tuple[Artifact, ...] = ()
        self.result: Result | None = None

    @property
    def source(self) -> Source:
        return self._context.source

    @property
    def briefing(self) -> Briefing:
        return self._context.briefing

    async def read(self, lines: Range) -> tuple[str, ...]:
        try:
            text = await self.source.lines(lines.path)
        except SourceError as error:
            raise ToolError(str(error)) from None
        first = max(1, lines.first)
        served = text[first - 1 : max(0, lines.last)]
        self._served.add(Range(lines.path, first, first + len(served) - 1))
        return served

    async def search(self, pattern: str, under: str, hits_max: int) -> tuple[Hit, ...]:
        try:
            hits = await self.source.search(pattern, under, hits_max)
        except SourceError as error:
            raise ToolError(str(error)) from None
        for hit in hits:
            self._served.add(Range(hit.path, hit.line, hit.line))
        return hits

    async def write_scratch(self, file: File) -> None:
        await self._sandbox.write(file)

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        return await self._sandbox.run(command, keep)

    async def hold(self, worst_microusd: int) -> None:
        if self._context.admission.spec.max_cost_microusd is not None:
            hold = Hold(
                run_id=self._context.run_id,
                ticket=self._ticket,
                role=self._role,
                usage=self._usage,
                worst_microusd=worst_microusd,
            )
            try:
                await self._bank.ask(hold, timeout_s=math.inf)
            except Unfunded:
                raise AgentFailed("cost_ceiling", "its next request did not fit under the money ceiling") from None
            self._held_microusd = worst_microusd

    async def charge(self, usage: Usage) -> None:
        self._usage, self._held_microusd = self._usage + usage, 0
        if self._context.admission.spec.max_cost_microusd is None and anyio.current_time() < self._next_metering:
            return
        self._next_metering = anyio.current_time() + _METERING_S
        metered = events.Metered(self._ticket, self._usage, 0)
        await self._bank.ask(Post(self._context.run_id, metered), timeout_s=PATIENCE_S)

    def record(self, speaker: str, text: str) -> None:
        self._transcript.append(f"--- {speaker}\n{text}\n")

    def settlement(self, result: Result) -> events.Settled:
        failed = isinstance(result, Failed)
        return events.Settled(
            ticket=self._ticket,
            result=Failed(result.fault, self._masker.text(result.detail)[:1000])
            if isinstance(result, Failed)
            else result,
            usage=self._usage,
            held_microusd=self._held_microusd,
            served=() if failed else self._served.ranges(),
            artifacts=() if failed else self._artifacts,
            transcript=self._masker.text("".join(self._transcript)),
            sandbox_fault=self._masker.text(self._sandbox.fault),
        )

    async def submit(self, submission: Submission) -> None:
        if self.result is not None or self._submits >= SUBMITS_MAX:
            raise AgentFailed("failed", "it submitted again after its last chance")
        self._submits += 1
        try:
            # The built-in analyst makes its structs itself, which checks none of their limits.
            submission = msgspec.json.decode(msgspec.json.encode(submission), type=type(submission))
        except (msgspec.ValidationError, UnicodeError) as error:
            self._discard([str(error)])
        claims = evidence.claims_in(submission)
        text = await text_of(self.source, (cite.file for claim in claims for cite in claim.cites))
        witness = evidence.Witness(
            files=self.source.files,
            served=self._served,
            text=text,
            runs=self._sandbox.runs,
            facts=dict(self.briefing.facts),
            masker=self._masker,
            no_sandbox=self.briefing.no_sandbox,
        )
        if problems := list(islice(evidence.problems(self._assignment, submission, witness), _PROBLEMS_MAX)):
            self._discard(problems)
        self._masker = self._masker.with_claimed(secret_lines(claims, text))
        try:
            self.result = await self._accept(submission, text)
        except (Unresolved, ToolError) as error:
            self._discard([str(error)])

    def _discard(self, problems: Sequence[str]) -> NoReturn:
        told = "\n".join(dict.fromkeys(problems))
        if self._submits >= SUBMITS_MAX:
            raise AgentFailed("failed", f"{SUBMITS_MAX} results were discarded; the last because: {told}")
        raise ToolError(told)

    async def _accept(self, submission: Submission, text: Mapping[str, Sequence[str]]) -> Result:
        planner, masked = self._context.planner, self._masker.struct(submission)

        def located(claim: Claim) -> Located:
            return locate(claim, text, planner.target, self._context.admission.history, self._masker)

        match masked:
            case Recon():
                list(planner.proposed_by(masked))
                return masked
            case Critique():
                return Criticised(critique=masked, proposed=tuple(planner.proposed(masked.missing)))
            case Hunt():
                cited = (check.run for answer in masked.answers for check in answer.checks if check.run)
                self._artifacts = tuple(self._sandbox.artifacts(cited, self._masker))
                found = tuple(located(each.claim) for each in masked.candidates)
                return Hunted(hunt=masked, located=found, proposed=tuple(planner.proposed(masked.surfaces)))
            case Validation() | Review():
                assert isinstance(self._assignment, Validate | ReviewRecord)
                result = masked.result
                corrected: Claim | None = getattr(result, "claim", None)
                receipts = (
                    await self._replay(result, corrected or self._assignment.claim)
                    if isinstance(result, Confirm)
                    else ()
                )
                self._artifacts = (
                    *self._sandbox.artifacts((check.run for check in result.checks if check.run), self._masker),
                    *(Artifact(events.receipt_artifact(self._ticket, each), _as_json(each)) for each in receipts),
                )
                return Judged(
                    result=result,
                    corrected=located(corrected) if corrected else None,
                    receipts=receipts,
                    others=tuple(map(located, masked.other_defects)),
                )

    async def _replay(self, confirm: Confirm, claim: Claim) -> tuple[Receipt, ...]:
        receipts = await self._sandbox.replay(confirm.reproduction, (cite.file for cite in claim.cites))
        if shortfalls := proof.shortfalls(receipts):
            trials = (
                f"--- {each.trial} trial ({each.ending}, status {each.exit_status})\n"
                f"{self._masker.text(each.output)[-_TRIAL_OUTPUT_CHARS:]}"
                for each in receipts
            )
            raise ToolError("\n".join((f"The replay proved nothing: {'; '.join(shortfalls)}.", *trials)))
        return tuple(msgspec.structs.replace(each, output=self._masker.text(each.output)) for each in receipts)


def _as_json(receipt: Receipt) -> bytes:
    return msgspec.json.format(msgspec.json.encode(receipt)) + b"\n"
