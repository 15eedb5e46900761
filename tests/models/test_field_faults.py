"""What users of similar tools report about models and money, through whole audits.

test_faults_at_the_gateway.py has each fault in each protocol one request at a time, and those that need a queue.
"""

import signal
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import orjson
import pytest

from bench.model_server import PROTOCOLS, Answer, Error, ModelServer, error_of
from bench.scripted_model import Auditor, Defect, View, submit
from tests.models.audits import finish, start, table, target

pytestmark = pytest.mark.slow

AUDITOR = Auditor(defects=[Defect("SELECT * FROM notes")])
PRICE = "price = { input = 1, output = 10, cache_write = 1 }"
COMPLETE, FAILED = ("complete", None), ("incomplete", "agent_failures")


def outside_the_enum(honest):
    result = honest.calls[0].arguments
    return submit(result | {"answers": [answer | {"status": "fine"} for answer in result["answers"]]})


# What becomes of a hunter's honest answer, every time or the first time, in the target of that name.
ALWAYS = {
    "empty": lambda honest: Answer(),
    "no_verdict": lambda honest: submit({"looks": "fine"}),
    "call_as_text": lambda honest: Answer(orjson.dumps({"name": "submit", "arguments": {}}).decode()),
    "reasoning": lambda honest: Answer(reasoning="Let me think", ending="truncated"),
    "enum": outside_the_enum,
    "unfinished": lambda honest: replace(honest, fault="unfinished"),
    "refusal": lambda honest: replace(honest, ending="refusal"),
}
ONCE = {
    "once_empty": ALWAYS["empty"],
    "once_enum": outside_the_enum,
    "once_stall": lambda honest: replace(honest, fault="stall"),
    "once_cut": lambda honest: replace(honest, fault="cut"),
    "once_no_usage": lambda honest: replace(honest, usage=False),
}


@pytest.fixture(scope="module", params=PROTOCOLS)
def faulty(request, tmp_path_factory):
    """One command audits a target for each fault, side by side, with one that has none."""

    def script(request):
        if {"temperature", "top_p", "top_k"} & request.json.keys():
            return Error(400, "Unsupported parameter", "invalid_request_error")
        view, honest = View(request), AUDITOR(request)
        if view.role != "hunter":
            return honest
        name = view.units[0].ranges[0][0].removesuffix(".py")
        asked.setdefault(name, []).append(view)
        fault = ALWAYS.get(name) or (len(asked[name]) == 1 and ONCE.get(name))
        return fault(honest) if fault else honest

    asked, folder = {}, tmp_path_factory.mktemp("faults")
    targets = [target(folder, name) for name in ("sound", *ALWAYS, *ONCE)]
    with ModelServer(script, record=False) as server:
        models = {"m": table(request.param, server.url, PRICE, "idle_timeout_s = 2")}
        code, runs = finish(start(folder, targets, models))
    assert code == 4
    return {Path(run.metadata["target"]).name: run for run in runs}, asked


def test_the_faults_of_other_audits_leave_a_sound_one_alone(faulty):
    run = faulty[0]["sound"]
    assert (run.ending, [finding["verdict"] for finding in run.findings]) == (COMPLETE, ["needs_validation"])
    assert not any(usage["estimated"] or usage["unpriced"] for usage in run.usages)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("empty", "empty"),
        ("no_verdict", "discarded"),
        ("call_as_text", "as text"),
        ("reasoning", "output limit"),
        ("enum", "fine"),
        ("unfinished", "without its last event"),
    ],
)
def test_a_lasting_fault_covers_nothing_and_the_run_says_why(faulty, name, reason):
    run, asked = faulty[0][name], faulty[1][name]
    assert (run.ending, run.statuses, run.findings) == (FAILED, {"deferred"}, [])
    assert all(reason in " ".join(unit["unresolved"]) for unit in run.ledger if unit["status"] == "deferred")
    assert len(asked) >= 3 and "incomplete" in run.report.lower()


@pytest.mark.parametrize("name", ONCE)
def test_a_passing_fault_loses_nothing(faulty, name):
    run, sound = faulty[0][name], faulty[0]["sound"]
    assert (run.ending, run.statuses, len(run.findings)) == (COMPLETE, sound.statuses, 1)


def test_a_value_outside_an_enum_is_answered_with_the_error(faulty):
    assert any("fine" in error for view in faulty[1]["once_enum"] for error in view.errors)


def test_tokens_that_the_server_did_not_count_are_marked(faulty):
    run = faulty[0]["once_no_usage"]
    assert [usage["cost_microusd"] > 0 for usage in run.usages if usage["estimated"]] == [True]
    assert "estimate" in run.report


def test_a_refusal_is_the_reason_and_is_not_argued_with(faulty):
    run, asked = faulty[0]["refusal"], faulty[1]["refusal"]
    assert (run.ending, run.statuses, run.findings) == (FAILED, {"deferred"}, [])
    assert all("declined" in " ".join(unit["unresolved"]) for unit in run.ledger if unit["status"] == "deferred")
    assert all(len(view.request.turns) == 1 for view in asked)
    assert set(Counter(unit.handle for view in asked for unit in view.units).values()) == {2}  # together, then apart


def test_a_refusal_on_one_unit_leaves_the_rest_to_go_on(tmp_path):
    def script(request):
        refused = any(unit.attack_class == "Wildcard" for unit in View(request).units)
        return Answer("Well", ending="refusal") if refused else AUDITOR(request)

    with ModelServer(script) as server:
        models = {"m": table("anthropic", server.url)}
        code, (run,) = finish(start(tmp_path, [target(tmp_path, "app")], models))
    assert (code, run.ending, len(run.findings)) == (4, FAILED, 1)
    assert all((unit["status"] == "deferred") == unit["surface"].startswith("folder") for unit in run.ledger)
    assert "covered" in run.statuses


def test_a_retired_verifier_ends_the_run_before_any_spending(protocol, tmp_path):
    def script(request):
        return error_of("retired", protocol) if request.model == "old" else AUDITOR(request)

    with ModelServer(script) as server:
        models = {"m": table(protocol, server.url), "v": table(protocol, server.url, model="old")}
        code, (run,) = finish(start(tmp_path, [target(tmp_path, "app")], models, "--verifier-model", "v"))
    assert (code, run.ending, run.metadata["agents_spent"]) == (4, ("incomplete", "model_unavailable"), 0)
    assert f"{protocol}:old" in run.metadata["incomplete_detail"]
    assert all(request.is_preflight for request in server.requests)


def test_when_credit_runs_out_a_one_off_audit_ends_at_once(protocol, tmp_path):
    def script(request):
        if bounced or View(request).role == "hunter":
            bounced.append(request)
            return error_of("no_credit", protocol)
        return AUDITOR(request)

    bounced = []
    with ModelServer(script) as server:
        models = {"m": table(protocol, server.url, "concurrency = 1", "[agents]", "hunter_units = 1")}
        code, (run,) = finish(start(tmp_path, [target(tmp_path, "app")], models))
    assert (code, run.ending, run.statuses) == (4, ("incomplete", "model_unavailable"), {"deferred"})
    assert "out of credit" in run.metadata["incomplete_detail"] and len(bounced) < len(run.ledger)


def test_a_cap_without_a_price_is_an_error_up_front(tmp_path):
    with ModelServer(AUDITOR) as server:
        models = {"m": table("openai", server.url, PRICE), "v": table("anthropic", server.url, model="free")}
        process = start(tmp_path, [target(tmp_path, "app")], models, "--verifier-model", "v", "--max-cost", "5")
        _, said = process.communicate(timeout=60)
    assert (process.returncode, server.served) == (2, 0)
    assert "price" in said and "anthropic:free" in said


def test_the_cap_holds_with_requests_in_flight(protocol, tmp_path):
    def script(request):
        """Bills nearly the most that it could."""
        usage = len(request.body), request.output_tokens - 1
        billed.append(0 if request.is_preflight else usage[0] + 10 * usage[1])
        return replace(Auditor(turns=3)(request), usage=usage, delay_s=0.03)

    billed = []
    with ModelServer(script) as server:
        models = {"m": table(protocol, server.url, PRICE, "[agents]", "hunter_units = 1")}
        code, (run,) = finish(start(tmp_path, [target(tmp_path, "app")], models, "--max-cost", "3.5"))
    assert (code, run.ending) == (4, ("incomplete", "cost_ceiling_reached"))
    assert 2_000_000 < sum(billed) == sum(usage["cost_microusd"] for usage in run.usages) <= 3_500_000
    assert server.in_flight_max > 1


def test_cancelling_a_run_stops_its_model_calls(tmp_path):
    def script(request):
        stalled.extend([request] * (View(request).role == "hunter"))
        return Answer("Wel", fault="stall") if stalled else AUDITOR(request)

    stalled = []
    with ModelServer(script) as server:
        process = start(tmp_path, [target(tmp_path, "app")], {"m": table("openai", server.url)})
        while not stalled and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(signal.SIGINT)
        code, (run,) = finish(process, timeout_s=30)  # left alone, it would wait out five minutes of silence
    assert len({request.body for request in stalled}) == len(stalled)
    assert (code, run.ending, run.statuses) == (4, ("incomplete", "cancelled"), {"deferred"})
