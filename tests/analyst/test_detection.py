"""The detection benchmark's scoring, and its single-agent baseline."""

import json
import subprocess

import pytest

from bench import detection
from bench.detection_baseline import Alert, Spend, single_agent
from bench.model_server import Answer, Call, ModelServer
from bench.scripted_model import Auditor, Defect, View, submit

APP = """import os
from flask import Flask, request
app = Flask(__name__)
@app.get("/")
def view():
    os.system(request.args["a"])
"""


def label(line, cwe, real=True):
    place = {"start_line": line, "end_line": line + 1}
    return {"is_vulnerable": real, "file": "app.py", "location": place, "acceptable_cwes": [f"CWE-{cwe}"]}


def test_an_alert_needs_the_file_the_cwe_and_a_near_line_and_a_label_counts_once():
    labels = [label(20, 78), label(50, 89), label(80, 22, real=False)]
    wrong = [Alert("other.py", 20, 78), Alert("app.py", 20, 89), Alert("app.py", 32, 78), Alert("app.py", 80, 22)]
    score = detection.Score()
    score.add([*wrong, Alert("app.py", 31, 78), Alert("app.py", 10, 78)], labels, Spend(5, 0.5))
    figures = score.figures()
    assert (figures["true"], figures["false"], figures["missed"], figures["recall"]) == (1, 5, 1, 0.5)
    assert round(figures["f2"], 1) == round(100 * 5 * (1 / 6) * 0.5 / (4 / 6 + 0.5), 1)


@pytest.mark.slow
def test_a_real_audit_and_the_baseline_are_scored_side_by_side(tmp_path, capsys):
    target, truth = tmp_path / "repos" / "one", tmp_path / "ground-truth" / "one"
    target.mkdir(parents=True)
    truth.mkdir(parents=True)
    (target / "app.py").write_text(APP)
    git = ["git", "-C", target, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Start"], ["rev-parse", "HEAD"]):
        head = subprocess.run([*git, *command], check=True, capture_output=True, text=True).stdout.strip()
    labels = {"commit_sha": head, "findings": [label(6, 78), label(40, 89)]}
    (truth / "ground-truth.json").write_text(json.dumps(labels))
    auditor = Auditor(defects=[Defect("os.system", cwe=78)])

    def script(request):
        if (view := View(request)).role == "hunter":
            note = {"file": "app.py", "line": 6, "quote": "os.system", "cwe": 778, "note": "Nothing is logged."}
            return submit(auditor.result(view) | {"hardening": [note]})
        if not request.system.startswith("You are the only auditor"):
            return auditor(request)
        if len(request.turns) == 1:
            return Answer(calls=[Call("read_file", {"path": "app.py"})])
        assert "os.system" in request.turns[-1].results[0].text
        return submit({"defects": [{"file": "app.py", "line": 6, "cwe": cwe, "description": "It."} for cwe in (78, 1)]})

    with ModelServer(script) as server:
        model = ["--model", "compatible:scripted", "--model-url", server.url]
        flags = ["--", "--no-sandbox", "--profile", "quick"]
        detection.main([str(tmp_path), "--targets", "one", "--baseline", "--json", *model, *flags])
    rows = json.loads(capsys.readouterr().out)
    assert {name: (row["true"], row["false"], row["missed"]) for name, row in rows.items()} == {
        "confirmed": (0, 0, 2),
        "confirmed and leads": (1, 0, 1),
        "with notes": (1, 1, 1),
        "single agent": (1, 1, 1),
    }
    assert 0 < rows["single agent"]["tokens"] <= rows["confirmed"]["tokens"]


def test_the_baseline_stops_at_the_spend_that_it_is_given(tmp_path):
    (tmp_path / "app.py").write_text(APP)
    lines = iter(range(1, 1000))

    def tireless(request):
        return submit({"defects": [{"file": "app.py", "line": next(lines), "cwe": 78, "description": "It."}]})

    with ModelServer(tireless) as server:
        alerts, spent = single_agent(tmp_path, "compatible:scripted", server.url, Spend(tokens=12_000))
    assert len(alerts) > 2
    assert 8_000 < spent.tokens <= 12_000
