"""A command's RUN argument: a run folder, or the id of a run that this installation or its daemon has."""

import os
from collections.abc import Callable
from pathlib import Path

import anyio

from vulnhunt.formats.run import Run
from vulnhunt.service import places
from vulnhunt.service.interface import open_reading, run_folder, snapshot_of
from vulnhunt.store.home import Home


async def load(run: str, read: Callable[[Path], Run]) -> tuple[Run, Path | None]:
    """With its snapshot, if that is still to be had."""
    if "/" in run or os.path.isdir(run):
        found = await anyio.to_thread.run_sync(read, Path(run))
        name = found.metadata.run_id
        beside = (home.snapshots / name for home in (places.home(), Home.around(Path(run))))
        return found, next((each for each in beside if "/" not in name and os.access(each, os.R_OK)), None)
    async with open_reading() as service:
        status = await service.status(run)
        async with run_folder(service, status) as folder:
            return await anyio.to_thread.run_sync(read, folder), snapshot_of(status)
