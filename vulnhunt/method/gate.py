"""The gate: it passes only if all application code in scope was examined, and nothing meets the threshold or might."""

from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct

from vulnhunt.formats.records import LEVELS, Level, Rejected, rank_of
from vulnhunt.formats.run import Alert, Detail, Earlier, Run, Unexamined, Urgency

Threshold: TypeAlias = Literal["informational", "low", "medium", "high", "critical", "lead"]
Outcome: TypeAlias = Literal["incomplete", "met", "sandbox_failed", "undecided", "passed"]

OUTCOMES: tuple[Outcome, ...] = ("incomplete", "met", "sandbox_failed", "undecided", "passed")  # the first that holds


class Result(Struct, frozen=True, kw_only=True):
    """A finding or lead that counts: it is not triaged, nor older than the change of a --diff run."""

    fingerprint: str
    title: str
    file: str
    line: int
    severity: Level | None  # None for a lead
    urgency: Urgency | None
    is_new: bool  # no earlier run had it


class Judgement(Struct, frozen=True, kw_only=True):
    outcome: Outcome
    met: tuple[Result, ...] = ()
    alerts: tuple[Alert, ...] = ()  # other scanners', with no verdict
    unproved: tuple[Result, ...] = ()  # leads that might meet the threshold
    unexamined: tuple[Unexamined, ...] = ()


def judge(run: Run, threshold: Threshold | None) -> Judgement:
    metadata = run.metadata
    complete = metadata.run_status == "complete"
    if threshold is None:
        return Judgement(outcome="passed" if complete else "incomplete")
    met, alerts, unproved, sandbox_failed = results(run), [], [], False
    if threshold == "lead":
        alerts = [each for each in metadata.alerts if each.is_unjudged and each.unit_status != "out_of_scope"]
    else:
        unproved = [] if metadata.confirmed_only else [each for each in met if might_reach(each, threshold)]
        met = [each for each in met if each.severity in LEVELS[LEVELS.index(threshold) :]]
        # A sandbox that broke along the way confirmed nothing, which must not pass for nothing to confirm.
        sandbox_failed = bool(metadata.no_sandbox or metadata.sandbox_faults)
    holds = (not complete, met or alerts, sandbox_failed, unproved or metadata.unexamined, True)
    return Judgement(
        outcome=next(outcome for outcome, held in zip(OUTCOMES, holds, strict=True) if held),
        met=tuple(met),
        alerts=tuple(alerts),
        unproved=tuple(unproved),
        unexamined=metadata.unexamined,
    )


def might_reach(result: Result, level: Level) -> bool:
    """Whether it is a lead that traces input to a sink that severe, and was not run. In doubt, it is."""
    if result.severity or (urgency := result.urgency) is None:
        return result.severity is None
    return urgency.traced and not urgency.tried and LEVELS.index(urgency.worst) >= LEVELS.index(level)


def results(run: Run) -> list[Result]:
    """The new ones first. An earlier finding in scope that the run did not settle still counts, at its severity."""
    counted: dict[str, Result] = {}
    for result, state in _reported(run):
        if not state.predates_change and not (state.triage and state.triage.suppresses):
            known = counted.get(result.fingerprint, result)
            counted[result.fingerprint] = min(known, result, key=lambda each: rank_of(each.severity))
    return sorted(
        counted.values(),
        key=lambda each: (not each.is_new, rank_of(each.severity), each.urgency.priority if each.urgency else ""),
    )


def _reported(run: Run) -> Iterator[tuple[Result, Detail | Earlier]]:
    for record, detail in zip(run.findings, run.details, strict=True):
        if not isinstance(record, Rejected):
            result = Result(
                fingerprint=record.fingerprint,
                title=record.title,
                file=detail.anchor.file,
                line=detail.anchor.line,
                severity=record.level,
                urgency=detail.urgency,
                is_new=detail.prior_status in ("none", "new"),
            )
            yield result, detail
    for each in run.metadata.earlier:
        if each.in_scope and not each.closed_in:
            fields = {name: getattr(each, name) for name in Result.__struct_fields__ if name != "is_new"}
            yield Result(**fields, is_new=False), each
