"""Every rule reports its own `unsafe` case, and not its `safe` look-alike."""

import pytest

from tests.support.analysed import analysed
from vulnhunt.analyst import rulebook
from vulnhunt.method.target import classes, weaknesses

pytestmark = pytest.mark.anyio

FLASK = "from flask import Flask, request\napp = Flask(__name__)\n"
LIBRARIES = "import ast, flask, hashlib, html, ldap, logging, lxml, os, re, requests, subprocess, yaml\n"
EXPRESS = "const app = require('express')()\n"
RULES = [(name, rule) for name in rulebook.FAMILIES for rule in rulebook.family(name).rules]


def files_for(family, rule, case):
    is_flow = isinstance(rule, rulebook.FlowRule)
    if family == "templates":
        view = "@app.get('/')\ndef view():\n    return flask.render_template('page.html', html=request.args['a'])"
        return {"templates/page.html": case, "app.py": LIBRARIES + FLASK + view}
    if family == "python":
        return {"app.py": LIBRARIES + FLASK + f"@app.post('/')\ndef view():\n    {case}" if is_flow else FLASK + case}
    return {"app.js": EXPRESS + (f"app.post('/', (req, res) => {{ {case} }})" if is_flow else case)}


@pytest.mark.parametrize("side", ["unsafe", "safe"])
async def test_each_rule_tells_its_two_cases_apart(tmp_path, side):
    files = {
        f"{rule.id}/{path}": text
        for family, rule in RULES
        for path, text in files_for(family, rule, getattr(rule, side)).items()
    }
    for _, rule in (each for each in RULES if each[1].published):
        files |= {f"{rule.id}/package.json": '{"version": "1"}', f"{rule.id}/pyproject.toml": "[project]"}
    analysis = await analysed(tmp_path, files)
    assert analysis.skipped == ()
    reported = {
        lead.rule for lead in (*analysis.leads, *analysis.notes) if lead.root_cause.file.startswith(f"{lead.rule}/")
    }
    assert reported == ({rule.id for _, rule in RULES} if side == "unsafe" else set())


def test_rules_have_distinct_names_and_every_weakness_is_used():
    assert len({rule.id for _, rule in RULES}) == len(RULES)
    assert {rule.weakness for _, rule in RULES} | {"secret"} == set(rulebook.weaknesses())


def test_every_weakness_has_a_family_and_a_class_that_gets_units():
    for name, weakness in rulebook.weaknesses().items():
        assert weaknesses.family_of(weakness.cwe) != weaknesses.OTHER or name == "permissive"
        assert weakness.class_id in classes.OF_ENTRY_POINTS + classes.OF_CODE
    for rule in rulebook.family("templates").rules:
        assert rulebook.weaknesses()[rule.weakness].class_id in classes.OF_TEMPLATES


def test_what_cannot_be_run_names_its_blocker():
    for _, rule in RULES:
        if isinstance(rule, rulebook.CheckRule | rulebook.RouteRule):
            assert rulebook.weaknesses()[rule.weakness].blocker, rule.id
