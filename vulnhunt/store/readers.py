"""Opening the store to read it, which any process may do."""

from collections.abc import Iterator
from contextlib import closing, contextmanager

from vulnhunt.store import files, sqlite
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader, RowReader, StoreError
from vulnhunt.store.sqlite_file import connect


@contextmanager
def open_readers(home: Home) -> Iterator[tuple[RowReader, FileReader]]:
    """A state folder that does not exist yet reads as empty, and is not made."""
    try:
        db = connect(home.database, to_write=False)
    except OSError as error:
        raise StoreError(f"Cannot read the state folder {home.root}: {error.strerror}.") from None
    with closing(db):
        yield sqlite.Reader(db, home.database), files.Reader()
