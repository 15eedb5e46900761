"""Both databases keep the same rows, and give the same answers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support.stores import accept, home_at, rows_at
from vulnhunt.formats.run import Triage
from vulnhunt.store import migrations
from vulnhunt.store.databases import open_database
from vulnhunt.store.interface import KeyReused, StoreError
from vulnhunt.store.rows import Money, News, Selection, Update

pytestmark = pytest.mark.usefixtures("either_store")


def ids(statuses):
    return "".join(each.run_id for each in statuses)


def test_runs_are_found_newest_first_by_any_field(home):
    with rows_at(home) as rows:
        for run_id, user in zip("abcd", ["ann", "bob", "ann", "Ann"], strict=True):
            accept(rows, run_id, user=user, process=f"of-{user}")
        assert ids(rows.find(Selection(limit=None))) == "dcba"
        assert ids(rows.find(Selection(user="ann"))) == ids(rows.find(Selection(process="of-ann"))) == "ca"
        assert ids(rows.find(Selection(before="d", limit=2))) == "cb"
        assert rows.find(Selection(run_id="a\0\ud800'%?")) == ()


def test_rows_keep_their_first_order_and_money_counts_for_the_day_it_was_spent(home):
    with rows_at(home) as rows:
        status = accept(rows, "a", cap=9_000_000_000)
        for day, cost, keys in (("monday", 3000, "zab"), ("tuesday", 5000, "az")):
            state = {("other", key): f'"{key} {day}"'.encode() for key in keys}
            rows.commit([Update(replace(status, cost_usd=cost), state)], day)
        assert rows._state(str, "a", "other") == ("z tuesday", "a tuesday", "b monday")
        assert rows.money("tuesday") == Money(spent=2_000_000_000, set_aside=4_000_000_000)
        assert rows.money("sunday").spent == 0


def test_a_commit_that_fails_changes_nothing(home):
    with rows_at(home) as rows:
        status, line = accept(rows, "a"), News(7, "now", "accepted", "nul \0")
        with pytest.raises(StoreError):
            rows.commit([Update(replace(status, wave=1), {("other", ""): b"1"}, [line, line])], "day")
        assert (rows.load("a").status.wave, rows.news("a", 0), rows._state(int, "a", "other")) == (0, (), ())
        rows.commit([Update(status, news=[line])], "day")
        assert rows.news("a", 0) == (line,)


def test_a_decision_is_replaced_and_old_runs_keep_only_their_status(home):
    first = Triage(fingerprint="f", state="accepted", reason="Known.", author="ann", decided_at="2026")
    with rows_at(home) as rows:
        for decision in (first, later := replace(first, reason="Still known.")):
            rows.decide("repo", decision)
        assert (rows.decisions("repo"), rows.decisions("other")) == ({"f": later}, {})
        for run_id, ended_at in (("a", "2020"), ("b", "2030"), ("c", None)):
            rows.commit([Update(replace(accept(rows, run_id), ended_at=ended_at))], "day")
        rows.prune("2026")
        assert rows._db.rows("SELECT run_id FROM state ORDER BY run_id") == [("b",), ("c",)]
        assert ids(rows.find(Selection())) == "cba"


def test_any_text_comes_back_as_it_went_in(home):
    home.mkdir()
    with closing(open_database(home_at(home), to_write=True)) as db:
        db.define("CREATE TABLE texts (text TEXT PRIMARY KEY)")

        @settings(max_examples=60)
        @given(st.sets(st.text(st.sampled_from("0a%?'\\\0\ud800\udcff\uffffé😀"), max_size=6), max_size=5))
        def check(texts):
            db.run("DELETE FROM texts")
            db.many("INSERT INTO texts (text) VALUES (?)", [(each,) for each in texts])
            for each in texts:
                assert db.rows("SELECT text FROM texts WHERE text = ?", each) == [(each,)]

        with db.writing():
            check()


def test_writers_that_start_at_once_share_the_tables_the_ceiling_and_each_key(home):
    def start(name):
        with rows_at(home) as rows:
            keyed = accept(rows, f"keyed-{name}", idempotency_key="once")
            return keyed.run_id, accept(rows, name, process=name, cap=5, ceiling=12).held

    with ThreadPoolExecutor(6) as threads:
        keyed, held = zip(*threads.map(start, "abcdef"), strict=True)
    assert (len(set(keyed)), held.count(False)) == (1, 2)
    with rows_at(home) as rows, pytest.raises(KeyReused):
        accept(rows, "other", idempotency_key="once", order_digest="another")


def test_a_migration_is_carried_out_once_or_not_at_all(home, monkeypatch):
    def step(db):
        db.run("INSERT INTO spending (day, microusd) VALUES ('migrated', 1)")

    def spent(_):
        with rows_at(home) as rows:
            return rows.money("migrated").spent

    assert spent(None) == 0
    steps = migrations.STEPS
    monkeypatch.setattr(migrations, "STEPS", (*steps, step, lambda db: db.run("not SQL")))
    with pytest.raises(StoreError):
        spent(None)
    monkeypatch.setattr(migrations, "STEPS", steps)
    assert spent(None) == 0
    monkeypatch.setattr(migrations, "STEPS", (*steps, step))
    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(spent, range(6))) == [1] * 6
