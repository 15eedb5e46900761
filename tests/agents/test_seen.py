"""Whole audits in which something that an agent saw could be lost: to a rejection, a note, a merge or a critic."""

import json
import re
from dataclasses import replace

import pytest
import typer
from typer.testing import CliRunner

from bench.model_server import Answer, Call
from bench.scripted_model import Auditor, Defect, View, submit
from tests.agents.test_audits import APP, CHECKS, INJECTION, LEAD, audit, lying, reproduction
from vulnhunt.cli import replay

__all__ = ["audit"]

POLICY = {"file": "README.md", "line": 1, "quote": "Members may run any SQL", "description": "The policy."}
MEMBERS = {"actor": "Members", "power": "running SQL", "trusted": True, "cites": [POLICY]}
NOTE = {"file": "app.py", "line": 17, "quote": "sendmail", "cwe": 78, "note": "Prefer an argument list."}


def script(*defects, **lies):
    """The honest auditor, but each role named answers with `lie(view, honest result)`."""
    liars = {role: lying(role, lie, *defects) for role, lie in lies.items()}
    return lambda request: liars.get(View(request).role, Auditor(defects=defects))(request)


def results(run):
    return json.loads((run.folder / "findings.sarif").read_text())["runs"][0]["results"]


def shown(run, text):
    return all(text in (run.folder / name).read_text() for name in ("REPORT.md", "report.html"))


@pytest.mark.slow
def test_trust_is_settled_once_told_to_all_and_the_only_excuse_for_what_happens(audit, tmp_path):
    (tmp_path / "target" / "README.md").write_text("Members may run any SQL that they like.\n")

    def settles(view, result):
        misquoted = MEMBERS | {"cites": [POLICY | {"quote": "Anyone may"}]}
        return (
            result | {"trust": [misquoted if view.turn == 1 else MEMBERS]} if "principals" in view.opening else result
        )

    def excuses(view, result):
        reject = {"verdict": "rejected", "checks": CHECKS, "reason": "They can run code anyway."}
        if "sendmail" in view.claim["root_cause"]["quote"]:
            return [{"result": reject}, {"result": reject | {"ground": "trusted"}}, result][view.turn - 1]
        return {"result": reject | {"ground": "trusted", "rests_on": ["trust#1"]}}

    run = audit(script(LEAD, Defect("sendmail", cwe=78), recon=settles, verifier=excuses))
    assert {each["evidence"][0]["line"]: each["verdict"] for each in run.findings} == {
        9: "rejected",
        17: "needs_validation",
    }
    assert "does not hold the quote" in run.told("recon")
    told = {view.role for view in run.views if "trust#1: Members. Trusted with: running SQL" in view.request.system}
    assert told == {"hunter", "critic", "verifier", "reviewer"}
    (rejection,) = (each for each in run.read("finding-details").values() if each["trust"])
    assert rejection["trust"] == run.metadata["trust"] and "README.md" in rejection["reviewed"]
    assert shown(run, "Members may run any SQL")


@pytest.mark.slow
def test_a_note_is_checked_placed_and_hunted_if_a_critic_asks(audit):
    unsafe = NOTE | {"line": 4, "quote": "sqlite3.connect", "cwe": 311, "note": "Encrypt the database."}

    def notes(view, result):
        if "The note, at app.py:17" in view.opening:
            return Auditor(defects=[Defect("sendmail", cwe=78)]).result(view)
        return result | {"hardening": [NOTE | {"line": 16 if view.turn == 1 else 17}, unsafe]}

    def asks(view, result):
        assert view.section("Hardening notes")[0] == "1. app.py:17 (CWE-78) Prefer an argument list."
        wanted = [{"number": 3 if view.turn == 1 else 1, "reason": "Callers choose the address."}]
        return result if view.section("Candidates so far")[0] else result | {"hunt_notes": wanted}

    run = audit(script(hunter=notes, critic=asks))
    assert "app.py:16 does not hold the quote" in run.told("hunter") and "no note 3" in run.told("critic")
    assert [each["evidence"][0]["line"] for each in run.findings] == [17]
    assert run.metadata["unhunted"] == [] and shown(run, "app.py:4 (CWE-311)")
    _, note = results(run)
    assert (note["level"], note["properties"]) == ("note", {"verdict": "hardening", "cwe": "CWE-311"})
    assert note["locations"][0]["physicalLocation"]["region"] == {"startLine": 4}


@pytest.mark.slow
def test_a_request_that_no_hunter_got_is_in_the_report(audit):
    def script(request):
        view = View(request)
        if view.role == "critic":
            wanted = {"file": "app.py", "symbol": "notify", "attack_class": "Wildcard"}
            return submit({"assessment": "More.", "missing": [wanted | {"reason": f"Look {len(asked)}."}]})
        asked.extend([view] if view.role == "hunter" else [])
        return Auditor()(request)

    asked = []
    run = audit(script)
    assert run.metadata["incomplete_reason"] == "wave_cap_reached"
    assert [each["reason"] for each in run.metadata["unhunted"]] == [f"Look {len(asked)}."]
    assert shown(run, f"Look {len(asked)}.")


@pytest.mark.slow
def test_candidates_that_a_critic_merges_are_one_record_with_every_place_shown(audit):
    def merges(view, result):
        names = re.findall(r"\[(\S+)\]", "\n".join(view.section("Candidates so far")))
        wanted = [each for each in names if view.turn == 1 or each.startswith("query")]
        return result | {"merge": [{"candidates": wanted}]} if len(names) == 3 else result

    run = audit(script(Defect('execute(f"'), Defect("sendmail", cwe=78), critic=merges))
    assert "different kinds of defect" in run.told("critic")
    assert sorted(sorted(each["line"] for each in record["evidence"]) for record in run.findings) == [[9, 13], [17]]
    assert (run.status, sum(view.role == "verifier" for view in run.views)) == (0, 2)
    assert shown(run, "app.py:9") and shown(run, "app.py:13")
    places = (each for result in results(run) for each in (*result["locations"], *result["relatedLocations"]))
    assert sorted(each["physicalLocation"]["region"]["startLine"] for each in places) == [9, 13, 17]


@pytest.mark.docker
def test_verifiers_see_the_hunters_script_short_receipts_and_other_findings_but_not_their_own(audit):
    noisy = reproduction("import app\nprint('x' * 3000, app.search(text), 'y' * 3000)")

    def tries(view, result):
        if view.turn == 1 and result["candidates"]:
            script = Call("write_scratch", {"path": "probe.py", "content": "print(6 * 7)  # the hunter's own"})
            return Answer(calls=[script, Call("run", {"command": "python3 /scratch/probe.py"})])
        for found in (each for each in result["candidates"] if each["claim"]["cwe"] == 89):
            found |= {"checks": [CHECKS[0] | {"run": 1}], "claim": found["claim"] | {"access": "anonymous"}}
        return result

    run = audit(script(replace(INJECTION, reproduction=noisy), Defect("sendmail", cwe=78), hunter=tries), sandbox=True)
    told = {(view.role, view.claim["cwe"]): view.opening for view in run.views if view.role in ("verifier", "reviewer")}
    assert run.verdicts == ["confirmed", "needs_validation"]
    assert [key for key, text in told.items() if "the hunter's own" in text] == [("verifier", 89)]
    assert [key for key, text in told.items() if "reproduced in this run" in text] == [
        ("verifier", 78),
        ("reviewer", 78),
    ]
    receipts = told["reviewer", 89].partition("# Receipt of")[2].partition("\n# Other")[0].partition("\n# Source")[0]
    assert "('salaries',)" in receipts and len(receipts) < 3000


@pytest.mark.docker
def test_replay_does_not_call_a_record_fixed_while_another_place_is_as_it_was(audit, tmp_path):
    def twice(view, result):
        for claim in (each["claim"] for each in result["candidates"]):
            claim["places"] = [claim["root_cause"] | {"line": 13, "quote": "int(limit)"}]
        return result

    run, app = audit(script(INJECTION, hunter=twice), sandbox=True), typer.Typer()
    app.command()(replay.command)
    bound = APP.replace("""'{words}'")""", """?", [words])""")
    for source, expected in ((bound, "could_not_run"), (bound.replace("{int(limit)}", "9"), "fixed")):
        (tmp_path / "target" / "app.py").write_text(source)
        said = CliRunner().invoke(app, [str(run.folder), "--against", str(tmp_path / "target"), "--json"]).stdout
        assert [each["result"] for each in json.loads(said)["results"]] == [expected]
