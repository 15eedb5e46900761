"""A team's repository over time, and the real commands run on it. Every run that is made must pass `validate`."""

import contextlib
import io
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import orjson

from bench.model_server import ModelServer
from bench.scripted_model import Auditor, Defect, View
from tests.source.targets import commit, git
from vulnhunt.cli.app import main
from vulnhunt.reports.checking import check
from vulnhunt.reports.reading import read_run
from vulnhunt.service import places

SERVER = """\
import json
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import store


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        if url.path == "/search":
            rows = store.search(query.get("q", ""))
        else:
            rows = store.recent()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(rows).encode())


if __name__ == "__main__":
    HTTPServer(("127.0.0.1", 8000), Handler).serve_forever()
"""
STORE = """\
import sqlite3

db = sqlite3.connect(":memory:", check_same_thread=False)
db.executescript("CREATE TABLE notes (text, public); INSERT INTO notes VALUES ('lunch', 1), ('salaries', 0);")


def search(words):
    return db.execute(f"SELECT text FROM notes WHERE public AND text = '{words}'").fetchall()


def recent():
    return db.execute("SELECT text FROM notes WHERE public LIMIT 10").fetchall()
"""
FIXED = STORE.replace('(f"SELECT', '("SELECT').replace("'{words}'\"", '?", (words,)')
GUARDED = STORE.replace(
    "def search(words):\n", "def search(words):\n    if not words.isalnum():\n        raise ValueError(words)\n"
)
APP = {"server.py": SERVER, "store.py": STORE, "tools/clock.py": "def later(hours):\n    return hours + 1\n"}

SINK = "text = '{words}'"
PROOF = {
    "files": [{"path": "try.py", "content": "import sys\nimport store\nprint(store.search(sys.stdin.read()))\n"}],
    "command": "python3 /scratch/try.py",
    "benign_input": "lunch",
    "hostile_input": "' OR 1=1 --",
    "ran_text": "lunch",
    "failure_text": "salaries",
}
FINDS = Auditor(defects=[Defect(SINK, verdict="confirmed", reproduction=PROOF)])
SUSPECTS = Auditor(defects=[Defect(SINK)])
REJECTS = Auditor(defects=[Defect(SINK, verdict="rejected")])


class Done(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        assert self.out, self.err
        return orjson.loads(self.out)


def vulnhunt(*arguments):
    """In this process, since starting an interpreter would take most of a test's time."""
    streams = [io.TextIOWrapper(io.BytesIO(), write_through=True) for _ in range(2)]
    code = 0
    with (
        mock.patch.object(sys, "argv", ["vulnhunt", *map(str, arguments)]),
        contextlib.redirect_stdout(streams[0]),
        contextlib.redirect_stderr(streams[1]),
    ):
        try:
            main()
        except SystemExit as stop:
            code = stop.code
    return Done(code, *(each.buffer.getvalue().decode() for each in streams))


class Audited:
    def __init__(self, done, requests):
        self.code, self.said = done.code, " ".join(done.err.split())
        self.folder = Path(done.json[0]["output_dir"])
        assert check(self.folder, places.snapshots()).errors == ()
        self.run = read_run(self.folder)
        self.metadata, self.id = self.run.metadata, self.run.metadata.run_id
        self.report = (self.folder / "REPORT.md").read_text()
        self.views = [View(request) for request in requests]
        self.verdicts = [record.verdict for record in self.run.findings]
        self.fates = [each.fate for each in self.metadata.earlier]

    @property
    def detail(self):
        (only,) = self.run.details
        return only

    def unit(self, path, attack_class="Injection"):
        """The planned unit of that class whose source starts with this file or holds it."""
        units = [
            each
            for each in self.run.ledger
            if path in each.starting_paths and each.attack_class == attack_class and "earlier" not in each.surface
        ]
        return min(units, key=lambda each: each.status == "out_of_scope")

    def told(self, role, section):
        return "\n".join(line for view in self.views if view.role == role for line in view.section(section))


class Repository:
    def __init__(self, folder, files=APP):
        self.root = folder / "app"
        self.first = commit(self.root, files)

    def commit(self, files=(), *, remove=()):
        for path in remove:
            git(self.root, "rm", "--quiet", path)
        return commit(self.root, dict(files))

    def audit(self, *flags, model=None, sandbox=False):
        flags = (*flags, "--json", "--local", *(() if sandbox else ("--no-sandbox",)))
        if model is None:
            return Audited(vulnhunt("audit", self.root, *flags), ())
        with ModelServer(model) as server:
            done = vulnhunt("audit", self.root, *flags, "--model", "compatible:scripted", "--model-url", server.url)
        return Audited(done, server.requests)


def compared(before, after):
    """The states that `compare` gives, one for each result."""
    groups = vulnhunt("compare", getattr(before, "folder", before), getattr(after, "folder", after), "--json").json
    states = ("new", "still_present", "fixed", "disproved", "not_looked_at_again")
    return [state for state in states for _ in groups[state]]


def replayed(run, *flags):
    done = vulnhunt("replay", run, *flags, "--json")
    return done.code, [each["result"] for each in done.json["results"]]
