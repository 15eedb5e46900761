"""--leads: each alert of another scanner ends with a verdict, or with the reason for having none."""

import orjson
import pytest

from bench.scripted_model import Auditor
from tests.support.repositories import REJECTS, Repository


def sarif(path, *alerts):
    results = [
        {
            "ruleId": rule,
            "message": {"text": f"Look at {file}."},
            "locations": [{"physicalLocation": {"artifactLocation": {"uri": file}, "region": {"startLine": line}}}],
        }
        for rule, file, line in alerts
    ]
    rules = [{"id": name, "properties": {"tags": ["CWE-89"]}} for name in dict.fromkeys(each[0] for each in alerts)]
    run = {"tool": {"driver": {"name": "scanner", "rules": rules}}, "results": results}
    path.write_bytes(orjson.dumps({"version": "2.1.0", "runs": [run]}))
    return path


def test_alerts_merge_by_root_cause_and_the_others_say_why_they_have_no_verdict(tmp_path):
    places = [
        ("store.py", 8),
        ("server.py", 13),
        ("store.py", 12),
        ("tools/clock.py", 2),
        ("store.py", 99),
        ("no.py", 1),
    ]
    leads = sarif(tmp_path / "in.sarif", *(("sql", *place) for place in places))
    run = Repository(tmp_path).audit("--leads", leads, "--scope", "store.py", "--scope", "server.py")
    alerts = {(alert.file, alert.line): alert for alert in run.metadata.alerts}
    sink, caller, safe, outside, stale, missing = (alerts[place] for place in places)
    assert sink.fingerprint == caller.fingerprint == run.detail.fingerprint
    assert sink.outcome == "needs_validation"
    assert [each.unit_status for each in (safe, outside, stale, missing)] == ["candidate", "out_of_scope", None, None]
    assert all(each.outcome and not each.fingerprint for each in (safe, outside, stale, missing))


@pytest.mark.slow
def test_an_alert_wakes_a_resting_unit_and_is_held_to_the_same_bar(tmp_path):
    repo = Repository(tmp_path)
    repo.audit(model=Auditor())
    run = repo.audit(
        "--leads", sarif(tmp_path / "in.sarif", ("sql", "store.py", 8)), "--fail-on", "lead", model=REJECTS
    )
    assert [unit.attack_class for unit in run.run.ledger if unit.status != "deferred"] == ["Injection"]
    assert any("store.py:8 scanner reports sql" in view.opening for view in run.views if view.role == "hunter")
    assert (run.code, [alert.outcome for alert in run.metadata.alerts]) == (0, ["rejected"])
