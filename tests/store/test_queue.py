"""The queue and the fence, on a real PostgreSQL. No test waits for a lease: `expel(0)` ends every one."""

import signal
from contextlib import ExitStack

import pytest
from msgspec import Raw
from msgspec.structs import replace

from tests.support import stores
from tests.support.stores import home_at, rows_at, writers
from vulnhunt.audit.keeper import writing
from vulnhunt.store.hosts import Host
from vulnhunt.store.interface import Fenced, StoreError
from vulnhunt.store.locks import DAEMON
from vulnhunt.store.rows import KILLED, NO_DAEMON, QUEUED, Selection, Update
from vulnhunt.store.writers import open_queue

pytestmark = pytest.mark.slow


def accept(rows, run_id, **fields):
    """All of one model, and so of one queue."""
    return stores.accept(rows, run_id, model=Raw(b"null"), verifier_model=Raw(b"null"), **fields)


class Member:
    def __init__(self, queue, name, **host):
        self.queue, self.claims = queue, {}
        self.host = Host(name=name, version="0", lease_s=3600, **host)

    def beat(self):
        return self.queue.beat(self.host, self.claims)

    def take(self):
        (waiting,) = self.beat().waiting
        claim = self.queue.take(waiting.queue)
        self.claims[claim.run_id] = claim.epoch
        return claim


@pytest.fixture
def rows(tmp_path, database_url):
    with rows_at(tmp_path) as rows:
        yield rows


@pytest.fixture
def join(tmp_path, rows):
    with ExitStack() as opened:

        def join(name, process=DAEMON, **host):
            (member := Member(opened.enter_context(open_queue(home_at(tmp_path), process)), name, **host)).beat()
            return member

        yield join


def test_users_take_turns_and_a_run_that_lost_its_host_goes_first(rows, join):
    a, b = join("a"), join("b")
    for number in range(4):
        accept(rows, f"sweep-{number}", process=DAEMON, user="sweep")
    assert a.take().run_id == "sweep-0"
    for number in range(2):
        accept(rows, f"late-{number}", process=DAEMON, user="late")
    a.queue.close()
    assert [b.take().run_id for _ in range(6)] == ["sweep-0", "sweep-1", "late-0", "sweep-2", "late-1", "sweep-3"]
    assert not b.beat().waiting


def test_a_former_owner_writes_no_row_and_no_file_and_the_rest_of_its_commit_is_stored(tmp_path, rows, join):
    a, b = join("a"), join("b")
    statuses = [accept(rows, run_id, process=DAEMON) for run_id in ("moved", "kept")]
    old, kept = a.take(), a.take()
    b.queue.recall("moved", "cancelled")
    assert a.beat().lost == {"moved": old.epoch}
    moved, stays = (replace(each, tokens=7) for each in statuses)
    with writers(tmp_path) as (_, files):
        batch = [writing.Pending(moved, epoch=old.epoch), writing.Pending(stays, epoch=kept.epoch)]
        assert {run: type(why) for run, why in writing.commit(rows, files, batch, "day").items()} == {"moved": Fenced}
        late = writing.Pending(moved, epoch=old.epoch, transcripts={"agent": "said"})
        assert isinstance(writing.commit(rows, files, [late], "day")["moved"], Fenced)
    assert not rows._db.rows("SELECT 1 FROM files")
    assert {each.run_id: each.tokens for each in rows.find(Selection())} == {"moved": 0, "kept": 7}


def test_a_job_is_fetched_once_and_a_cancellation_outlives_its_takers(rows, join):
    a, b = join("a"), join("b")
    status = accept(rows, "run", process=DAEMON)
    first = a.take()
    assert b.queue.take(first.queue) is None
    b.queue.recall("run", "cancelled")
    second = b.take()
    a.queue.recall("run", "cancelled")
    assert not b.beat().lost
    a.queue.expel(0)
    third = a.take()
    assert first.epoch < second.epoch < third.epoch and third.needs.ending == "cancelled"
    assert b.beat().lost == {"run": second.epoch}

    rows.commit([Update(replace(status, run_status="incomplete"), epoch=third.epoch)], "day")
    a.claims.clear()
    assert not a.beat().waiting and not rows._db.rows("SELECT 1 FROM procrastinate_jobs")


def test_a_job_whose_fetch_was_never_answered_goes_back_to_the_queue(rows, join):
    a = join("a")
    accept(rows, "run", process=DAEMON)
    unheard = a.queue.take(a.beat().waiting[0].queue)
    assert a.take().epoch > unheard.epoch


def test_claims_and_drains_last_through_a_crash_of_the_database(rows, join, postgres):
    a = join("a")
    accept(rows, "run", process=DAEMON)
    a.take()
    assert a.queue.drain("a", True) and not a.queue.drain("nobody", True)
    postgres.restart(signal.SIGQUIT)
    assert not (beat := a.beat()).lost and not beat.waiting and beat.drained
    a.queue.close()
    assert join("a").beat().drained


def test_a_held_run_has_no_job_unless_the_strictest_ceiling_can_never_admit_it(rows, join):
    a = join("a", daily_microusd=10)
    for run_id, cap in (("admitted", 8), ("held", 8)):
        accept(rows, run_id, process=DAEMON, cap=cap, ceiling=10)
    assert a.take().run_id == "admitted"
    assert (beat := a.beat()).held == 1 and not beat.waiting
    join("strict", daily_microusd=5)
    assert a.take().needs.ending == "unaffordable"
    assert rows.set_aside(DAEMON, "day", None) == []


def test_any_reader_can_tell_why_a_run_waits(rows, join):
    def why():
        return rows.delays(["queued", "own"])

    accept(rows, "queued", process=DAEMON)
    one_off = join("laptop", "local-1")
    accept(rows, "own", process="local-1")
    assert why() == {"queued": NO_DAEMON}
    a = join("a")
    assert why() == {"queued": QUEUED}
    a.host = replace(a.host, lacks={a.beat().waiting[0].queue: "it has no sandbox"})
    a.beat()
    one_off.queue.close()
    assert why() == {"queued": "no host can take it. On a, it has no sandbox.", "own": KILLED}


def test_a_daemon_renews_no_lease_once_a_newer_one_has_migrated_the_database(rows, join):
    a = join("a")
    rows._db.run("UPDATE format SET version = version + 1")
    with pytest.raises(StoreError, match="newer vulnhunt"):
        a.beat()


def test_a_lost_host_is_shown_until_it_is_back(join):
    def shown():
        return [(each.name, each.state) for each in watcher.beat().hosts]

    watcher, _, _, again = join("a"), join("gone"), join("restarted"), join("restarted")
    watcher.queue.expel(0)
    again.beat()
    assert shown() == [("a", "active"), ("gone", "lost"), ("restarted", "active")]


def test_slots_of_all_hosts_are_spaced_and_come_after_a_back_off(join):
    a, b = join("a").queue, join("b").queue
    assert [round(each.slot("m", 1000), -3) for each in (a, b, a)] == [0, 1000, 2000]
    a.back_off("other", 5000)
    assert round(b.slot("other", 1000), -3) == round(join("c").beat().back_offs["other"], -3) == 5000
