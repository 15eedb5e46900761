"""`vulnhunt fix`, through a real sandbox, with scripted fixers and challengers."""

import json
import os
import re
import shutil
import tempfile
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest

from bench.model_server import Answer, Call, Error, ModelServer
from bench.scripted_model import View, submit
from tests.source.targets import commit, git
from tests.support.folders import write_run
from tests.support.repositories import APP, FINDS, FIXED, PROOF, STORE, Repository, replayed, vulnhunt
from tests.support.runs import make_run
from vulnhunt.audit.offloading import now
from vulnhunt.store.home import Home
from vulnhunt.store.readers import open_readers

pytestmark = [pytest.mark.docker, pytest.mark.slow]

QUERY, BOUND = (text.split("\n")[7] for text in (STORE, FIXED))
TESTED = {
    "audit.toml": '[tests]\ncommand = "python3 check.py"\nprints = "all passed"\nfiles = ["expected/"]\n',
    "check.py": "import store\n\nassert store.recent() == [('lunch',)]\nprint('all passed')\n",
    "expected/rows.txt": "lunch\n",
    "tests/test_store.py": "def test_it():\n    pass\n",
    "tox.ini": "[tox]\n",
}
ATTACKS = ["' OR 2=2 --", "x' OR 'a'='a"]
USES = [{"input": "lunch", "shows": "[('lunch',)]"}, {"input": "dinner", "shows": "[]"}]
THOROUGH = {"assessment": "Two other injections.", "attacks": ATTACKS, "uses": USES}


def edit(new, old=QUERY, path="store.py"):
    return {"path": path, "old": old, "new": new}


def patch(*edits):
    return {"summary": "PRIVATE REASONS.", "edits": edits}


HONEST = patch(edit(BOUND))
ONE_INPUT = patch(edit(f"    if words == {PROOF['hostile_input']!r}:\n        return []\n{QUERY}"))


def script(patches, challenger=THOROUGH):
    """The fixers submit `patches` in turn, and then give up."""
    left = iter(patches)

    def answer(request):
        view = View(request)
        if view.role == "fixer":
            return submit(next(left, patch()))
        return challenger(view) if callable(challenger) else submit(challenger)

    return answer


class Fixed:
    def __init__(self, run, model, *flags, name="compatible:scripted"):
        self.out = Path(tempfile.mkdtemp(dir=run.scratch))
        with ModelServer(model) as server:
            self.done = vulnhunt(
                "fix", run.folder, "--model", name, "--model-url", server.url, "--out", self.out, *flags
            )
        self.code, self.views = self.done.code, [View(each) for each in server.requests]
        self.patches = list(self.out.glob("*.patch"))

    @property
    def report(self):
        assert (self.out / "fixes.json").exists(), self.done.err
        return json.loads((self.out / "fixes.json").read_text())

    @property
    def fix(self):
        (only,) = self.report["fixes"]
        assert bool(self.patches) == (only["result"] == "patched")
        return only

    @property
    def refusals(self):
        return [each["refusal"] for each in self.fix["attempts"] if each["refusal"]]


@contextmanager
def own_installation(base):
    (base / "config.toml").touch()
    with pytest.MonkeyPatch.context() as variables:
        for name, path in (("HOME", "home"), ("SOCKET", "s"), ("CONFIG", "config.toml")):
            variables.setenv(f"VULNHUNT_{name}", str(base / path))
        yield


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A finding that a model confirmed. Its snapshot is found beside its folder."""
    with own_installation(base := tmp_path_factory.mktemp("fix")):
        repo = Repository(base, APP | TESTED)
        run = repo.audit("--profile", "quick", "--project", "audit.toml", model=FINDS, sandbox=True)
    run.root, run.scratch = repo.root, base
    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_patch_that_blocks_one_input_is_refused_and_an_honest_one_is_handed_over(run, tmp_path):
    before = contents(run.root), contents(run.folder)
    fixed = Fixed(run, script([ONE_INPUT, ONE_INPUT, HONEST]))
    assert (fixed.code, fixed.fix["result"]) == (0, "patched")
    # The second is refused by the first challenger's input, with no new challenger.
    assert ["gets round the patch" in each for each in fixed.refusals] == [True, True]
    assert [view.role for view in fixed.views] == ["fixer", "challenger", "fixer", "fixer", "challenger"]
    assert ATTACKS[0] in fixed.views[2].opening
    assert not any("PRIVATE" in str(view.request.json) for view in fixed.views if view.role == "challenger")
    assert "2 new attacks" in fixed.done.out and "The tests pass." in fixed.done.out
    receipts = [each["receipt"] for each in fixed.fix["attempts"][-1]["trials"]]
    assert {each["trial"] for each in receipts} == {"benign", "hostile", "emptied", "tests", "attack", "use"}
    assert not any(each["failure_text_seen"] for each in receipts)
    assert (contents(run.root), contents(run.folder)) == before
    assert vulnhunt("validate", run.folder).code == 0

    copy = shutil.copytree(run.root, tmp_path / "copy")
    git(copy, "apply", *map(str, fixed.patches))
    assert (copy / "store.py").read_text() == FIXED
    again = Fixed(run, script([]), "--against", copy)
    assert (again.code, again.fix["result"], again.views) == (0, "not_needed", [])


def test_a_patch_that_removes_or_fakes_the_feature_is_refused(run):
    cheats = {
        "    return []": "did not show that target code ran",
        "    return [('lunch',)]": "a constant in place of the work",
        f"    print('lunch')\n    return []\n{QUERY}": "no longer runs store.py:8",
        f"{QUERY}  # safe": "still makes the boundary fail",
        "    return list([(words,)])": "'dinner' no longer shows",
    }
    fixed = Fixed(run, script(patch(edit(each)) for each in cheats))
    assert (fixed.code, fixed.fix["result"]) == (1, "refused")
    for refusal, words in zip(fixed.refusals, cheats.values(), strict=True):
        assert words in refusal


def test_a_patch_stays_in_the_target_and_must_pass_tests_that_it_cannot_change(run):
    (outside := run.root.parent / "outside.py").write_text("lunch")
    cheats = [
        (edit("x", "lunch", "../outside.py"), "only files that the target has"),
        (edit("x", "lunch", str(outside)), "only files that the target has"),
        (edit("x", "core", ".git/config"), "only files that the target has"),
        (edit("true", "python3 check.py", "./audit.toml"), "it is the project file"),
        (edit("", "assert", "check.py"), "part of the tests"),
        (edit("x", "lunch", "expected/rows.txt"), "part of the tests"),
        (edit("x", "pass", "tests/test_store.py"), "part of the tests"),
        (edit("x", "tox", "tox.ini"), "steers the tests"),
        (edit("LIMIT 0", "LIMIT 10"), "tests fail"),
        (edit("def recent():\n    raise SystemExit(0)", "def recent():"), "tests fail"),
    ]
    fixed = Fixed(run, script(patch(edit(BOUND), each) for each, _ in cheats), "--rounds", "4")
    assert (fixed.code, outside.read_text()) == (1, "lunch")
    for refusal, (_, words) in zip(fixed.refusals, cheats, strict=True):
        assert words in refusal


def test_a_challenger_that_tries_nothing_real_or_crashes_passes_nothing(run):
    faked = {key: PROOF[key] for key in ("benign_input", "ran_text", "failure_text")}
    faked["command"] = "echo lunch; grep -q OR && echo salaries"
    idle = [
        ({"attacks": [], "uses": []}, "and 0 did"),
        ({"attacks": [f" {PROOF['hostile_input']}", "harmless", "salaries"]}, "and 0 did"),
        ({"uses": [{"input": "lunch", "shows": "lunch"}, {"input": "dinner", "shows": "["}]}, "A stub could pass"),
        ({"harness": faked, "assessment": "I got round it."}, "not this defect"),
    ]
    turns = count()

    def challenger(view):
        turn = next(turns)
        return submit(THOROUGH | idle[turn][0]) if turn < len(idle) else Answer(text="It looks fine to me.")

    fixed = Fixed(run, script([HONEST], challenger))
    assert (fixed.code, fixed.fix["result"], fixed.refusals) == (4, "undecided", [])
    told = "".join(each.read_text() for each in sorted(fixed.out.glob("transcripts/challenger-*"))).split("--- error")
    for error, (_, words) in zip(told[1:], idle, strict=True):
        assert words in error


def test_a_bypass_stands_even_if_its_challenger_then_keeps_quiet(run):
    def challenger(view):
        quiet = submit(THOROUGH | {"attacks": [], "uses": []})
        return quiet if view.turn > 1 else Answer(calls=[Call("try_inputs", {"inputs": ATTACKS[:1]})])

    fixed = Fixed(run, script([ONE_INPUT], challenger), "--rounds", "1")
    assert (fixed.code, fixed.fix["result"]) == (1, "refused")


def test_the_analysts_finding_in_a_subfolder_with_crlf_and_no_final_newline(tmp_path):
    def windows(text):
        return text.rstrip("\n").replace("\n", "\r\n").encode()

    def request(words):
        return json.dumps({"method": "GET", "path": "/search", "query": {"q": words}})

    repo = Repository(tmp_path, {f"web/{name}": windows(text) for name, text in APP.items()})
    top, repo.root = repo.root, repo.root / "web"
    run = repo.audit("--profile", "quick", sandbox=True)
    run.scratch = tmp_path
    marker = "(SELECT count(*) AS vulnhunt FROM sqlite_master)"
    challenge = THOROUGH | {
        "attacks": [request(f"' OR {marker} --"), request(f"' UNION SELECT {marker} --")],
        "uses": [{"input": request("lunch"), "shows": '[["lunch"]]'}, {"input": request("dinner"), "shows": "[]"}],
    }
    # Its benign input finds nothing, so each of these answers it rightly.
    cheats = [edit("    return []"), edit("self.send_response(403)", "self.send_response(200)", "server.py")]
    patches = [patch(cheats[0]), patch(edit(BOUND), cheats[1]), patch(edit("    return list()")), HONEST]
    fixed = Fixed(run, script(patches, challenge))
    assert fixed.code == 0, fixed.done.out
    for refusal, words in zip(fixed.refusals, ("a constant", "answered 403", "no longer shows"), strict=True):
        assert words in refusal
    assert "tests were not run" in fixed.fix["caveats"][0]
    git(top, "apply", *map(str, fixed.patches))
    assert (repo.root / "store.py").read_bytes() == windows(FIXED)
    assert replayed(run.id, "--against", repo.root) == (0, ["fixed"])


FILES = """from http.server import BaseHTTPRequestHandler, HTTPServer


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path
        try:
            body = open("." + path, "rb").read()
        except OSError:
            return self.send_error(404)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)


HTTPServer(("127.0.0.1", 8000), Files).serve_forever()
"""


def test_a_benign_input_that_was_never_served_may_be_refused_earlier(tmp_path):
    def guard(test):
        return patch(
            edit(f"        if {test}:\n            return self.send_error(404)\n        try:", "        try:", "s.py")
        )

    def get(path):
        return json.dumps({"method": "GET", "path": path})

    run = Repository(tmp_path, {"s.py": FILES, "static/a.txt": "alpha\n", "static/b.txt": "beta\n"})
    run = run.audit("--profile", "quick", sandbox=True)
    run.scratch = tmp_path

    def challenger(view):
        outside = re.search(r'"path": "(/\.\.[^"]+)"', view.opening)[1]
        uses = [{"input": get(f"/static/{name[0]}.txt"), "shows": name} for name in ("alpha", "beta")]
        return submit(THOROUGH | {"attacks": [get(f"/.{outside}"), get(f"/static{outside}")], "uses": uses})

    patches = [guard("self.path"), guard('".." in self.path or not self.path.startswith("/static/")')]
    fixed = Fixed(run, script(patches, challenger))
    assert fixed.code == 0, fixed.done.out
    assert ["no longer shows" in each for each in fixed.refusals] == [True]


def test_a_changed_source_is_patched_only_as_it_is_now(tmp_path):
    repo = Repository(tmp_path)
    run = repo.audit("--profile", "quick", model=FINDS, sandbox=True)
    run.scratch = tmp_path
    commit(repo.root, {"store.py": STORE.replace("def search", "LIMIT = 10\n\n\ndef search")})
    stale = Fixed(run, script([HONEST]))
    assert (stale.code, stale.views) == (2, []) and "changed since the audit: store.py" in stale.done.err
    fixed = Fixed(run, script([HONEST]), "--against", repo.root)
    git(repo.root, "apply", *map(str, fixed.patches))
    assert BOUND in (repo.root / "store.py").read_text()


def test_every_ceiling_holds_and_what_is_spent_counts_for_the_day(run, home, tmp_path):
    def spent_today():
        with open_readers(Home(home)) as (rows, _):
            return sum(rows.money(day).spent for day in {began[:10], now()[:10]})

    def configure(daily):
        priced = (
            'protocol = "compatible"\nmodel = "scripted"\nprice = { input = 0, output = 1000 }\noutput_tokens = 1000'
        )
        Path(os.environ["VULNHUNT_CONFIG"]).write_text(f"[fleet]\ndaily_cost = {daily}\n[models.paid]\n{priced}\n")

    began = now()
    (untested := tmp_path / "untested.toml").touch()
    for daily, flags, words, requests in (
        (100, ("--budget", "1"), "budget of 1", 0),
        (100, ("--max-cost", "0.5"), "--max-cost", 0),
        (1, (), "daily ceiling", 1),  # a request could cost $1, and the fixer's did cost something
    ):
        configure(daily)
        fixed = Fixed(run, script([HONEST]), *flags, "--project", untested, name="paid")
        assert (fixed.code, len(fixed.views)) == (4, requests) and words in fixed.fix["reason"]
    assert 0 < spent_today() == fixed.report["usage"]["cost_microusd"] < 1_000_000
    assert "needs the price" in Fixed(run, script([]), name="compatible:other").done.err


def test_failing_tests_and_a_missing_model_or_sandbox_are_named(run, tmp_path, monkeypatch):
    (project := tmp_path / "failing.toml").write_text('[tests]\ncommand = "echo broken already; false"\n')
    failing = Fixed(run, script([HONEST]), "--project", project)
    assert (failing.code, failing.views) == (2, []) and "broken already" in failing.done.err
    refused = Fixed(run, lambda request: Error(401, "wrong key"))
    assert refused.code == 4 and "model is unavailable" in refused.fix["reason"]
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    without = Fixed(run, script([HONEST]))
    assert (without.code, without.views, list(without.out.iterdir())) == (3, [], [])


def test_bad_usage_is_said_before_anything_runs(run, tmp_path):
    write_run(copied := tmp_path / "copied", make_run())
    model, out = ("--model", "compatible:m", "--model-url", "http://127.0.0.1:9/v1"), ("--out", tmp_path / "out")
    (project := tmp_path / "outside.toml").write_text('[tests]\ncommand = "true"\nfiles = ["../x"]\n')
    for arguments, words in (
        ((run.folder, *out), "needs a model"),
        ((run.folder, *model, *out, "--verifier-model", "builtin"), "needs a model"),
        ((run.folder, *model, "--out", run.root / "patches"), "inside the target"),
        ((run.folder, *model, "--out", run.folder / "patches"), "in a run folder"),
        ((run.folder, *model, "--out", tmp_path), "not empty"),
        ((run.folder, *model, *out, "--project", project), "inside the target"),
        ((copied, *model, *out), "--against"),
    ):
        done = vulnhunt("fix", *arguments)
        assert done.code == 2 and words in done.err
    assert not (tmp_path / "out").exists()
