"""Opening the store to read it, which any process may do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from vulnhunt.store import files, shared_files, tables
from vulnhunt.store.contents import Connections
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader, RowReader, StoreError

_FILE_READERS = 4


@contextmanager
def open_file_reader(home: Home) -> Iterator[FileReader]:
    """It does not need a SQLite database to be sound, or of today's format."""
    if home.server is None:
        yield files.Reader(home)
    else:
        with open_readers(home) as (_, reader):
            yield reader


@contextmanager
def open_readers(home: Home) -> Iterator[tuple[RowReader, FileReader]]:
    """A state folder that does not exist yet reads as empty, and is not made."""
    try:
        db = open_database(home, to_write=False)
    except OSError as error:
        raise StoreError(f"Cannot read the state folder {home.root}: {error.strerror}.") from None
    with closing(db):
        if db.shared:
            with closing(Connections(lambda: open_database(home, to_write=False), _FILE_READERS)) as connections:
                yield tables.Reader(db, home.runs), shared_files.Reader(home, connections)
        else:
            yield tables.Reader(db), files.Reader(home)
