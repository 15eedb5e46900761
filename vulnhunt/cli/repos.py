"""`vulnhunt repos`."""

from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from operator import attrgetter
from typing import Annotated

import typer
from rich.text import Text

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, out
from vulnhunt.cli.listing import After, Csv, Limit, Listing, Named, limits, query_of
from vulnhunt.cli.status import Local
from vulnhunt.formats.terms import visible
from vulnhunt.method.index.queries import RepoQuery
from vulnhunt.method.index.rows import GRADES, Repo
from vulnhunt.reports.wording import count
from vulnhunt.service.interface import open_service


def _age_days(repo: Repo) -> int | None:
    whole = repo.last_whole
    return max(0, (datetime.now(UTC) - datetime.fromisoformat(whole.started_at)).days) if whole else None


def _of_whole(name: str) -> Callable[[Repo], object]:
    return lambda each: getattr(each.last_whole, name, None)


_COLUMNS: dict[str, Callable[[Repo], object]] = {
    **{name: attrgetter(name) for name in ("repo", "target", "user")},
    "last_whole_audit": _of_whole("started_at"),
    "age_days": _age_days,
    **{each: _of_whole(each) for each in ("run_id", "units", "units_not_examined", "files_not_examined")},
    "last_run": lambda each: each.last_run and (each.last_run.incomplete_reason or each.last_run.run_status),
    **{grade: attrgetter(f"open.{grade}") for grade in GRADES},
    **{name: attrgetter(name) for name in ("dismissed", "closed", "runs", "runs_unreadable")},
    **{name: attrgetter(name) for name in ("cost_30_days_usd", "cost_usd", "unpriced", "refused")},
}


def command(
    repo: Named = None,
    stale: Annotated[
        int | None, typer.Option(metavar="DAYS", help="Only those with no whole audit for so long.")
    ] = None,
    limit: Limit = None,
    after: After = None,
    local: Local = False,
    json: Json = False,
    csv: Csv = False,
) -> None:
    """List each repository's last whole audit, what nobody looked at, what is open and what it cost."""
    call(_list, query_of(RepoQuery, repo, stale_days=stale, after=after), Listing(limit, json, csv), local)


def _not_looked_at(repo: Repo) -> str:
    if not (run := repo.last_whole or repo.last_run) or not run.units:
        return "everything"
    parts = [f"{run.units_not_examined:,} of {count(run.units, 'unit')}"]
    parts += [f"{count(run.files_not_examined, 'file')} of code"] if run.files_not_examined else []
    return ", ".join(parts + [f"{count(run.files_excluded, 'file')} excluded"] * bool(run.files_excluded))


def _cells(with_user: bool, each: Repo) -> dict[str, str | Text]:
    """Where nothing was examined, a zero would read as a result."""
    age, run = _age_days(each), each.last_whole or each.last_run
    is_examined = run and run.units > run.units_not_examined
    found = {"Confirmed": each.open.confirmed, "Leads": each.open.leads, "Dismissed": each.dismissed}
    return {
        "Repository": each.repo,
        **({"User": each.user or "shared"} if with_user else {}),
        "Whole audit": Text("never", "red") if age is None else Text(f"{count(age, 'day')} ago" if age else "today"),
        "Not looked at": _not_looked_at(each),
        **{head: Text(f"{number:,}" if number or is_examined else "-") for head, number in found.items()},
        "30 days": Text(f"${each.cost_30_days_usd:,.2f}{'+' * each.unpriced}"),
        "In all": Text(f"${each.cost_usd:,.2f}{'+' * each.unpriced}"),
    }


def _remarks(each: Repo, in_full: bool) -> list[str]:
    reason, run = each.last_run and each.last_run.incomplete_reason, each.last_whole or each.last_run
    remarks = {
        f"the last sweep did not audit it. {each.refused}": each.refused,
        f"its last run ended incomplete: {reason}": reason,
        f"gone or damaged: {count(each.runs_unreadable, 'run folder')}": each.runs_unreadable,
        "a model has no price, so the cost is too low": each.unpriced,
    }
    gaps = [
        f"{count(gap.files, 'file')} not examined, such as {', '.join(gap.named)}. {gap.why}"
        for gap in (run.gaps if run and in_full else ())
    ]
    return [*(text for text, applies in remarks.items() if applies), *gaps]


async def _list(query: RepoQuery, listing: Listing, local: bool) -> None:
    async with open_service(local=local) as service:
        page, overview = await listing.pages(service.repos, query), await service.overview()
    listing.show(page, partial(_cells, len({each.user for each in page.items}) > 1), _COLUMNS, "No repository matches.")
    if listing.is_table and overview.repos:
        for each in page.items:
            for remark in _remarks(each, query.repo is not None):
                out.print(visible(f"{each.repo}: {remark}"))
        spent = sum(day.cost_usd for day in overview.days)
        out.print(f"All repositories together cost ${spent:,.2f} in {len(overview.days)} days.")
    for line in limits(overview):
        listing.notes.print(line)
