"""The events that webhooks are still owed. They are stored in the transaction that causes them.

Daemons name their hooks here, so that whichever process ends a run stores its events, and none from before a hook's
first day. A daemon takes a delivery by moving its time forward, so one that dies only delays it.
"""

from collections.abc import Iterable, Sequence

from msgspec.json import encode

from vulnhunt.method.index.events import Event
from vulnhunt.store.index_interface import Delivery
from vulnhunt.store.sql import Database

_ADD = """
    INSERT INTO deliveries (hook, id, at, due, attempts, value)
    SELECT name, ?, ?, ?, 0, ? FROM hooks WHERE since <= ? ON CONFLICT DO NOTHING"""
_NAME = "INSERT INTO hooks (name, since, seen) VALUES (?, ?, ?) ON CONFLICT (name) DO UPDATE SET seen = excluded.seen"


def create(db: Database) -> None:
    db.define("CREATE TABLE hooks (name TEXT PRIMARY KEY, since TEXT NOT NULL, seen TEXT NOT NULL)")
    db.define("""CREATE TABLE deliveries (
        hook TEXT NOT NULL, id TEXT NOT NULL, at TEXT NOT NULL, due TEXT, attempts INTEGER NOT NULL,
        value BLOB NOT NULL, PRIMARY KEY (hook, id))""")
    db.define("CREATE INDEX deliveries_by_time ON deliveries (hook, due) WHERE due IS NOT NULL")


def add(db: Database, events: Iterable[Event], now: str) -> None:
    db.many(_ADD, [(each.id, now, now, encode(each), each.timestamp) for each in events])


def name_hooks(db: Database, names: Sequence[str], now: str, forget_before: str) -> None:
    with db.writing():
        db.lock("hooks")
        db.many(_NAME, [(name, now, now) for name in names])
        db.run("DELETE FROM hooks WHERE seen < ?", forget_before)
        db.run(
            "DELETE FROM deliveries WHERE (due IS NULL AND at < ?) OR hook NOT IN (SELECT name FROM hooks)",
            forget_before,
        )


def due(db: Database, hook: str, now: str) -> Delivery | None:
    query = "SELECT id, due, attempts FROM deliveries WHERE hook = ? AND due <= ? ORDER BY due LIMIT 1"
    for name, when, attempts in db.rows(query, hook, now):
        for event in db.decoded(Event, "SELECT value FROM deliveries WHERE hook = ? AND id = ?", hook, name):
            return Delivery(hook, event, when, attempts)
    return None


def move(db: Database, delivery: Delivery, to: str | None) -> bool:
    with db.writing():
        query = "UPDATE deliveries SET due = ?, attempts = ? WHERE hook = ? AND id = ? AND due = ?"
        return bool(db.run(query, to, delivery.attempts, delivery.hook, delivery.event.id, delivery.due))


def owed(db: Database) -> dict[str, int]:
    return dict(db.rows("SELECT hook, count(*) FROM deliveries WHERE due IS NOT NULL GROUP BY hook"))
