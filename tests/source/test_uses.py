"""What a change rebinds, and what a trace rests on."""

import pytest

from tests.source.targets import commit, source_of, write
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.lookup import Target
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

pytestmark = [pytest.mark.anyio, pytest.mark.slow]

FLASK = """\
from flask import Flask, request
{head}
app = Flask(__name__)

@app.get("/used")
def used():
    return {call}(request.args["a"])

@app.get("/other")
def other():
    return request.path
"""
EXPRESS = """\
const express = require("express");
{head}
const app = express();
app.get("/used", (req, res) => {{
  res.send({call}(req.query.a));
}});
app.get("/other", (req, res) => {{
  res.send(req.path);
}});
"""
TWO = "def strict(a):\n    return 1\n\ndef lax(a):\n    return a\n"
BOTH = "export function strict(a) { return 1; }\nexport function lax(a) { return a; }\n"
PLAIN = "function strict(a) { return 1; }\nfunction lax(a) { return a; }\n"


def python(head, call="clean", **more):
    return {"app.py": FLASK.format(head=head, call=call), "two.py": TWO} | {f"{k}.py": v for k, v in more.items()}


def script(head, call="clean", **more):
    return {"app.ts": EXPRESS.format(head=head, call=call), "two.ts": BOTH} | {f"{k}.ts": v for k, v in more.items()}


# The files, and an edit of them: (path, old text, new text), with None to delete a file.
REBINDING = {
    "import": (python("from shlex import quote as clean"), "app.py", "shlex", "urllib.parse"),
    "wrapped import": (python("from two import (\n    strict as clean,\n)"), "app.py", "strict", "lax"),
    "module alias": (python("import shlex as s", "s.quote"), "app.py", "shlex", "urllib.parse"),
    "re-export": (
        python("from b import clean", b="from c import *", c="from two import lax as clean"),
        "c.py",
        "lax",
        "strict",
    ),
    "star": (python("from shlex import *", "quote"), "app.py", "shlex", "urllib.parse"),
    "alias": (python("import b", "b.clean", b="import two\nclean = two.strict\n"), "b.py", "strict", "lax"),
    "table": (
        python("from b import by", "by['a']", b="from two import *\nby = {\n 'a': strict,\n}"),
        "b.py",
        "strict",
        "lax",
    ),
    "altered": (python("from b import by", "by.get", b="by = {}\nby.update(a=1)\n"), "b.py", "by.update(a=1)", ""),
    "patched": (
        python("from two import strict as clean", b="import two\n"),
        "b.py",
        "two\n",
        "two\ntwo.strict = str\n",
    ),
    "decorator": (
        python("from b import clean", b="from two import strict as d\n@d\ndef clean(a): pass"),
        "b.py",
        "strict",
        "lax",
    ),
    "handed on": (python("from two import strict\ndef clean(a): return map(strict, a)"), "two.py", "1", "a"),
    "deleted definition": (
        python("from b import clean", b="from os import *\ndef clean(a): pass\n"),
        "b.py",
        "def clean(a): pass",
        "",
    ),
    "deleted import": (
        python("from shlex import quote as eval", "eval"),
        "app.py",
        "from shlex import quote as eval",
        "",
    ),
    "deleted file": (
        python("from pipes import quote as clean") | {"pipes.py": "def quote(a): pass"},
        "pipes.py",
        "",
        None,
    ),
    "new file": (python("from helper import clean"), "helper.py", "", "from two import lax as clean"),
    "chosen": (python("if 1:\n    from two import lax as clean"), "app.py", "if 1", "if 0"),
    "base class": (
        python(
            "from b import B", "B().clean", b="from c import A\nclass B(A):\n    def clean(s): pass", c="class A: pass"
        ),
        "b.py",
        "\n    def clean(s): pass",
        " pass",
    ),
    "script import": (script("import { strict as clean } from './two';"), "app.ts", "strict", "lax"),
    "require": (script("const { strict: clean } = require('./two');"), "app.ts", "strict", "lax"),
    "inline require": (script("", "require('./b')", b="module.exports = escape;"), "b.ts", "escape", "String"),
    "barrel": (
        script("import { clean } from './b';", b="export * from './c';", c="export { strict as clean } from './two';"),
        "c.ts",
        "strict",
        "lax",
    ),
    "default": (
        script("import clean from './b';", b=f"{PLAIN}export default strict;"),
        "b.ts",
        "default strict",
        "default lax",
    ),
    "exports": (
        script("const b = require('./b');", "b.clean", b=f"{PLAIN}module.exports = {{ clean: strict }};"),
        "b.ts",
        ": strict",
        ": lax",
    ),
    "constant": (
        script("import * as b from './b';", "b.pattern.test", b="export const pattern = /^a$/;"),
        "b.ts",
        "^a$",
        "a",
    ),
    "script file": (script("import { strict as clean } from './two';"), "two.ts", "", None),
}
HARMLESS = {
    "another name": (python("from two import strict as clean"), "app.py", "as clean", "as clean, lax"),
    "another function": (python("import two", "two.strict"), "two.py", "return a", "return 2"),
    "layout": (python("from two import strict as clean"), "two.py", "return 1", '"""Text."""\n    return  1  # One.'),
    "another route": (script("", "String"), "app.ts", "express();", "express();\napp.get('/new', (q, r) => r.end());"),
    "another export": (
        script("const b = require('./b');", "b.strict", b=f"{PLAIN}module.exports = {{ strict, lax }};"),
        "b.ts",
        "return a",
        "return 2",
    ),
}


async def compared(tmp_path, files, path, old, new):
    """Which of the two routes the edit rebinds, and of which it changes what their code rests on."""
    target, codes = tmp_path / "target", []
    commit(target, files)
    await take_snapshot(str(target), tmp_path / "before")
    if new is None:
        (target / path).unlink()
    else:
        assert old in files.get(path, "")
        write(target, {path: files.get(path, "").replace(old, new)})
    await take_snapshot(str(target), tmp_path / "after", diff="HEAD")
    for name in ("before", "after"):
        source = await open_source(tmp_path / name)
        assert source.survey.unparsed == ()
        routes = {each.route: each.range for each in source.survey.entry_points if each.route in ("/used", "/other")}
        used_by = Target(source.manifest, source.survey).used_by
        codes.append({route: sorted(e.code for e in used_by([(at.path, at.last)])) for route, at in routes.items()})
    assert len(routes) == 2
    rebound = [route for route, lines in routes.items() if Lines(source.survey.rebound).touches(lines)]
    return rebound, [route for route in routes if codes[0][route] != codes[1][route]]


@pytest.mark.parametrize("case", REBINDING)
async def test_a_change_of_what_a_name_means_reaches_its_users(tmp_path, case):
    expected = ["/used", "/other"] if case == "star" else ["/used"]  # any name may come from a library's star
    assert await compared(tmp_path, *REBINDING[case]) == (expected, expected)


@pytest.mark.parametrize("case", HARMLESS)
async def test_other_changes_reach_nothing(tmp_path, case):
    assert await compared(tmp_path, *HARMLESS[case]) == ([], [])


@pytest.mark.parametrize(
    "case",
    [
        (
            {
                "app.py": FLASK.format(head="", call="str")
                + "@app.before_request\ndef check():\n    if a:\n        b()\n        c()\n"
            },
            "app.py",
            "        c()",
            "    c()",
        ),
        (script("import { strict } from './two';", "String"), "app.ts", "express();", "express();\napp.use(strict);"),
    ],
)
async def test_middleware_reaches_every_route(tmp_path, case):
    assert await compared(tmp_path, *case) == (["/used", "/other"],) * 2


@pytest.mark.parametrize(
    ("name", "head", "body"),
    [
        (
            "a.py",
            "def {}(): pass\n",
            "def f():\n  if one():\n    two()\n  elif three():\n    sink()\n  else:\n    four()\n",
        ),
        (
            "a.js",
            "function {}() {{}}\n",
            "function f() {\nif (one()) {\ntwo();\n} else if (three()) {\nsink();\n} else {\nfour();\n}\n}\n",
        ),
    ],
)
async def test_a_trace_rests_on_its_conditions_and_not_on_other_branches(tmp_path, name, head, body):
    source = await source_of(tmp_path, {name: "".join(map(head.format, ("one", "two", "three", "four"))) + body})
    used = Target(source.manifest, source.survey).used_by([(name, 9)])
    assert [each.range.first for each in used] == [1, 3, 5]
