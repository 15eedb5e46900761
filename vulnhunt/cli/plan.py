"""`vulnhunt plan`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

import anyio
import typer
from msgspec.structs import replace
from rich.table import Table

from vulnhunt.cli.console import Exit, Json, out, print_error, print_json
from vulnhunt.cli.flags import TargetsFile, orders_of, with_order_flags
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.formats.units import Status
from vulnhunt.service import config
from vulnhunt.service.orders import Order, Terms
from vulnhunt.service.preview import Preview, preview
from vulnhunt.source.urls import without_credentials

_STATUSES: tuple[Status, ...] = ("planned", "deferred", "out_of_scope", "not_applicable")


@with_order_flags
def command(
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="A folder or a git URL.")] = None,
    targets_file: TargetsFile = None,
    fail_on: Annotated[str | None, typer.Option(hidden=True)] = None,
    local: Annotated[bool, typer.Option("--local", hidden=True)] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Show the units, reserves and estimated cost of an audit. Calls no model and writes no run."""
    orders = orders_of([] if target is None else [target], targets_file, flags, keep_going=True)
    if targets_file:
        if len(orders) > 1 and flags["repo_id"]:
            raise InputError("--repo-id is for a single target.")
        raise typer.Exit(anyio.run(_price_list, orders, flags["model_url"], json))
    plan = anyio.run(preview, orders[0], config.load(), flags["model_url"])
    if json:
        print_json(plan)
    else:
        out.print(f"Plan for {visible(plan.repo)}", style="bold")
        out.print(f"{plan.files:,} files, {plan.entry_points:,} entry points, {len(plan.units):,} units.\n")
        out.print(_units(plan))
        for line in _funding(plan):
            out.print(visible(line), soft_wrap=False)
    raise typer.Exit(Exit.INCOMPLETE if plan.refusal else Exit.OK)


async def _price_list(orders: Sequence[Order], model_url: str | None, json: bool) -> Exit:
    """A target that cannot be planned costs the others nothing, and the total says that it lacks it."""
    plans, settings = [], config.load()
    Terms(orders[0], settings, model_url)
    for order in orders:
        try:
            plans.append(replace(await preview(order, settings, model_url), units=()))
        except InputError as error:
            print_error(f"{without_credentials(order.target)} is not planned. {error}")
    if not plans:
        raise InputError("No target could be planned.")
    if json:
        print_json(plans)
    else:
        out.print(_prices(plans))
    if missing := len(orders) - len(plans):
        print_error(f"{missing} of the {len(orders)} targets were not planned, and are in no total.")
    return Exit.INCOMPLETE if missing or any(each.refusal for each in plans) else Exit.OK


def _prices(plans: Sequence[Preview]) -> Table:
    def cells(some: Sequence[Preview]) -> list[str]:
        def total(field: str) -> Any:
            values = [getattr(each, field) for each in some]
            return None if None in values else sum(values)

        return [
            f"{total('lines_planned'):,}",
            f"{total('hunters_funded'):,} of {total('hunters_needed'):,}",
            f"{total('candidates_funded'):,} of {total('candidates_assumed'):,}",
            f"{total('estimated_tokens'):,}",
            _dollars(total("estimated_cost_usd")),
            _dollars(total("whole_cost_usd")),
        ]

    table = Table(box=None, pad_edge=False)
    table.add_column("Repository", overflow="fold")
    for name in ("Lines", "Hunters funded", "Candidates funded", "Tokens", "Cost", "With no limit"):
        table.add_column(name.replace(" ", "\n", 1), justify="right", no_wrap=True)
    for plan in plans:
        table.add_row(visible(plan.repo), *cells([plan]))
    table.add_row("Total", *cells(plans), style="bold")
    return table


def _dollars(amount: float | None) -> str:
    return "no price" if amount is None else f"${amount:,.2f}"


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
    if plan.candidates_funded < plan.candidates_assumed:
        yield (
            f"If each hunter finds one candidate, only {plan.candidates_funded} of {plan.candidates_assumed} can be "
            "verified, and the run ends incomplete."
        )
    if not plan.whole_tokens:
        yield "Cost: none, since no model takes part. Deferred units are those that the analyst has no rules for."
    else:
        ceiling = f" The ceiling is ${plan.max_cost_usd:,.2f}." if plan.max_cost_usd else ""
        yield (
            f"Rough estimate: {plan.estimated_tokens:,} tokens; {_dollars(plan.estimated_cost_usd)}.{ceiling} "
            "Agents may add units and candidates."
        )
    if plan.whole_tokens > plan.estimated_tokens:
        yield (
            f"The whole plan: {plan.whole_tokens:,} tokens; {_dollars(plan.whole_cost_usd)}. "
            f"--budget auto would allow {plan.automatic_budget} agents."
        )
    yield from plan.notices
