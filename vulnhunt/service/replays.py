"""Running a run's reproductions again, on its own snapshot or on another tree. No model takes part."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from actors import Address
from actors.tasks import for_each
from sandbox.interface import (
    BrokerMessage,
    Lease,
    Line,
    Receipt,
    Replay,
    Reproduction,
    SandboxError,
    Toolchain,
    Trial,
    Watch,
)
from vulnhunt.analyst.proof.unpinning import mishap, unpinned
from vulnhunt.audit.context import masker_of, text_of
from vulnhunt.formats.records import Confirmed
from vulnhunt.formats.run import Detail, Run
from vulnhunt.method.contract import proof, replaying
from vulnhunt.method.history import moves
from vulnhunt.method.history.compare import Compared
from vulnhunt.method.target.lookup import Target
from vulnhunt.source.interface import Source

_AT_ONCE = 4
REPLAY_S = 24 * 3600.0  # the broker bounds each trial, at a limit that the operator sets


class Replayed(Compared, frozen=True, kw_only=True):
    """Its place is the one that the run has."""

    result: replaying.Answer
    receipts: tuple[Receipt, ...] = ()


class Replayer:
    def __init__(self, run: Run, source: Source, broker: Address[BrokerMessage], toolchain: Toolchain) -> None:
        self._source, self._broker, self._toolchain = source, broker, toolchain
        self._snapshot = source.manifest.source_ref.snapshot
        self._changed = self._snapshot != run.metadata.source_ref.snapshot
        self._target = Target(source.manifest, source.survey)
        hashes = moves.hashes_of(run.files), moves.hashes_of(source.manifest.files)
        self._renames = moves.Contents(*hashes).renames

    async def replay(self, findings: Sequence[tuple[Confirmed, Detail]]) -> list[Replayed]:
        masker = await masker_of(self._source)

        async def one(finding: tuple[Confirmed, Detail]) -> Replayed:
            record, detail = finding
            receipts: list[Receipt] = []
            try:
                result, reason = await self._answer(record, detail, receipts)
            except SandboxError as error:
                result, reason = "could_not_run", f"The sandbox failed: {error}"
            return Replayed(
                fingerprint=record.fingerprint,
                title=record.title,
                severity=record.severity.overall_severity,
                file=record.evidence[0].file,
                line=record.evidence[0].line,
                result=result,
                reason=masker.text(reason),
                suppressed=detail.suppressed,
                receipts=tuple(replace(each, output=masker.text(each.output)) for each in receipts),
            )

        return await for_each(findings, one, at_once=_AT_ONCE)

    async def _answer(self, record: Confirmed, detail: Detail, receipts: list[Receipt]) -> tuple[replaying.Answer, str]:
        if detail.reproduction is None or proof.shortfalls(detail.receipts):
            return "could_not_run", "The run holds no proved reproduction of it. Check it with `vulnhunt validate`."
        renamed = self.renamed(record, detail)
        functions = [detail.anchor.symbol, *(step.scope for step in record.trace)]
        own = unpinned(detail.reproduction, functions, renamed) if self._changed else None
        reproduction = own or detail.reproduction
        traced = {renamed.get(path, path) for path in moves.cited_files(record)} & self._source.files.keys()
        *trials, emptying = proof.trials(reproduction, traced)

        watch = await self.watch(record, detail, renamed)
        receipts += await self._run(record, reproduction, *trials, watch=watch)
        (benign, hostile), (benign_then, hostile_then, _) = receipts, detail.receipts
        result, reason = replaying.judge(benign, hostile, hostile_then, benign_then)
        if own and result != "reproduces" and (wrong := mishap(benign, hostile, benign_then)):
            return "could_not_run", wrong
        if result == "reproduces":
            return replaying.as_traced(hostile, hostile_then, same_source=not self._changed)
        if result != "fixed":
            return result, reason
        if not self._changed:
            return "could_not_run", "The failure did not appear, but the source is the same, so nothing was fixed."
        receipts += await self._run(record, reproduction, replace(emptying, input=reproduction.benign_input))
        if not replaying.shows_target_ran(benign, receipts[-1]):
            return "could_not_run", "It goes the same way with the traced files emptied, so it no longer runs them."
        text = await text_of(self._source, traced)
        if standing := [f"{each.file}:{each.line}" for each in moves.places_now(record, detail, renamed, text)]:
            places = ", ".join(standing)
            return "could_not_run", f"Its first place is fixed. These are as they were, and have no trial: {places}."
        return result, reason

    def renamed(self, record: Confirmed, detail: Detail) -> dict[str, str]:
        return self._renames | moves.moves(record, detail, self._target, self._renames)

    async def watch(self, record: Confirmed, detail: Detail, renamed: Mapping[str, str]) -> Watch | None:
        """The record's lines where they are now. None if the root cause's statement is gone."""
        cause = record.evidence[0]
        if not self._changed:
            return Watch(Line(cause.file, cause.line), tuple(Line(step.file, step.line) for step in record.trace))
        paths = {path: renamed.get(path, path) for path in moves.cited_files(record)}
        text = {old: await self._source.lines(new) for old, new in paths.items() if new in self._source.files}
        anchor = replace(detail.anchor, file=paths[cause.file])
        line = moves.root_cause_now(anchor, text[cause.file], self._target) if cause.file in text else None
        steps = (
            moves.step_now(step, paths[step.file], detail, text.get(step.file, ()), self._target)
            for step in record.trace
        )
        return (
            Watch(Line(anchor.file, line), tuple(Line(step.file, step.line) for step in steps if step))
            if line
            else None
        )

    async def _run(
        self, record: Confirmed, reproduction: Reproduction, *trials: Trial, watch: Watch | None = None
    ) -> tuple[Receipt, ...]:
        name = f"replay-{id(record)}"
        lease = Lease(id=name, group="replay", target=str(self._source.root), toolchain=self._toolchain.name)
        asked = Replay(lease=lease, snapshot=self._snapshot, reproduction=reproduction, trials=trials, watch=watch)
        return await self._broker.ask(asked, timeout_s=REPLAY_S)
