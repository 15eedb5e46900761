"""What `doctor` can tell of the database. It makes and migrates nothing. All of it blocks."""

import statistics
import time
from contextlib import closing
from typing import NamedTuple

from vulnhunt.store import migrations, sqlite_file
from vulnhunt.store.databases import require_driver
from vulnhunt.store.home import Home
from vulnhunt.store.interface import StoreError
from vulnhunt.store.sql import Database

CONNECTIONS = 10  # the most that one daemon opens
_SLOW_MS = 10.0
_SKEW_S = 5.0
_FACTS = """
    SELECT current_setting('server_version'), pg_database_size(current_database()), pg_is_in_recovery(),
        coalesce(has_schema_privilege(current_schema(), 'CREATE'), FALSE),
        current_setting('fsync') = 'on' AND current_setting('synchronous_commit') != 'off',
        (SELECT version FROM pg_stat_ssl WHERE pid = pg_backend_pid()),
        coalesce(inet_client_addr() = inet_server_addr(), TRUE),
        current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
            - (SELECT count(*) - 1 FROM pg_stat_activity WHERE datname IS NOT NULL),
        extract(epoch FROM clock_timestamp())::float8"""


class Checkup(NamedTuple):
    detail: str
    warnings: list[str]


def check_database(home: Home) -> Checkup:
    """Raises `StoreError` if it cannot be used."""
    if home.server is None:
        if not home.database.exists():
            return Checkup(f"{home.database} is made by the first audit", [])
        with closing(sqlite_file.as_it_is(home.database)) as file:
            if (verdict := file.rows("PRAGMA quick_check(1)")[0][0]) != "ok":
                raise file.damaged(" ".join(verdict.split()))
            return Checkup(f"{home.database}; {_contents(file)}", [])
    require_driver()
    from vulnhunt.store.postgres import PostgresDatabase

    with closing(PostgresDatabase(home.server, to_write=False)) as db:
        db.check_server()
        db.refuse_newer(db.version())
        detail, warnings = _server(db, db.name, db.connection.info.get_parameters().get("sslmode", "prefer"))
        return Checkup(detail, warnings + _left_behind(home, db))


def _contents(db: Database) -> str:
    if not (version := db.version()):
        return "its tables are made by the first daemon or audit"
    pending = f", to be migrated to {len(migrations.STEPS)}" if version < len(migrations.STEPS) else ""
    return f"format {version}{pending}; runs: {db.rows('SELECT count(*) FROM runs')[0][0]:,}"


def _server(db: Database, name: str, sslmode: str) -> Checkup:
    release, size, is_standby, may_create, is_durable, tls, is_local, free, clock = db.rows(_FACTS)[0]
    skew_s = abs(time.time() - clock)
    if is_standby:
        raise StoreError(f"The database {name} is a standby, and so read-only. Name the primary.")
    if not may_create:
        raise StoreError(f"Cannot make tables in the database {name}. Make vulnhunt's user the owner of the database.")
    trip_ms = statistics.median(_round_trip_s(db) for _ in range(9)) * 1e3
    faults = {
        "With fsync or synchronous_commit off, a crash of the server loses what was stored.": not is_durable,
        "Source code and findings cross the network in the clear: use sslmode=verify-full.": not (tls or is_local),
        "The server's certificate is not checked: use sslmode=verify-full.": (
            tls and not is_local and not sslmode.startswith("verify")
        ),
        f"A daemon needs up to {CONNECTIONS} connections: raise max_connections.": free < CONNECTIONS,
        "Every step of an audit waits for several round trips: use a nearer server.": trip_ms > _SLOW_MS,
        f"This host's clock is {skew_s:,.0f} s from the server's, and days and retention go by it.": skew_s > _SKEW_S,
    }
    detail = (
        f"{name}, PostgreSQL {release.split()[0]}, {tls or 'no TLS'}; {_contents(db)}; {size / (1 << 20):,.0f} MiB; "
        f"{trip_ms:.1f} ms away; free connections: {free}"
    )
    return Checkup(detail, [fault for fault, applies in faults.items() if applies])


def _round_trip_s(db: Database) -> float:
    start = time.perf_counter()
    db.rows("SELECT 1")
    return time.perf_counter() - start


def _left_behind(home: Home, db: Database) -> list[str]:
    """Without them, later audits would silently lack their history and triage."""
    if not home.database.exists():
        return []
    try:
        with closing(sqlite_file.as_it_is(home.database)) as file:
            run_ids = [run_id for (run_id,) in file.rows("SELECT run_id FROM runs")]
    except StoreError as error:
        return [str(error)]
    moved = db.rows("SELECT count(*) FROM runs WHERE run_id = ANY(?)", run_ids)[0][0] if db.version() else 0
    left = f"It lacks {len(run_ids) - moved:,} of the runs in {home.database}, which `vulnhunt move` copies."
    return [left] if moved < len(run_ids) else []
