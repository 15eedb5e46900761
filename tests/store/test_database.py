"""A database that is damaged, old or missing never passes for a sound one, and reading changes nothing."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect

from tests.support.daemons import target
from tests.support.repositories import vulnhunt
from tests.support.stores import writers
from vulnhunt.formats.run import Run
from vulnhunt.models.interface import Model, Price
from vulnhunt.models.specs import resumed
from vulnhunt.store import migrations
from vulnhunt.store.home import Home
from vulnhunt.store.interface import Outdated, Passing, StoreError
from vulnhunt.store.readers import open_readers
from vulnhunt.store.rows import Selection, Stored
from vulnhunt.store.sqlite_file import SqliteDatabase


@pytest.fixture
def audit(tmp_path):
    app = target(tmp_path / "app")
    return lambda: vulnhunt("audit", app, "--no-sandbox", "--profile", "quick", "--json")


def sql(home, script):
    with closing(sqlite3.connect(Home(home).database)) as db:
        db.executescript(script)


def as_released(home):
    """The same rows, in the tables of the first format."""
    later = Home(home).database.rename(home / "later.db")
    with closing(SqliteDatabase(Home(home).database)) as db:
        migrations.STEPS[0](db)
        db.set_version(1)
        db.run("ATTACH ? AS later", str(later))
        for (table,) in db.rows("SELECT name FROM main.sqlite_master WHERE type = 'table'"):
            columns = ", ".join(column[1] for column in db.rows(f"PRAGMA main.table_info({table})"))
            db.run(f"INSERT INTO main.{table} SELECT {columns} FROM later.{table}")
    later.unlink()


def contents(home):
    return {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}


def zero_pages(home):
    content = Home(home).database.read_bytes()
    Home(home).database.write_bytes(content[:4096].ljust(len(content), b"\0"))


DAMAGE = {
    "empty": lambda home: Home(home).database.write_bytes(b""),
    "not a database": lambda home: Home(home).database.write_bytes(b"text " * 1000),
    "no version": lambda home: sql(home, "PRAGMA user_version = 0"),
    "zeroed pages": zero_pages,
    "a table dropped": lambda home: sql(home, "DROP TABLE runs"),
    "a row garbled": lambda home: sql(home, "UPDATE runs SET run_status = 'in_progress', status = '{'"),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_is_named_with_the_way_to_restore_and_nothing_is_deleted(home, audit, damage):
    audit()
    DAMAGE[damage](home)
    before = contents(home)
    for done in (vulnhunt("status"), *([] if damage == "a row garbled" else [audit()])):
        said = "".join(done.err.split())
        assert done.code in (2, 5) and str(Home(home).database) in said and "backup" in said
        assert "full" not in said and "internalerror" not in said
    assert contents(home) == before


def test_only_a_lock_or_a_full_disk_is_worth_trying_again(home):
    with writers(home) as (rows, _), closing(sqlite3.connect(Home(home).database, isolation_level=None)) as other:
        rows._db.run("PRAGMA busy_timeout = 0")
        other.execute("BEGIN IMMEDIATE")
        with pytest.raises(Passing):
            rows.prune("2026")
        other.executescript("DROP TABLE news")
        with pytest.raises(StoreError, match="no such table") as raised:
            rows.prune("2026")
        assert not isinstance(raised.value, Passing)


def test_a_reader_makes_nothing_and_migrates_nothing(home, audit):
    with open_readers(Home(home)) as (rows, _):
        assert rows.find(Selection()) == () and not home.exists()
    audit()
    with open_readers(Home(home)) as (rows, _), pytest.raises(StoreError, match="readonly"):
        rows._db.run("DELETE FROM runs")
    as_released(home)
    before = contents(home)
    with pytest.raises(Outdated), open_readers(Home(home)):
        pass
    assert contents(home) == before


def test_a_migration_that_fails_leaves_the_earlier_format_whole(home, audit, monkeypatch):
    audit()
    as_released(home)
    with monkeypatch.context() as patched:
        patched.setattr(migrations, "STEPS", (*migrations.STEPS, lambda db: db.run("not SQL")))
        with pytest.raises(StoreError), writers(home):
            pass
    assert len(vulnhunt("status", "--json").json) == 1


@pytest.mark.parametrize("released", [False, True])
def test_the_id_of_a_removed_run_says_that_its_files_are_gone(home, audit, tmp_path, released):
    (first,) = audit().json
    shutil.rmtree(first["output_dir"])
    if released:
        as_released(home)
    (second,) = audit().json
    assert Path(second["output_dir"]).name == "run-2"
    if released:  # which gave the number out again
        shutil.copytree(second["output_dir"], first["output_dir"])
    done = vulnhunt("status", first["run_id"], "--out", tmp_path / "copy")
    assert done.code == 2 and "are gone" in " ".join(done.err.split()) and not (tmp_path / "copy").exists()


def test_nothing_that_is_stored_has_a_limit_that_could_be_tightened():
    bounds = ("gt", "ge", "lt", "le", "min_length", "max_length", "pattern")

    met = {}  # a type may hold itself

    def limits(node, path):
        if isinstance(node, tuple):
            return [found for each in node for found in limits(each, path)]
        if not isinstance(node, inspect.Type | inspect.Field) or id(node) in met:
            return []
        met[id(node)] = node
        own = [path] * any(getattr(node, each, None) is not None for each in bounds)
        return own + limits(msgspec.structs.astuple(node), f"{path}.{node.name}" if hasattr(node, "name") else path)

    assert limits(inspect.multi_type_info([Stored, Run]), "") == []
    assert ".concurrency" in limits(inspect.type_info(Model), "")


def test_a_runs_model_is_as_configured_today_or_else_as_it_was():
    then = Model(protocol="openai", model="m", key_env="OURS", price=Price(input=1, output=2), concurrency=2)
    stored = msgspec.Raw(msgspec.json.encode(msgspec.to_builtins(then) | {"retired": 1, "timeout_s": 0}))
    raised = Model(protocol="openai", model="m", key_env="OURS", concurrency=64)
    theirs = Model(protocol="openai", model="m", key_env="THEIRS", concurrency=2)
    assert resumed(stored, [theirs, raised]) == msgspec.structs.replace(raised, price=then.price)
    assert resumed(stored, [theirs]) == msgspec.structs.replace(then, timeout_s=0)
