"""Real daemons that share a real PostgreSQL, and nothing else."""

import itertools
import signal
from contextlib import ExitStack

import orjson
import pytest

from bench.model_server import Error, ModelServer, error_of
from bench.scripted_model import Auditor, View
from tests.support.daemons import DEFECT, Gate, Installation, finish, model_table, target, until
from tests.support.postgres import Wire

pytestmark = pytest.mark.slow

NO_SANDBOX = '[sandbox]\ntoolchain = "none-of-that-name"'


@pytest.fixture
def gate():
    return Gate()


@pytest.fixture
def server(gate):
    with ModelServer(gate) as server:
        yield server


@pytest.fixture
def hosts(tmp_path, database_url, server):
    """Starts daemons by name. Each names itself to the model server."""
    with ExitStack() as running:

        def start(*names, fleet="", models=None, url=database_url):
            started = []
            for name in names:
                (tmp_path / name).mkdir()
                config = models(name) if models else table(server, name)
                host = Installation(tmp_path / name, f"{config}\n[fleet]\ndrain_s = 0\n{fleet}", name=name)
                running.enter_context(host.serving(start=False)).launch(env={"VULNHUNT_DATABASE_URL": url})
                started.append(host)
            for host in started:
                host.wait_until_listening()
                until(lambda host=host: states(host).get(host.name) == "active")
            return started

        yield start


def table(server, host, model="m"):
    return model_table(server, model, f'headers = {{ x-host = "{host}" }}')


def states(host):
    return {each["name"]: each["state"] for each in host.get("/v1/health")["hosts"]}


def asked_by(server, name):
    return [View(each).role for each in server.requests if each.headers["x-host"] == name and not each.is_preflight]


def test_runs_are_shared_out_and_any_daemon_answers_for_any_run(hosts, gate, tmp_path):
    a, b = hosts("a", "b", fleet="audits_at_once = 2")
    gate.shut = {"hunter"}
    runs = [a.submit(target(tmp_path / f"t{number}"), model="m") for number in range(6)]
    until(lambda: [b.status(run)["phase"] for run in runs[:4]] == ["hunting"] * 4)
    owners = {run: a.status(run)["host"] for run in runs}
    assert sorted(owners.values()) == ["", "", "a", "a", "b", "b"]
    assert a.status(runs[5])["waiting"] == b.status(runs[5])["waiting"] == "queued"
    until(lambda: [(health := b.get("/v1/health"))["running"], health["queued"]] == [4, 2])
    assert b'vulnhunt_host_audits{host="a"} 2.0' in b.get("/metrics")
    assert b'vulnhunt_hosts{state="active"} 2.0' in b.get("/metrics")
    shown = b.run("status").stdout
    assert "All hosts: 4 running, 2 queued" in shown and "a: active, 2 running" in shown

    of_a, of_b = ([run for run in runs if owners[run] == name] for name in "ab")
    for run in (cancelled := (runs[5], of_a[0], of_b[0])):
        b.cancel(run)
        assert a.wait(run)["incomplete_reason"] == "cancelled"
    gate.shut = set()
    for run in set(runs) - set(cancelled):
        assert a.wait(run)["run_status"] == b.wait(run)["run_status"] == "complete"
        assert a.get(f"/v1/audits/{run}/events") == b.get(f"/v1/audits/{run}/events")
    until(lambda: (health := a.get("/v1/health"))["running"] == health["queued"] == 0)

    sweeps = [each.command("audit", "--detach", "--once-a-day", "--no-sandbox", tmp_path / "t0") for each in (a, b)]
    (run,) = {finish(each).stdout.strip() for each in sweeps}
    assert run not in runs and a.wait(run)


def test_a_run_waits_for_a_host_that_has_its_model_and_a_sandbox_and_is_not_drained(
    hosts, server, postgres, database_url, tmp_path
):
    (a,), (b,) = hosts("a"), hosts("b", models=lambda _: NO_SANDBOX)
    assert b.run("drain", "a", "--wait").returncode == 0
    assert states(b)["a"] == "drained"
    run = a.submit(target(tmp_path / "t"), model="m")
    until(lambda: "not in its configuration" in a.status(run)["waiting"])
    assert "drained" in b.status(run)["waiting"]
    assert a.wait(a.submit(target(tmp_path / "builtin")))["host"] == "b"
    sandboxed = a.submit(target(tmp_path / "sandboxed"), no_sandbox=False)
    until(lambda: "no sandbox" in a.status(sandboxed)["waiting"])
    assert a.status(run)["agents_spent"] == a.status(sandboxed)["agents_spent"] == 0
    a.cancel(sandboxed)

    assert (refused := b.run("drain", "c")).returncode == 2 and "a, b" in refused.stderr
    altered = a.submit(str(tmp_path / "t"), model="m")
    until(lambda: "not in its configuration" in a.status(altered)["waiting"])
    value = """convert_to(replace(convert_from(value, 'UTF8'), '"model":"m"', '"model":"other"'), 'UTF8')"""
    postgres.sql(f"UPDATE state SET value = {value} WHERE run_id = '{altered}'", database_url)
    assert b.run("drain", "a", "--undo").returncode == 0
    assert b.wait(run)["host"] == "a"
    assert b.wait(altered)["incomplete_reason"] == "model_unavailable"
    assert {each.model for each in server.requests} == {"m"}


def test_a_daemon_that_is_stopped_hands_over_at_once(hosts, gate, server, tmp_path):
    (a,) = hosts("a", fleet="lease_s = 3600")
    gate.shut = {"verifier"}
    run = a.submit(target(tmp_path / "t"), model="m")
    until(lambda: gate.waiting)
    (b,) = hosts("b")
    assert a.stop() == 0
    gate.shut = set()
    status = b.wait(run)
    assert (status["run_status"], status["host"], status["leads"]) == ("complete", "b", 1)
    assert asked_by(server, "b") == ["verifier"]
    assert states(b) == {"b": "active"}


def test_a_daemon_that_is_cut_off_stops_spending_though_its_run_has_no_cap(
    hosts, gate, server, postgres, database_url, tmp_path
):
    with Wire(postgres.port) as wire:
        (a,) = hosts("a", fleet="lease_s = 3", url=wire.through(database_url))
        gate.shut, gate.auditor = {"hunter"}, Auditor(turns=3, defects=[DEFECT])
        run = a.submit(target(tmp_path / "t"), model="m")
        until(lambda: gate.waiting)
        (b,) = hosts("b", fleet="lease_s = 3")
        wire.is_down = True
        until(lambda: states(b)["a"] == "lost")
        assert a.get("/v1/health")["state"] == "no_database"
        code, body = a.request("GET", "/v1/audits")
        assert (code, body["error"]["code"]) == (503, "no_database")
        before, gate.shut = asked_by(server, "a"), set()
        status = b.wait(run)
        wire.is_down = False
        until(lambda: a.request("GET", f"/v1/audits/{run}")[1].get("ended_at"))
        assert (status["run_status"], status["host"]) == ("complete", "b")
        assert asked_by(server, "a") == before and "recon" not in asked_by(server, "b")
        until(lambda: states(b)["a"] == "active")
        assert b.status(run) == status


def test_each_host_s_trouble_with_a_model_is_known_to_the_others(hosts, gate, server, postgres, database_url, tmp_path):
    a, b = hosts("a", "b", models=lambda name: "".join(table(server, name, each) for each in ("m", "dry", "busy")))
    numbers = itertools.count()

    def submit(model):
        return a.submit(target(tmp_path / f"t{next(numbers)}"), model=model)

    def script(request):
        if request.model == "busy":
            return Error(429, "slow down", headers={"retry-after": "300"})
        if request.headers["x-host"] == "a":
            return Error(401, "bad key")
        return (
            error_of("no_credit", "compatible")
            if request.model == "dry" and not request.is_preflight
            else gate(request)
        )

    server.script = script
    runs, dry = [submit("m"), submit("m")], submit("dry")
    assert {(status["run_status"], status["host"]) for status in map(a.wait, runs)} == {("complete", "b")}
    until(lambda: "dry is paused" in a.status(dry)["waiting"] and a.status(dry)["host"] == "b")

    assert a.request("POST", "/v1/hosts/a/drain")[0] == 200
    submit("busy")
    until(lambda: postgres.sql("SELECT 1 FROM model_limits WHERE shut_until > now()", database_url))
    assert b.stop() == 0
    assert a.request("POST", "/v1/hosts/a/undrain")[0] == 200
    # With no host on which the model works, the run ends as it would on one.
    assert a.wait(submit("m"))["incomplete_reason"] == "model_unavailable"
    until(lambda: any(each["waiting"] for each in a.get("/v1/health")["models"] if "busy" in each["model"]))
    assert [each.headers["x-host"] for each in server.requests if each.model == "busy"] == ["b"]


def test_a_one_off_audit_keeps_its_own_run_and_a_daemon_ends_it_if_it_is_killed(hosts, gate, server, tmp_path):
    (a,) = hosts("a", fleet="lease_s = 3")
    audit = ("audit", "--local", "--no-sandbox", "--profile=quick", "--model=m", "--json")
    elsewhere = {"VULNHUNT_HOME": str(tmp_path / "own"), "VULNHUNT_HOST_NAME": "laptop"}
    (patient := tmp_path / "patient.toml").write_text(table(server, "laptop"))
    first = a.run(*audit, target(tmp_path / "first"), env=elsewhere | {"VULNHUNT_CONFIG": str(patient)})
    (done,) = orjson.loads(first.stdout)
    assert (done["run_status"], a.status(done["run_id"])["host"]) == ("complete", "laptop")

    gate.shut = {"hunter"}
    process = a.command(*audit, target(tmp_path / "second"), env=elsewhere)
    until(lambda: gate.waiting)
    process.send_signal(signal.SIGKILL)
    finish(process)
    status = a.wait(a.get("/v1/audits")[0]["run_id"])
    assert status["incomplete_reason"] == "internal_error" and status["agents_spent"]
