"""Input that a handler stores in a record, and that a worker later puts in a command."""

import pytest

from tests.support.analysed import analysed

pytestmark = pytest.mark.anyio

VIEW = """import flask
app = flask.Flask(__name__)
@app.post("/")
def rename():
    job = Job.query.first()
    job.name = flask.request.form["name"]
    job.tries = int(flask.request.form["tries"])
"""
WORKER = """import os, shlex
def quoted(text):
    return f'"{text}"'
def label(job, host):
    return PART
def work(job, host):
    os.system("notify " + label(job, host))
"""


async def leads_with(folder, part):
    return (await analysed(folder, {"app.py": VIEW, "worker.py": WORKER.replace("PART", part)})).leads


@pytest.mark.parametrize("part", ["job.name", "quoted(job.name)"])
async def test_a_stored_field_in_a_command_is_a_traced_lead_that_is_not_run(tmp_path, part):
    [lead] = [each for each in await leads_with(tmp_path, part) if each.cwe == 78]
    assert (lead.input.name, bool(lead.blocker)) == ("name", True)
    assert {("app.py", 6), ("worker.py", 5), ("worker.py", 7)} <= {(each.file, each.line) for each in lead.trace}


@pytest.mark.parametrize("part", ["shlex.quote(job.name)", "job.tries", "host.name"])
async def test_a_field_that_is_escaped_or_holds_no_input_is_no_lead(tmp_path, part):
    assert [each for each in await leads_with(tmp_path, part) if each.cwe == 78] == []
