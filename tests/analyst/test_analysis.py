import anyio
import pytest
from msgspec.structs import replace

from tests.source import failing
from tests.source.targets import source_of as surveyed
from tests.support.analysed import analysed, source_of
from vulnhunt.analyst import analysis, rulebook
from vulnhunt.analyst.flow.following import follow
from vulnhunt.analyst.interface import Analysis, Input
from vulnhunt.analyst.roles.leads import Leads
from vulnhunt.method.target import classes
from vulnhunt.method.target.survey import Range
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.surveying import whole
from vulnhunt.source.worker import WorkerFailed, map_isolated

pytestmark = pytest.mark.anyio

HEAD = "import os, store\nfrom flask import Flask, request\napp = Flask(__name__)\n"
VIEW = "@app.post('/run')\ndef run():\n    os.system(request.form['command'])\n"


async def test_a_lead_tells_the_way_from_its_entry_point_to_its_sink(tmp_path):
    view = "@app.post('/find')\ndef find():\n    name = request.form['name']\n    store.find(name, request.args['n'])\n"
    store = "def find(name, n):\n    text = f'SELECT * FROM t WHERE a = {name}'\n    db.execute(\n        text)\n"
    [lead] = (await analysed(tmp_path, {"app.py": HEAD + view, "store.py": store})).leads
    assert (lead.rule, lead.cwe, lead.attack_class, lead.language) == ("python-sql", 89, classes.INJECTION, "python")
    assert [(each.file, each.line) for each in lead.trace] == [
        ("app.py", 6),
        ("app.py", 7),
        ("store.py", 2),
        ("store.py", 3),
    ]
    assert (lead.root_cause.file, lead.root_cause.line) == ("store.py", 2)
    assert (lead.sink.kind, lead.sink.call, lead.sink.line, lead.sink.last_line) == ("sql", "db.execute", 3, 4)
    assert (lead.entry_point.route, lead.input) == ("/find", Input("form", "name"))
    assert (lead.other_inputs, lead.blocker) == ((Input("query", "n"),), None)


async def test_of_two_ways_to_one_root_cause_the_unguarded_one_is_kept(tmp_path):
    views = "".join(
        f"@app.get('/{name}')\n{guard}def {name}():\n    store.run(request.args['{name}'])\n"
        for name, guard in (("a", "@login_required\n"), ("b", ""))
    )
    files = {"app.py": HEAD + views, "store.py": "import os\ndef run(line):\n    os.system(line)\n"}
    [lead] = (await analysed(tmp_path, files)).leads
    assert (lead.entry_point.route, lead.input.name) == ("/b", "b")
    guarded_route = Range("app.py", 4, 7)
    assert Leads(Analysis(leads=(lead,))).through([guarded_route]) == [lead]


async def test_rules_are_claimed_only_for_what_they_cover(tmp_path):
    found = await analysed(tmp_path, {"main.go": "package main\n"})
    assert "python-sql" in found.rules_for(classes.INJECTION, "python")
    assert "javascript-sql" in found.rules_for(classes.INJECTION, "typescript")
    assert found.rules_for(classes.CRYPTOGRAPHY, "go") == ("secret-in-source",)
    assert found.rules_for(classes.INJECTION, "go") == found.rules_for(classes.BUSINESS_LOGIC, "python") == ()


async def test_it_is_computed_once_and_its_cache_holds_no_secret(tmp_path, monkeypatch):
    source = await source_of(tmp_path, {"app.py": HEAD + VIEW + "app.secret_key = 'k7Qw93hfLx02Zp'\n"})
    compute, computed, answers = analysis._compute, [], []
    monkeypatch.setattr(analysis, "_compute", lambda source: computed.append(source) or compute(source))

    async def ask():
        answers.append(await analysis.analyse(source))

    async with anyio.create_task_group() as tasks:
        for _ in range(5):
            tasks.start_soon(ask)
    assert len(computed) == len(set(answers)) == 1
    assert [lead.cwe for lead in answers[0].leads] == [78, 798]
    assert not any(b"k7Qw93" in each.read_bytes() for each in source.root.parent.glob("*.cache"))
    [cache] = source.root.parent.glob("analysis-*")
    cache.write_text("{")
    assert await analysis.analyse(source) == answers[0]


@pytest.mark.slow
async def test_a_pathological_file_costs_only_itself_and_is_listed(tmp_path):
    steps = "".join(f"    def f{n}(): {f'f{n + 1}(); ' * 9}\n" for n in range(9)) + "    f0()\n"
    files = {
        "app.py": HEAD + VIEW,
        "deep.py": HEAD + VIEW + "x = " + "[" * 5000 + "]" * 5000,
        "broken.py": HEAD + VIEW + "x = 1 $ ? 2\n",
        "long.py": HEAD + VIEW + steps,
        "job.py": "import os\ndef tidy(name):\n    os.system(name)\n" + steps,
        "many.html": "<p>{{ note.text | safe }}</p>\n" * 300,
    }
    found = await analysed(tmp_path, files)
    assert dict(found.skipped) == {
        "broken.py": "line 7 does not parse, so code near it may be missed",
        "deep.py": "line 7 is nested too deeply, so code near it is missed",
        "long.py": "the flows from line 5 are too deep, or take over 100,000 steps to follow",
        "job.py": "the flows from line 2 are too deep, or take over 100,000 steps to follow",
        "many.html": "it has 300 leads, of which only 200 are kept",
    }
    assert {lead.root_cause.file for lead in found.leads} == set(files) - {"job.py"}


async def test_a_file_whose_flows_kill_the_worker_is_found_and_the_rest_go_on(tmp_path, monkeypatch):
    async def fatal(function, items, *rest, timeout_s):
        if function is follow and "b.py" in items[0]:
            return [WorkerFailed("ran out of memory")]
        return await map_isolated(function, items, *rest, timeout_s=timeout_s)

    monkeypatch.setattr(analysis, "map_isolated", fatal)
    found = await analysed(tmp_path, dict.fromkeys(["a.py", "b.py", "c.py"], HEAD + VIEW))
    assert found.skipped == (("b.py", "following its flows ran out of memory"),)
    assert [lead.root_cause.file for lead in found.leads] == ["a.py", "c.py"]


@pytest.mark.parametrize("reader", ["symbols_of", "bindings_of", "find_secrets"])
async def test_a_file_on_which_the_survey_failed_has_its_leads_but_does_not_count_as_analysed(
    tmp_path, monkeypatch, reader
):
    monkeypatch.setattr(whole, reader, failing.read)
    found = await analysed(tmp_path, dict.fromkeys(["crash.py", "fine.py", "raise.py"], HEAD + VIEW))
    assert [path for path, _ in found.skipped] == ["crash.py", "raise.py"]
    assert [lead.root_cause.file for lead in found.leads] == ["crash.py", "fine.py", "raise.py"]


async def test_a_file_on_which_the_analyst_failed_is_still_surveyed(tmp_path, monkeypatch):
    monkeypatch.setattr("tests.support.analysed.EXAMINING", replace(analysis.EXAMINING, reader=failing.read))
    source = await source_of(tmp_path, dict.fromkeys(["crash.py", "fine.py", "raise.py"], HEAD + VIEW))
    assert (source.survey.unparsed, len(source.survey.symbols), len(source.survey.entry_points)) == ((), 3, 3)
    assert [path for path, _ in (await analysis.analyse(source)).skipped] == ["crash.py", "raise.py"]


async def test_a_snapshot_that_was_surveyed_alone_gives_the_same_analysis(tmp_path):
    files = {"app.py": HEAD + VIEW, "page.html": "<p>{{ note.text | safe }}</p>"}
    alone = await analysis.analyse(await surveyed(tmp_path, files))
    assert len(alone.leads) == 2
    assert alone == await analysed(tmp_path, files)


def test_every_language_that_has_flow_rules_is_lowered_by_the_front_end_of_its_family():
    for name in set(rulebook.FAMILIES) - {"templates"}:
        assert {LANGUAGES[each].front_end for each in rulebook.family(name).languages} == {LANGUAGES[name].front_end}
