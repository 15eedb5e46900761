"""The files of a run folder, from a `Run`."""

import msgspec

from vulnhunt.formats.documents import encode, limit_errors, parse
from vulnhunt.formats.layout import DETAILS, FILES, FINDINGS, LEDGER, METADATA, PAGE, REPORT, SARIF, Format, count_parts
from vulnhunt.formats.run import Run
from vulnhunt.reports.html import render_html
from vulnhunt.reports.markdown import render_markdown
from vulnhunt.reports.sarif import render_sarif

__all__ = ["InvalidRunError", "count_parts", "render", "render_reports"]


class InvalidRunError(Exception):
    """The run's findings or ledger break their format. That is our bug, and such a run is not complete."""


def render(run: Run) -> dict[str, bytes]:
    """Every file of the run folder but the artifacts, by name.

    run-metadata.json comes last. Written in this order, a folder never says that its run has ended before
    the other files are there.
    """
    files: dict[str, bytes] = {}
    if run.metadata.run_status != "in_progress" and run.metadata.agents_spent:
        files |= _valid_parts(FINDINGS, run.findings) | _valid_parts(LEDGER, run.ledger)
        files[FILES] = encode(run.files)
        files[DETAILS] = encode({detail.fingerprint: detail for detail in run.details})
        files[SARIF] = render_sarif(run)
    # architecture.md is escaped for display, so the text that it was made from is kept here.
    metadata = msgspec.to_builtins(run.metadata) | {"architecture": run.architecture}
    return files | render_reports(run) | {METADATA: encode(metadata)}


def render_reports(run: Run) -> dict[str, bytes]:
    """The files that are for people to read."""
    if run.metadata.run_status == "in_progress":
        return {}
    markdown = render_markdown(run)
    texts = {**markdown, PAGE: render_html(run)} if run.metadata.agents_spent else {REPORT: markdown[REPORT]}
    return {name: text.encode(errors="backslashreplace") for name, text in texts.items()}


def _valid_parts(kind: Format, items: tuple[object, ...]) -> dict[str, bytes]:
    parts = kind.parts(items)
    errors = [f"{name}: {error}" for name, part in parts.items() for error in limit_errors(part, kind.limits)]
    errors += kind.whole_errors({name: parse(part) for name, part in parts.items()})
    if errors:
        raise InvalidRunError("; ".join(errors[:5]))
    return parts
