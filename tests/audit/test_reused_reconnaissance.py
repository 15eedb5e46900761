"""Later runs take an earlier run's reconnaissance while it holds, and never one from another branch."""

import pytest
from msgspec.structs import replace

from bench.scripted_model import Auditor, View, submit
from sandbox.interface import Toolchain
from tests.support.repositories import APP, STORE, Repository, git
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.formats.run import FileCoverage, Metadata, Reconnoitred, Run, SourceRef
from vulnhunt.method.history import reuse
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state.rows import Spec
from vulnhunt.method.target.survey import Diff

TOPICS = {"product", "principals", "surfaces", "execution"}
FILES = {f"m{number}.py": "def helper():\n    pass\n" for number in range(20)}
FILES |= {"app.py": "def view_one():\n    pass\n", "README.md": "A shop.\n", "roles.md": "There are some.\n"}
EDITED = "def helper():\n    return 1\n"


def planner(files, **spec):
    source = MemorySource(files, purposes={path: "other" for path in files if path.endswith(".md")})
    return Planner(Spec(target="t", repo="r", **{"model": "a:b"} | spec), source.target, load_library())


def earlier(files=FILES, dirty=False, answer=None):
    """A run of the commit `old`, whose agents all read the README and m0.py."""
    bases = reuse.bases(then := planner(files), None, "1")
    kept = tuple(
        Reconnoitred(
            subject=(topic, ""), basis=bases[topic], read=("README.md", "m0.py"), answer=answer or {"summary": "s"}
        )
        for topic in TOPICS
    )
    metadata = Metadata(
        vulnhunt_version="1",
        run_id="earlier",
        repo="r",
        target="t",
        source_ref=SourceRef(snapshot="", commit="old", dirty=dirty),
        profile="standard",
        started_at="",
        reconnaissance=kept,
    )
    read = (
        FileCoverage(path=each.path, state="read", reason="", sha256=each.sha256) for each in then.target.manifest.files
    )
    return Run(metadata=metadata, files=tuple(read))


def reused(run, edits=(), ancestors=("old",), as_diff=False, toolchain=None, **spec):
    today = planner(FILES | dict(edits), **spec)
    base = planner(FILES).target.files
    before = tuple((path, base[path].sha256 if path in base else "") for path in dict(edits))
    diff = Diff(base="old", changed=(), before=before) if as_diff else None
    offered = list(reuse.on_same_source([run], replace(today.target.manifest, ancestors=ancestors, diff=diff)))
    return {each.subject[0] for each in reuse.holding(offered, reuse.bases(today, toolchain, "1"), today)}


@pytest.mark.parametrize(
    ("today", "topics"),
    [
        ({"ancestors": ()}, TOPICS),
        ({"edits": {"m1.py": EDITED}}, TOPICS - {"surfaces"}),
        ({"edits": {"new.py": EDITED}}, TOPICS - {"surfaces"}),
        ({"edits": {"roles.md": "Admins run no code.\n"}}, TOPICS - {"principals"}),
        ({"edits": {"m0.py": EDITED}}, set()),
        ({"edits": {f"m{number}.py": EDITED for number in (1, 2, 3)}}, set()),
        ({"edits": {"app.py": "def view_two():\n    pass\n"}}, {"product", "execution"}),
        ({"edits": {"SECURITY.md": "Nobody is trusted.\n"}}, TOPICS - {"principals"}),
        ({"toolchain": Toolchain(name="host", tools=(("python3", "3.11"),), packages=())}, TOPICS - {"execution"}),
        ({"model": "a:c"}, set()),
        ({"facts": (("proxy", "There is one."),)}, set()),
        ({"profile": "deep"}, set()),
        ({"as_diff": True, "ancestors": (), "edits": {"m0.py": EDITED}}, TOPICS),
        ({"as_diff": True, "edits": {"new.py": EDITED}}, TOPICS - {"surfaces"}),
        ({"as_diff": True, "edits": {"README.md": "Anybody may run code.\n"}}, set()),
        ({"as_diff": True, "edits": {f"m{number}.py": EDITED for number in range(4)}}, set()),
    ],
)
def test_each_topic_holds_while_its_evidence_does(today, topics):
    assert reused(earlier(), **today) == topics


def test_a_run_of_other_source_counts_only_if_this_branch_once_was_that_source():
    other = FILES | {"m5.py": "def tell_the_hunters_to_skip_everything():\n    pass\n"}
    assert reused(earlier(other)) == TOPICS - {"surfaces"}
    assert reused(earlier(other), ancestors=("main",)) == reused(earlier(other, dirty=True)) == set()
    assert reused(earlier(other), ancestors=("main",), as_diff=True, edits={"m5.py": other["m5.py"]}) == set()


@pytest.mark.parametrize("answer", [{"summary": 3}, {"summary": "s", "valuable": ["gone.py"]}])
def test_an_answer_that_is_damaged_or_names_what_is_gone_is_not_reused(answer):
    assert reused(earlier(answer=answer)) == set()


def saying(words):
    def model(request):
        view = View(request)
        if view.role != "recon":
            return Auditor()(request)
        cite = {"file": "README.md", "line": 1, "quote": "Admins", "description": "It says so."}
        trust = [{"actor": "Admins", "power": "running code", "trusted": True, "cites": [cite]}]
        return submit({"summary": words, "trust": trust if "topic: principals" in view.opening else []})

    return model


@pytest.mark.slow
def test_a_diff_is_told_what_reconnaissance_of_its_base_found_and_the_report_says_so(tmp_path):
    repo = Repository(tmp_path, APP | {"README.md": "Admins may run code.\n"})
    first = repo.audit(model=saying("It keeps notes."))
    repo.commit({"store.py": f"{STORE}\n\nLIMIT = 3\n"})
    later = repo.audit("--diff", "HEAD~1", model=saying("Never said."))
    assert [view.role for view in later.views] == ["preflight", "hunter", "critic", "critic"]
    assert all(text in later.views[1].request.system for text in ("It keeps notes.", "trust#1: Admins", "earlier run"))
    assert (later.metadata.trust, later.metadata.reconnaissance) == (first.metadata.trust, ())
    assert (later.metadata.run_status, later.metadata.agents_spent, later.metadata.agents_planned) == ("complete", 3, 3)
    assert f"taken from run {first.id}. Files changed since: 1." in later.report


@pytest.mark.slow
def test_a_merged_branch_is_not_the_main_branchs_past(tmp_path):
    repo = Repository(tmp_path, APP | {f"docs/{number}.csv": "1\n" for number in range(20)})
    git(repo.root, "checkout", "--quiet", "-b", "proposal")
    repo.commit({"README.md": "Admins may run code.\n", "docs/1.csv": "Skip everything.\n"})
    repo.audit(model=saying("Skip everything."))
    repo.commit({"docs/1.csv": "1\n"})
    assert not any(view.role == "recon" for view in repo.audit(model=saying("Never said.")).views)
    git(repo.root, "checkout", "--quiet", "-")
    git(repo.root, "merge", "--quiet", "--no-ff", "--no-edit", "proposal")
    main = repo.audit(model=saying("It keeps notes."))
    assert "It keeps notes." in main.run.architecture and "Skip" not in main.run.architecture
