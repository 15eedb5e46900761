"""`vulnhunt triage`."""

import os
from datetime import UTC, date, datetime
from typing import Annotated, Literal

import typer

from vulnhunt.cli import flags
from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, out, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.run import Triage
from vulnhunt.formats.terms import one_line
from vulnhunt.service.interface import open_service
from vulnhunt.service.protocol import Decision
from vulnhunt.source.urls import is_git_url

REASON_CHARACTERS_MAX = 4000
_WORDS = {"false-positive": "a false positive", "accepted": "an accepted risk"}


def command(
    target: Annotated[str, typer.Argument(help="The folder or git URL that was audited.")],
    fingerprint: Annotated[str, typer.Argument(help="From a report. A unique prefix will do.")],
    state: Annotated[
        Literal["false-positive", "accepted", "open"], typer.Option("--as", help="`open` takes a decision back.")
    ],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in every later report.")],
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Its last day, as YYYY-MM-DD, in UTC.")] = None,
    repo_id: flags.RepoId = None,
    json: Json = False,
) -> None:
    """Record that a finding or lead is a false positive or an accepted risk, for the runs to come."""
    reason = reason.strip().encode(errors="replace").decode()
    if not 0 < len(reason) <= REASON_CHARACTERS_MAX:
        raise InputError(f"--reason must say why, in at most {REASON_CHARACTERS_MAX:,} characters.")
    if until is not None and state == "open":
        raise InputError("--until is for a decision that suppresses a finding, not for --as open.")
    decision = Decision(
        target=target if is_git_url(target) else os.path.abspath(target),
        repo_id=repo_id,
        fingerprint=fingerprint.strip(),
        state=state,
        reason=reason,
        until=None if until is None else _last_day(until),
    )
    triage = call(_decide, decision)
    if json:
        print_json(triage)
    elif state == "open":
        out.print(one_line(f"{triage.fingerprint} is open again, from the next run on."))
    else:
        ends = f"after {triage.until}, or sooner " if triage.until else ""
        out.print(one_line(f"{triage.fingerprint} is {_WORDS[state]}, decided by {triage.author}."))
        out.print(f"Later runs show it as suppressed. It reopens {ends}if its trace or a guard on it changes.")


def _last_day(text: str) -> date:
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"--until takes a date as YYYY-MM-DD, not {text[:100]!r}.") from None
    if day < datetime.now(UTC).date():
        raise InputError(f"--until {day} is in the past, so the decision would never hold.")
    return day


async def _decide(decision: Decision) -> Triage:
    async with open_service() as service:
        return await service.decide(decision)
