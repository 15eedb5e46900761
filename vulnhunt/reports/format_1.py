"""The reports of a format 1 folder have no hashes, so they are held to the facts of its JSON.

Those folders are written already. So the few phrases here are theirs and never change, and nothing here may depend on
how reports are made today.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from urllib.parse import unquote

from vulnhunt.formats.layout import ARCHITECTURE, FINDINGS_DETAIL, NEEDS_VALIDATION, PAGE, REPORT, SARIF
from vulnhunt.formats.records import Rejected
from vulnhunt.formats.run import Run
from vulnhunt.formats.shapes import quoted
from vulnhunt.formats.terms import visible
from vulnhunt.reports.access import Folder, FolderError

SKIPPED = (
    "Whether the reports or the JSON were edited: format 1 has no hashes of them. They were compared only on the "
    "run's status, limits and counts, and on each result's title and place."
)
_ESCAPE = re.compile(r"\\u[0-9a-f]{4}|\\U[0-9a-f]{8}")


def report_errors(folder: Folder, run: Run) -> Iterator[str]:
    for name, facts in _facts(run).items():
        try:
            text = folder.read(name).decode(errors="replace")
        except FolderError as error:
            yield str(error)
            continue
        words = _words(html.unescape(re.sub("<[^<>]*>", " ", text)) if name == PAGE else text)
        missing = (fact for fact in dict.fromkeys(facts) if _words(visible(fact)) not in words)
        if fact := next(missing, None):
            yield f"{name}: does not say {quoted(fact)}, as the JSON files do"
    if run.metadata.agents_spent and not _sarif_agrees(folder, run):
        yield f"{SARIF}: is not what the JSON files give"


def _words(text: str) -> str:
    """Without what markup and escaping change."""
    return " ".join(["", *re.findall(r"[^\W_]+", _ESCAPE.sub(" ", text).upper()), ""])


def _facts(run: Run) -> dict[str, list[str]]:
    """What each report must say."""
    metadata = run.metadata
    if not metadata.agents_spent:
        return {REPORT: [metadata.run_id, "No audit pass ran"]}
    status = "Complete, as a partial pass" if metadata.partial else "Complete"
    status = status if metadata.run_status == "complete" else "This audit is incomplete"
    whole = [metadata.run_id, status, metadata.no_sandbox, *metadata.notices, *_counts(run)]
    whole += ["Complete. The run reached its end, and every candidate"] if status == "Complete" else []
    whole += (each for each in metadata.partial_reasons if each != "the run ended before its work was done")
    whole += (fact for each in metadata.unvalidated for fact in (each.title, f"{each.file}:{each.line}"))
    whole += (each.title for each in metadata.earlier if not each.closed_in)
    detailed, leads = [status], [status]
    for record in run.findings:
        said = record.title, f"{record.evidence[0].file}:{record.evidence[0].line}"
        whole += said
        detailed += said if record.level in ("medium", "high", "critical") else ()
        leads += said if record.verdict == "needs_validation" else ()
    others = {FINDINGS_DETAIL: detailed, NEEDS_VALIDATION: leads, ARCHITECTURE: [run.architecture]}
    return {REPORT: whole, PAGE: whole, **others}


def _counts(run: Run) -> Iterator[str]:
    verdicts = Counter(record.verdict for record in run.findings)
    for number, noun in ((verdicts["confirmed"], "confirmed finding"), (verdicts["needs_validation"], "lead")):
        if number:
            yield f"{number:,} {noun}{'s' * (number > 1)}"
    suppressed = {detail.fingerprint for detail in run.details if detail.suppressed}
    levels = Counter(record.level for record in run.findings if record.fingerprint not in suppressed)
    yield from (f"{number:,} {level}" for level, number in levels.items() if level)
    rejected = {record.fingerprint for record in run.findings if isinstance(record, Rejected)}
    units = [unit for unit in run.ledger if unit.status != "not_applicable"]
    answered = (unit for unit in units if unit.status in ("covered", "candidate"))
    if examined := sum(not (unit.unresolved and rejected.issuperset(unit.result_fingerprints)) for unit in answered):
        yield f"{examined:,} of {len(units):,}"


def _sarif_agrees(folder: Folder, run: Run) -> bool:
    wanted = {
        record.fingerprint: (record.verdict, f"CWE-{detail.cwe}", record.level, root.file, root.line, detail.suppressed)
        for record, detail in zip(run.findings, run.details, strict=True)
        if not isinstance(record, Rejected) and (root := record.evidence[0])
    }
    try:
        (scan,) = folder.json(SARIF)["runs"]
        for result in scan["results"]:
            place = result["locations"][0]["physicalLocation"]
            said = (
                *map(result["properties"].get, ("verdict", "cwe", "severity")),
                unquote(place["artifactLocation"]["uri"]),
                place["region"]["startLine"],
                bool(result["suppressions"]),
            )
            if said != wanted.pop(result["partialFingerprints"]["vulnhunt/v1"]):
                return False
        complete, stated = scan["invocations"][0]["executionSuccessful"], scan["properties"]
        ending = complete, stated["partial"], stated["results_left_out"]
    except (LookupError, TypeError, ValueError, AttributeError):
        return False
    return ending == (run.metadata.run_status == "complete", run.metadata.partial, len(wanted))
