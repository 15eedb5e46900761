import re
from pathlib import Path

from tests.support import runs
from tests.support.shown import terminal_text
from vulnhunt.formats.terms import visible


def test_the_summary_has_findings_leads_gaps_and_the_report_in_that_order():
    text = terminal_text(runs.make_run())
    parts = [
        "F1  critical  SQL injection in GET /users  notes/views/users.py:9",
        "L1  P1  Possible SQL injection in GET /exports  notes/views/exports.py:9",
        "Not looked at: 6 of 34 units; 2 more looked at but not settled",
        "Report: /runs/run-1/REPORT.md",
        "/runs/run-1/report.html",
    ]
    assert sorted(parts, key=text.index) == parts
    assert "Disproved" not in text


def test_a_large_run_fits_a_screen_and_counts_what_it_leaves_out():
    text = terminal_text(runs.make_unfinished_run(units=2000, confirmed=100, leads=50))
    assert len(text.splitlines()) <= 45
    named = len(re.findall(r"^  [FL]\d", text, re.MULTILINE))
    assert named + sum(map(int, re.findall(r"and (\d+) more(?: in the report)?$", text, re.MULTILINE))) == 150
    missed = re.search(r"Not looked at: (\d+)", text)
    assert sum(map(int, re.findall(r"^ +(\d+)  ", text, re.MULTILINE))) == int(missed[1])


def test_a_refused_run_names_only_the_file_that_it_has():
    text = terminal_text(runs.make_refused_run())
    assert "REPORT.md" in text
    assert "report.html" not in text


def test_a_path_is_never_wrapped():
    folder = Path("/a folder with spaces" * 5)
    assert f"{folder}/REPORT.md\n" in terminal_text(runs.make_run(), folder, width=40)


def test_hostile_text_stays_text():
    run, folder = runs.make_hostile_run(), Path("/runs/\x1b[2J\n[bold]x")
    text = terminal_text(run, folder)
    assert all(visible(line) == line for line in text.split("\n"))
    assert "[red]rich[/red]" in text
    assert "/runs/\\u001b[2J\\u000a[bold]x" in text
    coloured = terminal_text(run, folder, force_terminal=True, color_system="standard")
    assert coloured != text
    assert re.sub(r"\x1b\[[\d;]*m", "", coloured) == text
