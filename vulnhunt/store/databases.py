"""Opening whichever database a state folder uses."""

from importlib import import_module
from importlib.util import find_spec

from vulnhunt.store import sqlite_file
from vulnhunt.store.home import Home
from vulnhunt.store.interface import StoreError
from vulnhunt.store.sql import Database


def require_driver() -> None:
    """Before `postgres` is imported."""
    if not (find_spec("psycopg") and find_spec("procrastinate")):
        raise StoreError("A database URL is set, and PostgreSQL needs an extra: pip install 'vulnhunt[postgres]'.")
    try:
        import_module("psycopg")
    except ImportError as error:
        raise StoreError(f"PostgreSQL's driver cannot be loaded: {error}") from None


def open_database(home: Home, *, to_write: bool) -> Database:
    """A writer makes or migrates it. To a reader, a database that has not been made yet is an empty one."""
    if home.server is None:
        return sqlite_file.connect(home.database, to_write=to_write)
    require_driver()
    from vulnhunt.store import postgres

    return postgres.connect(home.server, to_write=to_write) or sqlite_file.in_memory()
