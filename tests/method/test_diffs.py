"""What a --diff run says that it left out, and which findings it takes for older than the change."""

import pytest

from tests.support.histories import APP, SINK, audit, confirmed
from tests.support.targets_in_memory import MemorySource
from vulnhunt.agents.library import load_library
from vulnhunt.method.history import diffs
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.state.rows import AtBase, Spec
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff, Range

RUN = audit(APP, finds=SINK)
LEAD, HIGH = RUN.findings[0], confirmed(RUN).findings[0]


@pytest.mark.parametrize(
    ("record", "at_base", "line", "old"),
    [
        (LEAD, AtBase(None, "search"), 1, True),
        (LEAD, AtBase("high", "search"), 1, True),
        (HIGH, AtBase("high", "search"), 1, True),
        (HIGH, AtBase("critical", "search"), 1, True),
        (HIGH, AtBase("medium", "search"), 1, False),
        (HIGH, AtBase(None, "search"), 1, False),
        (LEAD, AtBase(None, "search"), 4, False),
        (LEAD, AtBase(None, "another_entry"), 1, False),
        (LEAD, None, 1, False),
    ],
)
def test_a_finding_is_old_if_it_was_known_at_the_base_and_is_neither_edited_nor_worse(record, at_base, line, old):
    assert diffs.predates(record, at_base, Lines([Range("store.py", line, line)])) == old


def left_out(diff, scope=()):
    purposes = {"test_a.py": "test", "vendor.py": "vendored", "NOTES": "other"}
    source = MemorySource(APP | dict.fromkeys(purposes, "x\n"), purposes=purposes, diff=diff)
    planner = Planner(Spec(target="t", repo="r", scope=scope), source.target, load_library(), diff and diff.changed)
    return list(diffs.left_out(source.manifest, planner.first_ledger()))


def test_each_changed_file_that_no_unit_examines_is_named_once_with_its_kind():
    missed = ["test_a.py", "vendor.py", "tools/clock.py", "NOTES"]
    changed = tuple(Range(path, 1, 1) for path in ("store.py", *missed))
    reasons = left_out(Diff(base="main", changed=changed, deleted=("old.py",), skipped=("a.png",)), ("store.py",))
    assert [each.rpartition(": ")[2] for each in reasons] == ["old.py", "a.png", *missed]


def test_an_empty_diff_is_a_reason_and_an_examined_one_is_none():
    assert len(left_out(Diff(base="main", changed=()))) == 1
    assert left_out(Diff(base="main", changed=(Range("store.py", 1, 1),))) == left_out(None) == []
