"""What the analyst says of code in which it has no lead, and which it cannot call sound."""

import pytest
from msgspec.structs import replace

from tests.support.analysed import analysed, source_of
from tests.support.analyst_tools import AnalystTools
from vulnhunt.analyst.agent import Analyst
from vulnhunt.analyst.analysis import analyse
from vulnhunt.analyst.flow.calls import DEPTH_MAX
from vulnhunt.formats.doubts import INPUT_NOT_FOLLOWED, NO_INPUT_UNDERSTOOD
from vulnhunt.method.contract.assignments import HuntUnits, UnitBrief
from vulnhunt.method.target.classes import INJECTION, RESOURCES
from vulnhunt.method.target.survey import Diff, Range

pytestmark = pytest.mark.anyio

VIEW = """import flask, importlib, tools
from .gone import vanish
app = flask.Flask(__name__)
@app.get("/run")
def run(thing):
    text = flask.request.args["text"]
    CALL
@app.get("/about")
def about():
    return "About"
"""
TOOLS = """import os
TABLE = {}
def register(function):
    TABLE[function.__name__] = function
    return function
@register
def ping(host):
    BODY
class Job:
    def run(self, host):
        BODY
"""
UNSAFE, SAFE = 'os.system("ping " + host)', 'os.system("ping " + str(int(host)))'
CHOSEN = [
    'tools.TABLE[flask.request.args["name"]](text)',
    "tools.TABLE.get(thing.kind)(text)",
    "thing.run(text)",
    "getattr(thing, thing.kind)(text)",
    "getattr(importlib.import_module(thing.home), thing.kind)(text)",
]


def files(call, body=UNSAFE):
    return {"app.py": VIEW.replace("CALL", call), "tools.py": TOOLS.replace("BODY", body)}


def places(analysis, code):
    return {each.text.removeprefix(code).split()[0] for each in analysis.doubts if each.text.startswith(code)}


@pytest.mark.parametrize("call", CHOSEN)
async def test_a_call_that_is_chosen_at_run_time_is_doubted_only_if_it_may_reach_a_sink(tmp_path, call):
    unsafe, safe = await analysed(tmp_path / "a", files(call)), await analysed(tmp_path / "b", files(call, SAFE))
    assert (unsafe.leads, places(unsafe, INPUT_NOT_FOLLOWED)) == ((), {"app.py:7"})
    assert (safe.leads, places(safe, INPUT_NOT_FOLLOWED)) == ((), set())


@pytest.mark.parametrize("call", ['thing.run("fixed")', "thing.run(int(text))", "thing.callback(text)", "thing(text)"])
async def test_a_call_with_no_input_or_no_candidate_is_not_doubted(tmp_path, call):
    assert places(await analysed(tmp_path, files(call)), INPUT_NOT_FOLLOWED) == set()


async def test_input_that_goes_to_a_missing_module_or_too_deep_is_doubted(tmp_path):
    chain = "".join(f"def f{n}(x): f{n + 1}(x)\n" for n in range(DEPTH_MAX + 2))
    found = await analysed(tmp_path, files("vanish(text); tools.f0(text)") | {"tools.py": chain})
    assert places(found, INPUT_NOT_FOLLOWED) == {"app.py:7", f"tools.py:{DEPTH_MAX}"}


async def test_a_table_that_a_script_fills_is_doubted(tmp_path):
    server = """const app = require("express")(), table = new Map();
const register = (name, run) => table.set(name, run);
register("sum", text => eval(text));
app.get("/", (req, res) => table.get(req.query.name)(req.query.text));
"""
    assert places(await analysed(tmp_path, {"server.js": server}), INPUT_NOT_FOLLOWED) == {"server.js:4"}


async def test_a_dangerous_call_that_no_known_input_leads_to_is_doubted(tmp_path):
    worker = 'import os, queue\ndef work():\n    os.system("sync")\n    os.system(queue.take().body)\n'
    found = await analysed(tmp_path, files("tools.ping(int(text))") | {"worker.py": worker})
    assert places(found, NO_INPUT_UNDERSTOOD) == {"worker.py:4", "tools.py:11"}


class Changed:
    """A source, as if a diff had changed some of its lines."""

    def __init__(self, source, changed):
        self._source, self.manifest = (
            source,
            replace(source.manifest, diff=changed and Diff(base="x", changed=(changed,))),
        )

    def __getattr__(self, name):
        return getattr(self._source, name)


@pytest.mark.parametrize(
    ("changed", "status"),
    [
        (None, "blocked"),
        (Range("tools.py", 11, 11), "blocked"),
        (Range("app.py", 1, 1), "blocked"),
        (Range("app.py", 10, 10), "covered"),
    ],
)
async def test_a_doubt_keeps_its_unit_from_being_covered_if_the_change_touches_its_flow(tmp_path, changed, status):
    tools = AnalystTools(Changed(await source_of(tmp_path, files("thing.run(text)")), changed))
    run, about = Range("app.py", 4, 7), Range("app.py", 8, 10)
    units = tuple(
        UnitBrief(handle=f"u{n}", surface="-", boundary="-", attack_class=kind, ranges=(lines,))
        for n, (lines, kind) in enumerate([(run, INJECTION), (run, RESOURCES), (about, INJECTION)])
    )
    await Analyst().work(HuntUnits(units=units), tools)
    answers = tools.submitted[-1].answers
    assert [each.status for each in answers] == [status, "covered", "covered"]
    doubted = [text.startswith(f"{INPUT_NOT_FOLLOWED}app.py:7 ") for text in answers[0].unresolved]
    assert doubted == [True] * (status == "blocked")


@pytest.mark.parametrize(("changed", "route"), [(None, "/old"), (Range("app.py", 9, 9), "/new")])
async def test_a_new_way_to_an_old_defect_is_the_one_that_is_traced(tmp_path, changed, route):
    app = """import flask, tools
app = flask.Flask(__name__)
@app.get("/old")
def old():
    tools.ping(flask.request.args["host"])
@app.get("/new")
def new():
    given = flask.request.headers["Host"]
    host = given
    tools.ping(host)
"""
    [lead] = (await analyse(Changed(await source_of(tmp_path, files("") | {"app.py": app}), changed))).leads
    assert lead.entry_point.route == route
    assert any(place.line == 9 for place in lead.trace) == bool(changed)
