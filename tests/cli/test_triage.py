import orjson
import pytest

from tests.support.repositories import APP, STORE, Repository, vulnhunt
from vulnhunt.service import runtime

GATE = ("--fail-on", "lead")


def triage(repo, fingerprint, *flags, state="accepted", reason="Only staff can reach it."):
    return vulnhunt("triage", repo.root, fingerprint, "--as", state, "--reason", reason, *flags)


@pytest.mark.slow
def test_a_decision_lasts_stays_visible_and_reopens_when_the_root_cause_changes(tmp_path):
    repo = Repository(tmp_path)
    first = repo.audit(*GATE)
    written = {path: path.read_bytes() for path in first.folder.iterdir() if path.is_file()}
    decision = triage(repo, first.detail.fingerprint[:9], "--json").json
    assert (first.code, decision["fingerprint"]) == (1, first.detail.fingerprint) and decision["author"]
    assert written == {path: path.read_bytes() for path in written}

    repo.commit({"store.py": f"# Moved.\n{STORE}".replace("LIMIT 10", "LIMIT 20")})
    run = repo.audit(*GATE)
    assert (run.code, run.verdicts) == (0, ["needs_validation"])
    assert run.detail.suppressed and (run.detail.triage.state, run.detail.triage.author) == (
        "accepted",
        decision["author"],
    )
    assert decision["author"] in run.report.replace("\\", "")
    (scan,) = orjson.loads((run.folder / "findings.sarif").read_bytes())["runs"]
    assert (scan["results"], scan["properties"]["triaged"]) == ([], [run.detail.fingerprint])

    repo.commit({"store.py": STORE.replace("def search(words):\n", "def search(words):\n    words = words.strip()\n")})
    reopened = repo.audit(*GATE)
    assert reopened.code == 1 and reopened.detail.triage.code != reopened.detail.anchor.code
    assert not reopened.detail.suppressed and reopened.detail.triage.reopened in reopened.report
    assert triage(repo, first.detail.fingerprint, state="false-positive").code == 0
    assert repo.audit(*GATE).code == 0
    assert "open again" in triage(repo, first.detail.fingerprint, state="open").out
    assert repo.audit(*GATE).code == 1


@pytest.mark.slow
def test_a_decision_holds_through_its_last_day(tmp_path, monkeypatch):
    repo = Repository(tmp_path)
    assert "after 2999-01-01" in triage(repo, repo.audit().detail.fingerprint, "--until", "2999-01-01").out
    for now, code in (("2999-01-01T23:59:59Z", 0), ("2999-01-02T00:00:00Z", 1)):
        monkeypatch.setattr(runtime, "now", lambda now=now: now)
        run = repo.audit(*GATE)
        assert run.code == code
    assert run.detail.triage.until in run.detail.triage.reopened in run.report


def test_a_fingerprint_that_names_none_or_several_is_refused(tmp_path):
    more = STORE.replace("def recent():", "def recent(count):").replace(
        '"SELECT text FROM notes WHERE public LIMIT 10"', 'f"SELECT text FROM notes LIMIT {count}"'
    )
    repo = Repository(
        tmp_path, APP | {"store.py": more, "server.py": APP["server.py"].replace("recent()", "recent(query['n'])")}
    )
    assert "Audit it first" in triage(repo, "query").err
    one, other = (detail.fingerprint for detail in repo.audit().run.details)
    mistyped, vague = triage(repo, f"{one[:-1]}x"), triage(repo, "query")
    assert mistyped.code == 2 and f"Did you mean {one!r}" in mistyped.err
    assert vague.code == 2 and one in vague.err and other in vague.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--until", "soon"), "YYYY-MM-DD"), (("--until", "2001-01-01"), "in the past"), (("--reason", " "), "say why")],
)
def test_bad_terms_are_refused(tmp_path, flags, words):
    done = vulnhunt("triage", tmp_path, "query", "--as", "accepted", "--reason", "Known.", *flags)
    assert done.code == 2 and words in done.err
