"""Stored run folders validate whatever the reports say today, and those with no hashes are still held to their facts.

more-folders-1.tar.xz has three more folders of format 1, as version 0.1.0 first rendered the runs of
`tests.support.runs`: one refused at the gate, one partial, and one incomplete with hostile text everywhere.
"""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import vulnhunt
from tests.support.folders import as_git_on_windows, blamed, edit_json, write_run
from tests.support.runs import make_run
from vulnhunt.formats.layout import MARKDOWN, METADATA, PAGE, REPORT, SARIF
from vulnhunt.reports import format_1
from vulnhunt.reports.checking import check

HERE = Path(__file__).parent
SHOWN = sorted([*MARKDOWN, PAGE])
# Fails unless each folder is valid, and would now be rendered otherwise.
VALIDATE = """
import sys
from pathlib import Path
from vulnhunt.reports.checking import check
from vulnhunt.reports.folder import render
from vulnhunt.reports.reading import read_run

for folder in map(Path, sys.argv[1:]):
    assert check(folder, folder).errors == (), folder
    for name, content in render(read_run(folder)).items():
        assert name.endswith(".json") or content != (folder / name).read_bytes(), (folder, name)
"""


@pytest.fixture
def released(tmp_path):
    folders = tmp_path / "released"
    with tarfile.open(HERE / "more-folders-1.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # from Python 3.11.4
        archive.extractall(folders)
    shutil.copytree(next(HERE.glob("format-1/home/runs/*/run-1")), folders / "complete")
    return folders


def checked(folder):
    return check(folder, folder / "no-snapshots")


def test_folders_of_every_format_validate_once_all_the_wording_has_changed(tmp_path, released):
    reports = Path(shutil.copytree(Path(vulnhunt.__file__).parent, tmp_path / "later/vulnhunt"), "reports")
    for template in (*reports.glob("templates/[A-Za]*.md.jinja"), reports / "templates/page.html.jinja"):
        template.write_text("Other words.")
    for module in reports / "digest.py", reports / "wording.py", reports / "sarif.py":
        module.write_text(re.sub(r'"(?=[A-Z][a-z]+ )', '"Now: ', module.read_text()))
    folders = [*released.iterdir(), *HERE.glob("format-*/home/runs/*/run-1"), write_run(tmp_path / "new", make_run())]
    subprocess.run([sys.executable, "-c", VALIDATE, *folders], cwd=tmp_path / "later", check=True)


def test_format_1_says_what_it_could_not_check_and_bears_windows_line_endings(released):
    as_git_on_windows(released)
    for outcome in map(checked, released.iterdir()):
        assert outcome.valid and format_1.SKIPPED in outcome.skipped


@pytest.mark.parametrize("name", [*SHOWN, SARIF])
def test_a_report_of_format_1_that_is_replaced_or_removed_fails(released, name):
    folder = released / "hostile"
    for content in b"No findings.", b"[]", (released / "complete" / name).read_bytes():
        (folder / name).write_bytes(content)
        assert blamed(checked(folder)) == [name]
    (folder / name).unlink()
    assert blamed(checked(folder)) == [name]


@pytest.mark.parametrize(
    ("folder", "old", "new"),
    [
        ("refused", "No audit pass ran", "Complete"),
        ("hostile", "This audit is incomplete", "Complete"),
        ("hostile", "A shared note can be edited", "Nothing"),
        ("hostile", "Found earlier", "Nothing"),
        ("hostile", "An earlier ledger could not be read", "Nothing"),
        ("partial", ", as a partial pass", ""),
        ("partial", "Only part of the target was in scope.", ""),
        ("partial", "5 confirmed findings", "4 confirmed findings"),
        ("partial", "3 leads", "13 leads"),
        ("partial", "1 critical", "1 low"),
        ("complete", "22 of 22 units", "23 of 23 units"),
        ("complete", "CWE-89 in store.py", "A typo"),
        ("complete", "store.py:8", "store.py:80"),
    ],
)
def test_a_report_of_format_1_that_changes_a_fact_fails(released, folder, old, new):
    path = released / folder / REPORT
    path.write_text(path.read_text().replace(old, new))
    assert blamed(checked(path.parent)) == [REPORT]


def lower(records):
    records[0]["severity"]["overall_severity"] = "low"


@pytest.mark.parametrize(
    ("folder", "name", "change", "wrong"),
    [
        ("complete", "findings.json", lower, [REPORT, SARIF, PAGE]),
        ("complete", METADATA, lambda it: it.update(partial=True), [*SHOWN[:3], SARIF, PAGE]),
        ("partial", SARIF, lambda it: it["runs"][0]["results"].pop(), [SARIF]),
        ("partial", SARIF, lambda it: it["runs"][0]["results"][0].update(suppressions=[{}]), [SARIF]),
        ("hostile", SARIF, lambda it: it["runs"][0]["invocations"][0].update(executionSuccessful=True), [SARIF]),
    ],
)
def test_json_of_format_1_that_its_reports_contradict_fails(released, folder, name, change, wrong):
    edit_json(released / folder / name, change)
    assert blamed(checked(released / folder)) == wrong
