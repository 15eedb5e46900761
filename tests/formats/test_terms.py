import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from vulnhunt.formats import terms

any_text = st.text(st.characters(exclude_categories=())) | st.text(" \n\u0301e\u200b\ud800😀~\\")


@pytest.mark.parametrize(
    "path", ["a", ".env", "a b/é.py", "a/~b", "console.py", "com10", "a/ b", "e\u0301", "con\u0131n$"]
)
def test_paths_that_are_allowed(path):
    assert terms.is_path(path)


@pytest.mark.parametrize("text", [" padded\n", "a\x00b", "\x1b[31m", "\u200ba", "😀"])
def test_prose_needs_only_one_visible_character(text):
    assert terms.is_prose(text)


def test_trimming_is_not_pythons():
    assert terms.is_text("a\x85") and terms.is_text("a\x1f")
    assert not terms.is_text("a\ufeff")


def test_visible_escapes_what_a_terminal_would_obey_and_keeps_the_rest():
    shown = terms.visible("é 漢\x1b[2J\n\u202e\ud800\U000e0041")
    assert shown == "é 漢\\u001b[2J\\u000a\\u202e\\ud800\\U000e0041"


def test_a_label_that_is_already_valid_is_left_alone():
    assert terms.as_ref("app.py#café") == "app.py#café"
    assert terms.as_text("Two lines\nof a result.") == "Two lines\nof a result."


@given(any_text)
@example("")
@example("😀" * 3000)
@example("\x00" * 5000)
@example("\x1b\u0301")
def test_any_text_gives_a_valid_label_and_ref(text):
    assert terms.is_text(terms.as_text(text))
    assert terms.is_ref(terms.as_ref(text))
    assert terms.as_ref(terms.as_ref(text)) == terms.as_ref(text)


@pytest.mark.parametrize(
    "pair", [("a", " a"), ("é", "e\u0301"), ("a\x1b", "a\\u001b"), ("x" * 5000 + "1", "x" * 5000 + "2"), ("", " ")]
)
def test_texts_that_repair_to_the_same_thing_stay_distinct(pair):
    assert len(set(map(terms.as_ref, pair))) == len(set(map(terms.as_text, pair))) == 2
