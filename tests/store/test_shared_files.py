"""Two state folders on one database, with no file in common."""

import os
import random
import shutil
import stat
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from itertools import starmap
from pathlib import Path
from types import SimpleNamespace

import anyio
import pytest
from msgspec.structs import replace

from tests.simulation.fleet import story
from tests.support.stores import home_at, rows_at, writers
from vulnhunt.audit.keeper import retention, writing
from vulnhunt.audit.messages import Sweep
from vulnhunt.audit.quotas import Quotas
from vulnhunt.formats.run import Run
from vulnhunt.method.target.masking import Masker
from vulnhunt.service.interface import is_at_hand
from vulnhunt.source.integrity import Damaged
from vulnhunt.source.snapshot import take_snapshot
from vulnhunt.store import contents
from vulnhunt.store.contents import File
from vulnhunt.store.databases import open_database
from vulnhunt.store.interface import Passing, StoreError
from vulnhunt.store.readers import open_readers
from vulnhunt.store.rows import Selection, Update

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("database_url")]


@contextmanager
def host(root):
    with writers(root) as (rows, files), open_readers(home_at(root)) as (_, reader):
        yield SimpleNamespace(home=home_at(root), rows=rows, files=files, reader=reader)


@pytest.fixture
def hosts(tmp_path):
    with host(tmp_path / "one") as one, host(tmp_path / "two") as two:
        yield one, two


@pytest.fixture
def source(tmp_path):
    (root := tmp_path / "source" / "deep" / "er").mkdir(parents=True)
    (root / "naïve %s?.bin").write_bytes(random.Random(1).randbytes(100_000))
    (root / "empty.txt").touch()
    (root.parent / "run.sh").write_text("echo 1\n")
    (root.parent / "run.sh").chmod(0o755)
    return tmp_path / "source"


def accepted(at, run_id, source=None):
    if source:
        anyio.run(take_snapshot, str(source), at.home.snapshots / run_id)
        (at.home.tree(run_id) / "uploads").mkdir()
        at.files.share_snapshot(run_id)
    admission = replace(story(run_id, []).admission, repo_folder="repo")
    return writing.accept(at.rows, at.files, admission, Quotas(), "test", "day")


def end(at, run_id, when):
    (status,), metadata = at.rows.find(Selection(run_id=run_id)), at.rows.admission(run_id).metadata
    ending = {"run_status": "incomplete", "incomplete_reason": "cancelled", "ended_at": when}
    at.files.publish(status.output_dir, Run(metadata=replace(metadata, **ending)))
    at.rows.commit([Update(status := replace(status, **ending, confirmed=1))], "day")
    return status


def sweep(at, before):
    names = at.files.unclaimed()
    limits = Sweep(snapshots_before=before, transcripts_before=before)
    retention.sweep(at.files, names, retention.known(at.rows, names), limits)


def within(folder):
    return {
        path.relative_to(folder): (stat.S_IMODE(path.stat().st_mode), path.is_file() and path.read_bytes())
        for path in folder.rglob("*")
    }


def stored(at):
    return {content for _, content in contents.get(at.rows._db, entries(at))}


def entries(at):
    return [contents.Entry("", 0, *row) for row in at.rows._db.rows("SELECT digest, size FROM contents")]


def test_a_snapshot_arrives_whole_under_any_umask_and_a_damaged_copy_is_mended(hosts, source):
    one, two = hosts
    accepted(one, "a", source)
    before = os.umask(0o077)
    try:
        folder = two.reader.bring_snapshot("a")
    finally:
        os.umask(before)
    assert folder.is_relative_to(two.home.root) and within(folder / "tree") == within(one.home.tree("a"))
    (folder / "tree/deep/run.sh").write_text("echo 2\n")
    shutil.rmtree(folder / "tree/deep/er")
    assert within(two.reader.bring_snapshot("a") / "tree") == within(one.home.tree("a"))
    with pytest.raises(Damaged):
        two.reader.bring_snapshot("b")
    assert os.listdir(two.home.snapshots) == ["a"]


def test_content_is_stored_once_and_fetched_once_and_damage_to_it_is_named(hosts, source):
    one, two = hosts
    accepted(one, "a", source)
    accepted(one, "b", source)
    assert [each.size for each in entries(one)].count(100_000) == 1
    two.reader.bring_snapshot("a")
    one.rows._db.run("UPDATE contents SET packed = ? WHERE size = 100000", b"rot")
    assert within(two.reader.bring_snapshot("b") / "tree") == within(one.home.tree("b"))
    shutil.rmtree(two.home.snapshots)
    with pytest.raises(StoreError, match="does not match its hash"):
        two.reader.bring_snapshot("a")
    assert not (two.home.snapshots / "a/manifest.json").exists()


def test_a_run_that_changes_hosts_has_one_whole_folder_on_both(hosts):
    one, two = hosts
    first = accepted(one, "a")
    assert Path(accepted(two, "b").output_dir) == two.home.runs / "repo/run-2"
    one.files.keep(first, {"agents/x/artifacts/out": b"kept"}, {})
    there = end(two, "a", "2026")
    (here,) = one.rows.find(Selection(run_id="a"))
    assert is_at_hand(there) and not is_at_hand(here)
    assert one.reader.open(here, "REPORT.md").read() == Path(there.output_dir, "REPORT.md").read_bytes()
    assert [one.reader.open(here, path) for path in ("../run-2/run-metadata.json", "\0", "\ud800", "")] == [None] * 4
    Path(here.output_dir, "findings-2.json").write_text("Of another run.")
    assert within(one.reader.bring(Path(here.output_dir))) == within(Path(there.output_dir))
    assert "agents/x/artifacts/out" in two.reader.names(there) and is_at_hand(here)
    with pytest.raises(FileNotFoundError):
        one.reader.names(replace(here, run_id="b"))


def test_a_fence_keeps_a_stale_owner_from_changing_any_file(hosts):
    def fence(db, run_id):
        raise StoreError(f"{run_id} is another's")

    one, two = hosts
    status = accepted(one, "a")
    before, one.files._fence = stored(one), fence
    for write in (lambda: end(one, "a", "2026"), lambda: one.files.keep(status, {"x": b"1"}, {"y": "2"})):
        with pytest.raises(StoreError, match="a is another's"):
            write()
    assert stored(two) == before


def test_what_is_masked_or_has_expired_leaves_the_database_and_what_is_shared_stays(hosts, source):
    one, two = hosts
    old = accepted(one, "old", source)
    (source / "deep/run.sh").write_text("echo 2\n")
    running = accepted(one, "running", source)
    one.files.keep(old, {}, {"hunter": "Long ago."})
    one.files.keep(running, {}, {"hunter": "It is swordfish."})
    two.files.mask_transcripts("running", Masker({"swordfish": "[masked]"}))
    end(one, "old", "2020")
    two.files.discard_snapshot("running")
    sweep(two, "2019")
    assert {b"echo 1\n", b"Long ago.", b"It is [masked]."} <= stored(one) and b"It is swordfish." not in stored(one)
    sweep(two, "2021")
    assert not {b"echo 1\n", b"Long ago."} & stored(one)
    assert within(two.reader.bring_snapshot("running") / "tree") == within(one.home.tree("running"))
    assert (two.reader.bring_transcripts("running") / "hunter.txt").read_text() == "It is [masked]."
    os.utime(old.output_dir, (0, 0))
    sweep(one, "2021")
    assert os.listdir(one.home.snapshots) == ["running"] and not os.path.exists(old.output_dir)
    assert (one.reader.bring(Path(old.output_dir)) / "REPORT.md").exists()


def test_a_copy_from_before_a_restore_cannot_take_a_later_runs_folder_with_it(hosts):
    one, two = hosts
    (one.home.snapshots / "lost").mkdir()
    accepted(one, "lost")
    for table in ("runs", "repositories", "files", "folders"):
        two.rows._db.run(f"DELETE FROM {table}")
    assert accepted(two, "later").output_dir.endswith("run-1")
    later = end(two, "later", "2026")
    sweep(one, "2000")
    assert "REPORT.md" in two.reader.names(later) and not (one.home.runs / "repo/run-1").exists()


def test_another_hosts_snapshot_that_has_no_run_yet_gets_a_day(hosts, source):
    one, two = hosts
    anyio.run(take_snapshot, str(source), one.home.snapshots / "a")
    one.files.share_snapshot("a")
    sweep(two, "2999")
    assert b"echo 1\n" in stored(two)
    two.rows._db.run("UPDATE folders SET written = now() - interval '25 hours'")
    sweep(two, "2999")
    assert stored(two) == set()


def test_content_that_is_removed_just_as_it_is_named_again_is_sent_again(home):
    shared = File("file", b"x" * 100_000)

    def sweep_once(db, run_id):
        if contents.names(other, "snapshots") == ["old"]:
            contents.remove(other, "snapshots/old")
            contents.collect(other)
            assert other.rows("SELECT FROM contents") == []

    with closing(open_database(home_at(home), to_write=True)) as db, rows_at(home) as rows:
        contents.put(other := rows._db, "snapshots/old", "old", [shared])
        contents.put(db, "snapshots/new", "new", [shared], sweep_once)
        assert [content for _, content in contents.get(db, contents.listing(db, "snapshots/new").values())] == [
            shared[1]
        ]


def test_writers_and_sweepers_at_once_lose_nothing_and_leave_nothing(home):
    def churn(seed):
        dice = random.Random(seed)
        with rows_at(home) as rows:
            for _ in range(15):
                files = {f"{each}": bytes([each]) * 9000 for each in dice.sample(range(8), 4)}
                contents.put(db := rows._db, name := f"snapshots/{seed}", "gone", starmap(File, files.items()))
                assert {each.path: got for each, got in contents.get(db, contents.listing(db, name).values())} == files
                contents.remove(db, name)
                with suppress(Passing):
                    contents.collect(db)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    with rows_at(home) as rows:
        contents.collect(rows._db)
        assert rows._db.rows("SELECT FROM contents") == []
