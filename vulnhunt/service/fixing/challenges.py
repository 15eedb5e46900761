"""A challenger's inputs, replayed on the original source and on the patched one."""

from collections.abc import Mapping, Sequence

import msgspec

from sandbox.interface import Receipt, Replay, Reproduction, SandboxError, Trial
from sandbox.trials import refuse_malformed
from vulnhunt.agents.interface import ToolError
from vulnhunt.analyst.proof.bundle import completed
from vulnhunt.analyst.proof.unpinning import mishap
from vulnhunt.formats.start import Startup
from vulnhunt.method.contract import fixing, proof, replaying
from vulnhunt.method.contract.fixing import ATTACKS_MIN, USES_MIN, Challenge, Harness, Inputs, Use
from vulnhunt.method.target.masking import Masker
from vulnhunt.service.fixing.trials import Finding, Runner, told
from vulnhunt.source.patches import Change

_HELD = "the patch holds"
_ANY_STUB = "A stub could pass these uses. One text must be absent from its own input and from another use's output."


class Contest:
    """Of one patch. Once an input has refused it, nothing that a challenger says or leaves out changes that."""

    def __init__(
        self,
        finding: Finding,
        patched: Runner,
        changes: Mapping[str, Change],
        startups: Sequence[Startup],
        masker: Masker,
        *,
        has_places: bool,
    ) -> None:
        self._finding, self._patched, self._changes = finding, patched, changes
        self._startups, self._masker, self._has_places = startups, masker, has_places
        self.harnesses: dict[Harness, Reproduction] = {}
        self.refusal = ""
        self.evidence: Challenge | None = None  # the inputs that refused it
        self.elsewhere: list[str] = []  # attacks that work by a way that this finding does not describe
        self.assessment = ""
        self.attacks_held = self.uses_kept = 0

    async def try_inputs(self, given: Inputs) -> str:
        parts = []
        pairs = await self._run(given.harness, "try", given.inputs)
        for number, (text, (before, after)) in enumerate(zip(given.inputs, pairs, strict=True), 1):
            failed = before.failure_text_seen or after.failure_text_seen
            verdict = await self._attack(given.harness, text) if failed else "the boundary fails on neither source"
            now = "the same" if told(before) == told(after) else told(after)
            parts.append(f"== Input {number}: {verdict}.\nOriginal {told(before)}\nPatched: {now}")
        return "\n".join((*parts, *["The patch is refused. Call `submit` now."] * bool(self.refusal)))

    async def accept(self, challenge: Challenge) -> None:
        """Raises `ToolError` if it neither refuses the patch nor puts it to a real test."""
        self.assessment = challenge.assessment
        if not self.refusal and (problems := await self.replay(challenge)) and not self.refusal:
            raise ToolError("\n".join(problems))

    async def replay(self, challenge: Challenge) -> list[str]:
        """What it lacks to be a real test."""
        harness, hostile = challenge.harness, fixing.plain(self._finding.reproduction.hostile_input)
        attacks = {fixing.plain(each): each for each in challenge.attacks if harness or fixing.plain(each) != hostile}
        await self._run(harness, "attack", list(attacks.values()))
        verdicts = {each: await self._attack(harness, each) for each in attacks.values()}
        if self.refusal:
            return []
        problems = await self._uses(harness, challenge.uses)
        self.attacks_held = sum(each == _HELD for each in verdicts.values())
        if self.attacks_held < ATTACKS_MIN:
            problems.append(f"{ATTACKS_MIN} new attacks must work on the original source, and {self.attacks_held} did.")
            problems += [f"The attack {text[:200]!r}: {why}." for text, why in verdicts.items() if why != _HELD]
        return problems

    def _reproduction(self, harness: Harness | None) -> Reproduction:
        if harness is None:
            return self._finding.reproduction
        if harness not in self.harnesses:
            made = completed(Reproduction(hostile_input="", **msgspec.structs.asdict(harness)), self._startups)
            try:
                refuse_malformed(Replay(lease=self._patched.lease(), snapshot="", reproduction=made, trials=()))
            except SandboxError as error:
                raise ToolError(str(error)) from None
            texts = (made.command, made.benign_input, made.ran_text, made.failure_text)
            if self._masker.holds_distinctive("\n".join((*texts, *(each.content for each in harness.files)))):
                raise ToolError("The harness holds a secret from the source. Have it read the value from the target.")
            self.harnesses[harness] = made
        return self.harnesses[harness]

    async def _run(self, harness: Harness | None, name: str, inputs: Sequence[str]) -> list[tuple[Receipt, Receipt]]:
        """Each input's receipts, before and after the patch."""
        finding, reproduction = self._finding, self._reproduction(harness)
        trials = [Trial(name=name, input=each) for each in inputs]
        before = await finding.original.run(reproduction, trials, finding.watch)
        after = await self._patched.run(reproduction, trials, finding.watch_after(self._changes))
        return list(zip(before, after, strict=True))

    async def _attack(self, harness: Harness | None, text: str) -> str:
        """What came of it."""
        finding, reproduction = self._finding, self._reproduction(harness)
        ((benign_then, benign),) = await self._run(harness, proof.BENIGN, [reproduction.benign_input])
        ((before, after),) = await self._run(harness, "attack", [text])
        if before.failure_text_in_input:
            return "it holds the failure text, so an echo would show that"
        if benign_then.failure_text_seen or benign.failure_text_seen or not benign_then.ran_text_seen:
            return f"the harness's benign input must show ran_text and not failure_text {told(benign_then)}"
        if before.failure_text_seen and fixing.is_unrun(before) and not self._has_places:
            self.elsewhere += [text] * (after.failure_text_seen and text not in self.elsewhere)
            return "it does not run the root cause's line on the original source, so it is not this defect"
        if after.failure_text_seen:
            emptying = proof.trials(reproduction, finding.traced | self._changes.keys())[-1]
            (emptied,) = await self._patched.run(reproduction, [msgspec.structs.replace(emptying, input=text)])
            if emptied.failure_text_seen:
                return "the failure text appears with the traced files emptied too, so it is not the target's doing"
            evidence = Challenge("", (text,), (), harness)
            self._refuse(f"The input {text!r} gets round the patch.\nIts trial {told(after)}", evidence)
            return "it gets round the patch"
        if not before.failure_text_seen:
            return f"it does not make the boundary fail on the original source {told(before)}"
        answer, reason = replaying.judge(benign, after, before, benign_then)
        if answer == "fixed":
            reason = mishap(benign, after, benign_then) if finding.is_analysts and harness is None else ""
        return f"its trial on the patched source shows nothing. {reason}" if reason else _HELD

    async def _uses(self, harness: Harness | None, given: Sequence[Use]) -> list[str]:
        given = list({fixing.plain(each.input): each for each in given}.values())
        runs = list(zip(given, await self._run(harness, "use", [each.input for each in given]), strict=True))
        flaws = {use: flaw for use, (before, _) in runs if (flaw := fixing.flaws_of_use(use, before))}
        problems = [f"The use {use.input[:200]!r} does not count: {flaw}." for use, flaw in flaws.items()]
        sound = [(use, *pair) for use, pair in runs if use not in flaws]
        if broken := next(fixing.regressions(*_columns(sound)), None):
            self._refuse(broken, Challenge("", (), tuple(use for use, _, _ in sound), harness))
        # Where the benign input never came to the root cause, as with a back door, no ordinary input need.
        uses, before, _ = _columns(
            [each for each in sound if fixing.is_unrun(self._finding.benign) or not fixing.is_unrun(each[1])]
        )
        self.uses_kept = len(uses)
        if len(uses) < USES_MIN:
            return [
                *problems,
                f"{USES_MIN} different uses must work and run the root cause's line, and {len(uses)} did.",
            ]
        if not fixing.tell_apart(uses, before):
            return [*problems, _ANY_STUB]
        return problems

    def _refuse(self, why: str, evidence: Challenge) -> None:
        if not self.refusal:
            self.refusal, self.evidence = why, evidence


def _columns(rows: Sequence[tuple[Use, Receipt, Receipt]]) -> tuple[list[Use], list[Receipt], list[Receipt]]:
    return [each[0] for each in rows], [each[1] for each in rows], [each[2] for each in rows]
