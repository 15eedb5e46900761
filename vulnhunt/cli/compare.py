"""`vulnhunt compare`."""

from typing import Annotated

import typer
from rich.text import Text

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, out, print_json
from vulnhunt.cli.results import load
from vulnhunt.formats.records import rank_of
from vulnhunt.formats.run import Metadata
from vulnhunt.formats.terms import one_line
from vulnhunt.method.history.compare import Compared, compare
from vulnhunt.method.priority import lead_rank
from vulnhunt.reports.foreign import read_earlier
from vulnhunt.reports.wording import cut, level_of, way_in

_HEADS = {
    "new": ("New", "bold red"),
    "still_present": ("Still present", "bold red"),
    "not_looked_at_again": ("Not looked at again", "bold yellow"),
    "fixed": ("Fixed", "bold green"),
    "disproved": ("Disproved", "bold"),
}


def command(
    earlier: Annotated[str, typer.Argument(metavar="RUN", help="The earlier run: an id or a folder.")],
    later: Annotated[str, typer.Argument(metavar="RUN", help="The later run.")],
    json: Json = False,
) -> None:
    """Say which findings and leads are new, still present, fixed, or not looked at again."""
    before, after = (call(load, each, read_earlier)[0] for each in (earlier, later))
    results = sorted(compare(before, after), key=_rank)
    groups = {state: [each for each in results if each.state == state] for state in _HEADS}
    notices = _notices(before.metadata, after.metadata)
    if json:
        print_json({"earlier": before.metadata.run_id, "later": after.metadata.run_id, "notices": notices, **groups})
        return
    out.print(one_line(f"From {before.metadata.run_id} to {after.metadata.run_id}"), style="bold")
    for notice in notices:
        out.print(one_line(notice), style="yellow")
    for state, (head, style) in _HEADS.items():
        if groups[state] or state != "disproved":
            out.print(f"\n{head}: {len(groups[state]):,}", style=style if groups[state] else None)
        for each in groups[state]:
            print_result(each)


def print_result(each: Compared) -> None:
    level = f"{level_of(each.severity, each.urgency)}{', suppressed' * each.suppressed}"
    place = Text(one_line(f"{each.file}:{each.line}"), "cyan")
    out.print(
        Text.assemble(f"  {level:8}  {cut(one_line(each.title), 100)}  ", place, f"  {one_line(each.fingerprint)}")
    )
    if each.reason:
        out.print(f"{'':12}{cut(one_line(each.reason), 400)}")
    if each.urgency and each.urgency.route:
        out.print(f"{'':12}From {cut(one_line(way_in(each.urgency)), 200)}")


def _rank(each: Compared) -> tuple[object, ...]:
    return rank_of(each.severity), lead_rank(each.urgency), each.file, each.line


def _notices(before: Metadata, after: Metadata) -> list[str]:
    notices = []
    if before.vulnhunt_version and after.vulnhunt_version:
        if before.repo != after.repo:
            notices.append(f"These are runs of different repositories: {before.repo} and {after.repo}.")
        if before.started_at > after.started_at:
            notices.append("The second run is the older one. Name the earlier run first.")
    for name, metadata in (("earlier", before), ("later", after)):
        if metadata.run_status != "complete":
            notices.append(f"The {name} run is incomplete ({metadata.incomplete_reason or 'no reason given'}).")
        if metadata.narrowed:
            notices.append(f"The {name} run had only part of the target in scope.")
        notices += () if metadata.vulnhunt_version else metadata.notices
    return notices
