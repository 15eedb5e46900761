import orjson
import pytest

from tests.support.teams import APP, STORE, Team, vulnhunt
from vulnhunt.service import runtime

GATE = ("--fail-on", "lead")


def triage(team, fingerprint, *flags, state="accepted", reason="Only staff can reach it."):
    return vulnhunt("triage", team.root, fingerprint, "--as", state, "--reason", reason, *flags)


def test_a_decision_lasts_stays_visible_and_reopens_when_the_root_cause_changes(tmp_path):
    team = Team(tmp_path)
    first = team.audit(*GATE)
    written = {path: path.read_bytes() for path in first.folder.iterdir() if path.is_file()}
    decision = triage(team, first.detail.fingerprint[:9], "--json").json
    assert (first.code, decision["fingerprint"]) == (1, first.detail.fingerprint) and decision["author"]
    assert written == {path: path.read_bytes() for path in written}

    team.commit({"store.py": f"# Moved.\n{STORE}".replace("LIMIT 10", "LIMIT 20")})
    run = team.audit(*GATE)
    assert (run.code, run.verdicts) == (0, ["needs_validation"])
    assert f"accepted risk by {decision['author']}" in run.report.replace("\\", "")
    (result,) = orjson.loads((run.folder / "findings.sarif").read_bytes())["runs"][0]["results"]
    assert result["suppressions"][0]["justification"] == "Only staff can reach it."

    team.commit({"store.py": STORE.replace("def search(words):\n", "def search(words):\n    words = words.strip()\n")})
    reopened = team.audit(*GATE)
    assert reopened.code == 1 and "root cause has changed" in reopened.report
    assert triage(team, first.detail.fingerprint, state="false-positive").code == 0
    assert team.audit(*GATE).code == 0
    assert "open again" in triage(team, first.detail.fingerprint, state="open").out
    assert team.audit(*GATE).code == 1


def test_a_decision_holds_through_its_last_day(tmp_path, monkeypatch):
    team = Team(tmp_path)
    assert "after 2999-01-01" in triage(team, team.audit().detail.fingerprint, "--until", "2999-01-01").out
    for now, code in (("2999-01-01T23:59:59Z", 0), ("2999-01-02T00:00:00Z", 1)):
        monkeypatch.setattr(runtime, "now", lambda now=now: now)
        run = team.audit(*GATE)
        assert run.code == code
    assert "expired on 2999-01-01" in run.report


def test_a_fingerprint_that_names_none_or_several_is_refused(tmp_path):
    more = STORE.replace("def recent():", "def recent(count):").replace(
        '"SELECT text FROM notes WHERE public LIMIT 10"', 'f"SELECT text FROM notes LIMIT {count}"'
    )
    team = Team(
        tmp_path, APP | {"store.py": more, "server.py": APP["server.py"].replace("recent()", "recent(query['n'])")}
    )
    assert "Audit it first" in triage(team, "query").err
    one, other = (detail.fingerprint for detail in team.audit().run.details)
    mistyped, vague = triage(team, f"{one[:-1]}x"), triage(team, "query")
    assert mistyped.code == 2 and f"Did you mean {one!r}" in mistyped.err
    assert vague.code == 2 and one in vague.err and other in vague.err


@pytest.mark.parametrize(
    ("flags", "words"),
    [(("--until", "soon"), "YYYY-MM-DD"), (("--until", "2001-01-01"), "in the past"), (("--reason", " "), "say why")],
)
def test_bad_terms_are_refused(tmp_path, flags, words):
    done = vulnhunt("triage", tmp_path, "query", "--as", "accepted", "--reason", "Known.", *flags)
    assert done.code == 2 and words in done.err
