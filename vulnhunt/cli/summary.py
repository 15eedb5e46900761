"""The closing summary of an audit: about one screen, however large the run."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec
from rich.console import Console
from rich.text import Text

from vulnhunt.formats.run import Run
from vulnhunt.formats.terms import one_line, some, visible
from vulnhunt.method.grouping import grouped
from vulnhunt.reports.coverage import Coverage
from vulnhunt.reports.digest import Digest
from vulnhunt.reports.entries import Entry, entries_of
from vulnhunt.reports.wording import ONE_RUN, count, cut

ROWS_MAX = 8
POINTS_MAX = 3
CHARACTERS_MAX = 400

_TONES = {"stop": "bold red", "limit": "bold yellow", "plain": "bold"}
_SEVERITIES = {"critical": "bold red", "high": "red", "medium": "yellow", "P1": "bold yellow"}


def print_summary(run: Run, folder: Path, console: Console) -> None:
    report = Digest(run)
    sections = [_status(report, console)]
    if report.ran:
        sections += [
            _entries("Confirmed findings", report.findings, console),
            _entries("Leads (not confirmed; read P1 first)", report.leads, console),
            _gaps(report.coverage, console),
        ]
    sections.append(_places(report, folder, console))
    for section in sections:
        if lines := list(section):
            # A path must stay on one line to be copied or clicked, so prose is wrapped beforehand.
            console.print(Text("\n").join([Text(), *lines]), soft_wrap=True)


def leads_of(run: Run) -> list[dict[str, object]]:
    """For `--json`, in the order of the reports."""
    return [
        {
            "fingerprint": entry.record.fingerprint,
            "title": entry.record.title,
            "file": entry.record.evidence[0].file,
            "line": entry.record.evidence[0].line,
            "places": [{"file": each.file, "line": each.line} for each in entry.record.evidence[1:]],
            "cwe": entry.detail.cwe,
            "suppressed": entry.suppressed,
            **msgspec.to_builtins(entry.urgency),
        }
        for entry in entries_of(run, "needs_validation")
    ]


def _status(report: Digest, console: Console) -> Iterator[Text]:
    yield Text(f"Audit of {_shown(report.metadata.repo)}", "bold")
    for statement in report.statements:
        yield from _wrapped(console, statement.text, head=Text(statement.head, _TONES[statement.tone]))
        for point in statement.points[:POINTS_MAX]:
            yield from _wrapped(console, point, indent="  - ")
        yield from _more(len(statement.points) - POINTS_MAX)
        if statement.advice:
            yield from _wrapped(console, statement.advice)
    yield from _wrapped(console, report.posture, head=Text("Result:", "bold"))
    unchecked = report.metadata.unvalidated
    for each in unchecked[:POINTS_MAX]:
        yield Text.assemble(("  unchecked  ", "yellow"), _shown(each.title, 100), _place(f"{each.file}:{each.line}"))
    yield from _more(len(unchecked) - POINTS_MAX)


def _entries(title: str, entries: Sequence[Entry], console: Console) -> Iterator[Text]:
    """One line each. When they do not fit, those of one title and level share a line. A few leads say more."""
    if not entries:
        return
    yield Text(title, "bold")
    apart = len(entries) <= ROWS_MAX
    rows = grouped(((entry.level, _shown(entry.record.title, 100), entry.label * apart), entry) for entry in entries)
    shown = list(rows.items())[:ROWS_MAX]
    label_width = max(len(group[0].label) for _, group in shown)
    level_width = max(len(level) for (level, _, _), _ in shown)
    for number, ((level, name, _), (first, *others)) in enumerate(shown):
        yield Text.assemble(
            f"  {first.label:{label_width}}  ",
            (f"{level:{level_width}}  " if level_width else "", _SEVERITIES.get(level, "")),
            name,
            _place(first.where),
            f" and {len(others):,} more" if others else "",
        )
        if first.places and apart:
            yield from _wrapped(console, f"Same cause at {some(first.places, 5)}", indent=" " * (label_width + 4))
        if first.urgency and not first.suppressed and apart and number < POINTS_MAX:
            way_in = f"From {cut(first.way_in, 120)}. " if first.way_in else ""
            for text in (way_in + first.urgency.reason, f"Fix: {first.urgency.advice}"):
                yield from _wrapped(console, text, indent=" " * (label_width + 4), style="dim")
    yield from _more(len(entries) - sum(len(group) for _, group in shown))


def _gaps(coverage: Coverage, console: Console) -> Iterator[Text]:
    units = coverage.units
    blocked = f"; {units.blocked:,} more looked at but not settled" if units.blocked else ""
    missed = f"{units.missed:,} of {count(units.total, 'unit')}" if units.total else "everything; no unit was planned"
    yield Text.assemble(("Not looked at: ", "bold"), missed, blocked)
    for gap in coverage.missed[:POINTS_MAX]:
        classes = some([name for name, _ in gap.classes], 2)
        yield from _wrapped(console, f"{cut(gap.reason, 160)} ({classes})", indent=f"  {gap.units:>5,}  ")
    if rest := sum(gap.units for gap in coverage.missed[POINTS_MAX:]):
        yield Text(f"  {rest:>5,}  for other reasons, given in the report")
    yield from _wrapped(console, coverage.files, indent="  ")
    yield from _wrapped(console, ONE_RUN, indent="  ")


def _places(report: Digest, folder: Path, console: Console) -> Iterator[Text]:
    if report.ran:
        yield from _wrapped(console, report.spent, head=Text("Spent:", "bold"))
    yield Text.assemble(("Report: ", "bold"), visible(str(folder / "REPORT.md")))
    if report.ran:
        yield Text(f"        {visible(str(folder / 'report.html'))}")


def _wrapped(
    console: Console, text: str, *, head: Text | None = None, indent: str = "", style: str = ""
) -> Iterator[Text]:
    whole = Text.assemble(head, " ", _shown(text)) if head else Text(_shown(text))
    for number, line in enumerate(whole.wrap(console, max(20, min(console.width, 120) - len(indent)))):
        line.rstrip()
        yield Text.assemble(" " * len(indent) if number else indent, line, style=style)


def _more(number: int) -> Iterator[Text]:
    if number > 0:
        yield Text(f"  and {number:,} more in the report")


def _place(where: str) -> Text:
    return Text(f"  {visible(where)}", "cyan")


def _shown(text: str, most: int = CHARACTERS_MAX) -> str:
    return cut(one_line(text), most)
