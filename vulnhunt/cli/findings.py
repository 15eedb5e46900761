"""`vulnhunt findings`."""

import re
from collections.abc import Callable
from operator import attrgetter
from typing import Annotated, Any

import typer
from rich.text import Text

from vulnhunt.audit.offloading import now
from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, out, print_json
from vulnhunt.cli.listing import After, Csv, Limit, Listing, Named, limits, query_of, short
from vulnhunt.cli.status import Local
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.method.index.queries import FindingQuery, OverviewQuery
from vulnhunt.method.index.rows import GRADES, STATES, Finding
from vulnhunt.reports.wording import count
from vulnhunt.service.interface import open_service

_FIELDS = ("id", "repo", "state", "severity", "priority", "cwe", "title", "file", "line", "first_seen", "last_seen")
_COLUMNS: dict[str, Callable[[Finding], object]] = {
    **{name: attrgetter(name) for name in (*_FIELDS, "changed_at", "fingerprint", "run_id", "note")},
    "decided_by": lambda each: each.triage and each.triage.author,
    "reason": lambda each: each.triage and each.triage.reason,
}
_DAY = "As YYYY-MM-DD in UTC, or days ago, as 7d."


def _any_of(*values: str, remark: str = "") -> Any:
    return typer.Option(metavar="LIST", help=f"Any of {', '.join(values)}.{remark}")


def command(
    finding_id: Annotated[str | None, typer.Argument(metavar="ID", help="Show one, with its history.")] = None,
    repo: Named = None,
    state: Annotated[list[str] | None, _any_of(*STATES, "all", remark=" Default: open.")] = None,
    severity: Annotated[list[str] | None, _any_of(*GRADES[:5], remark=" Of confirmed findings.")] = None,
    priority: Annotated[list[str] | None, _any_of(*GRADES[5:], remark=" Of leads.")] = None,
    cwe: Annotated[list[str] | None, typer.Option(metavar="LIST", help="Any of these numbers.")] = None,
    since: Annotated[str | None, typer.Option(metavar="DAY", help=f"In its state since then or later. {_DAY}")] = None,
    until: Annotated[str | None, typer.Option(metavar="DAY", help="In its state since then or earlier.")] = None,
    text: Annotated[str | None, typer.Option(metavar="WORDS", help="In its title or file.")] = None,
    limit: Limit = None,
    after: After = None,
    local: Local = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """List the findings and leads that are open in all repositories, the most severe first."""
    query = query_of(
        FindingQuery,
        repo,
        state=list(STATES) if state == ["all"] else state,
        severity=severity and [each.lower() for each in severity],
        priority=priority and [each.upper() for each in priority],
        cwe=cwe and [each.upper().replace("CWE-", "") for each in cwe],
        since=_day(since),
        until=_day(until),
        text=text,
        after=after,
    )
    if finding_id is None:
        call(_list, query, Listing(limit, json, csv), local)
    elif csv or query != FindingQuery():
        raise InputError("An ID shows one finding, and takes no filter and no --csv.")
    else:
        call(_one, finding_id, local, json)


def _day(text: str | None) -> str | None:
    return now(int(text[:-1]))[:10] if text and re.fullmatch(r"[0-9]{1,4}d", text) else text


def _cells(each: Finding) -> dict[str, str | Text]:
    return {
        "Id": Text(each.id),
        "Grade": Text(each.severity, "red") if each.severity else Text(f"{each.grade} lead", "yellow"),
        "State": Text(each.state),
        "Since": Text(each.changed_at[:10]),
        "Repository": short(each.repo),
        "Finding": f"{each.title} ({each.file}:{each.line})",
    }


async def _list(query: FindingQuery, listing: Listing, local: bool) -> None:
    async with open_service(local=local) as service:
        page, overview = await listing.pages(service.findings, query), await service.overview(OverviewQuery(days=1))
    listing.show(page, _cells, _COLUMNS, "Nothing matches. That is no proof of safety.")
    if listing.is_table and overview.repos:
        out.print(
            f"Open in all: {count(overview.open.confirmed, 'confirmed finding')} and "
            f"{count(overview.open.leads, 'lead')}, {overview.opened_7_days:,} of them new this week. "
            f"{overview.dismissed:,} dismissed, {overview.closed:,} closed."
        )
    for line in limits(overview):
        listing.notes.print(line)


async def _one(finding_id: str, local: bool, json: bool) -> None:
    async with open_service(local=local) as service:
        whole = await service.finding(finding_id)
    if json:
        print_json(whole)
        return
    each = whole.finding
    out.print(visible(each.title), style="bold")
    lines = [
        f"{each.repo}, {each.file}:{each.line}",
        f"{each.state.capitalize()}; {each.severity or each.grade + ' lead'}; CWE-{each.cwe}; {each.fingerprint}",
        f"Last seen on {each.last_seen[:10]}. `vulnhunt status {each.run_id}` shows that run.",
        *filter(None, (each.note, whole.missing, each.triage.reopened if each.triage else "")),
        "",
    ]
    for event in whole.history:
        by = f"{event.triage.state}, by {event.triage.author or event.triage.source}:" if event.triage else ""
        lines.append("  ".join(filter(None, (event.at, event.kind.replace("_", " "), event.run_id, by, event.text))))
    for line in lines:
        out.print(visible(line))
