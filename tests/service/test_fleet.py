"""Admission, pauses and stopping, on the real daemon with a scripted model."""

import signal

import pytest

from bench.model_server import ModelServer, error_of
from tests.support.daemons import SOURCE, Gate, Installation, model_table, target, until

pytestmark = pytest.mark.slow


def test_the_daily_ceiling_holds_audits_back_and_survives_a_kill(tmp_path):
    gate = Gate("critic")
    with ModelServer(gate) as server:
        models = model_table(server)
        with Installation(tmp_path, f"{models}[fleet]\ndaily_cost = 10\nqueued_max = 4").serving() as daemon:
            app = target(tmp_path / "app")
            for cap, words in ({}, "needs a cap"), ({"max_cost": 11}, "can never fit"):
                code, answer = daemon.request("POST", "/v1/audits", {"target": app, "model": "m", **cap})
                assert code == 400 and words in answer["error"]["message"]
            assert not list((daemon.home / "snapshots").iterdir())

            caps = {"first": 6, "second": 6, "small": 1, "whole": 10}
            first, second, small, whole = (daemon.submit(app, model="m", max_cost=caps[k], repo_id=k) for k in caps)
            code, answer = daemon.request("POST", "/v1/audits", {"target": app})
            assert (code, answer["error"]["code"]) == (429, "queue_full")
            until(lambda: gate.waiting)
            spent = daemon.status(first)["cost_usd"]
            daemon.stop(signal.SIGKILL)
            daemon.start()

            # The small one would fit, but does not overtake.
            for run_id in second, small, whole:
                status = daemon.status(run_id)
                assert status["held"] and "daily" in status["waiting"] and not status["agents_spent"]
            today = daemon.get("/v1/health")["ceiling"]
            assert today["spent_usd"] >= spent > 0 and round(today["spent_usd"] + today["set_aside_usd"], 6) == 6
            shown = daemon.run("status").stdout
            assert "3 held" in shown and "held back by the daily money ceiling" in shown

            gate.shut.clear()
            ended = [daemon.wait(run_id) for run_id in (first, second, small)]
            assert [(each["run_status"], each["leads"]) for each in ended] == [("complete", 1)] * 3
            assert [each["max_cost_usd"] for each in ended] == [6, 6, 1]
            total = round(sum(each["cost_usd"] for each in ended), 6)
            until(lambda: daemon.get("/v1/health")["ceiling"]["spent_usd"] == total)
            # What is spent today leaves no room for a cap of the whole ceiling, but an audit that costs nothing runs.
            assert daemon.wait(daemon.submit(app))["run_status"] == "complete"
            assert daemon.status(whole)["held"]

            daemon.stop()
            daemon.configure(f"{models}[fleet]\ndaily_cost = 5")
            daemon.start()
            assert daemon.wait(whole)["incomplete_reason"] == "cost_ceiling_reached"


def test_a_model_with_no_credit_pauses_only_its_own_audits_and_resumes(tmp_path):
    gate, credit = Gate(), set()

    async def script(request):
        broke = request.model == "dry" and not credit and "ping" not in request.tools
        return error_of("no_credit", "compatible") if broke else await gate(request)

    with ModelServer(script) as server:
        config = f"{model_table(server, 'dry')}{model_table(server)}[fleet]\naudits_at_once = 1\nagents_at_once = 2"
        with Installation(tmp_path, config).serving() as daemon:
            app = target(tmp_path / "app")
            paused, queued = (daemon.submit(app, model="dry", repo_id=name) for name in "ab")
            until(lambda: "compatible:dry is paused" in daemon.status(paused)["waiting"])
            assert daemon.status(queued)["waiting"] == "queued"
            assert b'vulnhunt_model_paused{model="compatible:dry"} 1.0' in daemon.get("/metrics")
            assert b'vulnhunt_model_errors_total{kind="no_credit",model="compatible:dry"}' in daemon.get("/metrics")
            assert "compatible:dry is paused" in daemon.run("status").stdout
            other = daemon.wait(daemon.submit(app, model="m", repo_id="c"))
            assert other["run_status"] == "complete"

            credit.add("bought")
            for status in map(daemon.wait, (paused, queued)):
                assert (status["run_status"], status["agents_spent"]) == ("complete", other["agents_spent"])
            assert not any(model["paused"] for model in daemon.get("/v1/health")["models"])


def test_a_cancelled_run_stops_at_once_and_stays_stopped_and_sigterm_drains(tmp_path):
    gate = Gate("hunter")
    with ModelServer(gate) as server, Installation(tmp_path, model_table(server)).serving() as daemon:
        app = target(tmp_path / "app")
        first = daemon.submit(app, model="m", repo_id="first")
        until(lambda: gate.waiting)
        daemon.cancel(first)
        until(lambda: not server.in_flight, timeout_s=10)
        second = daemon.submit(app, model="m", repo_id="second")
        until(lambda: gate.waiting)
        daemon.cancel(second)
        daemon.stop(signal.SIGKILL)
        served = server.served
        daemon.start()
        assert [daemon.wait(each)["incomplete_reason"] for each in (first, second)] == ["cancelled"] * 2
        assert server.served == served

        drained = daemon.submit(app, model="m", repo_id="drained")
        until(lambda: gate.waiting)
        daemon.process.terminate()
        until(lambda: daemon.get("/v1/health")["state"] == "stopping")
        code, answer = daemon.request("POST", "/v1/audits", {"target": app})
        assert (code, answer["error"]["code"]) == (503, "stopping")
        gate.shut = {"critic"}
        assert daemon.process.wait(60) == 0 and not daemon.socket.exists()
        tickets = daemon.tickets(drained)
        assert {each.state for each in tickets} == {"done"} and tickets[-1].role == "hunter"

        # An agent that outlasts the deadline is lost, charged, and done again.
        daemon.configure(f"{model_table(server)}[fleet]\ndrain_s = 0.2")
        daemon.start()
        until(lambda: gate.waiting)
        assert daemon.stop() == 0
        gate.shut.clear()
        daemon.start()
        assert daemon.wait(drained)["run_status"] == "complete"
        assert [(each.role, each.state) for each in daemon.tickets(drained) if each.state != "done"] == [
            ("critic", "lost")
        ]
        assert any(line.get("run_id") == drained and line.get("agent_id") == "hunter-1" for line in daemon.log())


def test_large_repositories_leave_the_rest_of_the_window_to_small_ones(tmp_path):
    gate = Gate("preflight")
    with ModelServer(gate) as server:
        config = f"{model_table(server)}[fleet]\naudits_at_once = 2\nlarge_audits_at_once = 1"
        with Installation(tmp_path, config).serving() as daemon:
            large, small = target(tmp_path / "large", SOURCE + "\n" * 30_000), target(tmp_path / "small")
            runs = [daemon.submit(each, model="m") for each in (large, large, large, small, small)]
            until(lambda: gate.waiting == 2)
            assert [daemon.status(each)["waiting"] for each in runs] == ["", "queued", "queued", "", "queued"]
            daemon.cancel(runs[1])
            assert daemon.wait(runs[1])["agents_spent"] == 0
            daemon.cancel(runs[0])
            until(lambda: not daemon.status(runs[4])["waiting"])
