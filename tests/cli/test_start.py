"""`init`, `sandbox try`, and the way to start in whole audits, on a server that will not start unasked."""

import json
import subprocess
import sys
import tomllib

import pytest

from bench.model_server import ModelServer
from bench.scripted_model import Auditor, Defect, View, submit
from tests.support.sandboxing import write_tree

SERVER = """\
import os, sys
from http.server import BaseHTTPRequestHandler, HTTPServer

class Echo(BaseHTTPRequestHandler):
    def do_GET(self):
        text = os.popen("echo " + self.headers.get("Text", "")).read()
        self.send_response(200)
        self.end_headers()
        self.wfile.write(text.encode())

if sys.argv[1:] != ["serve"] or os.getenv("SKIP_CHECKS"):
    sys.exit("usage: server.py serve")
HTTPServer(("", int(os.environ["ECHO_PORT"])), Echo).serve_forever()
"""
CLIENT = """\
import os, sys, urllib.request
request = urllib.request.Request(os.environ["APP_URL"], headers={"Text": sys.stdin.read()})
print(urllib.request.urlopen(request).read().decode())
"""


def vulnhunt(*arguments):
    return subprocess.run([sys.executable, "-m", "vulnhunt", *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture
def target(tmp_path):
    # The password is also a word in the harness, which must not keep a reproduction from being accepted.
    return write_tree(tmp_path / "target", {"server.py": SERVER, "compose.yml": "DB_PASSWORD: password2\n"})


@pytest.mark.docker
def test_a_drafted_project_file_is_tried_mended_by_hand_and_wins_in_an_audit(target, tmp_path):
    draft = vulnhunt("init", target).stdout
    assert tomllib.loads(draft)["start"] == {"command": "python server.py"} and "ECHO_PORT" in draft
    (project := tmp_path / "audit.toml").write_text(draft)
    failed = vulnhunt("sandbox", "try", target, "--project", project)
    assert failed.returncode == 1 and "usage: server.py serve" in failed.stdout and "Next: " in failed.stdout

    project.write_text(draft.replace("python server.py", "python server.py serve"))
    done = vulnhunt("audit", target, "--project", project, "--profile", "quick", "--out", tmp_path / "out")
    [startup] = json.loads((tmp_path / "out" / "run-metadata.json").read_text())["startups"]
    assert (startup["origin"], startup["invented"], startup["error"]) == ("project", ["ECHO_PORT"], ""), done.stderr
    [finding] = [each for each in json.loads((tmp_path / "out" / "findings.json").read_text()) if "severity" in each]
    assert any("ECHO_PORT" in each["description"] for each in finding["conditions"])


@pytest.mark.docker
def test_where_ours_fails_a_models_way_is_proved_and_handed_to_its_agents(target, tmp_path):
    reproduction = {
        "files": [{"path": "client.py", "content": CLIENT}],
        # Twice, since the first must leave its port free.
        "command": "python3 /scratch/start-1/run.py true && python3 /scratch/start-1/run.py python3 /scratch/client.py",
        "benign_input": "hello",
        "hostile_input": "$((1111111*1111111))",
        "ran_text": "hello",
        "failure_text": "1234567654321",
    }
    honest = Auditor(defects=[Defect("os.popen", cwe=78, verdict="confirmed", reproduction=reproduction)])

    def script(request):
        view = View(request)
        if view.role == "recon" and "usage: server.py serve" in request.system and "fill in `start`" in view.opening:
            start = {"serve": "python server.py serve", "variables": ["ECHO_PORT=8001", "SKIP_CHECKS=1"]}
            return submit({**honest.result(view), "start": start})
        return honest(request)

    with ModelServer(script) as server:
        done = vulnhunt(
            "audit", target, "--model", "compatible:m", "--model-url", server.url, "--out", tmp_path / "out"
        )
        views = [View(request) for request in server.requests]
    [startup] = json.loads((tmp_path / "out" / "run-metadata.json").read_text())["startups"]
    assert (startup["origin"], startup["start"].get("env")) == ("model", {"ECHO_PORT": "8001"}), done.stderr
    told = {view.role for view in views if "/scratch/start-1/run.py" in view.request.system}
    assert told == {"hunter", "verifier"}
    assert not any("class Application" in view.opening for view in views)
    assert [each["verdict"] for each in json.loads((tmp_path / "out" / "findings.json").read_text())] == ["confirmed"]
