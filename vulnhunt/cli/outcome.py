"""What ended runs mean for the exit code."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

from vulnhunt.cli.console import Exit
from vulnhunt.method.records import LEVELS, Confirmed, Record, Rejected
from vulnhunt.method.run import Run

Threshold: TypeAlias = Literal["informational", "low", "medium", "high", "critical", "lead"]


def failing(run: Run, threshold: Threshold | None) -> list[Record]:
    """The records that meet `--fail-on`. A triage decision that still holds takes one out."""

    def meets(record: Record) -> bool:
        if threshold is None or threshold == "lead":
            return threshold is not None and not isinstance(record, Rejected)
        return isinstance(record, Confirmed) and LEVELS.index(record.severity.overall_severity) >= LEVELS.index(
            threshold
        )

    pairs = zip(run.findings, run.details, strict=True)
    return [record for record, detail in pairs if meets(record) and not (detail.triage and detail.triage.suppresses)]


def exit_code(runs: Sequence[Run], threshold: Threshold | None) -> Exit:
    if any(run.metadata.run_status != "complete" for run in runs):
        return Exit.INCOMPLETE
    if any(failing(run, threshold) for run in runs):
        return Exit.FOUND
    # A sandbox that broke along the way confirmed nothing, which must not pass for nothing to confirm.
    if threshold not in (None, "lead") and any(run.metadata.no_sandbox or run.metadata.sandbox_faults for run in runs):
        return Exit.SANDBOX
    return Exit.OK
