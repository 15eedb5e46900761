"""Each application here has real defects and safe look-alikes. The prover is told that all are real."""

import json

import pytest
from msgspec.structs import replace

from sandbox.interface import Line, Watch
from tests.support.analyst_tools import AnalystTools, lead_at, sandbox_for, source_of
from vulnhunt.analyst.proof.prover import Blocked, is_own, prove
from vulnhunt.method.contract.submissions import Checked, Confirm

pytestmark = [pytest.mark.anyio, pytest.mark.docker]

FILES = {}
FILES["plain/server.py"] = r"""
import base64, heapq, html, io, os, pickle, shlex, sqlite3, subprocess, urllib.request, xml.sax
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

db = sqlite3.connect(":memory:")
db.set_trace_callback(print)
db.execute("CREATE TABLE t (name TEXT)")

def page(handler, text, kind="text/html", **headers):
    handler.send_response(302 if "Location" in headers else 200)
    for name, value in {"Content-Type": kind, **headers}.items():
        handler.send_header(name.replace("_", "-"), value)  # redirect
    handler.end_headers()
    handler.wfile.write(text.encode())  # xss

class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        q = dict(parse_qsl(url.query)).get("q", "")
        if url.path == "/sql":
            db.execute("SELECT * FROM t WHERE name = ?", (q,))  # bound
            db.execute("SELECT * FROM t WHERE name = '%s'" % q.replace("'", "''"))  # doubled
            db.execute(f"SELECT * FROM t WHERE name = '{q}'")  # sql
        elif url.path == "/command":
            subprocess.run("echo " + shlex.quote(q), shell=True)  # quoted
            subprocess.run(["echo", *q.split()])  # no_shell
            subprocess.run(f"echo '{q}'", shell=True)  # command
        elif url.path == "/code":
            eval(q)  # code
        elif url.path == "/later":
            unsafe = heapq.merge([q], ["1"], key=eval)  # generator
            safe = heapq.merge([q], ["1"], key=len)  # next_generator
            list(safe), list(unsafe)
        elif url.path == "/pickle":
            pickle.loads(base64.b64decode(q))  # pickle
        elif url.path == "/path":
            open(os.path.join(".", os.path.basename(q)), "w")  # basename
            if os.path.isfile(f"./{q}.html"):
                open(f"./{q}.html")  # path
        elif url.path == "/xml":
            parser = xml.sax.make_parser()
            parser.parse(io.StringIO(q))  # default_parser
            parser.setFeature(xml.sax.handler.feature_external_ges, True)
            parser.parse(io.StringIO(q))  # xml
        elif url.path == "/fetch":
            urllib.request.urlopen(q)  # ssrf
        page(self, "")
"""
_PAGES = {
    "Markup": 'f"<textarea>{q}</textarea>"',
    "Escaped": "html.escape(q)",
    "Text": 'q, "text/plain"',
    "Policy": "q, Content_Security_Policy=\"default-src 'self'\"",
    "Away": '"", Location=q',
    "Home": '"", Location="/home?from=" + q',
}
FILES["plain/pages.py"] = "import html\nfrom server import *\n" + "".join(
    f"class {name}(BaseHTTPRequestHandler):\n    def do_GET(self):\n"
    f"        q = dict(parse_qsl(urlsplit(self.path).query))['q']\n        page(self, {arguments})\n"
    for name, arguments in _PAGES.items()
)
FILES["flask_site/shop/__init__.py"] = """
from flask import Flask

def create_app():
    from .views import views
    app = Flask(__name__)
    app.secret_key = "dummy"
    app.register_blueprint(views, url_prefix="/shop")
    return app
"""
FILES["flask_site/init_db.py"] = "import sqlite3\nsqlite3.connect('db').execute('CREATE TABLE t (name)')\n"
FILES["flask_site/shop/templates/two.html"] = (
    "<h1>{{ q }}</h1> {# escaped_slot #}\n<p class=raw>{{ q|safe }}</p> {# raw_slot #}\n"
)
FILES["flask_site/shop/views.py"] = """
import os, sqlite3
from flask import Blueprint, abort, render_template, request, session
from jinja2 import Template

views = Blueprint("views", __name__)
users = {}
FORM = "<input name=login><input type=password name=word><input type=hidden name=token value=%s>"

@views.route("/register", methods=["GET", "POST"])
def register():
    if request.method == "POST" and request.form["token"] == session["token"]:
        users[request.form["login"]] = request.form["word"]
    return FORM % session.setdefault("token", os.urandom(4).hex())

@views.route("/login", methods=["GET", "POST"])
def login():
    if request.method == "POST" and users[request.form["login"]] == request.form["word"]:
        session["user"] = request.form["login"]
        return "Welcome"
    return FORM % session["token"]

@views.post("/items/<int:shelf>/<name>")
def member(shelf, name):
    if "user" not in session or request.form["action"] != "find":
        abort(403)
    return sqlite3.connect("db").execute(f'SELECT * FROM t WHERE name = "{name}"').fetchall()  # member

@views.get("/admin")
def admin():
    if session.get("user") != "root":
        abort(403)
    return str(eval(request.args["q"]))  # admin

@views.post("/preview")
def preview():
    template = Template(request.files["upload"].read().decode())  # preview
    return template.render()

@views.get("/two")
def two():
    return render_template("two.html", q=request.args["q"])
"""
FILES["django_site/manage.py"] = """
import os, sys
if __name__ == "__main__":
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "settings")
    from django.core.management import execute_from_command_line
    execute_from_command_line(sys.argv)
"""
FILES["django_site/settings.py"] = """
SECRET_KEY, ROOT_URLCONF, ALLOWED_HOSTS = "dummy", "urls", [".example.com"]
INSTALLED_APPS = ["django.contrib.auth", "django.contrib.contenttypes", "django.contrib.sessions"]
DATABASES = {"default": {"ENGINE": "django.db.backends.sqlite3", "NAME": "db"}}
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
MIDDLEWARE = [
    "django.contrib.sessions.middleware.SessionMiddleware",
    "django.middleware.csrf.CsrfViewMiddleware",
    "django.contrib.auth.middleware.AuthenticationMiddleware",
]
"""
FILES["django_site/urls.py"] = """
from django.contrib.auth.decorators import login_required
from django.contrib.auth.models import User
from django.http import HttpResponse
from django.urls import re_path

@login_required
def people(request, team):
    rows = User.objects.raw("SELECT * FROM auth_user WHERE username = '" + request.POST["q"] + "'")  # people
    return HttpResponse(len(rows))

urlpatterns = [re_path(r"^teams/(?P<team>[0-9]+)/$", people)]
"""
FILES["fastapi_site/main.py"] = """
import asyncio, os, uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

app = FastAPI()

class Job(BaseModel):
    title: str
    host: str

@app.put("/jobs")
async def jobs(job: Job):
    await asyncio.to_thread(os.system, f"echo {job.host}")  # jobs

if __name__ == "__main__":
    uvicorn.run("main:app", port=8000, reload=True)
"""
FILES["aiohttp_site/app.py"] = """
from aiohttp import web

async def greet(request):
    return web.Response(text="Hello " + request.query["q"], content_type="text/html")  # greet

app = web.Application()
greet.__name__ = "/" + "olleh"[::-1]
app.router.add_get(greet.__name__, greet)
"""
FILES["tornado_site/app.py"] = """
import tornado.web

class Sum(tornado.web.RequestHandler):
    def post(self):
        self.write(str(eval(self.get_argument("q"))))  # sum

def make_app():
    return tornado.web.Application([(r"/sum", Sum)])
"""
FILES["lacking/app.py"] = """
import flask, an_absent_package
app = flask.Flask(__name__)

@app.get("/")
def lacking():
    return eval(flask.request.args["q"])  # lacking
"""
LINGERS = ", threading; threading.Timer(600, print).start(); 1 / 0"  # the thread must not be waited for
FILES["broken/app.py"] = FILES["lacking/app.py"].replace("lacking", "broken").replace(", an_absent_package", LINGERS)
LIBRARY = {"pyproject.toml": "[project]\nname = 'people'\n"}
LIBRARY["people/__init__.py"] = """
import os, sqlite3

class Directory:
    def __init__(self, title):
        self.db = sqlite3.connect(":memory:")

    def find(self, name, limit):
        return self.db.execute(f"SELECT '{name}' LIMIT ?", (limit,))  # find

def shell(command):
    return os.system(command)  # shell
"""
FILES["tool/greet.py"] = """
import argparse, os

def command_line():
    parser = argparse.ArgumentParser()
    parser.add_argument("--full-name")
    os.system("echo " + parser.parse_args().full_name)  # command_line

if __name__ == "__main__":
    command_line()
"""


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def tools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proof")
    source = await source_of(folder, FILES)
    async with sandbox_for(source, folder / "state") as sandbox:
        yield AnalystTools(source, sandbox)


@pytest.fixture(scope="module")
async def library(tools, tmp_path_factory):
    source = await source_of(tmp_path_factory.mktemp("library"), LIBRARY)
    lease = replace(tools.lease, id="library", target=str(source.root))
    return AnalystTools(source, (tools.broker, lease, tools.briefing.toolchain))


async def attempt(tools, *arguments, **options):
    lead = await lead_at(tools.source, *arguments, **options)
    await tools.start(lead.entry_point)
    return lead, await prove(lead, tools, Checked(paths=("-",), invariant="-", result="-"))


async def replayed(tools, *arguments, **options):
    lead, outcome = await attempt(tools, *arguments, **options)
    assert isinstance(outcome, Confirm), outcome
    watch = Watch(
        Line(lead.root_cause.file, lead.root_cause.line), tuple(Line(each.file, each.line) for each in lead.trace)
    )
    assert await tools.replay(outcome.reproduction, {place.file for place in lead.trace}, watch) == (), tools.receipts
    assert is_own(outcome.reproduction, lead)
    return outcome


def kinds(outcome):
    return {each.kind for each in outcome.conditions}


@pytest.mark.parametrize(
    ("line", "kind", "entry", "effect", "severity"),
    [
        ("sql", "sql", "Handler", "the database ran", "high"),
        ("command", "command", "Handler", "a shell ran", "critical"),
        ("code", "code", "Handler", "call a Python function", "critical"),
        ("generator", "code", "Handler", "call a Python function", "critical"),
        ("pickle", "deserialisation", "Handler", "call a Python function", "critical"),
        ("path", "path", "Handler", "opened /tmp/outside/vulnhunt.html", "high"),
        ("xml", "xml", "Handler", "external entity", "medium"),
        ("ssrf", "ssrf", "Handler", "GET /vulnhunt", "medium"),
        ("redirect", "redirect", "Away", "another site", "low"),
        ("xss", "xss", "Markup", "as an element", "medium"),
    ],
)
async def test_each_kind_of_effect_is_seen(tools, line, kind, entry, effect, severity):
    _, outcome = await attempt(tools, line, kind, entry=entry)
    assert isinstance(outcome, Confirm), outcome
    assert effect in outcome.observed_result
    assert outcome.severity.overall_severity == severity


@pytest.mark.parametrize(
    ("line", "kind", "entry"),
    [
        ("bound", "sql", "Handler"),
        ("doubled", "sql", "Handler"),
        ("quoted", "command", "Handler"),
        ("no_shell", "command", "Handler"),
        ("next_generator", "code", "Handler"),
        ("basename", "path", "Handler"),
        ("default_parser", "xml", "Handler"),
        ("redirect", "redirect", "Home"),
        ("xss", "xss", "Escaped"),
        ("xss", "xss", "Text"),
        ("xss", "xss", "Policy"),
        ("escaped_slot", "xss", "two"),
    ],
)
async def test_a_safe_sink_is_not_confirmed_even_when_the_same_input_defeats_its_neighbour(tools, line, kind, entry):
    _, outcome = await attempt(tools, line, kind, entry=entry)
    assert isinstance(outcome, Blocked), outcome
    assert "had no effect" in outcome.reason
    assert outcome.held or kind not in ("sql", "command")


async def test_flask_is_entered_by_its_own_sign_up_and_database_script(tools):
    outcome = await replayed(tools, "member", "sql", ("path", "name"), [("form", "action")])
    assert {"authentication_level", "data_state"} <= kinds(outcome)
    assert json.loads(outcome.reproduction.benign_input) == {
        "method": "POST",
        "path": "/shop/items/1/vulnhunt",
        "form": {"action": "find"},
    }


async def test_a_guard_that_a_new_account_cannot_pass_is_not_bypassed(tools):
    _, outcome = await attempt(tools, "admin", "code")
    assert "as far as flask_site/shop/views.py" in outcome.reason
    assert "dummy account" in outcome.reason
    assert "answered 403" in outcome.reason


async def test_a_template_that_is_rendered_later_is_credited_to_the_line_that_made_it(tools):
    _, outcome = await attempt(tools, "preview", "template", ("file", "upload"))
    assert "authentication_level" not in kinds(outcome)


async def test_markup_is_credited_to_its_line_of_the_template(tools):
    _, outcome = await attempt(tools, "raw_slot", "xss", entry="two")
    assert "user_interaction" in kinds(outcome)


async def test_django_with_a_login_a_csrf_token_and_a_lazy_query(tools):
    outcome = await replayed(tools, "people", "sql", ("form", "q"))
    assert "authentication_level" in kinds(outcome)


async def test_fastapi_with_a_json_body_and_a_sink_in_another_thread(tools):
    await replayed(tools, "jobs", "command", ("json", "host"))


async def test_aiohttp_with_a_computed_route(tools):
    await replayed(tools, "greet", "xss")


async def test_tornado(tools):
    await replayed(tools, "sum", "code", entry="Sum")


async def test_a_public_method_is_confirmed_on_the_condition_that_its_caller_is_careless(library):
    lead = await lead_at(library.source, "find", entry="Directory")
    outcome = await replayed(library, "find", "sql", ("argument", "name"), entry="Directory", trace=lead.trace[1:])
    assert (kinds(outcome), outcome.severity.overall_severity) == ({"environmental_dependency"}, "medium")


async def test_a_function_that_exists_to_run_its_argument_is_not_confirmed(library):
    _, outcome = await attempt(library, "shell", "command", ("argument", "command"))
    assert "may be its purpose" in outcome.reason


async def test_a_command_line(tools):
    outcome = await replayed(tools, "command_line", "command", ("argument", "full_name"))
    assert json.loads(outcome.reproduction.benign_input) == {"argv": ["--full-name", "vulnhunt"]}
    assert outcome.severity.overall_severity == "low"


async def test_a_missing_package_is_named_with_the_command_that_supplies_it(tools):
    _, outcome = await attempt(tools, "lacking", "code")
    assert "an_absent_package" in outcome.reason
    assert "vulnhunt sandbox build TARGET" in outcome.reason


async def test_an_application_that_does_not_start_gives_its_error(tools):
    _, outcome = await attempt(tools, "broken", "code")
    assert outcome.reason == "broken/app.py did not start in the sandbox: ZeroDivisionError: division by zero"
