"""`vulnhunt status`."""

from pathlib import Path
from typing import Annotated, TypeAlias

import typer
from msgspec.structs import replace

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, err, out, print_json
from vulnhunt.cli.results import Out, check_out, print_results
from vulnhunt.cli.tables import health_lines, reasons, runs_table
from vulnhunt.errors import InputError
from vulnhunt.service import config, places
from vulnhunt.service.interface import Reading, fetch, open_reading, run_id_of, unfinished
from vulnhunt.service.protocol import PAGE_MAX
from vulnhunt.store.rows import Status

Local: TypeAlias = Annotated[bool, typer.Option("--local", help="Use the state folder, even if a daemon answers.")]
RUN_HELP = "A run id or a run folder."


def command(
    run: Annotated[str | None, typer.Argument(metavar="RUN", help=RUN_HELP)] = None,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=0, help="The most ended runs to list. Default: 20, or all as JSON.")
    ] = None,
    out_dir: Out = None,
    local: Local = False,
    json: Json = False,
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Print only the folder of the run's transcripts. Implies --local.")
    ] = False,
) -> None:
    """Show the runs in progress and the latest that ended, or one run."""
    if run is None and out_dir is not None:
        raise InputError("--out copies one run. Name it.")
    if transcripts:
        if run is None or out_dir is not None:
            raise InputError("--transcripts takes one run, and no --out.")
        folder = str(call(_transcripts, run_id_of(run)))
        print_json(folder) if json else out.print(folder)
    elif run is None:
        call(_all, 20 if limit is None and not json else limit, local, json)
    else:
        call(_one, run_id_of(run), out_dir, local, json)


async def _all(limit: int | None, local: bool, json: bool) -> None:
    async with open_reading(local=local) as service:
        statuses, health = await latest(service, limit), await service.health()
    for line in health_lines(health):
        (err if json else out).print(line)
    if json:
        print_json(statuses)
    elif statuses:
        print_table(statuses)
    else:
        out.print("There are no runs yet.")


async def latest(service: Reading, ended_max: int | None) -> list[Status]:
    """All in progress, and then those that ended, each newest first."""
    runs = {status.run_id: status for status in await unfinished(service)}
    ended: list[Status] = []
    before = None
    while ended_max is None or len(ended) < ended_max:
        size = PAGE_MAX if ended_max is None else min(PAGE_MAX, ended_max + len(runs))
        page = await service.runs(before=before, limit=size)
        ended += (status for status in page if status.run_status != "in_progress" and status.run_id not in runs)
        if len(page) < size:
            break
        before = page[-1].run_id
    return [*runs.values(), *ended[:ended_max]]


async def _one(run_id: str, out_dir: Path | None, local: bool, json: bool) -> None:
    async with open_reading(local=local) as service:
        status = await service.status(run_id)
        if out_dir is not None:
            if status.run_status == "in_progress":
                raise InputError(f"Run {run_id} has not ended. `vulnhunt watch {run_id}` waits for it.")
            await check_out(status.target, out_dir)
            await fetch(service, run_id, out_dir)
            status = replace(status, output_dir=str(out_dir.absolute()))
        if json:
            print_json([status])
            return
        print_table([status])
        if status.run_status != "in_progress" and await service.files(run_id):
            await print_results(service, status, out)


async def _transcripts(run_id: str) -> Path:
    """Only for those who can open the store themselves: the daemon serves no transcripts."""
    from vulnhunt.service.stored_runs import open_folders

    async with open_reading(local=True) as service:
        await service.status(run_id)
    with open_folders(places.home(config.load())) as files:
        if not (folder := files.bring_transcripts(run_id)).is_dir():
            raise InputError(f"Run {run_id} has no transcripts: no model has answered in it, or they have expired.")
    return folder


def print_table(statuses: list[Status]) -> None:
    width = out.width if out.is_terminal else 200
    out.width = width
    out.print(runs_table(statuses, width))
    for line in reasons(statuses):
        out.print(line)
