import pytest

from vulnhunt.formats.run import Anchor, Triage
from vulnhunt.method.history.triage import as_of


@pytest.mark.parametrize(
    ("state", "until", "code", "today", "suppresses", "reopened"),
    [
        ("accepted", None, "same", "2099-01-01", True, False),
        ("false-positive", None, "other", "2026-03-01", False, True),
        ("accepted", None, "", "2026-03-01", False, True),
        ("accepted", "2026-03-01", "same", "2026-03-01T23:59:59Z", True, False),
        ("accepted", "2026-03-01", "same", "2026-03-02T00:00:00Z", False, True),
        ("open", None, "other", "2026-03-01", False, False),
    ],
)
def test_a_decision_holds_until_its_code_changes_or_its_last_day_ends(state, until, code, today, suppresses, reopened):
    decision = Triage(state=state, reason="r", author="a", decided_at="2026-01-05", until=until, code="same")
    anchor = Anchor(file="a.py", line=1, symbol="f", family="secret", statement="s", ordinal=0, code=code)
    now = as_of(decision, anchor, None, today)
    assert (now.suppresses, bool(now.reopened), now.state) == (suppresses, reopened, state)
