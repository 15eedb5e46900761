import json
import os
import subprocess
import sys

import pytest

from tests.support.folders import edit_json, write_run, write_snapshot
from tests.support.runs import make_run, make_unfinished_run
from vulnhunt.cli.app import main


@pytest.fixture
def validate(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["vulnhunt", "validate", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            main()
        printed = capsys.readouterr()
        return exit_.value.code, printed.out + printed.err

    return run


@pytest.mark.slow
def test_rule_1_a_valid_run_exits_0_with_one_line(tmp_path, home):
    run = make_run()
    write_run(tmp_path, run)
    write_snapshot(home / "snapshots", run)
    done = subprocess.run([sys.executable, "-m", "vulnhunt", "validate", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, f"{tmp_path} is valid: 4 records and 36 units.\n", "")


def test_a_valid_folder_does_not_pass_for_a_complete_run_or_a_full_check(tmp_path, validate):
    code, printed = validate(write_run(tmp_path, make_unfinished_run()))
    assert code == 0 and "The run itself is incomplete." in printed and "skipped: Whether the excerpts" in printed


def test_rule_1_a_broken_rule_exits_1_and_says_where(tmp_path, validate):
    path = write_run(tmp_path, make_run()) / "findings.json"
    edit_json(path, lambda records: records[1]["trace"][0].update(kind="\x1b[2J[red]"))
    code, printed = validate(path)
    assert code == 1 and "findings.json: $[1].trace[0].kind: " in printed and '"\\u001b[2J[red]"' in printed
    code, printed = validate(tmp_path, "--json")
    outcome = json.loads(printed)
    assert (code, outcome["valid"], outcome["kind"], len(outcome["errors"])) == (1, False, "run", 1)


@pytest.mark.parametrize(
    ("content", "code", "message"),
    [
        (b"[]", 0, "is valid: 0 records"),
        (b"\xef\xbb\xbf[]", 0, "byte order mark"),
        (b"", 1, "is empty"),
        (b"[{]", 1, "line 1, column 3"),
        (b'{"findings": []}', 1, "unrelated format"),
        (b'[{"verdict": "rejected", "reason": "No."}]', 1, "older findings format"),
        (b"[" + b"0," * 3_000_000 + b"0]", 1, "larger than 5 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_is_named_for_what_it_is(tmp_path, validate, content, code, message):
    (tmp_path / "findings.json").write_bytes(content)
    status, printed = validate(tmp_path / "findings.json")
    assert status == code and message in printed


@pytest.mark.parametrize(
    ("name", "message"),
    [("gone", "does not exist"), (".", "not a run folder"), ("pipe", "not a regular file"), ("REPORT.md", "Name the")],
)
def test_rule_3_what_cannot_be_checked_exits_2(tmp_path, validate, name, message):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "REPORT.md").touch()
    code, printed = validate(tmp_path / name)
    assert code == 2 and message in printed


def test_a_newer_format_exits_2(tmp_path, validate):
    edit_json(write_run(tmp_path, make_run()) / "run-metadata.json", lambda it: it.update(format_version=99))
    code, printed = validate(tmp_path)
    assert code == 2 and "Upgrade vulnhunt" in printed
