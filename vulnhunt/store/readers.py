"""Opening the store to read it, which any process may do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from vulnhunt.store import files, tables
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader, RowReader, StoreError


@contextmanager
def open_readers(home: Home) -> Iterator[tuple[RowReader, FileReader]]:
    """A state folder that does not exist yet reads as empty, and is not made."""
    try:
        db = open_database(home, to_write=False)
    except OSError as error:
        raise StoreError(f"Cannot read the state folder {home.root}: {error.strerror}.") from None
    with closing(db):
        yield tables.Reader(db), files.Reader()
