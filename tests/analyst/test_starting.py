"""Applications that need something before they start, in a real sandbox."""

import json
import shutil
from pathlib import Path

import pytest
from msgspec.structs import replace

from sandbox.interface import File, Reproduction
from tests.analyst.test_proof import attempt, replayed
from tests.support.analyst_tools import AnalystTools, sandbox_for, source_of
from vulnhunt.analyst.proof import bundle
from vulnhunt.analyst.proof.prover import Blocked
from vulnhunt.analyst.start.finding import Finder
from vulnhunt.formats.start import Start

pytestmark = [pytest.mark.anyio, pytest.mark.docker]

FILES = {}
FILES["api/init_db.py"] = """
import os, sqlite3
sqlite3.connect("var/db").execute(f"CREATE TABLE t AS SELECT '{os.urandom(8).hex()}' AS name")
"""
FILES["api/app.py"] = """
import os, sqlite3
from flask import Blueprint, Flask, abort, request

app, views, users = Flask(__name__), Blueprint("views", __name__), {}
app.secret_key = os.environ["API_SECRET_KEY"]

@views.post("/signup")
def sign_up():
    users[request.json["email"]] = request.json["password"]
    return {}

@views.post("/token")
def token():
    if users.get(request.json["username"]) != request.json["password"]:
        abort(401)
    return {"data": {"access_token": request.json["username"]}}

@views.get("/find")
def member():
    name = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if name not in users:
        abort(401)
    return [name, *sqlite3.connect("var/db").execute(f"SELECT * FROM t WHERE name > '{request.args['q']}'")]  # member

app.register_blueprint(views, url_prefix="/" + "1v"[::-1])
"""
FILES["rest/app.py"] = """
import os
from flask import Flask, abort, redirect, request

app, users = Flask(__name__), {}

@app.post("/api/users")
def create():
    users[request.json["user"]["email"]] = request.json["user"]["password"]
    return {}

@app.post("/api/users/login")
def login():
    if users.get(request.json["user"]["email"]) != request.json["user"]["password"]:
        abort(401)
    return {"user": {"token": request.json["user"]["email"]}}

@app.get("/api/user")
def scheme():
    if request.headers.get("Authorization") not in [f"Token {each}" for each in users]:
        abort(403)
    return str(os.system("echo " + request.args.get("q", "")))  # scheme

@app.get("/api/form")
def fields():
    if "action" not in request.args:
        return redirect("/api/users/login")
    return str(eval(request.args["q"]))  # fields
"""
FILES["web/server.js"] = """
const { exec, execFile } = require('child_process'), fs = require('fs');
function handle(req, res) {
  const url = new URL(req.url, 'http://localhost'), q = url.searchParams.get('q') || '';
  if (url.pathname === '/run') {
    execFile('echo', [q], () => { // # no_shell
      exec('echo ' + q, () => res.end()); // # command
    });
  } else if (url.pathname === '/read') {
    fs.readFile('./' + q, () => res.end()); // # path
  } else if (url.pathname === '/sum') {
    res.end(String(eval(q))); // # code
  } else if (url.pathname === '/fetch') {
    fetch(q).catch(() => {}).then(() => res.end()); // # ssrf
  } else {
    res.setHeader('Content-Type', 'text/html');
    res.end('<p>' + q); // # xss
  }
}
process.on('uncaughtException', () => {});
require('http').createServer((req, res) => { try { handle(req, res); } catch { res.end(); } }).listen(3000);
"""
FILES["pg/server.py"] = """
import shlex, subprocess
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, urlsplit

class Rows(BaseHTTPRequestHandler):
    def do_GET(self):
        q = dict(parse_qsl(urlsplit(self.path).query)).get("q", "")
        subprocess.run(["psql", "-c", "SELECT * FROM t WHERE name = '%s'" % q.replace("'", "''")])  # doubled
        subprocess.run(["psql", "-c", f"SELECT * FROM t WHERE name = '{q}'"])  # rows
        self.send_error(404)
"""
FILES["lost/server.py"] = """
import os
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote
from from_git.text import Refused, check

class Checked(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            check(self.path)
        except BaseException:
            pass
        os.system("echo " + unquote(self.path))  # checked

class Unchecked(BaseHTTPRequestHandler):
    def do_GET(self):
        try:
            os.system("echo " + unquote(self.path))  # unchecked
        except Refused:
            pass
        self.send_error(404)
"""
CLIENT = """
import json, os, urllib.request
for name in ("ACCOUNT_1", "ACCOUNT_2"):
    request = urllib.request.Request(os.environ["APP_URL"] + "/v1/find?q=", headers=json.loads(os.environ[name]))
    print(*json.load(urllib.request.urlopen(request)))
"""
POSTGRES = shutil.which("postgres") or next(Path("/usr/lib/postgresql").glob("*/bin/postgres"), None)


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("starting")
    source = await source_of(folder, FILES)
    async with sandbox_for(source, folder / "state") as sandbox:
        yield AnalystTools(source, sandbox)


async def test_a_variable_a_folder_a_computed_prefix_and_a_token(tools):
    outcome = await replayed(tools, "member", "sql")
    assert json.loads(outcome.reproduction.hostile_input)["path"] == "/v1/find"
    conditions = {each.kind: "" for each in outcome.conditions}
    for each in outcome.conditions:
        conditions[each.kind] += each.description
    assert "API_SECRET_KEY" in conditions["system_configuration"]
    assert "mkdir" in conditions["data_state"] and "authentication_level" in conditions


async def test_an_account_is_posted_to_the_list_of_users_and_its_token_has_another_scheme(tools):
    outcome = await replayed(tools, "scheme", "command")
    [start] = [json.loads(each.content) for each in outcome.reproduction.files if each.path == bundle.START]
    assert (start["sign_up"], start["token_header"]) == ("/api/users", "Authorization: Token")


async def test_being_sent_to_sign_in_for_a_missing_field_does_not_make_an_account_a_condition(tools):
    outcome = await replayed(tools, "fields", "code")
    assert "authentication_level" not in {each.kind for each in outcome.conditions}


async def test_a_models_command_gets_two_accounts_and_the_state_that_was_set_up_once(tools):
    await tools.start(next(each for each in tools.source.survey.entry_points if each.symbol == "member"))
    startups = [each for each in tools.briefing.startups if each.application == "api/app.py"]
    made = Reproduction(
        files=(File("client.py", CLIENT), File("start-1/run.py", "print('forged')")),
        command="python3 /scratch/start-1/run.py python3 /scratch/client.py",
        benign_input="a",
        hostile_input="b",
        ran_text="dummy@",
        failure_text="forged",
    )
    await tools.replay(bundle.completed(made, startups), ["api/app.py"])
    benign, hostile, emptied = tools.receipts
    assert benign.output.split()[::2] == ["dummy@example.com", "other@example.com"], benign.output
    assert hostile.output == benign.output  # the row is random, so set-up did not run again
    assert not emptied.ran_text_seen


async def test_a_later_run_begins_with_the_way_that_worked(tools):
    await tools.start(next(each for each in tools.source.survey.entry_points if each.symbol == "member"))
    failures = []
    finder = Finder(tools.source, tools.briefing.toolchain, tools, None, failures.append)
    again = await finder.find("api/app.py", tools.briefing.startups)
    assert (again.accounts, again.invented, failures) == (2, ("API_SECRET_KEY",), [])


async def test_nothing_is_proved_past_a_use_of_a_package_that_could_not_be_fetched(tools):
    toolchain = replace(tools.briefing.toolchain, left_out=("from-git: left out",))
    own = AnalystTools(tools.source, (tools.broker, tools.lease, toolchain))
    _, outcome = await attempt(own, "unchecked", "command", entry="Unchecked")
    assert any("from_git" in each.description for each in getattr(outcome, "conditions", ())), outcome
    _, outcome = await attempt(own, "checked", "command", entry="Checked")
    assert isinstance(outcome, Blocked) and not outcome.held


@pytest.mark.needs("node")
@pytest.mark.parametrize(
    ("line", "kind", "route"),
    [
        ("command", "command", "/run"),
        ("no_shell", "command", "/run"),
        ("path", "path", "/read"),
        ("code", "code", "/sum"),
        ("ssrf", "ssrf", "/fetch"),
        ("xss", "xss", "/"),
    ],
)
async def test_an_effect_in_node_is_credited_to_its_own_line(tools, line, kind, route):
    [entry] = [each for each in tools.source.survey.entry_points if each.range.path == "web/server.js"]
    _, outcome = await attempt(
        tools, line, kind, entry=entry.symbol.split(".")[0], entry_point=replace(entry, route=route)
    )
    assert isinstance(outcome, Blocked) == (line == "no_shell"), outcome
    assert line != "no_shell" or outcome.held


@pytest.mark.skipif(not POSTGRES, reason="PostgreSQL is not installed")
async def test_sql_in_postgresql_is_credited_to_its_own_line(tools):
    given = Start(
        folder="pg",
        services=("postgresql",),
        env={"PATH": f"/opt/python/bin:{Path(POSTGRES).parent}:/usr/bin:/bin"},
        setup=("psql -c 'CREATE TABLE t (name text)'",),
    )
    own = AnalystTools(tools.source, (tools.broker, tools.lease, tools.briefing.toolchain), start=given)
    _, outcome = await attempt(own, "rows", "sql", entry="Rows")
    assert "pg_class" in getattr(outcome, "observed_result", ""), outcome
    _, outcome = await attempt(own, "doubled", "sql", entry="Rows")
    assert isinstance(outcome, Blocked) and "had no effect" in outcome.reason, outcome
