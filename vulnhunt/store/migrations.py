"""The steps that bring a database to today's format, which is their number. A released step never changes."""

import sqlite3
from collections.abc import Callable

import orjson

from vulnhunt.store.home import run_number


def _first_tables(db: sqlite3.Connection) -> None:
    db.execute("""CREATE TABLE runs (
        number INTEGER PRIMARY KEY, run_id TEXT NOT NULL UNIQUE, user TEXT NOT NULL, repo_folder TEXT NOT NULL,
        process TEXT NOT NULL, idempotency_key TEXT, order_digest TEXT NOT NULL, run_status TEXT NOT NULL,
        ended_at TEXT, cap INTEGER NOT NULL, cost INTEGER NOT NULL, held INTEGER NOT NULL, status BLOB NOT NULL,
        UNIQUE (user, idempotency_key))""")
    db.execute("CREATE INDEX runs_of_user ON runs (user)")
    db.execute("CREATE INDEX runs_of_repository ON runs (repo_folder)")
    db.execute("CREATE INDEX runs_by_status ON runs (run_status)")
    db.execute("CREATE TABLE spending (day TEXT PRIMARY KEY, microusd INTEGER NOT NULL)")
    db.execute("""CREATE TABLE state (
        run_id TEXT NOT NULL, kind TEXT NOT NULL, key TEXT NOT NULL, value BLOB NOT NULL,
        UNIQUE (run_id, kind, key))""")
    db.execute("""CREATE TABLE news (
        run_id TEXT NOT NULL, seq INTEGER NOT NULL, value BLOB NOT NULL, UNIQUE (run_id, seq))""")
    db.execute("""CREATE TABLE triage (
        repo_folder TEXT NOT NULL, fingerprint TEXT NOT NULL, value BLOB NOT NULL,
        UNIQUE (repo_folder, fingerprint))""")


def _run_numbers(db: sqlite3.Connection) -> None:
    db.execute("CREATE TABLE repositories (repo_folder TEXT PRIMARY KEY, last_number INTEGER NOT NULL)")
    last: dict[str, int] = {}
    for repo_folder, status in db.execute("SELECT repo_folder, status FROM runs"):
        last[repo_folder] = max(last.get(repo_folder, 0), run_number(orjson.loads(status)["output_dir"]))
    db.executemany("INSERT INTO repositories (repo_folder, last_number) VALUES (?, ?)", last.items())


STEPS: tuple[Callable[[sqlite3.Connection], None], ...] = (_first_tables, _run_numbers)


def version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def migrate(db: sqlite3.Connection) -> None:
    """All steps or none, also when several processes start at once."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        for number, step in list(enumerate(STEPS, 1))[version(db) :]:
            step(db)
            db.execute(f"PRAGMA user_version = {number}")
