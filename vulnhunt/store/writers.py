"""Opening the store to write it. Only the keeper may import this."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager

from vulnhunt.formats.run import Run
from vulnhunt.store import fence, files, shared_files, tables
from vulnhunt.store.contents import Connections
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.hosts import Queue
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
                yield (
                    tables.Writer(db, home.runs),
                    shared_files.Writer(home, lock, render, connections, fence.check_files),
                )
        else:
            yield tables.Writer(db), files.Writer(home, lock, render)


@contextmanager
def open_queue(home: Home, process: str) -> Iterator[Queue | None]:
    """Of the database that `open_writers` has opened, if that is shared. Closing it gives up this process's runs."""
    if home.server is None:
        yield None
        return
    from vulnhunt.store import postgres, queue

    db = open_database(home, to_write=True)
    assert isinstance(db, postgres.PostgresDatabase)
    with closing(db), closing(queue.PostgresQueue(db, process)) as opened:
        yield opened
