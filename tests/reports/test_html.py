from collections import Counter

from msgspec.structs import replace

from tests.support import runs
from tests.support.shown import Page, page_text
from vulnhunt.formats.records import Step
from vulnhunt.formats.run import Excerpt, FileCoverage
from vulnhunt.formats.terms import visible
from vulnhunt.method.target import classes
from vulnhunt.reports import maps
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.html import render_html


def test_hostile_text_adds_no_element_attribute_or_hidden_character():
    html = render_html(runs.make_hostile_run())
    tags = Page(html).tags
    names = Counter(name for name, _ in tags)
    assert (names["script"], names["style"], names["img"]) == (1, 1, 0)
    assert not [key for _, attributes in tags for key in attributes if key.startswith("on") or key in ("src", "style")]
    assert all(visible(line) == line for line in html.split("\n"))
    assert runs.HOSTILE_FOLDER in page_text(html)


def test_every_link_leads_somewhere_on_the_page():
    tags = Page(render_html(runs.make_hostile_run())).tags
    ids = [f"#{attributes['id']}" for _, attributes in tags if "id" in attributes]
    assert len(set(ids)) == len(ids)
    assert {attributes["href"] for _, attributes in tags if "href" in attributes} <= set(ids)


def test_a_candidate_shows_as_its_verdict_and_one_with_none_is_not_shown_as_clear():
    run = runs.make_unfinished_run(confirmed=1)
    outcomes = zip(run.ledger, Digest(run).coverage.outcomes, strict=True)
    shown = sorted(outcome for unit, outcome in outcomes if unit.status == "candidate")
    assert shown == ["confirmed", "lead", "nothing", "unchecked"]


def test_a_gap_is_not_hidden_by_a_covered_unit_in_the_same_cell():
    covered, missed = (runs.make_unit("a.py", classes.INJECTION, status) for status in ("covered", "deferred"))
    companion = runs.make_unit("a.py", "CLIENT-SIDE.md#DOM injection", "planned")
    run = replace(runs.make_run(), ledger=(companion, covered, replace(missed, boundary="A member")))
    ordinary, other = maps.grids(run.ledger, Digest(run))
    assert [mark.outcome for mark in ordinary.rows[0].cells[0]] == ["nothing", "missed"]
    assert (other.title, other.classes) == ("Client side", ("DOM injection",))


def test_a_trace_is_laid_over_its_source_and_survives_a_missing_excerpt():
    run = runs.make_run(confirmed=1, leads=0, rejected=0)
    record, detail = run.findings[0], run.details[0]
    trace = (Step("entrypoint", "a.py", 2, "f", "in"), Step("propagation", "b.py", 7, "g", "on"), record.trace[-1])
    excerpts = (Excerpt(file="a.py", line=2, first=1, lines=("one", "two")), *detail.excerpts)
    run = replace(run, findings=(replace(record, trace=trace),), details=(replace(detail, excerpts=excerpts),))
    text = page_text(render_html(run))
    assert "a.py 1one 2two 1. Input arrives in b.py 7 2. Passed on on notes/views/notes.py 5" in text
    assert text.count("rows = database().execute(query).fetchall() 3. Takes effect") == 1


def test_a_huge_or_deep_tree_is_cut_but_still_counts_every_line():
    paths = [f"d{number % 50}/f{number}.py" for number in range(10_000)] + ["a/" * 2000 + "deep.py"]
    files = tuple(FileCoverage(path=path, state="partly_read", reason="", lines=4, lines_read=1) for path in paths)
    tree = maps.file_tree(files)
    assert (tree.lines, tree.lines_read, len(tree.folders)) == (40_004, 10_001, 51)
    html = render_html(replace(runs.make_run(), files=files))
    assert html.count('class="file"') < maps.TREE_ROWS_MAX + 100
    assert "200 more here, listed in coverage-files.json" in html
    assert "deep.py" in render_html(replace(runs.make_run(), files=files[-1:]))
