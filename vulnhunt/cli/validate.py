"""`vulnhunt validate`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer

from vulnhunt.cli.console import Exit, Json, out, print_json
from vulnhunt.formats.terms import visible
from vulnhunt.reports.checking import Outcome, check
from vulnhunt.reports.wording import count
from vulnhunt.service import places


def command(
    path: Annotated[Path, typer.Argument(help="A run folder, a findings.json or a coverage-ledger.json.")],
    json: Json = False,
) -> None:
    """Check a run's files against their formats, their evidence and each other."""
    outcome = check(path, places.snapshots())
    if json:
        print_json(msgspec.structs.replace(outcome, path=visible(outcome.path)))
    else:
        _print(outcome)
    raise typer.Exit(Exit.OK if outcome.valid else Exit.FOUND)


def _print(outcome: Outcome) -> None:
    for label, lines in (("error", outcome.errors), ("skipped", outcome.skipped), ("note", outcome.notes)):
        for line in lines:
            out.print(f"{label}: {visible(line)}")
    path = visible(outcome.path)
    if not outcome.valid:
        errors = count(len(outcome.errors), "error")
        out.print(f"{path} is not valid: {'stopped after ' * outcome.more_errors}{errors}.", style="red")
        return
    counts = ((outcome.findings, "record"), (outcome.units, "unit"))
    held = " and ".join(count(number, noun) for number, noun in counts if number is not None)
    unfinished = outcome.run_status not in (None, "complete")
    out.print(f"{path} is valid: {held}.{f' The run itself is {outcome.run_status}.' * unfinished}", style="green")
