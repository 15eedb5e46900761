import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from tests.support import runs
from tests.support.shown import MARKDOWN, Page, markdown_text
from vulnhunt.formats import layout
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.reports import markdown, wording
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.markdown import render_markdown

PIECES = [*"\\`*_[]()<>|~#&;!-+=.1a$: \n\t\r\x1b\u202e", "```", "---", "&amp;", "<b>", "www.", "http://", "@", "    "]
MARKUP = st.lists(st.sampled_from(PIECES), min_size=1, max_size=12).map("".join)
BARE_ADDRESS = re.compile(r"://|www\.|@")


def tags(source):
    return [tag for tag, _ in Page(MARKDOWN.render(source)).tags if tag != "code"]


def section(report, heading):
    return report.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def test_the_report_keeps_the_three_verdicts_apart():
    report = render_markdown(runs.make_run())["REPORT.md"]
    assert re.findall("^## (.*)", report, re.MULTILINE)[:3] == ["Status and limits", "Confirmed findings", "Leads"]
    findings, leads = section(report, "Confirmed findings"), section(report, "Leads")
    assert findings.index("F1 (critical)") < findings.index("F2 (high)")
    assert "Possible" not in findings
    assert "Possible SQL injection" in leads
    assert not re.search("critical|high|medium|low", leads)
    assert "Disproved" not in findings + leads
    assert "registered only in tests" in section(report, "Disproved claims")
    assert "Content-Security-Policy" in section(report, "Hardening notes")


def test_details_are_of_medium_and_above_and_the_rest_still_have_their_fix():
    files = render_markdown(runs.make_run(confirmed=5))
    detail = files["FINDINGS-DETAIL.md"]
    assert re.findall(r"^## F\d \((\w+)\)", detail, re.MULTILINE) == ["critical", "high", "medium"]
    for words in (
        '>  8      title = request.args["title"]',
        "x' OR NOT public --",
        "python3 /scratch/probe.py",
        "| Hostile input | yes | yes | exit status 0 | `agents/verifier-1/artifacts/receipt-hostile.json` |",
        "At least one private note exists.",
        "bound parameter",
    ):
        assert words in detail
    assert files["REPORT.md"].count("title as a bound parameter") == files["REPORT.md"].count("Regression case") == 5


def test_a_lead_has_its_trace_blocker_and_plan():
    leads = render_markdown(runs.make_unfinished_run())["NEEDS-VALIDATION.md"]
    for words in ("incomplete", "The query is executed.", "needs a PostgreSQL", "Start PostgreSQL", "the gateway"):
        assert words in leads


@pytest.mark.parametrize("name", ["FINDINGS-DETAIL.md", "NEEDS-VALIDATION.md"])
def test_no_file_of_a_refused_run_reads_as_clean(name):
    text = render_markdown(runs.make_refused_run())[name]
    assert "No audit pass ran." in text
    assert "None" not in text


def test_the_architecture_keeps_its_headings_and_paragraphs_and_no_other_markup():
    run = replace(runs.make_run(), architecture="## One *a*\n\nfirst\n===\n\n    second\n# no\n## Two\nthird")
    source = render_markdown(run)["architecture.md"]
    assert tags(source) == ["h1", "p", "h2", "p", "br", "p", "br", "h2", "p"]
    assert markdown_text(source).endswith("One *a* first === second # no Two third")


def test_a_long_output_is_cut_around_the_proof():
    run = runs.make_run(confirmed=1, leads=0, rejected=0)
    output = f"{'x' * 20_000}dummy private note{'y' * 20_000}"
    receipts = tuple(replace(receipt, output=output) for receipt in run.details[0].receipts)
    detail = render_markdown(runs.with_detail(run, run.details[0].fingerprint, receipts=receipts))["FINDINGS-DETAIL.md"]
    assert "xdummy private notey" in detail
    assert "earlier output is in the receipt" in detail
    assert len(detail) < 10_000


@pytest.mark.parametrize("name", layout.MARKDOWN)
def test_hostile_text_stays_text(name):
    source = render_markdown(runs.make_hostile_run())[name]
    assert all(visible(line) == line for line in source.split("\n"))
    assert "<script>window.pwned=1</script>" in markdown_text(source)
    blocks = MARKDOWN.parse(source)
    spans = [span for block in blocks for span in block.children or ()]
    assert not {token.type for token in blocks + spans} & {"html_block", "html_inline", "image", "hr", "em_open"}
    assert {span.attrs["href"] for span in spans if span.type == "link_open"} <= set(layout.MARKDOWN)
    assert not [span.content for span in spans if span.type == "text" and BARE_ADDRESS.search(span.content)]
    assert tags(source).count("h1") == 1


@pytest.mark.parametrize("place", ["{}", "## {}", "- {}", "| h | i |\n|---|---|\n| {} | end |"])
@given(value=MARKUP.filter(str.strip))
def test_any_text_shows_as_written(place, value):
    source, control = place.format(markdown.text(value)), place.format("control")
    assert tags(source) == tags(control)
    assert markdown_text(source) == markdown_text(control).replace("control", one_line(value))


@given(value=MARKUP)
def test_any_name_shows_as_written_in_a_table(value):
    source = f"| h |\n|---|\n| a {markdown.code(value)} b |"
    assert markdown_text(source) == " ".join(f"h a {visible(value)} b".split())


@given(value=MARKUP)
def test_nothing_breaks_out_of_a_block(value):
    fence, *rest = MARKDOWN.parse(f"{markdown.block(value)}\n\nafter")
    assert fence.content == wording.many_lines(value).removesuffix("\n") + "\n"
    assert [token.content for token in rest] == ["", "after", ""]


def test_ordinary_text_is_left_readable_as_plain_text():
    ordinary = "show_note() costs $1.50 & reads a/b.py -> 2.5 rows (#3)"
    assert markdown.text(ordinary) == ordinary


def test_the_other_files_recall_each_limit_and_leave_the_notices_to_the_report():
    run = runs.make_unfinished_run(no_sandbox="no engine answers", notices=("run-3 has no ledger",))
    files = render_markdown(run)
    recalled = {each.kind for each in Digest(run).statements if each.head in files["NEEDS-VALIDATION.md"]}
    assert recalled == {"status", "partial", "no_sandbox"}
