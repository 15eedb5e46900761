"""The workflow of docs/ci.md, as it is printed there."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.support.repositories import APP, FIXED, STORE, Repository

(WORKFLOW,) = re.findall(r"```yaml\n(.*?)```", (Path(__file__).parents[2] / "docs/ci.md").read_text(), re.DOTALL)
JOB = yaml.safe_load(WORKFLOW)["jobs"]["audit"]


@pytest.mark.needs("actionlint")
@pytest.mark.parametrize(
    ("workflow", "code"),
    [(WORKFLOW, 0), (WORKFLOW.replace("steps.sarif", "steps.other"), 1)],
    ids=["as printed", "broken"],
)
def test_actionlint_accepts_it(workflow, code):
    done = subprocess.run(["actionlint", "-"], input=workflow, text=True, capture_output=True)
    assert done.returncode == code, done.stdout + done.stderr


def test_it_keeps_nothing_in_a_cache_or_an_artifact():
    used = {step["uses"].partition("@")[0] for step in JOB["steps"] if "uses" in step}
    assert used == {"actions/checkout", "github/codeql-action/upload-sarif"}


@pytest.mark.needs("jq")
@pytest.mark.parametrize(("base", "code"), [(FIXED, 1), (STORE, 0)], ids=["new", "old"])
def test_only_a_new_defect_fails_a_pull_request_and_the_log_names_none(tmp_path, base, code):
    repo = Repository(tmp_path, APP | {"store.py": base, "audit.toml": "format_version = 1\n"})
    repo.commit({"store.py": STORE.replace("def search(words):\n", "def search(words):\n    print(1)\n")})
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "DOCKER_HOST": f"unix://{tmp_path}/none",
        "GITHUB_EVENT_NAME": "pull_request",
        "GITHUB_OUTPUT": str(tmp_path / "output"),
        "RUNNER_TEMP": str(tmp_path),
        "FAIL_ON": "lead",
        "PROJECT": "audit.toml",
    }
    for name, wanted in (("Audit", code), ("Prepare the upload", 0)):
        (script,) = (step["run"] for step in JOB["steps"] if step.get("name") == name)
        done = subprocess.run(["bash", "-e", "-c", script], cwd=repo.root, env=env, capture_output=True)
        assert (done.returncode, done.stdout + done.stderr) == (wanted, b""), (tmp_path / "audit.log").read_text()
    (scan,) = json.loads((tmp_path / "upload.sarif").read_text())["runs"]
    assert [list(each["partialFingerprints"]) for each in scan["results"]] == [["vulnhunt/v1"]]
    assert "automationDetails" not in scan and (tmp_path / "output").read_text() == "ready=true\n"
