"""`vulnhunt cancel`."""

from typing import Annotated

import typer

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import Json, err, out, print_json
from vulnhunt.cli.status import Local
from vulnhunt.service.interface import open_service, run_id_of
from vulnhunt.store.rows import Status


def command(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", help="Run ids or run folders.")],
    local: Local = False,
    json: Json = False,
) -> None:
    """Stop runs for good. Each ends as incomplete, with a report of what was done."""
    outcomes = call(_cancel, list(dict.fromkeys(map(run_id_of, runs))), local)
    if json:
        print_json([after for _, after in outcomes])
    for before, after in outcomes:
        if before.run_status == "in_progress" and after.incomplete_reason == "cancelled":
            (err if json else out).print(f"Cancelled {after.run_id}. Agents spent: {after.agents_spent}.")
        else:
            (err if json else out).print(f"{after.run_id} had already ended: {after.incomplete_reason or 'complete'}.")


async def _cancel(run_ids: list[str], local: bool) -> list[tuple[Status, Status]]:
    async with open_service(local=local) as service:
        before = [await service.status(run_id) for run_id in run_ids]
        for run_id in run_ids:
            await service.cancel(run_id)
        for run_id in run_ids:
            async for _ in service.follow(run_id):
                pass
        return [(status, await service.status(status.run_id)) for status in before]
