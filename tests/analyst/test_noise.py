"""What is one lead, what is only a note, and which guards count."""

import pytest

from bench import detection, noise
from tests.support.analysed import analysed, source_of

pytestmark = pytest.mark.anyio

FILTERS = """from flask import Flask, request
app = Flask(__name__)
def clause(kind, value):
    if kind:
        return f"name = '{value}'"
    return f"name like '{value}'"
@app.get("/a")
def find():
    db.execute("select a from t where " + clause(kind, request.args["a"]))
@app.get("/b")
def run():
    values = {"a": request.args["a"], "b": "1", "c": "2"}
    eval(values[chosen])
    eval(request.args["b"])
"""
UNROUTED = """from flask import request
def read(path):
    open(path)
def unpack():
    name = request.args["name"]
    read(name)
    open(name)
    open(name, "w")
"""
SETTINGS = """MIDDLEWARE = ["django.contrib.auth.middleware.AuthenticationMiddleware", {}]
LOGIN_EXEMPT_URLS = (r"^/api/.*",)
"""
URLS = """from django.urls import path
from django.views import View
from rest_framework.views import APIView
def plain(request): ...
@login_not_required
def marked(request): ...
def wrapped(request): ...
def listed(request): ...
class Page(View):
    def get(self, request): ...
@method_decorator(login_not_required, name="dispatch")
class Open(View):
    def get(self, request): ...
class Api(APIView):
    def get(self, request): ...
urlpatterns = [
    path("a/", plain), path("b/", marked), path("c/", login_not_required(wrapped)), path("api/d/", listed),
    path("e/", Page.as_view()), path("f/", Open.as_view()), path("g/", Api.as_view()),
]
"""


async def test_branches_that_build_one_statement_are_one_lead_and_a_computed_key_makes_one_unsure(tmp_path):
    leads = (await analysed(tmp_path, {"app.py": FILTERS})).leads
    found = [(lead.root_cause.line, [each.line for each in lead.places], lead.unsure) for lead in leads]
    assert found == [(5, [6], False), (13, [], True), (14, [], False)]


@pytest.mark.parametrize(
    ("middleware", "guarded"),
    [('"django.contrib.auth.middleware.LoginRequiredMiddleware"', {"/a/", "/e/"}), ("", set())],
)
async def test_middleware_guards_each_view_that_is_not_exempt(tmp_path, middleware, guarded):
    source = await source_of(tmp_path, {"settings.py": SETTINGS.format(middleware), "urls.py": URLS})
    assert len(source.survey.entry_points) == 7
    assert {each.route for each in source.survey.entry_points if each.guards} == guarded


def test_a_lead_with_no_label_counts_as_noise_and_a_true_label_with_no_lead_is_listed():
    labels = {"worth": {"a:2 CWE-89": "", "b:1 CWE-22": ""}, "noise": {"c:1 CWE-79": ""}}
    leads = [("P1", ["a:1 CWE-89", "a:2 CWE-89"]), ("P1", ["b:1 CWE-78"]), ("P3", ["c:1 CWE-79"])]
    counts = {"leads": 3, "worth": 1, "P1": 2, "P1 worth": 1}
    assert noise.score(leads, labels) == (counts, ["b:1 CWE-78"], ["b:1 CWE-22"])


@pytest.mark.slow
def test_an_audit_reports_places_and_notes(tmp_path):
    (tmp_path / "target").mkdir()
    (tmp_path / "target" / "unrouted.py").write_text(UNROUTED)
    (tmp_path / "target" / "app.py").write_text(FILTERS + 'app.run(debug=True, host="localhost")\n')
    *_, notes, _ = detection.audit(tmp_path / "target", tmp_path / "run", ["--no-sandbox", "--profile", "quick"])
    assert [(each.line, each.cwe) for each in notes] == [(15, 489)]
    assert sorted(noise.leads_in(tmp_path / "run")) == [
        ("P1", ["app.py:14 CWE-94"]),
        ("P1", ["app.py:5 CWE-89", "app.py:6 CWE-89"]),
        ("P2", ["app.py:13 CWE-94"]),
        ("P2", ["unrouted.py:7 CWE-22", "unrouted.py:3 CWE-22", "unrouted.py:8 CWE-22"]),
    ]
