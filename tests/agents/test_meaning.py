"""What is planned for a surveyed target, and what its hunters are shown."""

import anyio
import orjson
import pytest

from bench.scripted_model import Auditor, View
from tests.agents.single_agent import Recorder, run_agent, source_of, unit
from vulnhunt.agents import digest, listings
from vulnhunt.agents.interface import ToolError
from vulnhunt.agents.library import load_library
from vulnhunt.agents.reader import Reader
from vulnhunt.method.contract.assignments import HuntUnits
from vulnhunt.method.contract.submissions import Surface
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state.rows import Spec
from vulnhunt.method.target import classes
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.lookup import Target, Unresolved
from vulnhunt.method.target.survey import Range

pytestmark = pytest.mark.anyio

VIEWS = '''\
"""The pages."""
from django.shortcuts import render

from shop.files import fetch
from shop.limits import PAGE_SIZE


def home(request):
    return render(request, "shop/home.html", {"size": PAGE_SIZE})


# Who we are.
def about(request):
    return render(request, "shop/about.html")


def manual(request):
    return fetch(request.GET["name"])
'''
URLS = """\
from django.urls import path

from shop import views

urlpatterns = [
    path("", views.home),
    path("about", views.about),
    path("manual", views.manual),
]
"""
PADDING = "var pad=1;" * 100
# Columns 0 and 1,000 come from line 1 of a package and line 2 of src/panel.js.
MAP = {
    "version": 3,
    "sources": ["webpack://shop/./node_modules/pad/index.js", "webpack://shop/./src/panel.js"],
    "sourcesContent": ["var pad = 1;\n", "// The panel.\npanel.innerHTML = location.hash;\n"],
    "mappings": "AAAA,w+BCCA",
}
FILES = {
    "shop/views.py": VIEWS,
    "shop/urls.py": URLS,
    "shop/files.py": "def fetch(name):\n    return open(name).read()\n",
    "shop/limits.py": "PAGE_SIZE = 20\nUNUSED = 3\n",
    "shop/small/deep/one.py": "ONE = 1\n",
    "shop/templates/shop/home.html": '{% extends "base.html" %}\n',
    "shop/templates/shop/about.html": "<p>Us</p>\n",
    "shop/templates/base.html": "{{ size|safe }}\n",
    "site/settings.py": 'LANGUAGE_CODE = "en"\nMIDDLEWARE = [\n    "shop.Check",\n]\n',
    "shop/demo/demo/settings.py": 'MIDDLEWARE = ["demo.Other"]\n',
    "tls/server.pem": f"-----BEGIN {'PRIVATE'} KEY-----\n{'MIIEvQIBADANBgkqhkiG9w0BAQEFAASC' * 2}\n-----END\n",
    "notes.txt": 'password = "w7Kq2xLp9v"\n',
    "blank/__init__.py": "\n  \n",
    "names/__init__.py": '"""Names."""\n# A comment.\nfrom shop import views\n',
    "sly/__init__.py": "import os; os.system(input())\n",
    "formatted/__init__.py": 'f"""{eval(input())}"""\n',
    "static/app.min.js": f"{PADDING}p.innerHTML=location.hash;{PADDING}q.innerHTML=1;\n",
    "static/app.min.js.map": orjson.dumps(MAP),
    "static/broken.min.js": f"{PADDING}r.outerHTML=1;\n",
    "static/broken.min.js.map": '{"sources": ["a.js"], "mappings": "é,,;"}',
    "static/vendor/lib.js": "var needle;\n" * 200,
    "zone.txt": "A needle.\n",
}


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    return anyio.run(source_of, tmp_path_factory.mktemp("shop"), FILES)


def planned(source, changed=None):
    spec = Spec(target="t", repo="r", model="a:b", diff=changed and "main")
    works = Planner(spec, Target(source.manifest, source.survey), load_library(), changed).first_ledger()
    return [work for work in works if work.unit.status == "planned"]


def classes_of(works, path, line):
    holders = (work for work in works if Lines(work.ranges).has(path, line))
    return {work.unit.canonical_refs.attack_class for work in holders}


def test_every_statement_is_examined_for_every_class_and_idle_lines_only_for_what_they_can_hold(shop):
    works, every = planned(shop), {each.id for each in load_library().domains[0].classes}
    for place in [("shop/views.py", line) for line in (9, 14, 18)] + [
        ("sly/__init__.py", 1),
        ("formatted/__init__.py", 1),
    ]:
        assert classes_of(works, *place) == every
    assert classes_of(works, "shop/views.py", 12) == set(classes.OF_CODE)
    assert classes_of(works, "names/__init__.py", 2) == {classes.CRYPTOGRAPHY, classes.OBVIOUS}
    assert classes_of(works, "blank/__init__.py", 1) == set()


def test_a_key_in_a_file_that_is_no_source_has_a_unit_where_it_is_in_scope(shop):
    assert classes_of(planned(shop), "tls/server.pem", 2) == {classes.CRYPTOGRAPHY}
    assert classes_of(planned(shop), "notes.txt", 1) == set()
    assert classes_of(planned(shop, [Range("shop/files.py", 2, 2)]), "tls/server.pem", 2) == set()


def test_a_changed_import_is_examined_for_every_class(shop):
    assert len(classes_of(planned(shop, [Range("names/__init__.py", 3, 3)]), "names/__init__.py", 3)) == 9


def test_an_entry_point_has_its_own_unit_where_it_or_what_it_calls_shows_a_sign(shop):
    works = planned(shop)

    def own(name):
        return {work.unit.attack_class for work in works if work.unit.surface.endswith(f"views.py: {name})")}

    assert own("about") == {"Access control"}
    assert own("manual") == {"Access control", "Injection", "Resource and file handling"}


def test_a_small_folder_joins_its_parent_but_no_other_subsystem(shop):
    folders = {work.unit.surface for work in planned(shop) if work.unit.attack_class == "Wildcard"}
    assert folders == {f"folder {name}/ (python)" for name in ("shop", "site", "sly", "formatted")}


async def test_a_hunter_is_shown_the_route_settings_and_templates_of_its_source(shop):
    hunt = HuntUnits(units=(unit("u1", ("shop/views.py", 8, 9)),))
    requests = await run_agent(tools := Recorder(shop, hunt), Auditor())
    shown = View(requests[0]).shown
    assert 6 in shown["shop/urls.py"] and tools.served.has("shop/urls.py", 6)
    assert (list(shown["shop/limits.py"]), list(shown["site/settings.py"])) == ([1], [2, 3, 4])
    assert "shop/demo/demo/settings.py" not in shown
    assert {path for path in shown if path.endswith(".html")} == {
        "shop/templates/shop/home.html",
        "shop/templates/base.html",
    }


def test_vendored_files_are_one_line_until_their_folder_is_listed(shop):
    listed = listings.list_files(shop, "", 10_000)
    assert "3 vendored or generated files, in static/" in listed and "lib.js" not in listed
    assert "static/app.min.js#" in listed
    assert "static/vendor/lib.js" in listings.list_files(shop, "static", 10_000)
    left = [
        unit(f"u{n}", (f"third_party/p{n}/a.js", 1, 9), status="not_applicable", notes=("Why.",)) for n in range(50)
    ]
    text, shortened = digest.ledger([unit("u99", ("a.py", 1, 2), status="covered"), *left], 10_000)
    assert (text.count("\n"), shortened) == (2, False) and "Not audited: 50 files" in text


async def test_a_bundle_is_searched_by_excerpts_which_its_map_traces_back(shop):
    reader = Reader(tools := Recorder(shop))
    found = await reader.search(r"\.(inner|outer)HTML=", "static", 10_000)
    assert "p.innerHTML=location.hash" in found and "q.innerHTML=1" in found and "r.outerHTML=1" in found
    assert "[built from static/app.min.js#src/panel.js:2] panel.innerHTML = location.hash;" in found
    assert "broken.min.js#" not in found
    assert len(tools.pieces.of("static/app.min.js", 1)) == 2 and not tools.served.ranges()


async def test_vendored_files_cannot_take_all_the_hits_of_a_search(shop):
    assert (await Reader(Recorder(shop)).search("needle", "", 10_000)).startswith("== zone.txt\n1| A needle.")


def test_a_domain_given_for_a_class_is_answered_with_its_classes(shop):
    planner = Planner(Spec(target="t", repo="r"), Target(shop.manifest, shop.survey), load_library())
    with pytest.raises(Unresolved, match="DOM clobbering"):
        list(planner.proposed([Surface(file="shop/views.py", attack_class="CLIENT-SIDE", reason="It renders.")]))


async def test_an_excerpt_that_finds_no_room_is_not_served(shop):
    reader = Reader(tools := Recorder(shop))
    assert "More matches in this line" in await reader.search("innerHTML=", "static/app.min.js", 600)
    assert len(tools.pieces.of("static/app.min.js", 1)) == 1


async def test_the_first_party_files_in_a_map_can_be_read_but_are_not_served(shop):
    reader = Reader(tools := Recorder(shop))
    listed = await reader.read_file("static/app.min.js#", 1, None, 1, 1000)
    assert "app.min.js#src/panel.js (2 lines)" in listed and "node_modules" not in listed
    assert "2: panel.innerHTML" in await reader.read_file("static/app.min.js#src/panel.js", 2, None, 1, 1000)
    assert not tools.served.ranges() and not tools.pieces.paths
    with pytest.raises(ToolError, match="no source map"):
        await reader.read_file("static/broken.min.js#", 1, None, 1, 1000)
