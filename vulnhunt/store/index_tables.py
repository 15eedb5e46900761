"""The tables of the index of findings.

Each row has an `audience`: the user whose repository it is, or a name for all who share it. It also has a `place`,
a text that sorts as pages do, so that a page costs the same wherever it starts.
"""

from vulnhunt.method.index.rows import GRADES, Decided, Finding, Grade, Repo
from vulnhunt.store.index_interface import shared_audience
from vulnhunt.store.sql import Database

NAME_MAX = 600  # of what is looked up by, so that it fits in an index of PostgreSQL's
UNREADABLE, READ = 1, 2  # what a run's `indexed` becomes
UNINDEXED = "indexed = 0 AND ended_at IS NOT NULL"
ADD_TO_DAY = """ON CONFLICT (audience, day) DO UPDATE SET confirmed = index_days.confirmed + excluded.confirmed,
    leads = index_days.leads + excluded.leads, microusd = index_days.microusd + excluded.microusd"""
_BACKWARDS = str.maketrans("0123456789", "9876543210")


def create(db: Database) -> None:
    db.define("ALTER TABLE runs ADD COLUMN indexed INTEGER NOT NULL DEFAULT 0")
    db.define(f"CREATE INDEX runs_unindexed ON runs (ended_at, number) WHERE {UNINDEXED}")
    db.define("CREATE TABLE index_runs (run_id TEXT PRIMARY KEY, dismissed INTEGER NOT NULL, counted BLOB NOT NULL)")
    db.define(f"""CREATE TABLE index_repos (
        repo_key TEXT PRIMARY KEY, audience TEXT NOT NULL, place TEXT NOT NULL, repo TEXT NOT NULL, name TEXT NOT NULL,
        target TEXT NOT NULL, runs INTEGER NOT NULL, unreadable INTEGER NOT NULL, whole_at TEXT NOT NULL,
        has_gaps INTEGER NOT NULL, expires TEXT, dismissed INTEGER NOT NULL, closed INTEGER NOT NULL,
        {", ".join(f"{grade} INTEGER NOT NULL" for grade in GRADES)}, value BLOB NOT NULL)""")
    db.define("""CREATE TABLE index_findings (
        id TEXT PRIMARY KEY, repo_key TEXT NOT NULL, audience TEXT NOT NULL, place TEXT NOT NULL, state TEXT NOT NULL,
        cwe INTEGER, words TEXT NOT NULL, value BLOB NOT NULL)""")
    db.define("""CREATE TABLE index_decisions (
        id TEXT PRIMARY KEY, repo_key TEXT NOT NULL, audience TEXT NOT NULL, place TEXT NOT NULL, state TEXT NOT NULL,
        author TEXT NOT NULL, value BLOB NOT NULL)""")
    db.define("""CREATE TABLE index_days (
        audience TEXT NOT NULL, day TEXT NOT NULL, confirmed INTEGER NOT NULL, leads INTEGER NOT NULL,
        microusd INTEGER NOT NULL, PRIMARY KEY (audience, day))""")
    db.define("""CREATE TABLE listed (
        "user" TEXT NOT NULL, list TEXT NOT NULL, repo_key TEXT NOT NULL, at TEXT NOT NULL, refused TEXT NOT NULL,
        PRIMARY KEY ("user", list, repo_key))""")
    indexes = {
        "index_repos": ("place", "audience, place", "repo", "name", "target", "expires"),
        "index_findings": ("state, place", "audience, state, place", "repo_key, state, place", "cwe, state, place"),
        "index_decisions": ("place", "audience, place", "repo_key, place"),
        "listed": ("repo_key",),
    }
    for table, keys in indexes.items():
        for key in keys:
            db.define(f"CREATE INDEX {table}_by_{key.partition(',')[0]} ON {table} ({key})")


def audience_of(repo: Repo) -> str:
    return shared_audience(repo.repo_key) if repo.user is None else repo.user


def place_at(grade: Grade, moment: str = "") -> str:
    """Where a grade's findings of that time, or day, begin. Later ones come first."""
    return f"{GRADES.index(grade)}{moment.translate(_BACKWARDS)}"


def place_of(row: Finding | Repo | Decided) -> str:
    match row:
        case Finding():
            return f"{place_at(row.grade, row.changed_at)}{row.id}"
        case Repo():
            return f"{row.repo[: NAME_MAX - 60]} {row.repo_key}"
        case Decided():
            return f"{row.triage.decided_at.translate(_BACKWARDS)}{row.id}"
