"""Real git takes each diff, and the result is byte for byte what the trials ran."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.source.targets import git
from vulnhunt.formats.run import SourceRef
from vulnhunt.method.contract.fixing import Edit
from vulnhunt.source.interface import SourceError
from vulnhunt.source.patches import LINES_MAX, Change, as_diff, changes_of

IN_REPOSITORY = SourceRef(snapshot="", commit="c")


def applied(root, path, before, edits, source=IN_REPOSITORY):
    (file := root / path).parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(before)
    changes = changes_of(root, [Edit(path, *each) for each in edits])
    subprocess.run(["git", "apply"], cwd=root, input=as_diff(changes, source), check=True, capture_output=True)
    assert file.read_bytes() == changes[path].after
    return file.read_bytes()


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (b"a\nb\nc\n", b"a\nx\ny\nc\n"),
        (b"a\r\nb\r\nc\r\n", b"a\r\nx\r\ny\r\nc\r\n"),
        (b"a\nb\r\nc\n", b"a\nx\r\ny\r\nc\n"),
        (b"a\rb\rc\r", b"a\rx\ry\rc\r"),
        (b"a\nb", b"a\nx\ny"),
        (b"a\r\nb", b"a\r\nx\r\ny"),
        (b"b\nc", b"x\ny\nc"),
        (b"\xef\xbb\xbfb\n", b"\xef\xbb\xbfx\ny\n"),
        (b"caf\xe9\x0c\x85\nb\n", b"caf\xe9\x0c\x85\nx\ny\n"),
    ],
)
def test_what_an_edit_leaves_keeps_its_bytes(tmp_path, before, after):
    assert applied(tmp_path, "f.py", before, [("b", "x\ny")]) == after


@pytest.mark.parametrize("path", ["two words.py", "caf\xe9/\u65e5.py", "-x/it's.py"])
def test_any_name_is_found(tmp_path, path):
    assert applied(tmp_path, path, b"a\n", [("a", "b")]) == b"b\n"


def test_a_subfolder_is_patched_from_within_whether_its_repository_owns_it_or_not(tmp_path):
    git(tmp_path, "init", "--quiet")
    owned = SourceRef(snapshot="", commit="c", prefix="web app/")
    assert applied(tmp_path / "web app", "f.py", b"a\n", [("a", "b")], owned) == b"b\n"
    assert applied(tmp_path / "download", "f.py", b"a\n", [("a", "b")], SourceRef(snapshot="")) == b"b\n"


LINES = st.lists(st.sampled_from(["a", "-- b", "\\ c", "", "\n", "\n", "\r\n", "\xe9"]), max_size=20).map("".join)


@settings(max_examples=40)
@given(LINES, LINES, LINES)
def test_git_takes_any_edit(tmp_path_factory, head, new, tail):
    after = applied(tmp_path_factory.mktemp("edit"), "f", f"{head}OLD{tail}".encode(), [("OLD", new)])
    assert after.decode().replace("\r", "") == f"{head}{new}{tail}".replace("\r", "")


@pytest.mark.parametrize(
    ("before", "old", "new", "words"),
    [
        (b"a\na\n", "a", "b", "2 times"),
        (b"a\n", "z", "b", "0 times"),
        (b"a\n", "a", "a", "change nothing"),
        (b"a\n", "a", "b\u202e", "hidden character"),
        (b"a\n", "a", "b\n" * LINES_MAX, "the limit"),
        ("a\n".encode("utf-16"), "a", "b", "binary"),
        (b"a \xe9\n", "a", "b", "not UTF-8"),
    ],
)
def test_an_edit_that_cannot_be_made_says_why(tmp_path, before, old, new, words):
    (tmp_path / "f").write_bytes(before)
    with pytest.raises(SourceError, match=words):
        changes_of(tmp_path, [Edit("f", old, new)])


def test_a_line_is_followed_to_the_likest_of_its_replacements():
    change = Change("f", b"one\nrun(text)\nlast\n", [Edit("f", "run(text)", "if bad:\n    stop()\nrun(safe(text))")])
    assert [change.successor(line)[0] for line in (1, 2, 3)] == [1, 4, 5]
