"""`vulnhunt triage`."""

import os
import re
from collections.abc import Sequence
from datetime import UTC, date, datetime
from typing import Annotated, Any, Literal

import typer

from vulnhunt.cli import flags
from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, out, print_json
from vulnhunt.cli.start_toml import toml
from vulnhunt.errors import InputError
from vulnhunt.formats.layout import METADATA
from vulnhunt.formats.terms import one_line
from vulnhunt.method.history.triage import REASON_CHARACTERS_MAX, pin_of
from vulnhunt.method.index.rows import Decided
from vulnhunt.reports.wording import count
from vulnhunt.service.interface import open_service, run_id_of
from vulnhunt.service.protocol import DECISIONS_MAX, Decisions
from vulnhunt.source.urls import is_git_url

_WORDS = {"false-positive": "a false positive", "accepted": "an accepted risk", "open": "open again"}
_FINDING_ID = re.compile(r"[0-9a-f]{16}")
_RUN_ID = re.compile(r"\d{8}-\d{6}-[0-9a-f]+")


def command(
    target: Annotated[
        str, typer.Argument(help="The folder or git URL that was audited, a run, or an id from `vulnhunt findings`.")
    ],
    state: Annotated[
        Literal["false-positive", "accepted", "open"], typer.Option("--as", help="`open` takes a decision back.")
    ],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Shown in every later report.")],
    names: Annotated[
        list[str] | None,
        typer.Argument(metavar="NAME", help="Fingerprints or their prefixes, a run's labels such as L3, or more ids."),
    ] = None,
    path: Annotated[str | None, typer.Option(metavar="PATTERN", help="Each one whose places all match.")] = None,
    cwe: Annotated[
        list[int] | None, typer.Option(metavar="N", min=1, max=99_999, help="Each one of this kind.")
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="Each one of the target or run.")] = False,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Its last day, as YYYY-MM-DD, in UTC.")] = None,
    repo_id: flags.RepoId = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List what it would decide, and store nothing.")] = False,
    as_toml: Annotated[bool, typer.Option("--toml", help="Print entries for the project file instead.")] = False,
    json: Json = False,
) -> None:
    """Record that findings or leads are false positives or accepted risks."""
    reason, given = reason.strip().encode(errors="replace").decode(), tuple(each.strip() for each in names or ())
    if not 0 < len(reason) <= REASON_CHARACTERS_MAX:
        raise InputError(f"--reason must say why, in at most {REASON_CHARACTERS_MAX:,} characters.")
    if state == "open" and (until is not None or as_toml):
        flag = "--toml" if as_toml else "--until"
        raise InputError(f"{flag} is for a decision that suppresses a finding, not for --as open.")
    if as_toml and json:
        raise InputError("Choose one of --toml and --json.")
    if len(given) >= DECISIONS_MAX:
        raise InputError(f"Name fewer than {DECISIONS_MAX:,} at once, or use --path, --cwe or --all.")
    decisions = Decisions(
        **_chosen(target, given, repo_id),
        path=path,
        cwe=tuple(cwe or ()),
        everything=everything,
        state=state,
        reason=reason,
        until=None if until is None else _last_day(until),
        dry_run=dry_run or as_toml,
    )
    decided = call(_decide, decisions)
    if json:
        print_json(decided[0].triage if decisions.target and len(given) == 1 else decided)
    elif as_toml:
        out.print("\n\n".join(map(_entry, decided)))
    else:
        _print(decided, dry_run)


def _chosen(first: str, rest: tuple[str, ...], repo_id: str | None) -> dict[str, Any]:
    """A folder of the same name goes before an id."""
    if repo_id is None and not os.path.exists(first):
        if _FINDING_ID.fullmatch(first):
            return {"ids": (first, *rest)}
        if _RUN_ID.fullmatch(first):
            return {"run": first, "names": rest}
    if repo_id is None and os.path.exists(os.path.join(first, METADATA)):
        return {"run": run_id_of(first), "names": rest}
    return {"target": first if is_git_url(first) else os.path.abspath(first), "repo_id": repo_id, "names": rest}


def _entry(decided: Decided) -> str:
    triage = decided.triage
    keys = {"fingerprint": triage.fingerprint, "code": pin_of(triage), "state": triage.state}
    keys |= {"reason": triage.reason, "author": triage.author}
    lines = [f"# {one_line(decided.file)}:{decided.line}", "[[triage]]"]
    lines += (f"{key} = {toml(value)}" for key, value in keys.items())
    return "\n".join(lines + [f"until = {triage.until}"] * bool(triage.until))


def _print(decided: Sequence[Decided], dry_run: bool) -> None:
    for each in decided:
        triage = each.triage
        about = f"{triage.fingerprint} at {each.file}:{each.line}"
        if triage.source:
            out.print(one_line(f"{about} is {_WORDS[triage.state]} by an entry in {triage.source}, which goes first."))
        else:
            verb = "would be" if dry_run else "is"
            lapsed = f" But the decision does not hold for the latest audit. {triage.reopened}" * bool(triage.reopened)
            out.print(one_line(f"{about} {verb} {_WORDS[triage.state]}, decided by {triage.author}.{lapsed}"))
    if dry_run:
        out.print(f"That would be {count(len(decided), 'decision')}. Nothing was stored.")
    elif (triage := decided[0].triage).state != "open":
        ends = f"after {triage.until}, or sooner " if triage.until else ""
        it, each_one = ("it", "It") if len(decided) == 1 else (f"these {len(decided):,}", "Each")
        out.print(
            f"Later runs show {it} as suppressed. {each_one} reopens {ends}if its trace or a guard on it changes."
        )


def _last_day(text: str) -> date:
    try:
        day = date.fromisoformat(text.strip())
    except ValueError:
        raise InputError(f"--until takes a date as YYYY-MM-DD, not {text[:100]!r}.") from None
    if day < datetime.now(UTC).date():
        raise InputError(f"--until {day} is in the past, so the decision would never hold.")
    return day


async def _decide(decisions: Decisions) -> tuple[Decided, ...]:
    async with open_service() as service:
        return await service.decide_all(decisions)
