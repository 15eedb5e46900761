"""Following an earlier record's files and lines into today's source."""

import pytest

from tests.support.histories import APP, BOUND, COMMENTED, DELETED, SINK, STORE, audit
from tests.support.targets_in_memory import MemorySource
from vulnhunt.method.history import moves

RUN = audit(APP, finds=SINK)
(RECORD,), (DETAIL,) = RUN.findings, RUN.details


@pytest.mark.parametrize(
    ("now", "renames", "same"),
    [
        ({"a": "1"}, {}, True),
        ({"a": "2"}, {}, False),
        ({"b": "1"}, {"a": "b"}, True),
        ({"b": "1", "c": "1"}, {}, False),
        ({"a": "2", "b": "1"}, {}, False),
        ({}, {}, False),
    ],
    ids=["same", "edited", "renamed", "two copies", "copied, then edited", "deleted"],
)
def test_a_rename_is_one_new_file_with_the_contents_of_one_that_is_gone(now, renames, same):
    contents = moves.Contents({"a": "1"}, now)
    assert (contents.renames, contents.same(["a"])) == (renames, same)


def test_a_file_that_has_a_hash_at_neither_moment_is_not_the_same():
    assert not moves.Contents({}, {}).same(["a"])


@pytest.mark.parametrize(
    ("files", "moved"),
    [
        (COMMENTED, {}),
        (DELETED | {"notes.py": f"#\n{STORE}"}, {"store.py": "notes.py"}),
        (DELETED | {"notes.py": f"#\n{STORE}", "other.py": f"##\n{STORE}"}, {}),
        (APP | {"copy.py": STORE}, {}),
    ],
)
def test_an_edited_file_is_followed_to_the_only_home_of_its_symbol(files, moved):
    assert moves.moves(RECORD, DETAIL, MemorySource(files).target, {}) == moved


@pytest.mark.parametrize(
    ("text", "line"),
    [
        (COMMENTED["store.py"], 5),
        (STORE.replace(SINK, "    run( sql+name )  # spaced"), 4),
        (STORE.replace("search", "find"), 4),
        (BOUND["store.py"], None),
        (BOUND["store.py"] + f"def other():\n{SINK}\n", None),
    ],
    ids=["moved", "reformatted", "function renamed", "rewritten", "a twin elsewhere"],
)
def test_a_root_cause_stands_where_its_statement_does(text, line):
    source = MemorySource({"store.py": text})
    assert moves.root_cause_now(DETAIL.anchor, source.text["store.py"], source.target) == line


@pytest.mark.parametrize(
    ("text", "line"),
    [(f"def a():\n    pass\n    pass\n{SINK}\n{STORE}", 8), (BOUND["store.py"], None)],
    ids=["its own symbol before a nearer twin", "gone"],
)
def test_a_step_is_on_the_line_that_reads_as_its_own_did(text, line):
    source = MemorySource({"store.py": text})
    step = moves.step_now(RECORD.trace[0], "store.py", DETAIL, source.text["store.py"], source.target)
    assert (step and step.line) == line
