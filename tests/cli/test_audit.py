"""`vulnhunt audit` and `plan` in a process of their own, as a user runs them."""

import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from bench.model_server import Answer, ModelServer
from bench.scripted_model import Auditor, View
from vulnhunt.reports.checking import check
from vulnhunt.reports.reading import read_run

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[2] / "examples" / "notes-app"
COMMAND = (sys.executable, "-m", "vulnhunt")


def vulnhunt(*arguments, **environment):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, env=os.environ | environment
    )
    assert "Traceback" not in done.stderr
    return done


def audited(done, home):
    (status,) = json.loads(done.stdout)
    folder = Path(status["output_dir"])
    assert not check(folder, home / "snapshots").errors
    return read_run(folder)


def target(tmp_path, files):
    for name, text in files.items():
        (path := tmp_path / "target" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return tmp_path / "target"


@pytest.mark.docker
def test_the_sample_is_confirmed_with_no_key_and_trips_the_gate(home):
    done = vulnhunt("audit", SAMPLE, "--json", "--fail-on", "high")
    run = audited(done, home)
    assert done.returncode == 1
    assert {detail.cwe for detail in run.details if len(detail.receipts) == 3} >= {22, 78, 89}


@pytest.mark.bubblewrap
def test_where_docker_is_absent_the_sample_is_confirmed_through_bubblewrap(home, tmp_path):
    program = f"import sandbox.docker as d, vulnhunt.cli.app as app; d.SOCKET = '{tmp_path}/none'; app.main()"
    argv = [sys.executable, "-c", program, "audit", SAMPLE, "--json", "--out", tmp_path / "out"]
    run = audited(subprocess.run(argv, capture_output=True, env=os.environ | {"DOCKER_HOST": ""}), home)
    assert {detail.cwe for detail in run.details if len(detail.receipts) == 3} >= {22, 78, 89}
    assert {receipt.toolchain.engine for detail in run.details for receipt in detail.receipts} == {"bubblewrap"}
    assert "under bubblewrap" in (tmp_path / "out" / "REPORT.md").read_text()


def test_with_no_engine_the_run_is_source_only_and_says_so_first(home, tmp_path):
    done = vulnhunt("audit", SAMPLE, "--json", "--out", tmp_path / "out", DOCKER_HOST=f"unix://{tmp_path}/none")
    run = audited(done, home)
    assert done.returncode == 0
    assert done.stderr.startswith("Source-only")
    assert {record.verdict for record in run.findings} == {"needs_validation"}
    assert run.metadata.partial and run.metadata.no_sandbox
    assert "No model took part" in "".join((tmp_path / "out" / "REPORT.md").read_text().splitlines()[:8])


@pytest.mark.parametrize(("threshold", "code"), [("lead", 1), ("high", 3)])
def test_a_severity_needs_a_sandbox_before_anything_is_spent_and_lead_does_not(home, tmp_path, threshold, code):
    done = vulnhunt("audit", SAMPLE, "--fail-on", threshold, DOCKER_HOST=f"unix://{tmp_path}/none")
    assert done.returncode == code
    assert bool(list(home.glob("runs/*/run-1"))) == bool(list(home.glob("snapshots/*"))) == (code == 1)


@pytest.mark.parametrize(
    ("files", "flags"),
    [
        ({"main.go": "package main\n\nfunc main() {}\n", "app.yaml": "port: 80\n"}, ()),
        ({"README.md": "Hello\n"}, ()),
        ({"bad.py": "def broken(:\n    ]]] ???\n", "app.yaml": "port: 80\n"}, ()),
        ({"tests/app.py": "x = 1\n"}, ("--scope", "tests")),
    ],
)
def test_a_target_that_the_analyst_cannot_examine_does_not_read_as_clean(home, tmp_path, files, flags):
    done = vulnhunt("audit", target(tmp_path, files), "--json", "--no-sandbox", *flags)
    assert (done.returncode, audited(done, home).metadata.incomplete_reason) == (4, "nothing_examined")


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_a_reader_that_goes_away_changes_neither_the_run_nor_the_exit_code(home, tmp_path, flags):
    reading, writing = os.pipe()
    os.close(reading)
    command = [*COMMAND, "audit", target(tmp_path, {"app.py": "x = 1\n"}), "--no-sandbox", *flags]
    with open(writing, "wb") as pipe:
        assert subprocess.run(command, stdout=pipe, stderr=pipe).returncode == 0
    assert [read_run(each).metadata.run_status for each in home.glob("runs/*/run-*")] == ["complete"]


def test_a_file_that_cannot_be_parsed_is_disclosed(home, tmp_path):
    files = {"good.py": "x = 1\n", "deep/bad.py": "def broken(:\n    ]]] ???\n"}
    run = audited(vulnhunt("audit", target(tmp_path, files), "--json", "--no-sandbox"), home)
    assert any("deep/bad.py" in notice for notice in run.metadata.notices)


def test_a_secret_in_the_source_is_in_nothing_that_is_stored_or_shown(home, tmp_path):
    secret = "Zq8" + "r2LmV0x7Tb4nWc91"
    files = {"settings.py": f'import flask\napp = flask.Flask("a")\napp.secret_key = "{secret}"\n'}
    done = vulnhunt("audit", target(tmp_path, files), "--json", "--no-sandbox")
    assert [detail.anchor.family for detail in audited(done, home).details] == ["secret"]
    stored = [path for path in home.rglob("*") if path.is_file() and "tree" not in path.parts]
    assert [path for path in stored if secret.encode() in path.read_bytes()] == []
    assert secret not in done.stdout + done.stderr


def test_a_budget_below_the_gate_starts_nothing_and_leaves_a_report(home):
    done = vulnhunt("audit", SAMPLE, "--json", "--budget", "6")
    (status,) = json.loads(done.stdout)
    assert (done.returncode, status["agents_spent"]) == (4, 0)
    assert sorted(os.listdir(status["output_dir"])) == ["REPORT.md", "run-metadata.json"]
    assert not list(home.glob("snapshots/*"))


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--scope", "stor.py"], "Did you mean 'store.py'"),
        (["--scope", "../.."], "is not in the target"),
        (["--domain", "client"], "CLIENT-SIDE"),
        (["--budget", "-1"], "--budget"),
        (["--max-cost", "nan"], "--max-cost"),
        (["--model", "antropic:x"], "anthropic:x"),
        (["--model-url", "http://127.0.0.1:9/v1"], "--model"),
        (["--model", "compatible:x", "--model-url", "http://127.0.0.1:9/v1", "--max-cost", "1"], "price"),
        (["--out", SAMPLE / "results"], "inside the target"),
        (["--out", SAMPLE.parent], "not empty"),
        (["/no/such/folder"], "/no/such/folder"),
    ],
)
def test_bad_input_is_named_and_starts_nothing(home, arguments, said):
    done = vulnhunt("audit", SAMPLE, *arguments)
    assert done.returncode == 2 and said in done.stderr
    assert not list(home.glob("runs/*/*")) and not list(home.glob("snapshots/*"))


def test_ctrl_c_ends_the_run_as_cancelled_with_its_report(home):
    hunting = threading.Event()

    def script(request):
        if View(request).role != "hunter":
            return Auditor()(request)
        hunting.set()
        return Answer(text="thinking", delay_s=200)

    with ModelServer(script) as server:
        flags = ("--json", "--no-sandbox", "--model", "compatible:x", "--model-url", server.url)
        with subprocess.Popen(
            [*COMMAND, "audit", SAMPLE, *flags],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            process_group=0,
        ) as process:
            assert hunting.wait(120)
            os.killpg(process.pid, signal.SIGINT)
            stdout, stderr = process.communicate(timeout=60)
    run = audited(subprocess.CompletedProcess((), 0, stdout), home)
    assert (process.returncode, run.metadata.incomplete_reason) == (4, "cancelled")
    assert run.metadata.budget == 40 and run.metadata.notices[0] in stderr and "Traceback" not in stderr
    assert {unit.status for unit in run.ledger} == {"deferred"}


def test_plan_shows_reserves_and_cost_but_calls_no_model_and_writes_nothing(home):
    with ModelServer(Auditor()) as server:
        settings = f'protocol = "compatible"\nmodel = "x"\nurl = "{server.url}"\nprice = {{ input = 3, output = 15 }}'
        Path(os.environ["VULNHUNT_CONFIG"]).write_text(f"[models.mine]\n{settings}\n")
        plan = json.loads(vulnhunt("plan", SAMPLE, "--model", "mine", "--json").stdout)
        poor = json.loads(vulnhunt("plan", SAMPLE, "--model", "mine", "--max-cost", "0.01", "--json").stdout)
        shown = vulnhunt("plan", SAMPLE, "--model", "mine").stdout
        assert server.served == 0
    assert (plan["reserves"], plan["share_funded"], poor["share_funded"]) == ({"critics": 2, "validation": 11}, 1, 0)
    assert plan["estimated_cost_usd"] > 0 and plan["units"]
    assert "at most 23 for hunters" in " ".join(shown.split())
    assert not home.exists()
