"""The steps that bring a database to today's format, which is their number. A released step never changes."""

from collections.abc import Callable

from msgspec import Struct

from vulnhunt.store import contents, deliveries, index_tables, queue_tables
from vulnhunt.store.home import run_number
from vulnhunt.store.sql import Database


def _first_tables(db: Database) -> None:
    db.define("""CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, "user" TEXT NOT NULL, repo_folder TEXT NOT NULL,
        process TEXT NOT NULL, idempotency_key TEXT, order_digest TEXT NOT NULL, run_status TEXT NOT NULL,
        ended_at TEXT, cap INTEGER NOT NULL, cost INTEGER NOT NULL, held INTEGER NOT NULL, status BLOB NOT NULL,
        UNIQUE ("user", idempotency_key))""")
    db.define('CREATE INDEX runs_of_user ON runs ("user")')
    db.define("CREATE INDEX runs_of_repository ON runs (repo_folder)")
    db.define("CREATE INDEX runs_by_status ON runs (run_status)")
    db.define("CREATE TABLE spending (day TEXT PRIMARY KEY, microusd INTEGER NOT NULL)")
    order = "rowid INTEGER PRIMARY KEY, " if db.shared else ""  # every table of SQLite's has it
    db.define(f"""CREATE TABLE state (
        {order}run_id TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
        UNIQUE (run_id, kind, key))""")
    db.define("""CREATE TABLE news (
        run_id TEXT NOT NULL, seq INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (run_id, seq))""")
    db.define("""CREATE TABLE triage (
        repo_folder TEXT NOT NULL, fingerprint TEXT NOT NULL, value BLOB NOT NULL,
        UNIQUE (repo_folder, fingerprint))""")


class _Placed(Struct):
    output_dir: str


def _run_numbers(db: Database) -> None:
    db.define("CREATE TABLE repositories (repo_folder TEXT PRIMARY KEY, last_number INTEGER NOT NULL)")
    last: dict[str, int] = {}
    folders = db.rows("SELECT repo_folder FROM runs ORDER BY number")
    statuses = db.decoded(_Placed, "SELECT status FROM runs ORDER BY number")
    for (repo_folder,), status in zip(folders, statuses, strict=True):
        last[repo_folder] = max(last.get(repo_folder, 0), run_number(status.output_dir))
    db.many("INSERT INTO repositories (repo_folder, last_number) VALUES (?, ?)", last.items())


def _endings(db: Database) -> None:
    db.define("CREATE INDEX runs_by_ending ON runs (ended_at)")


_FORMAT_3: tuple[Callable[[Database], None], ...] = (
    _endings,
    contents.create,
    index_tables.create,
    queue_tables.create,
    deliveries.create,
)


def _third(db: Database) -> None:
    for part in _FORMAT_3:
        part(db)


STEPS: tuple[Callable[[Database], None], ...] = (_first_tables, _run_numbers, _third)


def migrate(db: Database) -> None:
    """All steps or none, also when several processes start at once."""
    with db.writing():
        for number, step in list(enumerate(STEPS, 1))[db.version() :]:
            step(db)
            db.set_version(number)
