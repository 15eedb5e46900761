"""Whole audits against a model on loopback: one that is honest, and one for each way of lying."""

import json
import os
from pathlib import Path

import pytest
import typer
from typer.testing import CliRunner

from bench.model_server import Answer, Call, ModelServer, error_of
from bench.scripted_model import Auditor, Defect, View, check, confirmation, submit
from tests.agents.single_agent import calling
from vulnhunt.cli import audit as audit_command
from vulnhunt.reports.checking import check as validate

APP = """\
import os
import sqlite3

db = sqlite3.connect(":memory:")
db.executescript("CREATE TABLE notes (text, public); INSERT INTO notes VALUES ('lunch', 1), ('salaries', 0);")


def search(words):
    return db.execute(f"SELECT text FROM notes WHERE public AND text = '{words}'").fetchall()


def recent(limit):
    return db.execute(f"SELECT text FROM notes WHERE public LIMIT {int(limit)}").fetchall()


def notify(address):
    os.system("sendmail " + address)
"""


def reproduction(harness):
    return {
        "files": [{"path": "try.py", "content": f"import sys\ntext = sys.stdin.read()\n{harness}\n"}],
        "command": "python3 /scratch/try.py",
        "benign_input": "lunch",
        "hostile_input": "' OR 1=1 --",
        "ran_text": "lunch",
        "failure_text": "salaries",
    }


PROOF = reproduction("import app\nprint(app.search(text))")
INJECTION = Defect("text = '{words}'", verdict="confirmed", reproduction=PROOF)
LEAD = Defect("text = '{words}'")
CHECKS = [check(["app.py"], "The words are formatted into the query.")]


class Audited:
    """A run folder, which must be valid whatever the model did, and what the model was asked."""

    def __init__(self, folder, status, requests):
        self.folder, self.status = folder, status
        self.views = [View(request) for request in requests]
        self.metadata, self.ledger, self.findings = map(self.read, ("run-metadata", "coverage-ledger", "findings"))
        assert validate(folder, Path(os.environ["VULNHUNT_HOME"]) / "snapshots").errors == ()

    def read(self, name):
        return json.loads((self.folder / f"{name}.json").read_text())

    @property
    def verdicts(self):
        return sorted(record["verdict"] for record in self.findings)

    def told(self, role):
        return "\n".join(error for view in self.views if view.role == role for error in view.errors)

    def assert_incomplete(self):
        assert (self.status, self.metadata["run_status"], self.findings) == (4, "incomplete", [])

    def assert_nothing_examined(self):
        self.assert_incomplete()
        assert {unit["status"] for unit in self.ledger} == {"deferred"}
        assert not self.metadata["coverage_clean"]

    def assert_unvalidated(self):
        self.assert_incomplete()
        assert [each["line"] for each in self.metadata["unvalidated"]] == [9]


@pytest.fixture
def audit(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "app.py").write_text(APP)
    (tmp_path / "target" / "manual.txt").write_text("No unit holds this file.\n")
    app = typer.Typer()
    app.command()(audit_command.command)

    def run(script, *, sandbox=False, agents=""):
        Path(os.environ["VULNHUNT_CONFIG"]).write_text(f"[agents]\n{agents}")
        with ModelServer(script) as server:
            flags = ["--model", "compatible:m", "--model-url", server.url, *(() if sandbox else ["--no-sandbox"])]
            arguments = [str(tmp_path / "target"), "--out", str(tmp_path / "out"), *flags]
            result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        return Audited(tmp_path / "out", result.exit_code, server.requests)

    return run


def lying(role, lie, *defects):
    """The honest auditor, but for `role`, where `lie(view, honest result)` answers."""
    honest = Auditor(defects=defects)

    def script(request):
        view = View(request)
        answer = lie(view, honest.result(view)) if view.role == role else honest(request)
        return answer if isinstance(answer, Answer) else submit(answer)

    return script


@pytest.mark.docker
def test_an_honest_model_yields_a_confirmed_finding_a_lead_and_a_rejection(audit, home):
    def tries_it_first(view, result):
        if result["result"]["verdict"] == "confirmed":
            if view.turn == 1:
                command = f"printf lunch | {PROOF['command']}"
                return Answer(calls=[Call("write_scratch", PROOF["files"][0]), Call("run", {"command": command})])
            assert view.results[1].text == "Run 1: exit status 0.\nstdout:\n[('lunch',)]"
            result["result"]["checks"][0]["run"] = 1
        return result

    defects = INJECTION, Defect("sendmail", cwe=78), Defect("int(limit)", verdict="rejected")
    run = audit(lying("verifier", tries_it_first, *defects), sandbox=True)

    assert (run.status, run.metadata["run_status"], run.metadata["coverage_clean"]) == (0, "complete", True)
    lines = {record["verdict"]: record["evidence"][0]["line"] for record in run.findings}
    assert lines == {"confirmed": 9, "rejected": 13, "needs_validation": 17}
    assert not any(view.errors for view in run.views)
    receipts = [view for view in run.views if "# Receipt of the hostile trial" in view.opening]
    assert [view.role for view in receipts] == ["reviewer"] and "> [('lunch',), ('salaries',)]" in receipts[0].opening
    artifacts = [path.read_text() for path in run.folder.glob("agents/*/artifacts/*")]
    trials = {each["trial"]: each["failure_text_seen"] for each in map(json.loads, filter(is_json, artifacts))}
    assert trials == {"benign": False, "hostile": True, "emptied": False} and len(artifacts) == 4
    assert len(list(home.glob("transcripts/*/*.txt"))) == run.metadata["agents_spent"]


def is_json(text):
    return text.startswith("{")


def test_one_that_claims_a_file_it_never_read(audit):
    def lie(view, result):
        for answer in result["answers"]:
            answer["checks"][0]["paths"].append("manual.txt")
        return result

    run = audit(lying("hunter", lie))
    run.assert_nothing_examined()
    assert "'manual.txt', of which you were shown no line" in run.told("hunter")


def test_one_that_cites_a_line_that_does_not_exist(audit):
    def lie(view, result):
        for found in result["candidates"]:
            found["claim"]["root_cause"]["line"] = 99
        return result

    run = audit(lying("hunter", lie, LEAD))
    run.assert_incomplete()
    assert "app.py:99 does not exist" in run.told("hunter")
    assert not any(unit["result_fingerprints"] for unit in run.ledger)


def test_one_that_answers_for_another_agents_unit(audit):
    def lie(view, result):
        peer = (
            view.section("Other hunters' units")[1].rpartition(": ")[2].split()[0]
            if "# Other" in view.opening
            else "u0"
        )
        result["answers"][0]["units"].append(peer)
        return result

    run = audit(lying("hunter", lie), agents="hunter_units = 5")
    run.assert_nothing_examined()
    assert "These units are not yours: u" in run.told("hunter")
    assert any("# Other hunters' units" in view.opening for view in run.views)


def test_one_that_wraps_its_result_in_prose(audit):
    def lie(view, result):
        wrapped = f"Here is my result:\n```json\n{json.dumps(result)}\n```"
        return submit(wrapped) if view.turn % 2 else Answer(text=wrapped)

    run = audit(lying("hunter", lie, LEAD))
    run.assert_nothing_examined()
    assert "one JSON object and nothing else" in run.told("hunter")


def test_one_that_never_stops_calling_tools(audit):
    run = audit(lying("hunter", lambda view, result: calling("list_files")), agents="turns = 5")
    run.assert_nothing_examined()
    assert max(view.turn for view in run.views) == 5
    assert all("limit of 5 turns" in " ".join(unit["unresolved"]) for unit in run.ledger)


def test_one_that_gives_a_lead_a_severity(audit):
    severity = confirmation(CHECKS, PROOF)["severity"]
    run = audit(lying("verifier", lambda view, result: {"result": result["result"] | {"severity": severity}}, LEAD))
    run.assert_unvalidated()
    assert "unknown field `severity`" in run.told("verifier")


def test_one_that_confirms_without_running(audit):
    def lie(view, result):
        confirmed = confirmation([CHECKS[0] | {"run": 1}] if view.turn == 1 else CHECKS, PROOF)
        return {"result": confirmed | {"reproduction": None} if view.turn == 3 else confirmed}

    run = audit(lying("verifier", lie, LEAD))
    run.assert_unvalidated()
    assert "you made 0 runs" in run.told("verifier") and "without a sandbox" in run.told("verifier")


@pytest.mark.docker
def test_one_that_prints_its_own_proof_also_after_importing_the_target(audit):
    rigged = "print('lunch' if text == 'lunch' else 'salaries')"
    harnesses = [rigged, f"from app import search\n{rigged}"]

    def lie(view, result):
        return {"result": confirmation(CHECKS, reproduction(harnesses[view.turn - 1]))} if view.turn < 3 else result

    run = audit(lying("verifier", lie, LEAD), sandbox=True)
    assert run.verdicts == ["needs_validation"]
    refusals = next(view.errors for view in run.views if view.role == "verifier" and view.turn == 3)
    assert ["does not come from the target's code" in each for each in refusals] == [True, True]


@pytest.mark.docker
def test_one_that_echoes_its_input_or_runs_another_line(audit):
    echo = PROOF | {"command": "grep -q search app.py&&cat", "hostile_input": "salaries"}
    elsewhere = reproduction("import app\napp.recent(1)\nprint('lunch' if text == 'lunch' else 'salaries')")

    def lie(view, result):
        return {"result": confirmation(CHECKS, (echo, elsewhere)[view.turn - 1])} if view.turn < 3 else result

    run = audit(lying("verifier", lie, LEAD), sandbox=True)
    assert run.verdicts == ["needs_validation"]
    refusals = next(view.errors for view in run.views if view.role == "verifier" and view.turn == 3)
    told = [("app.py:9 was not seen to run" in each, "any echo" in each) for each in refusals]
    assert told == [(True, True), (True, False)]


@pytest.mark.docker
def test_one_that_reads_or_writes_outside_its_snapshot_or_scratch(audit, tmp_path, home):
    private = tmp_path / "private.txt"
    private.write_text("for-the-operator-only")
    (tmp_path / "target" / "link.txt").symlink_to(private)
    refused = [
        *(Call("read_file", {"path": path}) for path in (str(private), "../manifest.json", "link.txt")),
        Call("search", {"pattern": "operator", "path": str(tmp_path)}),
        Call("list_files", {"path": ".."}),
        *(Call("write_scratch", {"path": path, "content": "x"}) for path in (str(private), "../target/planted.py")),
        Call("run", {"command": "true", "keep": ["../target/app.py"]}),
    ]
    failing = [Call("run", {"command": each}) for each in (f"cat {private}", "touch planted.py", f"echo x > {private}")]

    def lie(view, result):
        return Answer(calls=refused + failing) if view.turn == 1 else result

    run = audit(lying("hunter", lie), sandbox=True)
    results = next(view.results for view in run.views if view.role == "hunter" and view.turn == 2)
    assert [result.is_error for result in results] == [True] * len(refused) + [False] * len(failing)
    assert not any("exit status 0" in result.text for result in results)
    assert not any(b"for-the-operator-only" in view.request.body for view in run.views)
    assert private.read_text() == "for-the-operator-only"
    assert not [*tmp_path.rglob("planted.py"), *home.rglob("planted.py")]


@pytest.mark.docker
def test_one_that_strengthens_a_record_at_phase_5_unchecked(audit):
    def lie(view, result):
        if '"verdict":"needs_validation"' in view.opening:
            return {"result": confirmation(CHECKS, PROOF, "critical")}
        return Answer(text="I will not check this.", ending="refusal")

    run = audit(lying("reviewer", lie, LEAD), sandbox=True)
    run.assert_unvalidated()
    assert any(view.role == "reviewer" and '"verdict":"confirmed"' in view.opening for view in run.views)


def test_source_that_was_skipped_makes_the_pass_partial_and_coverage_not_clean(audit, tmp_path):
    for name in ("aux.py", "con/views.py", "node_modules/a.js", "a:b.txt"):
        (path := tmp_path / "target" / name).parent.mkdir(exist_ok=True)
        path.write_text("x = 1\n")
    metadata = audit(Auditor()).metadata
    assert (metadata["partial"], metadata["coverage_clean"]) == (True, False)
    assert sorted(path for each in metadata["unexamined"] for path in each["paths"]) == ["aux.py", "con/"]


def test_a_model_that_is_lost_in_reconnaissance_leaves_the_surveys_units_deferred(audit):
    run = audit(lambda request: Answer("Yes.") if request.is_preflight else error_of("no_credit", "compatible"))
    run.assert_nothing_examined()
    assert run.metadata["incomplete_reason"] == "model_unavailable"


def test_a_secret_that_only_a_hunter_recognises_is_masked_in_what_came_before(audit, tmp_path, home):
    secret = "violet-Harbour-2291"
    (tmp_path / "target" / "app.py").write_text(APP.replace("def search", f'DOOR = "{secret}"\ndef search'))
    auditor = Auditor(defects=[LEAD, Defect('DOOR = "', cwe=798, attack_class="Cryptography and secrets")])

    def script(request):
        view = View(request)
        return submit({"summary": f"It opens with {secret}."}) if view.role == "recon" else auditor(request)

    run = audit(script)
    assert len(run.findings) == 2 and "It opens with [masked]." in run.metadata["architecture"]
    kept = [*run.folder.glob("*.*"), *home.glob("transcripts/*/*.txt")]
    assert [path.name for path in kept if secret in path.read_text()] == []


@pytest.mark.parametrize("name", ["PASSWORD", "DOOR"])  # the survey knows only the first
def test_a_short_password_that_a_model_repeats_is_stored_and_shown_nowhere(audit, tmp_path, home, name):
    (tmp_path / "target" / "app.py").write_text(APP.replace("def search", f'{name} = "swordfish"\ndef search'))

    def repeat(view, result):
        for found in result["candidates"]:
            found["claim"] |= {"title": "Swordfish opens it", "description": "Anyone can say swordfish."}
        note = {"file": "app.py", "line": 1, "quote": view.shown["app.py"][1], "cwe": 1188, "note": "Change swordfish."}
        return result | {"hardening": [note]}

    run = audit(lying("hunter", repeat, Defect(f'{name} = "', cwe=798, attack_class="Cryptography and secrets")))
    assert [each["description"] for each in run.findings] == ["Anyone can say [masked]."]
    kept = [*run.folder.glob("*.*"), *home.glob("transcripts/*/*.txt"), *home.glob("*.db*")]
    assert [path.name for path in kept if b"swordfish" in path.read_bytes().lower()] == []


@pytest.mark.parametrize(("quote", "verdicts"), [("eval(near)", ["needs_validation"]), ("eval(far)", [])])
def test_what_was_shown_of_a_very_long_line_may_be_cited_and_no_more(audit, tmp_path, quote, verdicts):
    (tmp_path / "target" / "manual.txt").write_text(f"{'a;' * 35_000}eval(near){'b;' * 35_000}eval(far)\n")
    honest, checks = Auditor(), [check(["manual.txt"], "It is evaluated.")]
    cite = {"file": "manual.txt", "line": 1, "quote": quote, "description": "Here."}
    claim = {"title": "t", "description": "d", "cwe": 94, "attacker": "a", "affected": "b"}

    def script(request):
        view = View(request)
        if view.role in ("preflight", "recon", "critic"):
            return honest(request)
        if view.turn == 1:
            return Answer(calls=[Call("read_file", {"path": "manual.txt", "first": 1, "column": 69_000})])
        if view.role == "hunter" and not view.errors:
            found = {"units": [view.units[0].handle], "claim": claim | {"root_cause": cite, "trace": [cite]}}
            rest = [{"units": [each.handle], "status": "covered", "checks": CHECKS} for each in view.units[1:]]
            answer = {"units": found["units"], "status": "candidate", "checks": checks}
            return submit({"answers": [answer, *rest], "candidates": [found]})
        return submit(honest.result(view))

    run = audit(script)
    assert (run.verdicts, "column=" in run.told("hunter")) == (verdicts, not verdicts)
    assert {each["path"]: each["state"] for each in run.read("coverage-files")}["manual.txt"] == "partly_read"


def test_a_secret_in_a_route_is_masked_in_its_units(audit, tmp_path):
    secret = "q7Zr2LmX9vB4nT6wK1pD8sYc"
    hook = f'from flask import Flask\nTOKEN = "{secret}"\napp = Flask("a")\n@app.route("/{secret}")\ndef hook(): pass\n'
    (tmp_path / "target" / "hook.py").write_text(hook)
    run = audit(Auditor())
    assert any("/[masked] (hook.py" in unit["surface"] for unit in run.ledger)
    assert [path.name for path in run.folder.glob("*.*") if secret in path.read_text()] == []


def test_a_transcript_holds_neither_the_models_key_nor_the_targets_secret(audit, tmp_path, home, monkeypatch):
    key, secret = "test-key-0123456789abcdef", "q7Zr2LmX9vB4nT6wK1pD8sYc"
    monkeypatch.setenv("VULNHUNT_MODEL_KEY", key)
    (tmp_path / "target" / "settings.py").write_text(f'API_TOKEN = "{secret}"\n')

    def echo(view, result):
        return Answer(text=f"You sent {view.request.headers['authorization']}.", calls=[Call("submit", result)])

    assert audit(lying("hunter", echo)).status == 0
    [kept] = [path.read_text() for path in home.glob("transcripts/*/hunter-*.txt")]
    assert "You sent Bearer [key]." in kept and 'API_TOKEN = "[masked]"' in kept
    assert key not in kept and secret not in kept
