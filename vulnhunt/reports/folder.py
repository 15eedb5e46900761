"""The files of a run folder, from a `Run`."""

import hashlib

import msgspec

from vulnhunt.formats import layout
from vulnhunt.formats.documents import encode, limit_errors, parse
from vulnhunt.formats.run import FORMAT_VERSION, Run
from vulnhunt.reports.html import render_html
from vulnhunt.reports.markdown import render_markdown
from vulnhunt.reports.sarif import render_sarif


class InvalidRunError(Exception):
    """The run's findings or ledger break their format. That is our bug, and such a run is not complete."""


def render(run: Run) -> dict[str, bytes]:
    """Every file of the run folder but the artifacts, by name.

    run-metadata.json comes last. Written in this order, a folder never says that its run has ended before
    the other files are there.
    """
    files = {} if run.metadata.run_status == "in_progress" else _results(run)
    metadata = msgspec.to_builtins(run.metadata) | {
        "format_version": FORMAT_VERSION,  # also of a run that an earlier version accepted
        "architecture": run.architecture,  # architecture.md is escaped for display
        layout.FILE_HASHES: {name: hashlib.sha256(content).hexdigest() for name, content in files.items()},
    }
    return files | {layout.METADATA: encode(metadata | {layout.OWN_HASH: layout.own_hash(metadata)})}


def _results(run: Run) -> dict[str, bytes]:
    texts = render_markdown(run)
    if not run.metadata.agents_spent:
        return {layout.REPORT: texts[layout.REPORT].encode(errors="backslashreplace")}
    texts[layout.PAGE] = render_html(run)
    return {
        **_valid_parts(layout.FINDINGS, run.findings),
        **_valid_parts(layout.LEDGER, run.ledger),
        layout.FILES: encode(run.files),
        layout.DETAILS: encode({detail.fingerprint: detail for detail in run.details}),
        layout.SARIF: render_sarif(run),
        **{name: text.encode(errors="backslashreplace") for name, text in texts.items()},
    }


def _valid_parts(kind: layout.Format, items: tuple[object, ...]) -> dict[str, bytes]:
    parts = kind.parts(items)
    errors = [f"{name}: {error}" for name, part in parts.items() for error in limit_errors(part, kind.limits)]
    errors += kind.whole_errors({name: parse(part) for name, part in parts.items()})
    if errors:
        raise InvalidRunError("; ".join(errors[:5]))
    return parts
