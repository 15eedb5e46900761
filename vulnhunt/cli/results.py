"""A run's files on the caller's side: from a RUN argument, into `--out`, and as a summary."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeAlias

import anyio
import msgspec
import typer
from rich.console import Console

from vulnhunt.errors import InputError
from vulnhunt.formats.run import Run
from vulnhunt.service import places
from vulnhunt.service.interface import Reading, open_reading, run_folder, snapshot_of
from vulnhunt.store.home import Home
from vulnhunt.store.rows import Status

Out: TypeAlias = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="A new or empty folder for a copy of the run's files.")
]


async def load(run: str, read: Callable[[Path], Run]) -> tuple[Run, Path | None]:
    """By its folder or its id. With its snapshot, if that is still to be had."""
    if "/" in run or os.path.isdir(run):
        found = await anyio.to_thread.run_sync(read, Path(run))
        name = found.metadata.run_id
        beside = (each / name for each in (places.snapshots(), Home.around(Path(run)).snapshots))
        return found, next((each for each in beside if "/" not in name and os.access(each, os.R_OK)), None)
    async with open_reading() as service:
        status = await service.status(run)
        async with run_folder(service, status) as folder:
            return await anyio.to_thread.run_sync(read, folder), snapshot_of(status)


async def check_out(target: str, folder: Path) -> None:
    await places.refuse_inside(target, folder, "--out")
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK | os.X_OK | os.R_OK):
        raise InputError(f"Cannot write --out {folder}: {existing} is not a folder that you may write to.")
    if existing == folder.absolute() and any(existing.iterdir()):
        raise InputError(f"--out {folder} is not empty. Name a new or empty folder.")


async def print_results(service: Reading, status: Status, console: Console) -> Run:
    # The reports' modules are slow to load, and a client needs them only once a run has ended.
    from vulnhunt.cli.summary import print_summary
    from vulnhunt.reports.reading import read_run

    async with run_folder(service, status) as folder:
        run = read_run(folder)
    print_summary(run, Path(status.output_dir), console)
    if folder != Path(status.output_dir):
        console.print(f"That folder is the daemon's. For a copy: vulnhunt status {status.run_id} --out DIR")
    return run


def as_json(status: Status, run: Run) -> dict[str, object]:
    from vulnhunt.cli.summary import leads_of

    return {**msgspec.to_builtins(status), "leads_by_priority": leads_of(run)}
