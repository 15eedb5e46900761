"""What an ended run means for the exit code."""

from typing import Literal, TypeAlias

from vulnhunt.cli.console import Exit
from vulnhunt.formats.records import LEVELS, Level, Rejected
from vulnhunt.formats.run import Detail, Earlier, Run

Threshold: TypeAlias = Literal["informational", "low", "medium", "high", "critical", "lead"]


def failing(run: Run, threshold: Threshold | None) -> list[str]:
    """The fingerprints that meet `--fail-on`, with earlier findings in scope that the run did not settle.

    A triage decision that still holds takes one out, and so does being older than the change of a --diff run.
    """
    results: list[tuple[Level | None, Detail | Earlier]] = [
        (record.level, detail)
        for record, detail in zip(run.findings, run.details, strict=True)
        if not isinstance(record, Rejected)
    ]
    results += [(each.severity, each) for each in run.metadata.earlier if each.in_scope and not each.closed_in]
    levels = () if threshold is None else (None, *LEVELS) if threshold == "lead" else LEVELS[LEVELS.index(threshold) :]
    counted = (each for level, each in results if level in levels and not each.predates_change)
    return sorted({each.fingerprint for each in counted if not (each.triage and each.triage.suppresses)})


def exit_code(run: Run, threshold: Threshold | None) -> Exit:
    if run.metadata.run_status != "complete":
        return Exit.INCOMPLETE
    if failing(run, threshold):
        return Exit.FOUND
    # A sandbox that broke along the way confirmed nothing, which must not pass for nothing to confirm.
    if threshold not in (None, "lead") and (run.metadata.no_sandbox or run.metadata.sandbox_faults):
        return Exit.SANDBOX
    return Exit.OK
