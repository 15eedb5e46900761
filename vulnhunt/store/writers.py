"""Opening the store to write it. Only the keeper may import this."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from vulnhunt.formats.run import Run
from vulnhunt.store import files, shared_files, tables
from vulnhunt.store.contents import Connections
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileWriter, RowWriter, StoreError
from vulnhunt.store.locks import ProcessLock

_FILE_WRITERS = 3  # as many as the keeper has threads


@contextmanager
def open_writers(
    home: Home, lock: ProcessLock, render: Callable[[Run], Mapping[str, bytes]]
) -> Iterator[tuple[RowWriter, FileWriter]]:
    """Makes the store, or migrates it."""
    try:
        # These hold other people's source, and are private even where the operator made the state folder.
        for folder in (home.runs.parent, home.snapshots, home.transcripts, home.runs):
            folder.mkdir(exist_ok=True, mode=0o700)
        db = open_database(home, to_write=True)
    except OSError as error:
        raise StoreError(f"Cannot use the state folder {home.root}: {error.strerror}. Set VULNHUNT_HOME.") from None
    with closing(db):
        if db.shared:
            with closing(Connections(lambda: open_database(home, to_write=True), _FILE_WRITERS)) as connections:
                yield tables.Writer(db, home.runs), shared_files.Writer(home, lock, render, connections)
        else:
            yield tables.Writer(db), files.Writer(home, lock, render)
