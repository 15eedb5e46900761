"""`vulnhunt plan`."""

from collections import Counter
from collections.abc import Iterator
from typing import Annotated, Any

import anyio
import typer
from rich.table import Table

from vulnhunt.cli.console import Exit, Json, out, print_json
from vulnhunt.cli.flags import order_of, with_order_flags
from vulnhunt.formats.terms import visible
from vulnhunt.formats.units import Status
from vulnhunt.service import config
from vulnhunt.service.preview import Preview, preview

_STATUSES: tuple[Status, ...] = ("planned", "deferred", "out_of_scope", "not_applicable")


@with_order_flags
def command(
    target: Annotated[str, typer.Argument(metavar="TARGET", help="A folder or a git URL.")],
    fail_on: Annotated[str | None, typer.Option(hidden=True)] = None,
    local: Annotated[bool, typer.Option("--local", hidden=True)] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show the units, reserves and estimated cost of an audit. Calls no model and writes no run."""
    plan = anyio.run(preview, order_of(target, flags), config.load(), flags["model_url"])
    if json:
        print_json(plan)
    else:
        out.print(f"Plan for {visible(plan.repo)}", style="bold")
        out.print(f"{plan.files:,} files, {plan.entry_points:,} entry points, {len(plan.units):,} units.\n")
        out.print(_units(plan))
        for line in _funding(plan):
            out.print(visible(line), soft_wrap=False)
    raise typer.Exit(Exit.INCOMPLETE if plan.refusal else Exit.OK)


def _units(plan: Preview) -> Table:
    counts = Counter((unit.attack_class, unit.status) for unit in plan.units)
    statuses = [status for status in _STATUSES if plan.units_by_status.get(status)]
    table = Table("Attack class", box=None, pad_edge=False)
    for status in statuses:
        table.add_column(status.replace("_", " ").capitalize(), justify="right")
    for name in sorted({name for name, _ in counts}, key=lambda name: (-counts[name, "planned"], name)):
        table.add_row(visible(name), *(str(counts[name, status] or "") for status in statuses))
    return table


def _funding(plan: Preview) -> Iterator[str]:
    yield ""
    models = plan.model if plan.model == plan.verifier_model else f"{plan.model}, verified by {plan.verifier_model}"
    yield f"Profile {plan.profile}, with {models}."
    if plan.refusal:
        yield f"This audit would not start ({plan.refusal.reason}). {plan.refusal.detail}"
        return
    if plan.budget is not None:
        reserves = plan.reserves
        room = plan.budget - plan.reconnaissance - reserves.critics - reserves.validation
        yield (
            f"Budget {plan.budget}: {plan.reconnaissance} for reconnaissance, {reserves.critics} for critics, "
            f"{reserves.validation} for validation, at most {max(room, 0)} for hunters."
        )
    yield (
        f"Hunters: {plan.hunters_needed} needed, {plan.hunters_funded} funded. That buys {plan.share_funded:.0%} "
        f"of the planned source ({plan.lines_funded:,} of {plan.lines_planned:,} lines)."
    )
    if not plan.estimated_tokens:
        yield "Cost: none, since no model takes part. Deferred units are those that the analyst has no rules for."
    else:
        cost = "no price is configured" if plan.estimated_cost_usd is None else f"${plan.estimated_cost_usd:,.2f}"
        ceiling = f" The ceiling is ${plan.max_cost_usd:,.2f}." if plan.max_cost_usd else ""
        yield f"Rough estimate: {plan.estimated_tokens:,} tokens; {cost}.{ceiling} Agents may add units and candidates."
    yield from plan.notices
