import json
import os

import pytest
from msgspec.structs import replace

from tests.support.folders import edit_json, write_run
from tests.support.runs import make_refused_run, make_run, make_unfinished_run, with_metadata
from vulnhunt.errors import InputError
from vulnhunt.formats.documents import FILE_BYTES_MAX, Limits, split
from vulnhunt.formats.layout import FINDINGS
from vulnhunt.formats.run import FileCoverage
from vulnhunt.reports.folder import InvalidRunError, render
from vulnhunt.reports.reading import read_run


@pytest.fixture
def folder(tmp_path):
    return write_run(tmp_path / "run", make_run())


def test_a_run_that_started_an_agent_has_every_file_and_its_metadata_last():
    run = make_unfinished_run()
    files = render(run)
    assert set(files) == {
        *("run-metadata.json", "architecture.md", "coverage-ledger.json", "coverage-files.json", "findings.json"),
        *("finding-details.json", "REPORT.md", "FINDINGS-DETAIL.md", "NEEDS-VALIDATION.md", "report.html"),
        "findings.sarif",
    }
    assert list(files)[-1] == "run-metadata.json"
    assert list(json.loads(files["finding-details.json"])) == [record.fingerprint for record in run.findings]


def test_the_promised_keys_are_written_even_when_empty():
    metadata = json.loads(render(make_refused_run(budget=None))["run-metadata.json"])
    assert metadata.keys() >= {"format_version", "run_id", "repo", "target", "source_ref", "profile", "scope_paths"}
    assert metadata.keys() >= {"selected_companion_files", "prior_run_paths", "shared_file_owners", "partial"}
    assert (metadata["budget"], metadata["agents_spent"]) == (None, 0)
    assert metadata["execution_policy"] == "sandboxed-source-and-local-only"


def test_a_run_with_nothing_to_show_has_no_empty_findings_to_mistake_for_a_clean_result():
    assert set(render(make_run(run_status="in_progress"))) == {"run-metadata.json"}
    assert set(render(make_refused_run())) == {"run-metadata.json", "REPORT.md"}


@pytest.mark.parametrize("part", ["ledger", "findings"])
def test_a_run_that_breaks_a_format_is_not_rendered(part):
    run = make_run()
    with pytest.raises(InvalidRunError, match="out of order"):
        render(replace(run, **{part: getattr(run, part)[::-1]}))


@pytest.mark.parametrize("run", [make_run(hostile=True), make_unfinished_run(), make_refused_run()])
def test_a_run_is_read_back_as_it_was(tmp_path, run):
    assert read_run(write_run(tmp_path, run)) == run


def test_a_file_name_that_is_not_utf8_does_not_break_the_run(tmp_path):
    run = make_run()
    run = replace(run, files=(*run.files, FileCoverage(path="z:\udcff", state="skipped", reason="its name")))
    assert read_run(write_run(tmp_path, run)) == run


def test_parts_are_cut_by_count_and_at_exactly_the_size_limit():
    assert [json.loads(part) for part in split(range(5), Limits(2))] == [[0, 1], [2, 3], [4]]
    assert split([], Limits(2)) == (b"[]\n",)
    room = FILE_BYTES_MAX - len(split(["", ""], Limits(2))[0])
    assert [len(part) for part in split(["x" * room, ""], Limits(2))] == [FILE_BYTES_MAX]
    assert len(split(["x" * room, "x"], Limits(2))) == 2


def test_findings_past_the_limit_go_on_in_parts_and_the_report_says_so(tmp_path):
    run = make_run(confirmed=0, leads=0, rejected=3)
    run = replace(run, findings=tuple(replace(each, claimed_root_cause="x" * (3 << 20)) for each in run.findings))
    write_run(tmp_path, run)
    assert {path.stem for path in tmp_path.glob("*-[0-9].json")} == {"findings-2", "findings-3"}
    assert "findings-2.json" in (tmp_path / "REPORT.md").read_text().replace("\\", "")
    assert read_run(tmp_path) == run
    (tmp_path / "findings-2.json").unlink()
    with pytest.raises(InputError, match=r"findings-2\.json: is missing"):
        read_run(tmp_path)


def test_parts_that_are_each_valid_must_also_follow_on():
    part = json.loads(render(make_run())["findings.json"])
    (error,) = FINDINGS.whole_errors({"findings.json": part, "findings-2.json": part[-1:]})
    assert "must sort after the last one of findings.json" in error


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run-metadata.json", lambda it: it.update(format_version=99, profile=[]), "format_version 99.*Upgrade"),
        ("run-metadata.json", lambda it: it.update(format_version="1"), "format_version: must be"),
        ("run-metadata.json", lambda it: it.clear(), "vulnhunt did not write"),
        ("run-metadata.json", lambda it: it.pop("agents_spent"), '"agents_spent" is missing'),
        ("run-metadata.json", lambda it: it.update(run_status="clean"), "run_status"),
        ("findings.json", lambda it: it[0].pop("title"), r'findings.json: \$\[0\]: the key "title"'),
        ("findings.json", lambda it: it.clear(), "is not in findings.json"),
        ("finding-details.json", lambda it: it.popitem(), "has nothing for"),
        ("coverage-files.json", lambda it: it[0].update(state="fine"), "coverage-files.json"),
    ],
)
def test_a_damaged_folder_is_refused_with_the_cause(folder, name, change, message):
    edit_json(folder / name, change)
    with pytest.raises(InputError, match=message):
        read_run(folder)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path.symlink_to(path.with_name("moved")), "is a link"),
        (os.mkfifo, "not a regular file"),
        (os.mkdir, "not a regular file"),
        (lambda path: None, "is missing"),
        (lambda path: (path.touch(), os.truncate(path, 1 << 40)), "larger than 256 MiB"),
        (lambda path: path.write_text("[" * 100_000), "nested"),
    ],
)
def test_rule_3_only_regular_files_within_the_limits_are_opened(folder, make, message):
    (folder / "finding-details.json").rename(folder / "moved")
    make(folder / "finding-details.json")
    with pytest.raises(InputError, match=message):
        read_run(folder)


def test_too_many_parts_are_refused_before_any_is_read(folder):
    (folder / "coverage-ledger-101.json").touch()
    with pytest.raises(InputError, match="limit of 100 parts"):
        read_run(folder)


def test_a_run_in_progress_is_only_its_metadata(tmp_path):
    run = with_metadata(make_run(), run_status="in_progress")
    assert read_run(write_run(tmp_path, run)).ledger == ()
