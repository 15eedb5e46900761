"""`vulnhunt move`."""

from pathlib import Path
from typing import Annotated

import typer

from vulnhunt.cli.console import Json, err, out, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.reports.wording import count
from vulnhunt.service import config, places
from vulnhunt.service.access import user_of
from vulnhunt.store.home import Home
from vulnhunt.store.interface import StoreError
from vulnhunt.store.moving import move


def command(
    folder: Annotated[
        Path | None, typer.Argument(metavar="[FOLDER]", help="A state folder. The default is this host's.")
    ] = None,
    json: Json = False,
) -> None:
    """Copy a state folder into PostgreSQL, all or nothing: runs, files, triage and spending. The folder is kept."""
    own = places.home(config.load())
    if own.server is None:
        raise InputError("Name the database to move into, with VULNHUNT_DATABASE_URL or `database.url`.")
    home = Home(folder.absolute() if folder else own.root, own.server)
    try:
        with err.status("Reading the state folder") as progress:
            moved = move(home, lambda uid: user_of(uid, home), progress.update)
    except StoreError as error:
        raise InputError(f"{error} Nothing was moved.") from None
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or home.root}: {error.strerror}. Nothing was moved.") from None
    if json:
        print_json(moved)
    lines = [
        f"Moved {count(moved.rows['runs'], 'run')} ({moved.unfinished:,} unfinished), "
        f"{count(moved.run_folders, 'run folder')}, {count(moved.snapshots, 'snapshot')}, "
        f"the transcripts of {count(moved.transcripts, 'run')} and {count(moved.rows['triage'], 'triage decision')}.",
        f"Users now go by name: {', '.join(f'{uid} is {name}' for uid, name in moved.users.items())}.",
        *(f"Later audits will not build on runs/{each} unless given it with --prior." for each in moved.unowned),
        f"{home.root} is unchanged. Its vulnhunt.db, runs/, snapshots/ and transcripts/ are no longer used.",
    ]
    for line in lines:
        (err if json else out).print(visible(line))
