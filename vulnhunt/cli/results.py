"""A run's files on the caller's side: `--out`, and the summary that is read from them."""

import os
from pathlib import Path
from typing import Annotated, TypeAlias

import typer
from rich.console import Console

from vulnhunt.errors import InputError
from vulnhunt.formats.run import Run
from vulnhunt.service.interface import Reading, run_folder
from vulnhunt.service.places import refuse_inside
from vulnhunt.store.rows import Status

Out: TypeAlias = Annotated[
    Path | None, typer.Option("--out", metavar="DIR", help="A new or empty folder for a copy of the run's files.")
]


async def check_out(target: str, folder: Path) -> None:
    await refuse_inside(target, folder, "--out")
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
