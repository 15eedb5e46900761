import io
import json
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.console import Console
from typer import Typer
from typer.testing import CliRunner

from tests.support.folders import write_run
from tests.support.repositories import APP, STORE, Repository, vulnhunt
from tests.support.runs import make_run
from vulnhunt.cli import compare
from vulnhunt.cli.summary import leads_of, print_summary
from vulnhunt.formats.run import Urgency
from vulnhunt.reports.folder import render

PRIORITIES = ("P3", "P1", "P2")


def urgency(priority):
    said = {name: f"{name}{priority}" for name in ("reason", "route", "advice")}
    return Urgency(priority=priority, worst="high", traced=True, tried=False, guards=(f"guard{priority}",), **said)


@pytest.fixture(scope="module")
def run():
    run = make_run(confirmed=0, leads=3, rejected=0)
    details = (replace(detail, urgency=urgency(each)) for detail, each in zip(run.details, PRIORITIES, strict=True))
    return replace(run, details=tuple(details))


@pytest.fixture(scope="module")
def outputs(run, tmp_path_factory):
    print_summary(run, Path("run"), Console(file=(terminal := io.StringIO())))
    write_run(folder := tmp_path_factory.mktemp("run"), run)
    (app := Typer()).command()(compare.command)
    compared = CliRunner().invoke(app, [str(folder), str(folder), "--json"]).stdout
    files = {name: content.decode() for name, content in render(run).items()}
    return files | {"terminal": terminal.getvalue(), "json": json.dumps(leads_of(run)), "compare": compared}


@pytest.mark.parametrize(
    "name", ["terminal", "json", "compare", "REPORT.md", "NEEDS-VALIDATION.md", "report.html", "findings.sarif"]
)
def test_every_output_has_each_leads_reason_route_guard_and_advice_in_order_of_priority(outputs, name):
    for part in ("reason", "route", "guard", "advice"):
        places = [outputs[name].index(f"{part}{each}") for each in sorted(PRIORITIES)]
        assert places == sorted(places)


def test_a_priority_is_no_severity(outputs):
    assert "P1" not in outputs["findings.json"] and "security-severity" not in outputs["findings.sarif"]


@pytest.mark.slow
def test_a_real_lead_has_its_route_and_guard_in_the_json(tmp_path):
    (tmp_path / "app.py").write_text(
        "import os\nfrom flask import Flask, request\nfrom flask_login import login_required\napp = Flask(__name__)\n"
        "@app.post('/size')\n@login_required\ndef size():\n    os.system('du ' + request.args['folder'])\n"
    )
    (run,) = vulnhunt("audit", tmp_path, "--no-sandbox", "--local", "--json").json
    (lead,) = (each for each in run["leads_by_priority"] if each["cwe"] == 78)
    wanted = {"priority": "P1", "route": "POST /size", "guards": ["login_required"], "traced": True, "tried": False}
    assert wanted.items() <= lead.items()


@pytest.mark.docker
@pytest.mark.parametrize(
    ("first_step", "tried"),
    [
        ("words = words.translate({39: None})", True),  # drops each quote
        ("words = words.translate({32: None, 45: None})", False),  # the input breaks the statement, to no effect
    ],
)
def test_a_lead_is_tried_only_if_hostile_input_arrived_and_did_nothing(tmp_path, first_step, tried):
    store = STORE.replace("def search(words):\n", f"def search(words):\n    {first_step}\n")
    run = Repository(tmp_path, APP | {"store.py": store}).audit("--fail-on", "high", sandbox=True)
    assert (run.detail.urgency.traced, run.detail.urgency.tried, run.code) == (True, tried, 0 if tried else 4)
