import json
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from bench.model_server import Answer, ModelServer
from bench.scripted_model import Auditor, Defect, View, submit
from tests.agents.single_agent import calling, first

pytestmark = pytest.mark.slow

KEY = "q7Zr2LmX9vB4nT6wK1pD8sYc"
APP = f'import os\n\nAPI_TOKEN = "{KEY}"\n\n\ndef ping(host):\n    os.system("ping " + host)\n'
AUDITOR = Auditor(defects=[Defect("os.system(")])


@pytest.fixture
def target(tmp_path, monkeypatch):
    for name in ("target", "temporary"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    (tmp_path / "target" / "app.py").write_text(APP)
    return tmp_path / "target"


def start(*arguments):
    command = [sys.executable, "-m", "vulnhunt", "ask", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def finish(process):
    out, err = process.communicate(timeout=60)
    return process.returncode, out, err


def ask(target, script, *flags):
    with ModelServer(script) as server:
        model = ("--model", "compatible:m", "--model-url", server.url)
        return *finish(start(target, "Can a caller run commands?", *model, *flags)), server.requests


def test_it_answers_with_checked_citations_and_writes_nothing(target, home):
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(f'[targets."{target}".facts]\nlan = "Only the LAN reaches it."')
    invented = {"file": "app.py", "line": 7, "quote": "shlex.quote(host)", "description": "It is quoted."}
    script = first(calling("run", command="true"), submit({"answer": "No.", "citations": [invented]}), then=AUDITOR)
    status, out, _, requests = ask(target, script)

    assert status == 0
    assert 'app.py:7  Input is used here.\n    os.system("ping " + host)' in out and "not an audit" in out
    assert requests[0].tools == ("list_files", "read_file", "search", "outline", "correct", "submit")
    assert "- lan: Only the LAN" in requests[0].system and "Can a caller run" in requests[0].turns[0].text
    no_tool, misquoted = View(requests[-1]).errors
    assert "no tool 'run'" in no_tool and "does not hold the quote" in misquoted
    assert [path.name for path in target.parent.rglob("*") if path.parent != target.parent] == ["app.py"]
    assert not home.exists()


@pytest.mark.parametrize("flags", [(), ("--json",)])
def test_secrets_are_masked_and_control_characters_stay_text(target, flags):
    cite = {"file": "app.py", "line": 3, "quote": KEY, "description": f"It is {KEY}."}
    answer = submit({"answer": f"The key is {KEY}.\x1b[2J", "citations": [cite], "not_checked": [f"If {KEY} works."]})
    status, out, err, _ = ask(target, first(calling("search", pattern=KEY), then=lambda request: answer), *flags)
    assert (status, out.count("[masked]"), err.count("[masked]")) == (0, 4, 1)
    assert KEY not in out + err and "\x1b" not in out
    assert not flags or json.loads(out)["citations"][0]["code"] == 'API_TOKEN = "[masked]"'


def test_a_model_that_fails_gives_no_answer(target):
    status, out, err, _ = ask(target, lambda request: Answer(text=f"All is well with {KEY}."))
    assert (status, out) == (4, "")
    assert "no answer from compatible:m" in err and KEY not in err


def test_the_cost_ceiling_stops_the_request_before_it_is_sent(target):
    priced = '[models.mine]\nprotocol = "compatible"\nmodel = "m"\nprice = {input = 3, output = 15}'
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(priced)
    status, _, err, requests = ask(target, AUDITOR, "--max-cost", "0.01")
    assert (status, requests) == (4, []) and "would pass --max-cost" in err


def test_bad_usage_is_refused_before_any_request(target):
    with ModelServer(AUDITOR) as server:
        model = ("--model", "compatible:m", "--model-url", server.url)
        cases = {
            "ask needs a model": start(target, "Why?"),
            "The question must be": start(target, " ", *model),
            "does not exist": start(target / "gone", "Why?", *model),
            "needs the price": start(target, "Why?", *model, "--max-cost", "1"),
        }
        for message, process in cases.items():
            status, _, err = finish(process)
            assert status == 2 and message in err
    assert server.served == 0


def test_a_signal_leaves_no_copy_of_the_source(target):
    asked = threading.Event()
    with ModelServer(lambda request: asked.set() or Answer(fault="stall")) as server:
        process = start(target, "Why?", "--model", "compatible:m", "--model-url", server.url)
        assert asked.wait(60) and list((target.parent / "temporary").rglob("app.py"))
        process.send_signal(signal.SIGTERM)
        status, _, err = finish(process)
    assert status == 4 and "cancelled" in err
    assert not list((target.parent / "temporary").iterdir())
