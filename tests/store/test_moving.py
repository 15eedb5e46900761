"""`vulnhunt move`, from the state folders of each release and of today."""

import os
import pwd
import shutil
import sqlite3
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import pytest

from tests.support.repositories import Repository, vulnhunt
from tests.support.stores import home_at, restored, rows_at, writers
from vulnhunt.store import migrations
from vulnhunt.store.home import Home
from vulnhunt.store.locks import DAEMON, ProcessLock
from vulnhunt.store.readers import open_readers
from vulnhunt.store.rows import Selection

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database_url")]

FORMATS = sorted(Path(__file__).parents[1].glob("stored/format-*"))
ME = pwd.getpwuid(os.geteuid()).pw_name


@contextmanager
def on_sqlite(root):
    with mock.patch.dict(os.environ, VULNHUNT_DATABASE_URL="", VULNHUNT_HOME=str(root)):
        yield


def within(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def refusal(*arguments):
    done = vulnhunt("move", *arguments)
    assert done.code == 2, done.err
    return " ".join(done.err.split())


def is_empty(root):
    with rows_at(root) as rows:
        return not any(rows._db.rows(f"SELECT 1 FROM {table}") for table in ("runs", "folders", "contents", "triage"))


@pytest.mark.parametrize("stored", FORMATS, ids=lambda path: path.name)
def test_a_released_folder_arrives_whole_and_is_left_as_it_was(stored, home, tmp_path):
    before = within(old := restored(stored, tmp_path / "old"))
    moved = vulnhunt("move", old, "--json").json
    assert (moved["run_folders"], moved["snapshots"], moved["unfinished"], moved["unowned"]) == (2, 1, 1, [])
    assert within(old) == before
    with open_readers(home_at(home)) as (rows, files):
        killed, ended = rows.find(Selection(user="root"))
        (repository,) = old.glob("runs/*")
        for status, name in ((killed, "run-2"), (ended, "run-1")):
            assert within(files.bring(Path(status.output_dir))) == within(repository / name)
        assert within(files.bring_snapshot(killed.run_id)) == within(old / "snapshots" / killed.run_id)
        assert [each.reason for each in rows.decisions(repository.name).values()] == ["Only staff can reach it."]
        there = rows.load(killed.run_id)
    with on_sqlite(old), writers(old) as (rows, _):
        here = rows.load(killed.run_id)
    assert (there.rows, there.last_seq, there.admission.metadata) == (here.rows, here.last_seq, here.admission.metadata)
    assert (there.status.user, there.admission.user) == ("root", "root")
    assert vulnhunt("validate", ended.output_dir, "--json").json["errors"] == []
    assert "moved already" in refusal(old)


def test_later_audits_build_on_what_was_moved_and_no_row_keeps_a_uid(home, tmp_path, monkeypatch):
    repo, old = Repository(tmp_path), tmp_path / "old"
    with on_sqlite(old):
        first = repo.audit("--fail-on", "lead")
        decided = vulnhunt("triage", repo.root, first.detail.fingerprint, "--as", "accepted", "--reason", "Staff only.")
    assert (first.code, decided.code) == (1, 0)
    shutil.copytree(first.folder, first.folder.with_name("run-7"))  # as after its database was lost
    moved = vulnhunt("move", old, "--json").json
    assert moved["users"] == {str(os.geteuid()): ME}
    with closing(sqlite3.connect(old / "vulnhunt.db")) as file, rows_at(home) as rows:
        for (table,) in file.execute("SELECT name FROM sqlite_master WHERE type = 'table' AND name NOT LIKE 'sqlite%'"):
            arrived = rows._db.rows(f'SELECT * FROM "{table}"')
            assert len(arrived) == len(file.execute(f'SELECT * FROM "{table}"').fetchall()) == moved["rows"][table]
            cells = [cell for row in arrived for cell in row]
            assert str(os.geteuid()) not in cells and f'"user":"{os.geteuid()}"' not in repr(cells)
    shutil.rmtree(old)
    second = repo.audit("--fail-on", "lead")
    assert (second.code, second.folder.name, second.folder.parent.name) == (0, "run-8", first.folder.parent.name)
    with open_readers(home_at(home)) as (_, files):
        assert any(files.bring_snapshot(first.id).glob("tree/store.py"))


def test_a_table_that_a_migration_adds_is_moved_in_its_order(home, tmp_path, monkeypatch):
    def create(db):
        db.define('CREATE TABLE notes (id INTEGER PRIMARY KEY, "user" TEXT, run_id TEXT REFERENCES runs (run_id))')

    monkeypatch.setattr(migrations, "_FORMAT_3", (*migrations._FORMAT_3, create))
    old = restored(FORMATS[0], tmp_path / "old")
    with on_sqlite(old), rows_at(old) as rows:
        run_ids = [each.run_id for each in rows.find(Selection())] * 250
        rows._db.many("""INSERT INTO notes ("user", run_id) VALUES ('0', ?)""", zip(run_ids))
    assert vulnhunt("move", old).code == 0
    with rows_at(home) as rows:
        assert rows._db.rows('SELECT "user", run_id FROM notes ORDER BY id') == [("root", each) for each in run_ids]


def test_folders_of_several_hosts_add_up_unless_they_share_a_repository(home, tmp_path):
    repo, olds = Repository(tmp_path), [tmp_path / name for name in "abc"]
    for old, repo_id in zip(olds, ("one", "two", "one"), strict=True):
        with on_sqlite(old):
            repo.audit("--repo-id", repo_id, "--budget", "0")
            with rows_at(old) as rows:
                rows.spend("day", 5, None)
    assert [vulnhunt("move", old).code for old in olds[:2]] == [0, 0]
    assert "its own runs of one" in refusal(olds[2])
    with rows_at(home) as rows:
        assert ([each.repo for each in rows.find(Selection())], rows.money("day").spent) == (["two", "one"], 10)


def test_a_move_that_fails_moves_nothing_and_can_be_tried_again(home, tmp_path, postgres, database_url):
    old = restored(FORMATS[0], tmp_path / "old")
    assert is_empty(home)
    postgres.sql("ALTER TABLE triage ADD CONSTRAINT never CHECK (FALSE)", database_url)
    assert "Nothing was moved" in refusal(old) and is_empty(home)
    postgres.sql("ALTER TABLE triage DROP CONSTRAINT never", database_url)
    assert vulnhunt("move", old).code == 0 and not is_empty(home)


def test_what_cannot_be_moved_is_refused_with_the_cause(home, tmp_path):
    old = restored(FORMATS[0], tmp_path / "old")
    assert "not a state folder" in refusal(tmp_path / "nowhere")
    with on_sqlite(old):
        assert "VULNHUNT_DATABASE_URL" in refusal()
    with closing(ProcessLock(Home(old), DAEMON)):
        assert "A daemon is using" in refusal(old)
    (old / "vulnhunt.db").write_bytes(b"not a database" * 100)
    assert "damaged" in refusal(old) and is_empty(home)
