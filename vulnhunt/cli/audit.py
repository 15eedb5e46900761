"""`vulnhunt audit`."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer
from msgspec.structs import replace

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Exit, Json, err, out, print_error, print_json
from vulnhunt.cli.flags import TargetsFile, orders_of, with_order_flags
from vulnhunt.cli.outcome import exit_code, explain
from vulnhunt.cli.progress import Progress
from vulnhunt.cli.results import Out, as_json, check_out, print_results
from vulnhunt.cli.waiting import Waiting
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.method.gate import Threshold, judge
from vulnhunt.service import places
from vulnhunt.service.interface import fetch, open_service
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import Unreachable

_how = partial(typer.Option, rich_help_panel="How it runs")


@with_order_flags
def command(
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET", help="Folders or git URLs.")] = None,
    targets_file: TargetsFile = None,
    out_dir: Out = None,
    fail_on: Annotated[
        Threshold | None, typer.Option(help="Fail on what is, or may be, this severe; `lead` on any finding or lead.")
    ] = None,
    local: Annotated[bool, _how("--local", help="In this process, even if a daemon answers.")] = False,
    detach: Annotated[bool, _how("--detach", help="Hand over to the daemon and print the run ids.")] = False,
    keep_going: Annotated[bool, _how("--keep-going", help="Start the others if a target is refused.")] = False,
    once_a_day: Annotated[
        bool, _how("--once-a-day", help="If you gave the same order today, on any host, answer with that run.")
    ] = False,
    json: Json = False,
    **flags: Any,
) -> None:
    """Audit repositories, and write a run folder for each. The daemon does the work if one answers."""
    orders = orders_of(
        targets or (), targets_file, flags | {"needs_sandbox": fail_on not in (None, "lead")}, keep_going
    )
    if once_a_day:
        today = time.strftime("%Y-%m-%d")
        orders = [replace(each, idempotency_key=f"{today}-{each.digest}") for each in orders]
    model_url, repo_id = flags["model_url"], flags["repo_id"]
    if len(orders) > 1 and (out_dir or repo_id):
        raise InputError(f"{'--out' if out_dir else '--repo-id'} is for a single target.")
    if flags["confirmed_only"] and fail_on in (None, "lead"):
        raise InputError("--confirmed-only goes with a severity, as in --fail-on high.")
    list_name = None if targets_file is None else str(targets_file.absolute()) if targets_file.is_file() else "-"
    if detach:
        waits = {"--local": local, "--model-url": model_url, "--out": out_dir, "--fail-on": fail_on}
        if clash := next((flag for flag, value in waits.items() if value), None):
            raise InputError(f"--detach hands the audit to the daemon and does not wait, so it cannot go with {clash}.")
        raise typer.Exit(call(_detach, orders, list_name, keep_going, json))
    raise typer.Exit(call(_audit, orders, list_name, local, model_url, keep_going, out_dir, fail_on, json))


async def _detach(orders: Sequence[Order], list_name: str | None, keep_going: bool, json: bool) -> Exit:
    if (socket := places.daemon_socket()) is None:
        tried = " or ".join(map(str, places.sockets()))
        raise Unreachable(f"--detach needs the daemon, and none answers on {tried}. Start `vulnhunt serve`.")
    from vulnhunt.service.client import Client

    async with Client(socket) as client:
        with Progress(many=len(orders) > 1) as progress:
            waiting = Waiting(client, progress)
            await waiting.submit(orders, keep_going, list_name)
    if json:
        print_json(waiting.statuses)
    for status in waiting.statuses if not json else ():
        out.print(f"{status.run_id}  {visible(status.target)}" if out.is_terminal else status.run_id)
    return Exit.INCOMPLETE if waiting.refused else Exit.OK


async def _audit(
    orders: Sequence[Order],
    list_name: str | None,
    local: bool,
    model_url: str | None,
    keep_going: bool,
    out_dir: Path | None,
    fail_on: Threshold | None,
    json: bool,
) -> Exit:
    if out_dir is not None:
        await check_out(orders[0].target, out_dir)
    async with open_service(local=local, model_url=model_url) as service:
        with Progress(many=len(orders) > 1) as progress:
            waiting = Waiting(service, progress)
            async with waiting.cancelling_on_signal():
                await waiting.submit(orders, keep_going, list_name)
                if out_dir is not None and waiting.statuses:
                    await fetch(service, waiting.statuses[0].run_id, out_dir)
                await waiting.wait()
        if not (statuses := waiting.statuses):
            err.print("Interrupted. Nothing was started.")
            return Exit.USAGE
        if out_dir is not None:
            await fetch(service, statuses[0].run_id, out_dir)
            statuses = [replace(statuses[0], output_dir=str(out_dir.absolute()))]
        # One at a time, since hundreds of runs would not fit in memory together.
        judged, shown = [], []
        for status in statuses:
            run = await print_results(service, status, err if json else out)
            judged.append((status.repo, judge(run, fail_on)))
            shown += [as_json(status, run)] if json else []
    if json:
        print_json(shown)
    if fail_on and not (waiting.refused and all(each.outcome == "passed" for _, each in judged)):
        explain(judged, fail_on)
    if waiting.refused:
        print_error(f"{waiting.refused} of the {len(orders)} targets were not audited.")
        return Exit.INCOMPLETE
    return exit_code([each for _, each in judged])
