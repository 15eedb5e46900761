"""Taking a run's findings in turn, and writing what comes of each into the output folder at once."""

import hashlib
import os
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import anyio
import msgspec
from msgspec.structs import replace

from sandbox.interface import Line, Prepare, SandboxError
from vulnhunt import __version__
from vulnhunt.agents.interface import AgentFailed
from vulnhunt.analyst.proof.unpinning import unpinned
from vulnhunt.audit.allowance import Allowance
from vulnhunt.audit.context import masker_of, text_of
from vulnhunt.errors import InputError
from vulnhunt.formats.fixes import FILE, Attempt, Fix, Fixes, Result, Tried
from vulnhunt.formats.records import Confirmed
from vulnhunt.formats.run import Detail, Run
from vulnhunt.formats.terms import some
from vulnhunt.method.contract import fixing, proof
from vulnhunt.method.contract.assignments import Briefing
from vulnhunt.method.history import moves
from vulnhunt.method.target.masking import Masker
from vulnhunt.method.target.weaknesses import SECRET
from vulnhunt.models.interface import Model
from vulnhunt.models.specs import describe
from vulnhunt.service.fixing.inputs import Subject
from vulnhunt.service.fixing.rounds import Candidate, Rounds, Shared
from vulnhunt.service.fixing.trials import Finding, Runner, Undecided, printing_answers, told
from vulnhunt.service.replays import Replayer
from vulnhunt.service.runtime import Runtime

_PATIENCE_S = 600.0
_NOT_REACHED = "The command was stopped before it had a result for this finding."


class Order(msgspec.Struct, frozen=True, kw_only=True):
    run: Run
    findings: Sequence[tuple[Confirmed, Detail]]
    model: Model
    verifier_model: Model
    budget: int | None
    max_cost: float | None
    rounds: int
    toolchain: str | None
    out: Path


class Fixer:
    """`report` is true at every moment: a finding is undecided until it is anything else."""

    _shared: Shared

    def __init__(self, order: Order, subject: Subject, runtime: Runtime, scratch: Path) -> None:
        self._order, self._subject, self._runtime, self._scratch = order, subject, runtime, scratch
        self._allowance = Allowance(runtime.actors.bank, order.budget, order.max_cost, runtime.actors.now)
        self._fixes = {record.fingerprint: _undecided(record, _NOT_REACHED) for record, _ in order.findings}

    @property
    def report(self) -> Fixes:
        order, tests = self._order, self._subject.project.tests
        return Fixes(
            vulnhunt_version=__version__,
            run_id=order.run.metadata.run_id,
            source_ref=self._subject.source.manifest.source_ref,
            model=describe(order.model),
            verifier_model=describe(order.verifier_model),
            tests=tests.command if tests else None,
            agents_spent=self._allowance.agents,
            usage=self._allowance.usage,
            fixes=tuple(self._fixes.values()),
        )

    async def run(self, say: Callable[[str], None]) -> None:
        """Raises `SandboxError` or `InputError` only before anything is spent, or if the folder cannot be written."""
        order, subject, actors = self._order, self._subject, self._runtime.actors
        source, metadata, tests = subject.source, order.run.metadata, subject.project.tests
        prepare = Prepare(target=str(source.root), toolchain=order.toolchain)
        toolchain = await actors.broker.ask(prepare, timeout_s=_PATIENCE_S)
        masker = (await masker_of(source)).with_claimed(await self._claimed_secrets())
        self._shared = Shared(
            model=order.model,
            verifier_model=order.verifier_model,
            gateway=actors.gateway,
            limits=self._runtime.config.agents,
            allowance=self._allowance,
            briefing=Briefing(toolchain=toolchain, startups=metadata.startups),
            facts=metadata.operator_facts,
            masker=masker,
            tests=tests,
            project_paths=subject.project_paths,
            rounds=order.rounds,
            scratch=self._scratch,
            say=lambda text: say(f"  {masker.text(text)}"),
            keep_transcript=lambda agent, text: self._write(f"transcripts/{agent}.txt", text.encode(errors="replace")),
        )
        if tests:
            say("Running the target's tests without any patch")
            try:
                receipt = await Runner("original", source, actors.broker, toolchain).test(tests)
            except Undecided as error:
                raise SandboxError(str(error)) from None
            if not fixing.passes(receipt):
                why = "The project file's tests do not pass without any patch, so they cannot judge one"
                raise InputError(f"{why}. Their trial {masker.text(told(receipt))}")
        replayer, stop = Replayer(order.run, source, actors.broker, toolchain), ""
        try:
            for record, detail in order.findings:
                self._save()
                if stop:
                    self._fixes[record.fingerprint] = _undecided(record, stop)
                    continue
                say(f"{record.title} ({record.evidence[0].file}:{record.evidence[0].line})")
                stop = await self._one(record, detail, replayer, Runner("original", source, actors.broker, toolchain))
        finally:
            self._save()

    async def _claimed_secrets(self) -> list[str]:
        """The lines of the run's findings about secrets, which the survey may have missed."""
        anchors = [each.anchor for each in self._order.run.details if each.anchor.family == SECRET]
        then = moves.hashes_of(self._order.run.files)
        files = self._subject.source.files
        text = await text_of(
            self._subject.source,
            (a.file for a in anchors if a.file in files and files[a.file].sha256 == then.get(a.file)),
        )
        return [line for each in anchors for line in text.get(each.file, ())[each.line - 1 : each.line]]

    async def _one(self, record: Confirmed, detail: Detail, replayer: Replayer, original: Runner) -> str:
        """Why no other finding can be tried, if that is so."""
        fix, stop, rounds = _undecided(record, _NOT_REACHED), "", None
        try:
            if rounds := await self._prepare(record, detail, replayer, original):
                result, reason = await rounds.run()
            else:
                result, reason = await _why_not(record, detail, replayer)
            fix = replace(fix, result=result, reason=reason)
            if result == "patched" and rounds and rounds.candidate:
                fix = await self._hand_over(fix, rounds, rounds.candidate)
        except Undecided as error:
            fix = replace(fix, reason=str(error))
        except AgentFailed as error:
            stop = f"{'A ceiling was reached' if error.kind == 'cost_ceiling' else 'The model is unavailable'}: {error}"
            fix = replace(fix, reason=stop)
        finally:
            if fix.result == "patched" and not fix.patch:
                fix = _undecided(record, _NOT_REACHED)
            if rounds:
                fix = replace(fix, reproduction=rounds.finding.reproduction, attempts=tuple(rounds.attempts))
            self._fixes[record.fingerprint] = _masked(replace(fix, trials=tuple(original.tried)), self._shared.masker)
        return self._shared.masker.text(stop)

    async def _prepare(self, record: Confirmed, detail: Detail, replayer: Replayer, original: Runner) -> Rounds | None:
        """None unless the finding reproduces on this source."""
        renamed, source = replayer.renamed(record, detail), original.source
        watch = await replayer.watch(record, detail, renamed)
        if detail.reproduction is None or proof.shortfalls(detail.receipts) or watch is None:
            return None
        own = unpinned(detail.reproduction, [detail.anchor.symbol, *(step.scope for step in record.trace)], renamed)
        traced = {renamed.get(path, path) for path in moves.cited_files(record)} & source.files.keys()
        reproduction = printing_answers(own) if own else detail.reproduction
        finding = Finding(original, reproduction, watch, traced, is_analysts=own is not None)
        if not await finding.reproduces():
            return None
        places = moves.places_now(record, detail, renamed, await text_of(source, traced))
        return Rounds(self._shared, record, finding, tuple(Line(each.file, each.line) for each in places))

    async def _hand_over(self, fix: Fix, rounds: Rounds, candidate: Candidate) -> Fix:
        changed = await anyio.to_thread.run_sync(self._subject.changed, candidate.changes)
        name = re.sub(r"[^\w.-]", "_", fix.fingerprint, flags=re.ASCII)[:200]
        taken = {each.patch for each in self._fixes.values()}
        name = next(each for n in range(len(taken) + 1) if (each := f"{name}{f'-{n}' * bool(n)}.patch") not in taken)
        self._write(name, candidate.diff)
        caveats = tuple(self._caveats(rounds, candidate, changed))
        return replace(fix, patch=name, patch_sha256=hashlib.sha256(candidate.diff).hexdigest(), caveats=caveats)

    def _caveats(self, rounds: Rounds, candidate: Candidate, changed: Sequence[str]) -> Iterator[str]:
        if not self._shared.tests:
            yield "The target's own tests were not run, since no project file names them."
        if changed:
            yield f"{some(changed, 5)} changed since the audit, so the patch may not apply. See --against."
        if rounds.places:
            places = some([f"{each.file}:{each.line}" for each in rounds.places], 10)
            yield f"The finding's reproduction tries only its first place. Check the others: {places}."
        if (trace := rounds.finding.benign.trace) and trace.seen == "not_traced":
            yield f"Only outputs show that the feature still runs, since {trace.why}."
        for text in candidate.contest.elsewhere:
            yield f"This input still makes a boundary fail, by a way that the finding does not describe: {text[:300]!r}"
        if self._shared.masker.text(text := candidate.diff.decode(errors="replace")) != text:
            yield "The patch file quotes a secret from the source."

    def _save(self) -> None:
        self._write(FILE, msgspec.json.format(msgspec.json.encode(self.report)) + b"\n")

    def _write(self, name: str, content: bytes) -> None:
        path = self._order.out / name
        draft = path.with_name(f".{path.name}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            draft.write_bytes(content)
            os.replace(draft, path)
        except OSError as error:
            raise InputError(f"Cannot write {path}: {error.strerror}.") from None


async def _why_not(record: Confirmed, detail: Detail, replayer: Replayer) -> tuple[Result, str]:
    (replayed,) = await replayer.replay([(record, detail)])
    if replayed.result == "fixed":
        return "not_needed", replayed.reason
    if replayed.result == "reproduces":
        return (
            "undecided",
            f"Its reproduction could not tell a fix from a failure, so no patch was tried. {replayed.reason}",
        )
    return "undecided", f"It does not reproduce here without a patch, so none could be judged. {replayed.reason}"


def _undecided(record: Confirmed, reason: str) -> Fix:
    cause, level = record.evidence[0], record.severity.overall_severity
    return Fix(
        fingerprint=record.fingerprint,
        title=record.title,
        severity=level,
        file=cause.file,
        line=cause.line,
        result="undecided",
        reason=reason,
    )


def _masked(fix: Fix, masker: Masker) -> Fix:
    """A secret may be a word that is also one of our names."""

    def trials(tried: Sequence[Tried]) -> tuple[Tried, ...]:
        return tuple(
            replace(
                each,
                input=masker.text(each.input),
                receipt=replace(each.receipt, output=masker.text(each.receipt.output)),
            )
            for each in tried
        )

    def attempt(it: Attempt) -> Attempt:
        texts = {name: masker.text(getattr(it, name)) for name in ("summary", "diff", "refusal", "assessment")}
        return replace(it, trials=trials(it.trials), **texts)

    caveats, attempts = tuple(map(masker.text, fix.caveats)), tuple(map(attempt, fix.attempts))
    return replace(fix, reason=masker.text(fix.reason), caveats=caveats, trials=trials(fix.trials), attempts=attempts)
