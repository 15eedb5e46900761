"""What only a server can do wrong: refuse us, vanish, or answer too late."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import anyio
import pytest
from msgspec.structs import replace

from bench.postgres_server import PASSWORD
from tests.support.daemons import target
from tests.support.postgres import Wire
from tests.support.repositories import vulnhunt
from tests.support.stores import accept, home_at, rows_at
from vulnhunt.store.interface import Passing, StoreError, Unreachable
from vulnhunt.store.readers import open_readers
from vulnhunt.store.rows import Selection, Update

pytestmark = pytest.mark.slow


@pytest.fixture
def wire(postgres, database_url, monkeypatch):
    with Wire(postgres.port) as wire:
        monkeypatch.setenv("VULNHUNT_DATABASE_URL", wire.through(database_url))
        yield wire


def refusal(*arguments):
    done = vulnhunt(*arguments or ["status"])
    assert done.code == 2 and "Traceback" not in done.err
    return " ".join(done.err.split())


def test_a_reader_makes_no_table_and_writes_no_row(home, postgres, database_url):
    assert vulnhunt("status", "--json").json == []
    assert postgres.sql("SELECT * FROM pg_tables WHERE schemaname = 'public'", database_url) == []
    with rows_at(home) as rows:
        accept(rows, "a")
    with open_readers(home_at(home)) as (rows, _), pytest.raises(StoreError, match="read-only"):
        rows._db.run("DELETE FROM runs")


def test_a_newer_format_is_refused_also_by_a_writer_that_is_already_running(home, postgres, database_url):
    with rows_at(home) as rows:
        postgres.sql("UPDATE format SET version = 999", database_url)
        with pytest.raises(StoreError, match="newer vulnhunt"):
            accept(rows, "a")
    assert "newer vulnhunt" in refusal()
    assert postgres.sql("SELECT count(*) FROM runs", database_url) == [(0,)]


def test_a_database_that_is_not_fit_is_refused_with_the_remedy(tmp_path, postgres, database_url, monkeypatch):
    app = target(tmp_path / "app")
    postgres.sql("CREATE TABLE triage (theirs TEXT)", database_url)
    assert "a database of its own" in refusal("audit", app)
    assert postgres.sql("SELECT tablename FROM pg_tables WHERE schemaname = 'public'", database_url) == [("triage",)]
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", database_url.rpartition("/")[0] + "/postgres")
    assert "the owner of the database" in refusal("audit", app)
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", postgres.new_database("ENCODING SQL_ASCII TEMPLATE template0"))
    assert "-E UTF8" in refusal()


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://vulnhunt:hunter-two@127.0.0.1:{port}/postgres",
        "postgresql://vulnhunt@127.0.0.1:{port}/postgres?password=hunter-two",
        "postgresql://vulnhunt:x@hunter-two@127.0.0.1:{port}/postgres",
        "postgresql://vulnhunt:1/hunter-two@127.0.0.1:{port}/postgres",
        "postgresql://vulnhunt:hunter-two%zz@127.0.0.1:{port}/postgres",
        "postgresql://vulnhunt:hunter-two@127.0.0.1:{port}/postgres?nonsense=1",
        "postgresql://127.0.0.1:hunter-two",
        "mysql://vulnhunt:hunter-two@127.0.0.1:{port}/postgres",
        "host=127.0.0.1 password=hunter-two",
    ],
)
def test_no_error_shows_the_password(postgres, monkeypatch, url):
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", url.format(port=postgres.port))
    assert "database" in (said := refusal()) and "hunter-two" not in said


def test_the_password_may_be_a_systemd_credential(home, tmp_path, database_url, monkeypatch):
    monkeypatch.delenv("VULNHUNT_DATABASE_URL")
    settings = f'[database]\nurl = "{database_url.replace(f":{PASSWORD}", "")}"\n'
    (config := home.parent / "config.toml").write_text(settings)
    assert "password" in refusal()
    config.write_text(f'{settings}password_file = "other"')
    assert "systemd passed no credentials" in refusal()
    monkeypatch.setenv("CREDENTIALS_DIRECTORY", str(tmp_path))
    assert "other" in refusal()
    for name, text in (("other", config.read_text()), ("database-password", settings)):
        (tmp_path / name).write_text(f"{PASSWORD}\n")
        config.write_text(text)
        assert vulnhunt("status").code == 0
    (tmp_path / "database-password").write_text("\n")  # as the unit passes it when there is no such file
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", database_url)
    assert vulnhunt("status").code == 0


@pytest.mark.needs("openssl")
def test_the_server_is_verified_over_tls(home, postgres, database_url, monkeypatch):
    def certificate(name):
        key, public = (postgres.data / f"{name}.{ending}" for ending in ("key", "crt"))
        options = "-x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -subj /CN=127.0.0.1"
        subprocess.run(["openssl", "req", *options.split(), "-keyout", key, "-out", public], check=True)
        key.chmod(0o600)
        postgres.give(key)
        return public

    ours, other = certificate("server"), certificate("other")
    postgres.sql("ALTER SYSTEM SET ssl = on")
    postgres.restart()
    try:
        monkeypatch.setenv("VULNHUNT_DATABASE_URL", f"{database_url}?sslmode=verify-full&sslrootcert={other}")
        assert "certificate verify failed" in refusal()
        monkeypatch.setenv("VULNHUNT_DATABASE_URL", f"{database_url}?sslmode=verify-full&sslrootcert={ours}")
        with rows_at(home) as rows:
            assert rows._db.rows("SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()") == [(True,)]
    finally:
        postgres.sql("ALTER SYSTEM RESET ssl")
        postgres.restart()


def test_without_the_extra_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setenv("VULNHUNT_DATABASE_URL", "postgresql://127.0.0.1:1/none")
    monkeypatch.setitem(sys.modules, "psycopg", None)
    assert "vulnhunt[postgres]" in refusal()


def test_a_restart_goes_unnoticed_and_an_outage_is_passing(home, postgres, database_url):
    with rows_at(home) as rows, open_readers(home_at(home)) as (reader, _):
        accept(rows, "a")
        postgres.restart(signal.SIGQUIT)
        accept(rows, "b")
        assert len(reader.find(Selection())) == 2
        postgres.stop()
        for attempt in (lambda: accept(rows, "c"), reader.unfinished):
            with pytest.raises(Unreachable):
                attempt()
        postgres.start()
        accept(rows, "c")
        assert len(reader.find(Selection())) == 3


@pytest.mark.parametrize(("at", "delivered"), [(b"COMMIT\0", True), (b"COMMIT\0", False), (b"UPDATE runs", True)])
def test_a_write_whose_answer_is_lost_fails_only_if_it_was_not_stored(home, wire, at, delivered):
    with rows_at(home) as rows:
        update = Update(replace(accept(rows, "a"), cost_usd=1.0))
        wire.cut_at(at, delivered=delivered)
        if not (at == b"COMMIT\0" and delivered):
            with pytest.raises(Unreachable):
                rows.commit([update], "day")
            assert rows.money("day").spent == 0
        rows.commit([update], "day")
        assert rows.money("day").spent == 1_000_000


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
@pytest.mark.parametrize("cancelled", [False, True])
async def test_a_commit_in_doubt_waits_for_the_database_or_for_cancellation(home, wire, caplog, cancelled):
    answers = []

    async def write():
        answers.append(await anyio.to_thread.run_sync(accept, rows, "a"))

    with rows_at(home) as rows:
        wire.cut_at(b"COMMIT\0", delivered=True, stay_down=True)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(write)
            while "waiting to learn" not in caplog.text:
                await anyio.sleep(0.01)
            if cancelled:
                tasks.cancel_scope.cancel()
            else:
                wire.is_down = False
    assert [each.run_id for each in answers] == ([] if cancelled else ["a"])


def test_a_client_that_stalls_inside_a_statement_loses_its_locks(home, database_url, monkeypatch):
    monkeypatch.setattr("vulnhunt.store.postgres.LOCK_S", 0.1)
    with rows_at(home) as stalled, rows_at(home) as other, ThreadPoolExecutor(1) as thread:
        status = accept(stalled, "a")
        client = stalled._db.connection.pgconn
        client.enter_pipeline_mode()  # as `executemany` does. With no end to it, no timeout of the server's applies.
        client.send_query_params(b"UPDATE runs SET cost = 1", None)
        client.send_flush_request()
        client.flush()
        client.get_result()
        with pytest.raises(Passing, match="locked"):
            other.commit([Update(status)], "day")
        monkeypatch.setattr("vulnhunt.store.postgres.STALL_S", 0.1)
        while error := thread.submit(other.commit, [Update(status)], "day").exception():
            assert isinstance(error, Passing)
        assert other.money("day").spent == 0
        stalled._db.connection.close()


def test_an_audit_leaves_the_password_in_no_file(home, tmp_path, database_url):
    done = vulnhunt("audit", target(tmp_path / "app"), "--no-sandbox", "--profile", "quick", "--json")
    assert done.json[0]["run_status"] == "complete" and Path(done.json[0]["output_dir"], "REPORT.md").exists()
    written = [path.read_bytes() for path in home.rglob("*") if path.is_file()]
    assert not any(PASSWORD.encode() in each for each in (*written, done.err.encode()))
    assert not (home / "vulnhunt.db").exists()
