"""Whole audits of a tiny target, through the command line."""

import os
import subprocess
import sys
from pathlib import Path

import orjson

from vulnhunt.reports.checking import check

SOURCE = """\
import sqlite3

from flask import Flask, request

app = Flask(__name__)


@app.route("/notes")
def notes():
    query = "SELECT * FROM notes WHERE owner = '" + request.args["owner"] + "'"
    return sqlite3.connect("notes.db").execute(query).fetchall()
"""


def target(folder, name):
    (folder / name).mkdir()
    (folder / name / f"{name}.py").write_text(SOURCE)
    return folder / name


def start(folder, targets, models, *flags):
    """Start `vulnhunt audit` with an installation of its own in `folder`. `models` is {name: lines of its table}."""
    (folder / "config.toml").write_text("".join(f"[models.{name}]\n{table}\n" for name, table in models.items()))
    places = {"VULNHUNT_HOME": str(folder / "home"), "VULNHUNT_CONFIG": str(folder / "config.toml")}
    command = [sys.executable, "-m", "vulnhunt", "audit", *targets, "--local", "--no-sandbox", "--json"]
    command += ["--profile", "quick", "--model", next(iter(models)), *flags]
    return subprocess.Popen(command, env=os.environ | places, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def table(protocol, url, *lines, model="m"):
    return "\n".join((f'protocol = "{protocol}"', f'model = "{model}"', f'url = "{url}"', *lines))


def finish(process, timeout_s=120):
    """The exit code and the runs, each of which must be valid."""
    try:
        printed, progress = process.communicate(timeout=timeout_s)
    finally:
        process.kill()
    assert "Traceback" not in progress and printed, progress
    return process.returncode, [Run(Path(each["output_dir"])) for each in orjson.loads(printed)]


class Run:
    def __init__(self, folder):
        errors = check(folder, folder / "no-snapshots").errors
        assert not errors, errors
        self.folder = folder
        self.metadata = self._read("run-metadata.json")
        self.ledger = self._read("coverage-ledger.json")
        self.findings = self._read("findings.json")
        self.report = (folder / "REPORT.md").read_text()
        self.ending = self.metadata["run_status"], self.metadata["incomplete_reason"]
        self.statuses = {unit["status"] for unit in self.ledger} - {"out_of_scope", "not_applicable"}
        self.usages = [spending["usage"] for spending in self.metadata["spending"]]

    def _read(self, name):
        return orjson.loads((self.folder / name).read_bytes()) if (self.folder / name).exists() else []
