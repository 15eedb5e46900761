"""A run folder is held to the hashes in its metadata: no edit passes, and no later wording matters."""

import json

import pytest

from tests.support.folders import as_git_on_windows, blamed, edit_json, write_run
from tests.support.runs import make_hostile_run, make_refused_run, make_run, make_unfinished_run, make_unit
from vulnhunt.formats.documents import encode
from vulnhunt.formats.layout import FILE_HASHES, METADATA, OWN_HASH
from vulnhunt.formats.run import FORMAT_VERSION
from vulnhunt.method.target import classes
from vulnhunt.reports.checking import check
from vulnhunt.reports.folder import render

RUN = make_unfinished_run()


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", RUN)


def checked(folder):
    return check(folder, folder / "no-snapshots")


@pytest.mark.parametrize("name", [name for name in render(RUN) if name != METADATA])
def test_any_file_that_is_edited_or_removed_is_named(folder, name):
    (folder / name).write_bytes((folder / name).read_bytes() + b" ")
    assert blamed(checked(folder)) == [name]
    (folder / name).unlink()
    assert blamed(checked(folder)) == [name]


@pytest.mark.parametrize(
    "change",
    [
        lambda it: it.update(partial_reasons=[]),
        lambda it: it.update(incomplete_reason="cancelled"),
        lambda it: it.update(architecture="Other."),
        lambda it: it.update(vulnhunt_version="0.0.1"),
        lambda it: it[FILE_HASHES].pop("REPORT.md"),
        lambda it: it.pop(FILE_HASHES),
        lambda it: it.pop(OWN_HASH),
        lambda it: (it.pop(FILE_HASHES), it.pop(OWN_HASH)),
        lambda it: it.update(format_version=1),
        lambda it: (it.pop(FILE_HASHES), it.pop(OWN_HASH), it.update(format_version=1)),
    ],
)
def test_metadata_that_is_edited_or_stripped_of_its_hashes_fails(folder, change):
    edit_json(folder / METADATA, change)
    assert blamed(checked(folder)) == [METADATA]


def test_a_file_that_the_run_did_not_write_cannot_join_it(folder, tmp_path):
    (folder / "coverage-ledger-2.json").write_bytes(encode([make_unit("z.py", classes.CHAINS, "deferred")]))
    (folder / "notes of the team.md").touch()
    assert blamed(checked(folder)) == ["coverage-ledger-2.json"]
    refused = write_run(tmp_path / "refused", make_refused_run())
    (refused / "report.html").write_text("Nothing was found.")
    assert blamed(checked(refused)) == ["report.html"]


@pytest.mark.parametrize("run", [make_hostile_run(), make_refused_run()], ids=["hostile", "refused"])
def test_line_endings_and_the_metadatas_layout_are_no_edit(tmp_path, run):
    edit_json(write_run(tmp_path, run) / METADATA, lambda it: None)
    as_git_on_windows(tmp_path)
    assert checked(tmp_path).errors == ()


def test_a_run_that_an_earlier_version_accepted_ends_in_todays_format():
    assert json.loads(render(make_run(format_version=1))[METADATA])["format_version"] == FORMAT_VERSION
