import json
import os
import subprocess
import sys

import pytest

from tests.source.targets import write

# Every process of the audit loads this as it starts, its workers too.
COUNTING = """
import ast_grep_py

def counted(text, language, parse=ast_grep_py.SgRoot):
    with open({log!r}, "a") as log:
        log.write(language + "\\n")
    return parse(text, language)

ast_grep_py.SgRoot = counted
"""
FILES = {
    "app.py": "from flask import Flask, request\napp = Flask('a')\n@app.get('/')\ndef a(): eval(request.args['a'])\n",
    "server.ts": "require('express')().get('/', (req, res) => eval(req.query.a));\n",
    "main.go": "package main\nfunc main() {}\n",
    "page.html": "<script>document.write(location.hash)</script>\n",
    "tests/test_app.rb": "def test_app; end\n",
}
NO_ALERTS = {"version": "2.1.0", "runs": [{"tool": {"driver": {"name": "scanner"}}, "results": []}]}


@pytest.mark.parametrize("flags", [[], ["--leads", "alerts.sarif"]], ids=["plain", "opened at intake too"])
@pytest.mark.slow
def test_an_audit_parses_each_file_once(tmp_path, flags):
    log = tmp_path / "parses"
    write(tmp_path / "target", FILES)
    write(tmp_path, {"site/sitecustomize.py": COUNTING.format(log=str(log)), "alerts.sarif": json.dumps(NO_ALERTS)})
    places = {"HOME": tmp_path, "VULNHUNT_HOME": tmp_path / "state", "PYTHONPATH": tmp_path / "site"}
    command = [sys.executable, "-m", "vulnhunt", "audit", "target", "--local", "--no-sandbox", "--out", "run", *flags]
    subprocess.run(command, cwd=tmp_path, env={"PATH": os.environ["PATH"]} | places, check=True, capture_output=True)
    assert len(json.loads((tmp_path / "run/findings.json").read_text())) == 3
    assert sorted(log.read_text().split()) == ["go", "javascript", "python", "ruby", "typescript"]
