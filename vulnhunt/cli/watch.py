"""`vulnhunt watch`."""

from contextlib import suppress
from typing import Annotated

import anyio
import typer
from rich.console import Group
from rich.live import Live
from rich.text import Text

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Exit, Json, err, out, print_json
from vulnhunt.cli.progress import Progress
from vulnhunt.cli.results import print_results
from vulnhunt.cli.status import RUN_HELP, Local, latest, print_table
from vulnhunt.cli.tables import health_lines, reasons, runs_table, state_of
from vulnhunt.formats.terms import visible
from vulnhunt.service.interface import Reading, open_reading, open_service, run_id_of, unfinished
from vulnhunt.service.protocol import Unreachable
from vulnhunt.store.rows import KILLED, NO_DAEMON, Status

_REFRESH_S = 0.5


def command(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help=RUN_HELP)] = None,
    local: Local = False,
    json: Json = False,
) -> None:
    """Show a live table of the fleet, or follow one run to its ending. Ctrl-C stops watching and cancels nothing.

    With no terminal, it prints each change and returns once no run is in progress.
    """
    if run is not None:
        raise typer.Exit(call(_one, run_id_of(run), local, json))
    if out.is_terminal and not json:
        with suppress(KeyboardInterrupt):
            call(_live, local)
    else:
        raise typer.Exit(call(_until_idle, local, json))


async def _one(run_id: str, local: bool, json: bool) -> Exit:
    async with open_service(local=local) as service:
        status = await service.status(run_id)

        async def refresh() -> None:
            while True:
                progress.show([_attended(await service.status(run_id))])
                await anyio.sleep(_REFRESH_S)

        with Progress(many=False) as progress:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(refresh)
                async for news in service.follow(run_id):
                    progress.say(status, news.text)
                tasks.cancel_scope.cancel()
        status = await service.status(run_id)
        await print_results(service, status, err if json else out)
    if json:
        print_json([status])
    return Exit.OK if status.run_status == "complete" else Exit.INCOMPLETE


def _attended(status: Status) -> Status:
    if status.waiting in (NO_DAEMON, KILLED):
        raise Unreachable(f"Run {status.run_id} cannot go on: {status.waiting}.")
    return status


async def _live(local: bool) -> None:
    async with open_reading(local=local) as service:
        with Live(console=out, auto_refresh=False) as live:
            while True:
                live.update(await _screen(service), refresh=True)
                await anyio.sleep(_REFRESH_S)


async def _screen(service: Reading) -> Group:
    statuses = await latest(service, out.height)
    head, foot = list(health_lines(await service.health())), list(reasons(statuses))
    statuses.sort(key=lambda each: (each.run_status != "in_progress", bool(each.waiting)))
    room = max(1, out.height - len(head) - len(foot) - 4)
    hidden = sum(each.run_status == "in_progress" for each in statuses[room:])
    body = runs_table(statuses[:room], out.width) if statuses else Text("There are no runs yet.")
    return Group(*head, body, *[Text(f"and {hidden} more in progress", "dim")] * bool(hidden), *foot)


async def _until_idle(local: bool, json: bool) -> Exit:
    seen: dict[str, Status] = {}
    async with open_reading(local=local) as service:
        while True:
            now = {status.run_id: status for status in reversed(await unfinished(service))}
            gone = [each for each, status in seen.items() if status.run_status == "in_progress" and each not in now]
            for status in (*now.values(), *[await service.status(run_id) for run_id in gone]):
                if status.run_id not in seen or state_of(seen[status.run_id]) != state_of(status):
                    err.print(visible(f"{status.run_id}  {status.repo}  {state_of(status)}"))
                seen[status.run_id] = _attended(status)
            if not now:
                break
            await anyio.sleep(_REFRESH_S + len(now) / 500)
    if json:
        print_json(list(seen.values()))
    elif seen:
        print_table(list(seen.values()))
    else:
        out.print("No run is in progress.")
    return Exit.INCOMPLETE if any(status.incomplete_reason for status in seen.values()) else Exit.OK
