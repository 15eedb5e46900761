import json
import shutil

import pytest

from bench.scripted_model import Auditor, Defect
from tests.support.folders import write_foreign, write_run
from tests.support.repositories import APP, FIXED, GUARDED, PROOF, SERVER, SINK, STORE, Repository, replayed, vulnhunt
from tests.support.runs import make_run

SWALLOWING = """\
import sys
print("lunch")
try:
    import store
    print(store.search(sys.stdin.read()))
except ImportError:
    pass
"""


def finding(script):
    proof = PROOF | {"files": [{"path": "try.py", "content": script}]}
    return Auditor(defects=[Defect(SINK, verdict="confirmed", reproduction=proof)])


@pytest.mark.docker
def test_a_copied_folder_replays_and_what_merely_broke_is_not_fixed(tmp_path, home):
    repo = Repository(tmp_path)
    run = repo.audit("--profile", "quick", model=finding(SWALLOWING), sandbox=True)
    assert replayed(run.id, run.detail.fingerprint[:9]) == (0, ["reproduces"])
    copy = shutil.move(run.folder, tmp_path / "copy")
    shutil.rmtree(home / "snapshots")
    assert "--against" in vulnhunt("replay", copy).err

    repo.commit({"store.py": "import os\n\n" + STORE})
    [moved] = json.loads(vulnhunt("replay", copy, "--against", repo.root, "--json").out)["results"]
    trace = moved["receipts"][1]["trace"]
    assert (moved["result"], trace["line"], trace["seen"]) == ("reproduces", run.detail.anchor.line + 2, "ran")
    repo.commit({"store.py": GUARDED})
    done = vulnhunt("replay", copy, "--against", repo.root)
    assert done.code == 0 and "fixed: 1" in done.out
    repo.commit({"notes.py": STORE}, remove=["store.py"])
    assert replayed(copy, "--against", repo.root) == (4, ["could_not_run"])


@pytest.mark.docker
def test_the_analysts_reproduction_follows_its_defect_and_never_takes_a_miss_for_a_fix(tmp_path):
    repo = Repository(tmp_path)
    run = repo.audit("--profile", "quick", sandbox=True)
    extracted = {
        "store.py": "import rows\n\n\ndef search(words):\n    return rows.matching(words)\n",
        "rows.py": STORE.replace("def search", "def matching"),
    }
    for files, answer in (
        (extracted, "reproduces"),
        ({"server.py": SERVER.replace('"q"', '"words"')}, "could_not_run"),
        ({"store.py": FIXED.replace("return db.", "return missing.")}, "could_not_run"),
    ):
        repo.commit(APP | files)
        assert replayed(run.id, "--against", repo.root)[1] == [answer]
    repo.commit({"main.py": SERVER, "store.py": STORE}, remove=["server.py"])
    assert replayed(run.id, "--against", repo.root) == (1, ["reproduces"])


def test_what_cannot_be_replayed_is_said_before_anything_runs(tmp_path, monkeypatch):
    run = make_run()
    write_run(ours := tmp_path / "ours", run)
    write_foreign(theirs := tmp_path / "theirs", run)
    lead = next(record.fingerprint for record in run.findings if record.verdict == "needs_validation")
    for arguments, words in (
        ((theirs,), "did not write"),
        ((ours, lead), "not confirmed"),
        ((ours, f"{lead}x"), "Did you mean"),
        ((ours, "--against", tmp_path / "missing"), "does not exist"),
    ):
        done = vulnhunt("replay", *arguments)
        assert done.code == 2 and words in done.err
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/no-engine")
    assert vulnhunt("replay", ours, "--against", theirs).code == 3
