"""`vulnhunt decisions`."""

from collections.abc import Callable
from operator import attrgetter
from typing import Annotated

import typer
from rich.text import Text

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json
from vulnhunt.cli.listing import After, Csv, Limit, Listing, Named, query_of, short
from vulnhunt.cli.status import Local
from vulnhunt.method.index.queries import DecisionQuery
from vulnhunt.method.index.rows import Decided
from vulnhunt.service.interface import open_service

_OF_TRIAGE = ("fingerprint", "state", "reason", "author", "decided_at", "until", "source", "reopened")
_COLUMNS: dict[str, Callable[[Decided], object]] = {
    **{name: attrgetter(name) for name in ("id", "repo", "title", "file", "line")},
    **{name: attrgetter(f"triage.{name}") for name in _OF_TRIAGE},
}


def command(
    repo: Named = None,
    state: Annotated[
        list[str] | None, typer.Option(metavar="LIST", help="Any of false-positive, accepted, open.")
    ] = None,
    author: Annotated[str | None, typer.Option(metavar="NAME", help="Who decided.")] = None,
    limit: Limit = None,
    after: After = None,
    local: Local = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """List the triage decisions with their authors and reasons, the newest first."""
    call(
        _list, query_of(DecisionQuery, repo, state=state, author=author, after=after), Listing(limit, json, csv), local
    )


def _cells(each: Decided) -> dict[str, str | Text]:
    triage = each.triage
    return {
        "Id": Text(each.id),
        "Day": Text(triage.decided_at[:10]),
        "Decision": triage.state + f" until {triage.until}" * bool(triage.until),
        "By": ", in ".join(filter(None, (triage.author, triage.source))),
        "Place": f"{short(each.repo)}: {each.file}:{each.line}",
        "Reason": triage.reason + f" [It no longer holds. {triage.reopened}]" * bool(triage.reopened),
    }


async def _list(query: DecisionQuery, listing: Listing, local: bool) -> None:
    async with open_service(local=local) as service:
        page = await listing.pages(service.decisions, query)
    listing.show(page, _cells, _COLUMNS, "No decision matches.")
