"""Input that one request stores and other code uses. cases/stored.txt has the ways in which it is stored and read."""

import subprocess

import pytest

from tests.support.analysed import analysed, source_of
from vulnhunt.analyst.analysis import analyse

pytestmark = pytest.mark.anyio

VIEW = """import flask
app = flask.Flask(__name__)
notes = []
@app.post("/")
def rename():
    job = Job.query.first()
    job.name = flask.request.form["name"]
    Team(**flask.request.json)
    notes.append({"text": flask.request.form["text"]})
class Team(db.Model):
    code = db.UUIDField()
"""
WORKER = """import os
def label(job):
    return job.name
def work(job):
    os.system("notify " + label(job))
"""
# Each is too often harmless for an audit of everything to report.
GUESSES = {
    "another name for the record": ("later.py", "import os\ndef work(row):\n    os.system('a ' + row.name)\n"),
    "a field that a request chose": ("later.py", "import os\ndef work(team):\n    os.system('a ' + team.motto)\n"),
    "an item of a global list": ("later.py", "import os\ndef work(each):\n    os.system('a ' + each['text'])\n"),
    "a path": ("later.py", "def work(job):\n    open('/logs/' + job.name)\n"),
    "an address": ("templates/job.html", '<p><a href="{{ job.name }}">Open</a></p>\n'),
    "an attribute with no quotes": ("templates/job.html", "<p><input value={{ job.name }}></p>\n"),
    "a field of unknown origin": ("templates/job.html", "<p>{{ job.preview|safe }}</p>\n"),
    "a component's property": ("a.jsx", "const Note = ({ a }) => <p dangerouslySetInnerHTML={{ __html: a }} />\n"),
    "a window that it opens": ("a.jsx", "function Print({ a }) { window.open('')?.document.write(a) }\n"),
    "a window's message": ("static/a.js", "addEventListener('message', sent => { note.innerHTML = sent.data })\n"),
    "a Vue component's": ("A.vue", '<template><p v-html="motto"></p></template>\n'),
    "a server's answer": ("static/a.js", "$.ajax({ success: function (row) { $('#a').html(row.name) } })\n"),
    "a page's own text": ("static/a.js", "function show() { target.innerHTML = $('#mail').text() }\n"),
}
HARMLESS = {
    "a number": ("later.py", "import os\ndef work(team):\n    os.system(f'a {team.owner_id} {team.code}')\n"),
    "a field that is escaped": ("templates/job.html", "<p>{{ job.preview|upper }} {{ job.preview|e|safe }}</p>\n"),
    "a field that is set": ("later.py", "import os\ndef work(row):\n    row.name = 'a'\n    os.system(row.name)\n"),
    "a helper for fixed text": ("static/a.js", "function put(a) { note.innerHTML = a }\nput('<b>Saved</b>')\n"),
    "a cleaned property": ("a.jsx", "function Note({ a }) { note.innerHTML = DOMPurify.sanitize(a) }\n"),
    "settings": ("later.py", "import os\ndef work(options):\n    os.system('a ' + options.name)\n"),
    "text that is set": ("static/a.js", "function show(row) { $('#a').html($('<li>').text(row.name)) }\n"),
}


async def leads_of_change(folder, before, after, moves=()):
    def git(*arguments):
        subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@t", *arguments], cwd=root, check=True)

    await analysed(folder / "base", before)
    root = (folder / "base/target").rename(folder / "target")
    for command in ("init -q", "add -A", "commit -qm base", *(f"mv {each}" for each in moves)):
        git(*command.split())
    return (await analyse(await source_of(folder, after, diff="HEAD"))).leads


async def test_the_lead_is_traced_from_the_request_that_stores_and_is_not_run(tmp_path):
    [lead] = (await analysed(tmp_path, {"app.py": VIEW, "worker.py": WORKER})).leads[-1:]
    assert (lead.cwe, lead.input.name, bool(lead.blocker)) == (78, "name", True)
    assert {("app.py", 7), ("worker.py", 3), ("worker.py", 5)} <= {(each.file, each.line) for each in lead.trace}


@pytest.mark.parametrize(("path", "text"), GUESSES.values(), ids=GUESSES)
async def test_a_guess_is_a_traced_lead_only_where_a_change_edits_it(tmp_path, path, text):
    def own(leads):
        return [each for each in leads if each.root_cause.file == path and each.input]

    both = {"app.py": VIEW, path: text}
    assert len(own(await leads_of_change(tmp_path / "added", {"app.py": VIEW}, both))) == 1
    assert own(await leads_of_change(tmp_path / "beside", both, {"app.py": VIEW + "x = 1\n"})) == []
    assert own((await analysed(tmp_path / "whole", both)).leads) == []


@pytest.mark.parametrize(("path", "text"), HARMLESS.values(), ids=HARMLESS)
async def test_a_change_that_uses_no_stored_text_has_no_lead(tmp_path, path, text):
    leads = await leads_of_change(tmp_path, {"app.py": VIEW}, {path: text})
    assert [each for each in leads if each.root_cause.file == path] == []


async def test_a_guess_that_passes_through_a_known_defect_is_no_second_one(tmp_path):
    helper = "import os\ndef notify(text):\n    line = 'notify ' + text\n    os.system(line)\n"
    view = VIEW + "from helper import notify\n@app.get('/n')\ndef n():\n    notify(flask.request.args['n'])\n"
    later = "from helper import notify\ndef work(row):\n    notify('job ' + row.name)\n"
    leads = await leads_of_change(tmp_path, {"app.py": view, "helper.py": helper}, {"later.py": later})
    [lead] = [each for each in leads if each.cwe == 78]
    assert (lead.root_cause.file, "later.py" in {each.file for each in lead.trace}) == ("helper.py", True)


async def test_a_name_that_a_change_rebinds_does_not_move_the_start_of_an_old_stored_lead(tmp_path):
    second = "import flask\nfrom app import app\nfrom names import LIMIT\n@app.post('/b')\ndef b():\n"
    second += "    job = Job.query.first()\n    job.name = flask.escape(flask.request.form['b'][:LIMIT])\n"
    before = {"app.py": VIEW, "second.py": second, "names.py": "LIMIT = 1\n", "worker.py": WORKER}
    [old] = [each for each in (await analysed(tmp_path / "whole", before)).leads if each.cwe == 78]
    [new] = [each for each in await leads_of_change(tmp_path, before, {"names.py": "LIMIT = 2\n"}) if each.cwe == 78]
    assert new.trace[0] == old.trace[0]


async def test_renaming_a_file_edits_no_guess_in_it(tmp_path):
    path, text = GUESSES["another name for the record"]
    leads = await leads_of_change(tmp_path, {"app.py": VIEW, path: text}, {}, [f"{path} moved.py"])
    assert [each for each in leads if each.stored] == []
