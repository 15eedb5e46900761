"""Whether the parts of a run back each other up. The formats check each file's shape, and none of this."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import PurePosixPath
from typing import get_args

from sandbox.interface import Line
from vulnhunt.formats import layout
from vulnhunt.formats.records import Confirmed, Record, Rejected
from vulnhunt.formats.run import Detail, FileCoverage, Reason, Run
from vulnhunt.formats.shapes import quoted
from vulnhunt.formats.units import Check, Unit
from vulnhunt.method.contract import proof
from vulnhunt.method.target.classes import Library
from vulnhunt.method.target.masking import MASK

_FINDINGS, _LEDGER = layout.FINDINGS.name(), layout.LEDGER.name()
_UNFINISHED = frozenset(get_args(Reason))


def disagreements(run: Run, library: Library) -> Iterator[str]:
    """For a run of our own."""
    yield from _ending_errors(run)
    yield from _spending_errors(run)
    yield from _class_errors(run, library)
    yield from _account_errors(run)
    unvalidated = {each.fingerprint for each in run.metadata.unvalidated}
    yield from link_errors(run.findings, run.ledger, unvalidated)
    if run.metadata.run_status == "complete":
        yield from open_unit_errors(run.ledger)
    files = {file.path: file for file in run.files}
    hosts = _hosts(run.ledger)
    for record, detail in zip(run.findings, run.details, strict=True):
        errors = [*_independence_errors(run, record, detail), *_citation_errors(record, detail, files)]
        if isinstance(record, Confirmed):
            errors += _proof_errors(run, record, detail, hosts[record.fingerprint])
        if record.fingerprint in unvalidated:
            errors.append(f"has a verdict, but {layout.METADATA} lists it as unvalidated")
        yield from (f"{_FINDINGS}: {quoted(record.fingerprint)}: {error}" for error in errors)


def checks_of(unit: Unit) -> tuple[Check, ...]:
    return (*(check for attempt in unit.attempts for check in attempt.local_checks), *unit.local_checks)


def cited_lines(record: Record) -> list[tuple[str, int]]:
    places = [(step.file, step.line) for step in record.trace] + [(each.file, each.line) for each in record.evidence]
    return list(dict.fromkeys(places))


def link_errors(findings: Sequence[Record], ledger: Sequence[Unit], unvalidated: set[str] | None) -> Iterator[str]:
    """Each record is on a unit, and each candidate has a record or is `unvalidated`. None lets any be."""
    recorded = {record.fingerprint for record in findings}
    for fingerprint in sorted(recorded.difference(_hosts(ledger))):
        yield f"{_FINDINGS}: {quoted(fingerprint)}: is on no unit of the ledger"
    for unit in ledger if unvalidated is not None else ():
        for fingerprint in unit.result_fingerprints:
            if fingerprint not in recorded and fingerprint not in (unvalidated or ()):
                yield _at(unit, f"its candidate {quoted(fingerprint)} has no record, and is not listed as unvalidated")


def open_unit_errors(ledger: Iterable[Unit]) -> Iterator[str]:
    for unit in ledger:
        if unit.status in ("planned", "in_progress"):
            yield _at(unit, f"is {unit.status}, but the run calls itself complete")


def placeholder_errors(findings: Sequence[Record]) -> Iterator[str]:
    """For findings with no excerpts to check their lines against."""
    if {line for record in findings for _, line in cited_lines(record)} == {1}:
        yield f"{_FINDINGS}: every line number is 1, which is what a model writes when it has not looked"


def _hosts(ledger: Iterable[Unit]) -> defaultdict[str, list[frozenset[str | None]]]:
    """For each fingerprint, the artifacts of each unit that carries it, now or in an archived attempt."""
    hosts = defaultdict(list)
    for unit in ledger:
        archived = (each for attempt in unit.attempts for each in attempt.result_fingerprints)
        if fingerprints := {*unit.result_fingerprints, *archived}:
            artifacts = frozenset(check.artifact for check in checks_of(unit))
            for fingerprint in fingerprints:
                hosts[fingerprint].append(artifacts)
    return hosts


def _at(unit: Unit, error: str) -> str:
    return f"{_LEDGER}: {quoted(unit.surface)}, {quoted(unit.attack_class)}: {error}"


def _ending_errors(run: Run) -> Iterator[str]:
    metadata = run.metadata
    complete = metadata.run_status == "complete"
    is_partial = metadata.narrowed or metadata.profile == "quick" or metadata.model_free
    wrong = {
        "the run is incomplete, but has no incomplete_reason": not complete and not metadata.incomplete_reason,
        "the run is complete, but has an incomplete_reason": complete and metadata.incomplete_reason,
        "the run is complete, but has unvalidated candidates": complete and metadata.unvalidated,
        "the run is complete, but no agent ran": complete and not metadata.agents_spent and not metadata.diff,
        "a quick, scoped or model-free run must be partial": complete and is_partial and not metadata.partial,
        "application code was not examined, so the run must be partial and its coverage not clean": (
            metadata.unexamined and (metadata.coverage_clean or not metadata.partial)
        ),
        "agents_spent is 0, but units were examined": not metadata.agents_spent and any(map(checks_of, run.ledger)),
    }
    yield from (f"{layout.METADATA}: {error}" for error, holds in wrong.items() if holds)
    for unit in run.ledger if complete else ():
        if unit.status == "deferred" and (reasons := _UNFINISHED.intersection(unit.unresolved)):
            yield _at(unit, f"was left with {min(reasons)}, but the run calls itself complete")


def _spending_errors(run: Run) -> Iterator[str]:
    metadata = run.metadata
    agents = max(metadata.agents_spent, sum(each.agents for each in metadata.spending))
    if metadata.budget is not None and agents > metadata.budget:
        yield f"{layout.METADATA}: {agents} agents were spent from a budget of {metadata.budget}"
    microusd = sum(each.usage.cost_microusd for each in metadata.spending)
    if metadata.max_cost_usd is not None and microusd > metadata.max_cost_usd * 1e6 + 0.5:
        yield f"{layout.METADATA}: ${microusd / 1e6:.4f} was spent under a ceiling of ${metadata.max_cost_usd:.4f}"


def _class_errors(run: Run, library: Library) -> Iterator[str]:
    known = library.classes
    own_files = {PurePosixPath(file).name for file in run.metadata.operator_class_files}
    for unit in run.ledger:
        for name in dict.fromkeys((unit.canonical_refs.attack_class, unit.ordinary_attack_class_block)):
            if name is not None and name not in known and name.partition("#")[0] not in own_files:
                yield _at(unit, f"{quoted(name)} is no class of the library or of the operator's files")


def _account_errors(run: Run) -> Iterator[str]:
    served = {file.path for file in run.files if file.state in ("read", "partly_read")}
    listed = {path for path, _ in run.metadata.artifacts}
    for unit in run.ledger:
        checks = checks_of(unit)
        for path in sorted({path for check in checks for path in check.reviewed_paths} - served):
            yield _at(unit, f"claims a review of {quoted(path)}, which {layout.FILES} does not show as read")
        for artifact in sorted({check.artifact for check in checks if check.artifact} - listed):
            yield _at(unit, f"its artifact {quoted(artifact)} has no hash in {layout.METADATA}")


def _independence_errors(run: Run, record: Record, detail: Detail) -> Iterator[str]:
    if both := set(detail.finders).intersection(detail.verifiers):
        yield f"{quoted(min(both))} both found and verified it"
    needed = 1 if isinstance(record, Rejected) or run.metadata.profile == "quick" else 2
    if (count := len(set(detail.verifiers))) < needed:
        yield f"has {count} of the {needed} distinct verifiers that it needs"


def _citation_errors(record: Record, detail: Detail, files: dict[str, FileCoverage]) -> Iterator[str]:
    shown = {(each.file, each.line) for each in detail.excerpts if 0 <= each.line - each.first < len(each.lines)}
    for path, line in cited_lines(record):
        file = files.get(path)
        if file is None or file.state not in ("read", "partly_read"):
            yield f"cites {quoted(path)}, which {layout.FILES} does not show as read"
        elif line > file.lines:
            yield f"cites line {line} of {quoted(path)}, which has {file.lines} lines"
        elif (path, line) not in shown:
            yield f"cites line {line} of {quoted(path)}, of which {layout.DETAILS} has no excerpt"


def _proof_errors(run: Run, record: Confirmed, detail: Detail, hosts: list[frozenset[str | None]]) -> Iterator[str]:
    reproduction = detail.reproduction
    if reproduction is None:
        yield "is confirmed, but has no reproduction"
        return
    traced = any(receipt.trace for receipt in detail.receipts)
    cause = Line(record.evidence[0].file, record.evidence[0].line) if traced else None
    if shortfalls := proof.shortfalls(detail.receipts, cause):
        yield from shortfalls
        return
    if len(detail.receipt_paths) != len(detail.receipts):
        yield "needs one artifact in receipt_paths for each receipt"
    for path in detail.receipt_paths:
        if not any(path in artifacts for artifacts in hosts):
            yield f"its receipt {quoted(path)} is the artifact of no local check on a unit that carries it"
    hashes = {file.path: _sha256(file.content) for file in reproduction.files}
    trials = proof.trials(reproduction, (step.file for step in record.trace))
    for trial, receipt in zip(trials, detail.receipts, strict=True):
        emptied = {file.path for file in trial.replaced}
        # The flags were set on raw output, of which a receipt keeps only a capped and masked copy.
        whole = not receipt.truncated and MASK not in receipt.output
        texts = ((reproduction.ran_text, receipt.ran_text_seen), (reproduction.failure_text, receipt.failure_text_seen))
        wrong = {
            "is for another command": receipt.command != reproduction.command,
            "is for another input": receipt.input_sha256 != _sha256(trial.input),
            "is for other files": dict(receipt.file_sha256) != hashes,
            "is for another snapshot": receipt.snapshot != run.metadata.source_ref.snapshot,
            "does not have every traced file emptied": not emptied.issubset(receipt.replaced),
            "was not run on the real source": receipt.replaced and not emptied,
            "does not say that the failure text is in the input": (
                traced and reproduction.failure_text in trial.input and not receipt.failure_text_in_input
            ),
            "says that a text appeared which is not in its output": (
                whole and any(seen and text not in receipt.output for text, seen in texts)
            ),
        }
        yield from (f"its {trial.name} receipt {error}" for error, holds in wrong.items() if holds)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
