"""The tools of one ticket. They record what the agent was served, and accept no result that says more."""

import math
from collections.abc import Sequence
from itertools import islice
from typing import NoReturn

import anyio
import msgspec

from actors import Address
from sandbox.interface import Execution, File, Receipt
from vulnhunt.agents.interface import SUBMITS_MAX, AgentFailed, ToolError
from vulnhunt.agents.serving import Serving
from vulnhunt.analyst.proof.bundle import completed, shipped
from vulnhunt.audit.agent_sandbox import AgentSandbox
from vulnhunt.audit.asking import insist
from vulnhunt.audit.bank import BankMessage, Hold, Post, Unfunded
from vulnhunt.audit.context import Context, text_of
from vulnhunt.formats.run import Role, Usage
from vulnhunt.method import requests
from vulnhunt.method.contract import evidence, proof
from vulnhunt.method.contract.assignments import Assignment, Criticise, ReviewRecord, Validate
from vulnhunt.method.contract.schemas import decode_within_limits
from vulnhunt.method.contract.submissions import Claim, Confirm, Critique, Hunt, Recon, Review, Submission, Validation
from vulnhunt.method.history.locating import locate, secret_lines
from vulnhunt.method.state import events
from vulnhunt.method.state.events import Artifact, Criticised, Failed, Hunted, Judged, Result
from vulnhunt.method.state.rows import Located
from vulnhunt.method.target.lines import Lines, Texts
from vulnhunt.method.target.lookup import Unresolved
from vulnhunt.method.target.weaknesses import SECRET, family_of

# With no money ceiling, nothing depends on usage between settlements, and storing it each turn slows a fleet.
_METERING_S = 10.0
_PROBLEMS_MAX = 20
_TRIAL_OUTPUT_CHARS = 1500


class Toolbox(Serving):
    def __init__(
        self,
        context: Context,
        ticket: str,
        role: Role,
        assignment: Assignment,
        bank: Address[BankMessage],
        sandbox: AgentSandbox,
    ) -> None:
        super().__init__(context.source)
        self.briefing = context.briefing
        self._context = context
        self._ticket = ticket
        self._role = role
        self._assignment = assignment
        self._bank = bank
        self._sandbox = sandbox
        self._masker = context.masker
        self._submits = 0
        self._usage = Usage()
        self._held_microusd = 0
        self._next_metering = anyio.current_time() + _METERING_S
        self._transcript: list[str] = []
        self._artifacts: tuple[Artifact, ...] = ()
        self.result: Result | None = None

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
                # No deadline: it waits for the run's requests in flight, which have their own.
                await insist(self._bank, hold, timeout_s=math.inf)
            except Unfunded:
                raise AgentFailed("cost_ceiling", "its next request did not fit under the money ceiling") from None
            self._held_microusd = worst_microusd

    async def charge(self, usage: Usage) -> None:
        self._usage, self._held_microusd = self._usage + usage, 0
        if self._context.admission.spec.max_cost_microusd is None and anyio.current_time() < self._next_metering:
            return
        self._next_metering = anyio.current_time() + _METERING_S
        metered = events.Metered(self._ticket, self._usage, 0)
        await insist(self._bank, Post(self._context.run_id, metered))

    def record(self, speaker: str, text: str) -> None:
        self._transcript.append(f"--- {speaker}\n{text}\n")

    def settlement(self, result: Result) -> events.Settled:
        failed = isinstance(result, Failed)
        if isinstance(result, Failed):
            result = Failed(result.fault, self._masker.text(result.detail)[:1000])
        return events.Settled(
            ticket=self._ticket,
            result=result,
            usage=self._usage,
            held_microusd=self._held_microusd,
            served=() if failed else self.served.ranges(),
            served_in_part=() if failed else self.pieces.paths,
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
            submission = decode_within_limits(msgspec.json.encode(submission), type(submission))
        except (msgspec.ValidationError, UnicodeError) as error:
            self._discard([str(error)])
        claims, diff = evidence.claims_in(submission), self.source.manifest.diff
        text = await text_of(self.source, (*(cite.file for cite in evidence.cites_in(submission)), *self.pieces.paths))
        witness = evidence.Witness(
            files=self.source.files,
            served=self.served,
            pieces=self.pieces,
            text=text,
            runs=self._sandbox.runs,
            facts=dict(self.briefing.facts),
            masker=self._masker,
            no_sandbox=self.briefing.no_sandbox,
            trust=dict(self.briefing.trust),
            shipped=shipped() if isinstance(submission, Validation | Review) else (),
            changed=Lines(diff.changed if diff and isinstance(submission, Recon) else ()),
        )
        if problems := list(islice(evidence.problems(self._assignment, submission, witness), _PROBLEMS_MAX)):
            self._discard(problems)
        notes = submission.hardening if isinstance(submission, Hunt) else ()
        noted = (text[each.file][each.line - 1] for each in notes if family_of(each.cwe) == SECRET)
        self._masker = self._masker.with_claimed((*secret_lines(claims, text), *noted))
        try:
            self.result = await self._accept(submission, text)
        except (Unresolved, ToolError) as error:
            self._discard([str(error)])

    def _discard(self, problems: Sequence[str]) -> NoReturn:
        told = "\n".join(dict.fromkeys(problems))
        if self._submits >= SUBMITS_MAX:
            raise AgentFailed("failed", f"{SUBMITS_MAX} results were discarded; the last because: {told}")
        raise ToolError(told)

    async def _accept(self, submission: Submission, text: Texts) -> Result:
        planner, masked = self._context.planner, self._masker.struct(submission)

        def located(claim: Claim) -> Located:
            return locate(claim, text, planner.target, self._context.admission.history, self._masker)

        match masked:
            case Recon():
                list(planner.proposed_by(masked))
                return masked
            case Critique():
                assert isinstance(self._assignment, Criticise)
                notes = ((self._assignment.notes[each.number - 1], each.reason) for each in masked.hunt_notes)
                surfaces = (*masked.missing, *(requests.surface_of(*each, planner.target) for each in notes))
                return Criticised(critique=masked, proposed=tuple(planner.proposed(surfaces)))
            case Hunt():
                checks = (*(each.checks for each in masked.answers), *(each.checks for each in masked.candidates))
                cited = (check.run for each in checks for check in each if check.run)
                self._artifacts = tuple(self._sandbox.artifacts(cited, self._masker))
                found = tuple(located(each.claim) for each in masked.candidates)
                return Hunted(hunt=masked, located=found, proposed=tuple(planner.proposed(masked.surfaces)))
            case Validation() | Review():
                assert isinstance(self._assignment, Validate | ReviewRecord)
                result = masked.result
                if isinstance(result, Confirm):
                    reproduction = completed(result.reproduction, self.briefing.startups)
                    result = msgspec.structs.replace(result, reproduction=reproduction)
                corrected: Claim | None = getattr(result, "claim", None)
                claim = corrected or self._assignment.claim
                receipts = await self._replay(result, claim) if isinstance(result, Confirm) else ()
                self._artifacts = (
                    *self._sandbox.artifacts((check.run for check in result.checks if check.run), self._masker),
                    *(Artifact(events.receipt_artifact(self._ticket, each), _as_json(each)) for each in receipts),
                )
                return Judged(
                    result=result,
                    corrected=located(corrected) if corrected else None,
                    receipts=receipts,
                    others=tuple(map(located, masked.other_defects)),
                    derived=masked.derived if isinstance(masked, events.ValidationByRules) else None,
                )

    async def _replay(self, confirm: Confirm, claim: Claim) -> tuple[Receipt, ...]:
        receipts = await self._sandbox.replay(confirm.reproduction, claim)
        if shortfalls := proof.shortfalls(receipts, proof.watch(claim).cause):
            trials = (
                f"--- {each.trial} trial ({each.ending}, status {each.exit_status})\n"
                f"{self._masker.text(each.output)[-_TRIAL_OUTPUT_CHARS:]}"
                for each in receipts
            )
            raise ToolError("\n".join((f"The replay proved nothing: {'; '.join(shortfalls)}.", *trials)))
        return tuple(msgspec.structs.replace(each, output=self._masker.text(each.output)) for each in receipts)


def _as_json(receipt: Receipt) -> bytes:
    return msgspec.json.format(msgspec.json.encode(receipt)) + b"\n"
