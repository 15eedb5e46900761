"""--diff, and with --fail-on the pull-request gate."""

import pytest

from bench.scripted_model import Auditor, View, submit
from tests.support.repositories import APP, FIXED, SERVER, STORE, Repository, git, vulnhunt
from vulnhunt.method.history import locating

GATE = ("--diff", "HEAD~1", "--fail-on", "lead")
UNCHECKED = STORE.replace("text = '{words}'", "rowid = {words}")
CLEANED = UNCHECKED.replace("def search(words):\n", "def search(words):\n    words = int(words)\n")
ANOTHER_WAY = "import flask, store\n@flask.Flask('a').get('/a')\ndef a():\n    store.search(flask.request.args['a'])\n"
FLASK = {
    "app.py": """\
        from flask import Flask, render_template

        import mailer
        import settings

        app = Flask(__name__)


        @app.route("/page")
        def page():
            return render_template("page.html")


        @app.route("/hosts")
        def hosts():
            return settings.HOSTS


        @app.route("/mail")
        def mail():
            return mailer.deliver()
        """,
    "settings.py": 'HOSTS = [\n    "a",\n]\n',
    "mailer.py": "def deliver():\n    return 'sent'\n",
    "templates/page.html": '{% include "part.html" %}\n',
    "templates/part.html": "<p>{{ name }}</p>\n",
}


@pytest.mark.slow
def test_a_deleted_guard_fails_the_gate_on_every_push(tmp_path):
    repo = Repository(tmp_path, APP | {"store.py": CLEANED})
    assert repo.audit().verdicts == []
    repo.commit({"store.py": UNCHECKED})
    run = repo.audit(*GATE)
    assert (run.code, run.verdicts) == (1, ["needs_validation"])
    assert run.unit("tools/clock.py").status == "out_of_scope"
    repo.audit()  # a whole audit of the branch does not make its defect an old one
    repo.commit({"store.py": f"{UNCHECKED}# More.\n"})
    assert repo.audit("--diff", repo.first, "--fail-on", "lead").code == 1
    repo.commit({"store.py": FIXED})
    assert repo.audit("--diff", repo.first, "--fail-on", "lead").code == 0


@pytest.mark.slow
def test_an_old_finding_fails_the_gate_only_if_its_trace_is_edited_or_nothing_shows_it_to_be_old(tmp_path):
    repo = Repository(tmp_path)
    repo.audit()
    repo.commit({"tools/clock.py": "def later(hours):\n    return hours + 2\n"})
    unreached = repo.audit(*GATE)
    assert (unreached.code, unreached.verdicts, unreached.fates) == (0, [], ["not_looked_at_again"])

    repo.commit({"store.py": STORE.replace("LIMIT 10", "LIMIT 20")})
    for _ in range(2):
        touched = repo.audit(*GATE)
        assert (touched.code, touched.verdicts) == (0, ["needs_validation"])
    assert touched.detail.predates_change
    assert repo.audit(*GATE, "--repo-id", "no-earlier-run").code == 1

    repo.commit({"server.py": SERVER.replace('query.get("q", "")', 'query.get("q", "").lower()')})
    assert repo.audit(*GATE).code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "other",
    [{"store.py": FIXED}, {"a.py": ANOTHER_WAY}],
    ids=["fixes it", "adds a way to it"],
)
def test_a_finding_of_the_base_stays_old_whatever_another_change_from_that_base_did(tmp_path, other):
    repo = Repository(tmp_path)
    repo.audit()
    repo.commit(other)
    repo.audit(*GATE)
    git(repo.root, "reset", "--hard", repo.first)
    repo.commit({"server.py": SERVER.replace("send_response(200)", "send_response(201)")})
    run = repo.audit(*GATE)
    assert (run.code, run.detail.predates_change) == (0, True)


@pytest.mark.slow
def test_what_a_change_reaches_is_hunted_though_an_earlier_run_covered_its_file(tmp_path):
    repo = Repository(tmp_path, FLASK)
    repo.audit(model=Auditor())
    for files, remove, route in (
        ({"templates/part.html": "<p>{{ name|safe }}</p>\n"}, (), "/page"),
        ({"settings.py": 'HOSTS = [\n    "*",\n]\n'}, (), "/hosts"),
        ({}, ["mailer.py"], "/mail"),
    ):
        repo.commit(files, remove=remove)
        run = repo.audit(*GATE, model=Auditor())
        hunted = {unit.canonical_refs.surface for unit in run.run.ledger if unit.agent_id}
        assert {each for each in hunted if each.startswith("entry/")} == {f"entry/app.py#{route[1:]}"}


def test_critics_that_ask_for_what_is_out_of_scope_leave_it_there(tmp_path):
    def asking(request):
        missing = [{"file": "store.py", "attack_class": "Injection", "reason": "Nobody has it."}]
        return (
            submit({"assessment": "A gap.", "missing": missing})
            if View(request).role == "critic"
            else Auditor()(request)
        )

    repo = Repository(tmp_path)
    repo.commit({"tools/clock.py": "def later(hours):\n    return hours + 2\n"})
    run = repo.audit(*GATE, model=asking)
    assert (run.code, run.metadata.agents_spent, run.unit("store.py").status) == (0, 7, "out_of_scope")


@pytest.mark.parametrize(
    ("files", "remove", "code", "path"),
    [
        ({}, ["tools/clock.py"], 0, "tools/clock.py"),
        ({"tests/test_it.py": "import os\n"}, (), 0, "tests/test_it.py"),
        ({"third_party/lib.py": "x = 1\n"}, (), 0, "third_party/lib.py"),
        ({"logo.png": b"\0" * 99}, (), 0, "logo.png"),
        ({"tools/big.py": b"#" * (4 << 20) + b"\n"}, (), 4, "tools/big.py"),
    ],
    ids=["deleted", "test", "vendored", "binary", "huge"],
)
def test_what_a_diff_leaves_out_does_not_read_as_clean(tmp_path, files, remove, code, path):
    repo = Repository(tmp_path)
    repo.commit(files, remove=remove)
    run = repo.audit(*GATE)
    assert (run.code, run.metadata.incomplete_reason) == (code, "nothing_examined" if code else None)
    assert run.metadata.partial and any(each.endswith(f": {path}") for each in run.metadata.partial_reasons)
    assert not any(unit.agent_id for unit in run.run.ledger)
    assert all(
        path in shown for shown in (run.said, run.report.replace("\\", ""), (run.folder / "findings.sarif").read_text())
    )


SHELL = "import os\n\n\ndef size(folder):\n    os.system('du ' + folder)\n"
ROUTE = """\
from flask import Flask, request

import guard
import {0}

app = Flask(__name__)


@app.get("/size")
def size():
    folder = request.args["folder"]
    if guard.allowed(folder):
        {0}.size(folder)
"""
GUARDED = {
    "app.py": ROUTE.format("disk"),
    "disk.py": SHELL,
    "guard.py": "import rules\n\n\ndef allowed(name):\n    return rules.holds(name)\n",
    "rules.py": "import policy\ndef holds(name):\n    return policy.permits(name)\ndef spare():\n    return 1\n",
}
MOVED = {"app.py": ROUTE.format("tools.space"), "tools/space.py": SHELL}
LOOSENED = {"rules.py": GUARDED["rules.py"].replace("permits", "knows")}
UNRELATED = {"rules.py": GUARDED["rules.py"].replace("return 1", "return 2")}


def dismiss(repo):
    run = repo.audit()
    assert (
        vulnhunt("triage", repo.root, run.detail.fingerprint, "--as", "false-positive", "--reason", "Safe.").code == 0
    )
    return run


@pytest.mark.slow
def test_a_changed_import_fails_the_gate(tmp_path):
    quoted = "from shlex import quote\n" + SHELL.replace("+ folder", "+ quote(folder)")
    repo = Repository(tmp_path, GUARDED | {"disk.py": quoted})
    assert repo.audit().verdicts == []
    repo.commit({"disk.py": quoted.replace("shlex import quote", "urllib.parse import unquote as quote")})
    assert repo.audit(*GATE).code == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("more", "code"),
    [
        ({}, 0),
        ({"tools/space.py": f"import sys\n{SHELL}"}, 0),
        ({"tools/space.py": SHELL.replace("'du '", "'sudo du '")}, 1),
        (
            {
                "tools/copy.py": SHELL,
                "app.py": MOVED["app.py"] + "    import tools.copy\n    tools.copy.size(folder)\n",
            },
            1,
        ),
    ],
    ids=["only moved", "an import added", "the sink edited", "copied"],
)
def test_a_known_lead_stays_old_when_its_file_only_moves(tmp_path, more, code):
    repo = Repository(tmp_path, GUARDED)
    repo.audit()
    repo.commit(MOVED | more, remove=["disk.py"])
    run = repo.audit(*GATE)
    assert run.verdicts and run.code == code


@pytest.mark.slow
def test_a_decision_outlasts_a_move_and_ends_with_a_guard_of_its_guard(tmp_path):
    repo = Repository(tmp_path, GUARDED)
    dismiss(repo)
    repo.commit(MOVED | UNRELATED, remove=["disk.py"])
    assert repo.audit(*GATE).detail.suppressed
    repo.commit(LOOSENED)
    run = repo.audit(*GATE)
    assert (run.code, run.detail.suppressed, run.detail.predates_change) == (1, False, False)
    repo.commit({"app.py": MOVED["app.py"].replace("size():", "size():  # In blocks.")})
    assert repo.audit(*GATE).code == 0  # it was open before this change


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "flags", "holds"),
    [({"notes.py": "a = 1\n"}, (), True), (UNRELATED, GATE, True), (LOOSENED, GATE, False), (LOOSENED, (), False)],
)
def test_a_decision_with_no_hash_of_its_trace_holds_only_while_that_is_known_to_be_the_same(
    tmp_path, monkeypatch, edit, flags, holds
):
    repo = Repository(tmp_path, GUARDED)
    with monkeypatch.context() as patch:
        patch.setattr(locating, "trace_code", lambda *_: "")
        dismiss(repo)
    repo.commit(edit)
    run = repo.audit("--fail-on", "lead", *flags[:2])
    assert run.code == (not holds)
    repo.commit({"guard.py": GUARDED["guard.py"] + "# A comment.\n"})
    assert repo.audit().detail.suppressed == holds
