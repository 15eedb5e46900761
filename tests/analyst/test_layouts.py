"""However a project is laid out, and whichever folder is audited, the survey and the flows follow its imports."""

import pytest

from tests.source.targets import write
from vulnhunt.analyst.analysis import EXAMINING, analyse
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

pytestmark = pytest.mark.anyio

JOBS = "import os\nROUTE = '/run'\ndef run(line):\n    os.system(line)\n"
VIEW = """
from flask import Flask, request
{line}
app = Flask(__name__)
@app.get({jobs}.ROUTE)
def view():
    {jobs}.run(request.args["line"])
"""
# (the importer, the module, the folders that are packages, the audited folder, the import)
LAYOUTS = [
    ("mill/web.py", "mill/jobs.py", ["mill"], "mill", "from mill import jobs"),
    ("mill/web.py", "mill/jobs.py", ["mill"], "mill", "import mill.jobs"),
    ("mill/web.py", "mill/jobs.py", ["mill", "mill/mill"], "mill", "from mill import jobs"),
    ("mill/__init__.py", "mill/jobs.py", [], "mill", "from mill import jobs"),
    ("mill/web.py", "mill/jobs.py", [], "mill", "import mill.jobs"),
    ("mill/api/web.py", "mill/api/jobs.py", ["mill", "mill/api"], "mill/api", "import mill.api.jobs"),
    ("checkout/web.py", "checkout/jobs.py", ["checkout"], "checkout", "import mill.jobs as jobs"),
    ("bin/web.py", "src/mill/jobs.py", ["src/mill"], "", "from mill import jobs"),
    ("site/acme/web.py", "core/acme/jobs.py", [], "", "from acme import jobs"),
    ("mill/api/web.py", "mill/jobs.py", [], "mill", "from .. import jobs"),
]


async def followed(tmp_path, files, target=""):
    await take_snapshot(str(write(tmp_path / "repository", files) / target), tmp_path / "snapshot")
    source = await open_source(tmp_path / "snapshot", EXAMINING)
    return [(lead.cwe, lead.root_cause.file, lead.entry_point.route) for lead in (await analyse(source)).leads]


@pytest.mark.parametrize(("importer", "module", "packages", "target", "line"), LAYOUTS)
async def test_python(tmp_path, importer, module, packages, target, line):
    files = {importer: VIEW.format(line=line, jobs=line.split()[-1]), module: JOBS}
    files |= {f"{package}/__init__.py": "" for package in packages}
    assert await followed(tmp_path, files, target) == [(78, module.removeprefix(f"{target}/"), "/run")]


async def test_a_module_named_like_a_library_does_not_hide_its_sinks(tmp_path):
    view = VIEW.format(line="import jobs", jobs="jobs")
    files = {"web.py": view, "jobs.py": JOBS, "os.py": "def system(line): pass\n"}
    assert await followed(tmp_path, files) == [(78, "jobs.py", "/run")]


@pytest.mark.parametrize("name", ["./jobs", "./jobs/index.js", "@/jobs", "src/jobs"])
async def test_typescript(tmp_path, name):
    view = "express().get(ROUTE, (req, res) => run(req.query.line));"
    jobs = "import { exec } from 'child_process';\nexport const ROUTE = '/run', run = (line) => exec(line);"
    files = {
        "src/web.ts": f"import express from 'express';\nimport {{ ROUTE, run }} from '{name}';\n{view}",
        "src/jobs/index.ts": "export * from './all';",
        "src/jobs/all.ts": jobs,
    }
    assert await followed(tmp_path, files) == [(78, "src/jobs/all.ts", "/run")]
