"""Whole audits by scripted agents, in which a finding is confirmed with nothing pulled."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bench.model_server import ModelServer
from bench.scripted_model import Auditor, Defect
from tests.support.sandboxing import containers, write_tree

pytestmark = pytest.mark.docker

FLASK_APP = """\
import sqlite3
from flask import Flask, request

app = Flask(__name__)

@app.route("/notes")
def notes():
    db = sqlite3.connect(":memory:")
    db.executescript("create table notes(owner, body); insert into notes values ('ann', 'tea'), ('bob', 'diary')")
    return {"notes": db.execute(f"select body from notes where owner = '{request.args['owner']}'").fetchall()}
"""
FLASK_CLIENT = "from app import app\nprint(app.test_client().get('/notes', query_string={'owner': input()}).json)"

NODE_MODULE = """\
import { execSync } from "node:child_process";
import tidy from "tidy-name";

export function greet(name) {
  return execSync(`echo hello ${tidy(name)}`).toString();
}
"""
NODE_CLIENT = """\
import { readFileSync } from "node:fs";
import { greet } from "/target/index.js";
console.log(greet(readFileSync(0, "utf8")));
"""

C_PARSER = """\
#include <stdio.h>
#include <string.h>

int main(void) {
    char line[256], key[8];
    if (!fgets(line, sizeof line, stdin)) return 1;
    size_t length = strcspn(line, "=");
    memcpy(key, line, length);
    printf("parsed a key of %zu bytes starting %c\\n", length, key[0]);
    return 0;
}
"""


def vulnhunt(*arguments):
    done = subprocess.run([sys.executable, "-m", "vulnhunt", *map(str, arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture
def configured(registries):
    settings = f"[sandbox]\npackage_index = '{registries.index}'\nnpm_registry = '{registries.npm}'"
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(settings)
    return registries


@pytest.fixture
def confirmed(tmp_path, home):
    """Audit `target`, and return the details of its one finding, which must be confirmed."""

    def audit(target, text, cwe, **reproduction):
        with ModelServer(Auditor(defects=[Defect(text, cwe, "confirmed", reproduction)])) as server:
            model = ("--model", "compatible:x", "--model-url", server.url)
            vulnhunt("audit", target, *model, "--profile", "quick", "--out", tmp_path / "run")
        findings = json.loads((tmp_path / "run" / "findings.json").read_text())
        assert [finding["verdict"] for finding in findings] == ["confirmed"]
        assert containers(home / "sandbox") == []
        return (tmp_path / "run" / "finding-details.json").read_text()

    return audit


def test_sql_injection_in_a_flask_application(tmp_path, configured, confirmed):
    for name in ("flask", "werkzeug", "jinja2", "markupsafe", "itsdangerous", "click", "blinker"):
        configured.installed_wheel(name)
    target = write_tree(tmp_path / "target", {"app.py": FLASK_APP, "requirements.txt": "Flask"})
    built = json.loads(vulnhunt("sandbox", "build", target, "--json"))
    details = confirmed(
        target,
        "select body from notes",
        89,
        files=[{"path": "client.py", "content": FLASK_CLIENT}],
        command="python3 /scratch/client.py",
        benign_input="ann",
        hostile_input="ann' or '1'='1",
        ran_text="tea",
        failure_text="diary",
    )
    assert built["name"] in details


@pytest.mark.needs("node", "npm")
def test_command_injection_in_a_node_module(tmp_path, configured, confirmed):
    configured.module("tidy-name", "1.0.0", "module.exports = (name) => name.trim();")
    package = json.dumps({"type": "module", "main": "index.js", "dependencies": {"tidy-name": "^1"}})
    target = write_tree(tmp_path / "target", {"index.js": NODE_MODULE, "package.json": package})
    built = json.loads(vulnhunt("sandbox", "build", target, "--json"))
    details = confirmed(
        target,
        "return execSync(",
        78,
        files=[{"path": "client.mjs", "content": NODE_CLIENT}],
        command="node /scratch/client.mjs",
        benign_input="ann",
        hostile_input="ann; echo marker-$((6 * 7))",
        ran_text="hello ann",
        failure_text="marker-42",
    )
    assert built["name"] in details


@pytest.mark.needs("gcc")
def test_an_overflow_in_a_c_parser_under_address_sanitizer(tmp_path, confirmed):
    details = confirmed(
        write_tree(tmp_path / "target", {"parser.c": C_PARSER}),
        "memcpy(key",
        121,
        command="gcc -g -fsanitize=address parser.c -o /scratch/parser && /scratch/parser",
        benign_input="port=80",
        hostile_input="a_key_that_is_too_long=1",
        ran_text="parsed a key of 4 bytes",
        failure_text="AddressSanitizer: stack-buffer-overflow",
    )
    assert "parser.c:8" in details
