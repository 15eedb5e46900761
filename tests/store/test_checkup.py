"""What `doctor` says of the database."""

import time

import pytest

from bench.postgres_server import PASSWORD
from tests.store.test_moving import FORMATS, restored
from tests.support.repositories import vulnhunt
from tests.support.stores import accept, rows_at


def diagnosis():
    done = vulnhunt("doctor", "--no-sandbox", "--json")
    (check,) = (each for each in done.json["checks"] if each["name"] == "database")
    assert PASSWORD not in done.out and done.code == (check["status"] == "failed")
    return check["status"], check["detail"]


def test_a_file_is_checked_and_neither_made_nor_migrated(home):
    assert diagnosis()[0] == "ok" and not home.exists()
    before = (file := restored(FORMATS[0], home) / "vulnhunt.db").read_bytes()
    status, detail = diagnosis()
    assert status == "ok" and "format 1, to be migrated" in detail and file.read_bytes() == before
    file.write_bytes(before[:-8192] + b"\xff" * 8192)
    status, detail = diagnosis()
    assert status == "failed" and "damaged" in detail


@pytest.mark.slow
def test_a_server_is_described_with_what_would_lose_work(home, postgres, database_url, monkeypatch):
    status, detail = diagnosis()
    assert status == "warning" and "fsync" in detail and "tables are made" in detail  # the tests' server has it off
    assert "vulnhunt move" not in detail and "clock" not in detail
    restored(FORMATS[0], home)
    assert "lacks 2 of the runs" in diagnosis()[1]
    assert vulnhunt("move").code == 0
    with rows_at(home) as rows:
        accept(rows, "a")
    monkeypatch.setattr(time, "time", lambda real=time.time: real() + 3600)
    detail = diagnosis()[1]
    assert "runs: 3" in detail and "vulnhunt move" not in detail and "clock" in detail


@pytest.mark.slow
def test_a_server_that_cannot_be_used_fails(database_url, monkeypatch):
    for url, said in (
        (database_url.replace("vulnhunt:", "nobody:"), "password authentication failed"),
        (database_url.rpartition("/")[0] + "/postgres", "the owner of the database"),
    ):
        monkeypatch.setenv("VULNHUNT_DATABASE_URL", url)
        status, detail = diagnosis()
        assert status == "failed" and said in detail
