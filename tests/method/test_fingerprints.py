import pytest

from tests.support.targets_in_memory import MemorySource
from vulnhunt.method.target.fingerprints import anchor_at, fingerprint_of, recognise
from vulnhunt.method.target.weaknesses import family_of

CODE = """\
def search(term):
    log(term)
    return db.execute("SELECT " + term)
"""


def locate(code, needle, path="app.py", cwe=89, nth=0):
    source = MemorySource({path: code})
    line = [number for number, text in enumerate(source.text[path], 1) if needle in text][nth]
    return *anchor_at(path, line, family_of(cwe), source.text[path], source.symbols(path)), source.target


def fingerprint(*args, **kwargs):
    return fingerprint_of(locate(*args, **kwargs)[0])


def test_the_recipe_is_frozen_because_users_store_fingerprints():
    assert fingerprint(CODE, "execute") == "query:027c052a7d1b09ec"


@pytest.mark.parametrize(
    ("code", "needle"),
    [
        ("import os\n\n\n" + CODE, "execute"),
        (CODE.replace("log(term)", "term = term.strip()\n    audit(term)"), "execute"),
        (CODE.replace('"SELECT " + term)', "'SELECT '+term)  # nosec"), "execute"),
        (CODE.replace('"SELECT " + term', '\n        "SELECT " + term,\n    '), "execute"),
        (CODE.replace('"SELECT " + term', '\n        "SELECT " + term,\n    '), "SELECT"),
    ],
)
def test_moving_and_reformatting_change_nothing(code, needle):
    assert fingerprint(code, needle) == fingerprint(CODE, "execute")


def test_cwes_of_one_family_agree_and_families_differ():
    assert (
        fingerprint(CODE, "execute", cwe=943) == fingerprint(CODE, "execute") != fingerprint(CODE, "execute", cwe=862)
    )


def test_twins_differ_by_their_ordinal():
    twice = CODE + '    return db.execute("SELECT " + term)\n'
    assert fingerprint(CODE, "execute") == fingerprint(twice, "execute") != fingerprint(twice, "execute", nth=1)


def test_a_secret_has_no_part_in_its_fingerprint():
    assert fingerprint('KEY = "one"\n', "KEY", cwe=798) == fingerprint('KEY = "another"\n', "KEY", cwe=798)


@pytest.mark.parametrize(
    ("code", "path"),
    [
        (CODE, "moved/app.py"),
        (CODE.replace("def search", "def find"), "app.py"),
        (CODE.replace("SELECT ", "SELECT id "), "app.py"),
        (CODE.replace("SELECT ", "SELECT id "), "moved/app.py"),
    ],
)
def test_a_renamed_or_edited_root_cause_is_recognised(code, path):
    anchor, neighbours, target = locate(code, "execute", path)
    assert recognise(anchor, neighbours, {"old": locate(CODE, "execute")[0]}, target.has) == "old"


@pytest.mark.parametrize(
    "code", [CODE + '    db.execute("DELETE " + term)\n', CODE + CODE.replace("def search", "def other")]
)
def test_a_new_defect_beside_an_old_one_does_not_take_its_fingerprint(code):
    anchor, neighbours, target = locate(code, "execute", nth=1)
    assert recognise(anchor, neighbours, {"old": locate(CODE, "execute")[0]}, target.has) is None
