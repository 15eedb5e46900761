"""Moving a state folder into PostgreSQL, in one transaction. The folder is only read. All of it blocks.

Tables and columns are taken from the databases' own catalogues, so one that a migration adds is moved too. A user is
recognised by the name `user`, of a column or of a field of a stored object, or as the index's `audience`.
"""

import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, suppress
from pathlib import Path

import msgspec
from msgspec import Raw, Struct

from vulnhunt.errors import InputError
from vulnhunt.formats.layout import METADATA
from vulnhunt.source.identity import folder_name
from vulnhunt.store import cache, contents, files, locks, sqlite_file
from vulnhunt.store.databases import open_database
from vulnhunt.store.home import Home, run_number
from vulnhunt.store.index_tables import ADD_TO_DAY
from vulnhunt.store.shared_files import MANIFEST, name_of
from vulnhunt.store.sql import Database
from vulnhunt.store.tables import TAKE_NUMBER

_PAGE = 200  # rows
_TABLES = "SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%' ORDER BY rowid"
# A number that the server gives out only keeps rows in order, so they get new ones, in that order.
_COLUMNS = """
    SELECT column_name::text FROM information_schema.columns
    WHERE table_schema = current_schema() AND table_name = ? AND is_identity = 'NO' AND is_generated = 'NEVER'"""
_WHEN_THERE = {
    "spending": "ON CONFLICT (day) DO UPDATE SET microusd = spending.microusd + excluded.microusd",
    "index_days": ADD_TO_DAY,
    **dict.fromkeys(("index_repos", "listed", "hooks", "deliveries"), "ON CONFLICT DO NOTHING"),
}
_TAKEN = """
    SELECT repo_folder FROM repositories WHERE repo_folder = ANY(?)
    UNION SELECT by_name FROM moved_folders WHERE by_name = ANY(?)"""


class Moved(Struct, frozen=True, kw_only=True):
    rows: dict[str, int]  # by table
    unfinished: int
    run_folders: int
    snapshots: int
    transcripts: int  # runs that have any
    users: dict[str, str]  # the name of each uid
    unowned: list[str]  # folders of repositories that later audits will not find, since their user is unknown


class _OfRepository(Struct):
    repo: str


def move(home: Home, name_of_uid: Callable[[int], str], tell: Callable[[str], None]) -> Moved:
    """From the files in `home` to its server. Raises `InputError`, `StoreError` or `OSError`, and has moved nothing."""
    source = Home(home.root)
    if not (source.database.exists() or source.runs.is_dir()):
        raise InputError(f"{source.root} is not a state folder with anything to move: it has no database and no runs.")
    if busy := locks.all_alive(source):
        who = "A daemon" if locks.DAEMON in busy else "An audit"
        raise InputError(f"{who} is using {source.root}. Stop it, or wait for it, and then move the folder.")
    with (
        tempfile.TemporaryDirectory(prefix="vulnhunt-move-") as scratch,
        closing(sqlite_file.migrated_copy(source.database, Path(scratch, "copy"))) as old,
        closing(open_database(home, to_write=True)) as new,
    ):
        run_ids = {run_id for (run_id,) in old.rows("SELECT run_id FROM runs")}
        if run_ids and new.rows("SELECT count(*) FROM runs WHERE run_id = ANY(?)", list(run_ids)) == [(len(run_ids),)]:
            raise InputError(f"{source.root} has been moved already: the database holds each of its runs.")
        folders = [each for each in sorted(source.runs.glob("*/*")) if run_number(each) and each.is_dir()]
        uids = {uid for (uid,) in old.rows('SELECT DISTINCT "user" FROM runs')} | {str(source.root.stat().st_uid)}
        users = {uid: name_of_uid(int(uid)) for uid in sorted(uids) if uid.isdecimal()}
        repos = _repositories(old, folders)
        by_name = _by_name(repos, users)
        with new.writing():
            new.run("SET LOCAL lock_timeout = 0")
            new.run("SET LOCAL idle_in_transaction_session_timeout = 0")
            _refuse_taken(new, repos, by_name)
            snapshots, transcripts = _move_files(source, new, folders, run_ids, tell)
            new.lock("move")
            _refuse_taken(new, repos, by_name)
            tell("Moving the rows")
            new.run("DELETE FROM index_repos WHERE runs = 0")  # targets that were only listed give way
            rows = {table: _move_table(old, new, table, users) for table in _tables()}
            new.many(TAKE_NUMBER, [(each.parent.name, run_number(each)) for each in folders])
            renamed = [(name, folder) for folder, name in by_name.items() if name != folder]
            new.many("INSERT INTO moved_folders (by_name, repo_folder) VALUES (?, ?)", renamed)
        return Moved(
            rows=rows,
            unfinished=old.rows("SELECT count(*) FROM runs WHERE run_status = 'in_progress'")[0][0],
            run_folders=len(folders),
            snapshots=snapshots,
            transcripts=transcripts,
            users=users,
            unowned=sorted(repos.keys() - by_name.keys()),
        )


def _repositories(old: Database, folders: Iterable[Path]) -> dict[str, str]:
    """The identity of the repository in each folder, or nothing if it cannot be read."""
    latest = "FROM runs WHERE number IN (SELECT max(number) FROM runs GROUP BY repo_folder) ORDER BY number"
    statuses = old.decoded(_OfRepository, f"SELECT status {latest}")
    repos = {name: each.repo for (name,), each in zip(old.rows(f"SELECT repo_folder {latest}"), statuses, strict=True)}
    for folder in folders:
        if not repos.setdefault(folder.parent.name, ""):
            with suppress(OSError, msgspec.DecodeError, UnicodeError):
                metadata = msgspec.json.decode((folder / METADATA).read_bytes(), type=_OfRepository)
                repos[folder.parent.name] = metadata.repo
    return repos


def _by_name(repos: Mapping[str, str], users: Mapping[str, str]) -> dict[str, str]:
    """What each folder would be called, now that its user goes by name. It keeps its own, as do its findings' ids."""
    owners = {"": "", **users}  # a shared one has none
    return {
        folder: folder_name(repo, name)
        for folder, repo in repos.items()
        for uid, name in owners.items()
        if folder_name(repo, uid) == folder
    }


def _refuse_taken(new: Database, repos: Mapping[str, str], by_name: Mapping[str, str]) -> None:
    """Two histories cannot be made one: each has its own run-1, and their later runs build on them."""
    names = {**{name: folder for folder, name in by_name.items()}, **{folder: folder for folder in repos}}
    taken = new.rows(_TAKEN, [*names], [*names])
    if both := sorted({repos[names[name]] or name for (name,) in taken}):
        raise InputError(
            f"The database has its own runs of {', '.join(both[:5])}{' and more' * (len(both) > 5)}, and two histories "
            "cannot be joined. Move the folder into an empty database, or give its runs to an audit with --prior."
        )


def _move_files(
    source: Home, new: Database, folders: list[Path], run_ids: set[str], tell: Callable[[str], None]
) -> tuple[int, int]:
    for done, folder in enumerate(folders, 1):
        tell(f"Moving run folder {done:,} of {len(folders):,}")
        run_id = files.run_in(folder)
        contents.put(new, name_of(folder), run_id if run_id in run_ids else "", cache.files_in(folder, ""))
    snapshots = sorted(each for each in run_ids if (source.snapshots / each / MANIFEST).exists())
    for done, run_id in enumerate(snapshots, 1):
        tell(f"Moving snapshot {done:,} of {len(snapshots):,}")
        found = cache.files_in(source.snapshots / run_id, MANIFEST, modes=True)
        contents.put(new, f"snapshots/{run_id}", run_id, found)
    tell("Moving the transcripts")
    transcripts = sorted(each for each in run_ids if os.path.lexists(source.transcripts / each))
    for run_id in transcripts:
        contents.put(new, f"transcripts/{run_id}", run_id, cache.files_in(source.transcripts / run_id, ""))
    return len(snapshots), len(transcripts)


def _tables() -> list[str]:
    """In the order of their making. The day's spending comes last, since every host waits for that row."""
    with closing(sqlite_file.in_memory()) as empty:
        return sorted((name for (name,) in empty.rows(_TABLES)), key="spending".__eq__)


def _move_table(old: Database, new: Database, table: str, users: Mapping[str, str]) -> int:
    columns = [name for (name,) in new.rows(_COLUMNS, table)]
    listed = ", ".join(f'"{name}"' for name in columns)
    insert = f'INSERT INTO "{table}" ({listed}) VALUES ({", ".join("?" * len(columns))}) {_WHEN_THERE.get(table, "")}'
    count = 0
    for page in _pages(old, table, listed):
        new.many(insert, ([_named(*each, users) for each in zip(columns, row, strict=True)] for row in page))
        count += len(page)
    return count


def _pages(old: Database, table: str, columns: str) -> Iterator[list[list[object]]]:
    after = -(2**63)
    while page := old.rows(f'SELECT rowid, {columns} FROM "{table}" WHERE rowid > ? ORDER BY 1 LIMIT ?', after, _PAGE):
        after = page[-1][0]
        yield [values for _, *values in page]


def _named(column: str, value: object, users: Mapping[str, str]) -> object:
    if column in ("user", "audience") and isinstance(value, str):
        return users.get(value, value)
    if isinstance(value, bytes) and b'"user":"' in value:
        with suppress(msgspec.DecodeError, KeyError, UnicodeError):
            fields = msgspec.json.decode(value, type=dict[str, Raw])
            return msgspec.json.encode({**fields, "user": users[msgspec.json.decode(fields["user"], type=str)]})
    return value
