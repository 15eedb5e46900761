"""findings.sarif: what is open, as SARIF 2.1.0 that suits GitHub code scanning.

GitHub closes each alert that the next upload in its category lacks, ignores suppressions, and rejects a scan that calls
itself unsuccessful. So the file holds all that is not settled and nothing that is triaged.
"""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

from msgspec import Struct

from vulnhunt.formats.documents import encode
from vulnhunt.formats.records import Confirmed, Evidence, Level, NeedsValidation, Step, rank_of
from vulnhunt.formats.run import Alert, Metadata, Run, Urgency
from vulnhunt.formats.terms import one_line
from vulnhunt.method.grouping import grouped
from vulnhunt.method.priority import UNKNOWN, lead_rank
from vulnhunt.method.target.weaknesses import UNKNOWN_CWE
from vulnhunt.reports.entries import entries_of
from vulnhunt.reports.wording import cut, way_in

FINGERPRINT_KEY = "vulnhunt/v1"
RESULTS_MAX = 25_000
GZIP_BYTES_MAX = 10_000_000
RELATED_MAX = 100
MESSAGE_CHARACTERS_MAX = 4000

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_UNANSWERED = ("planned", "in_progress", "blocked", "deferred", "out_of_scope")

# SARIF's level, and a number inside the band that GitHub shows as this severity. It has no band below low.
_SEVERITIES = {
    "critical": ("error", "9.5"),
    "high": ("error", "8.0"),
    "medium": ("warning", "5.5"),
    "low": ("note", "2.0"),
    "informational": ("note", "0.1"),
}

_Json: TypeAlias = dict[str, Any]


class _Open(Struct, frozen=True, kw_only=True):
    """A finding, a lead, another scanner's alert, or a hardening note."""

    fingerprint: str
    cwe: int
    title: str
    text: str
    advice: str
    evidence: Sequence[Evidence]  # the root cause first
    trace: Sequence[Step] = ()
    severity: Level | None = None
    urgency: Urgency | None = None
    properties: _Json = {}
    is_note: bool = False


def render_sarif(run: Run) -> bytes:
    """Findings go by severity, then leads by priority, then alerts and notes. Past a limit, the end is left off."""
    ours = sorted((*_own(run), *_earlier(run)), key=lambda each: (rank_of(each.severity), lead_rank(each.urgency)))
    results = [*ours, *_imported(run), *_notes(run)]
    kept = min(len(results), RESULTS_MAX)
    while True:
        scan = _run(run, results[:kept], len(results) - kept)
        content = encode({"$schema": _SCHEMA, "version": "2.1.0", "runs": [scan]})
        if not kept or len(content) <= GZIP_BYTES_MAX or len(zlib.compress(content, 1)) <= GZIP_BYTES_MAX:
            return content
        kept = kept * 3 // 4


def _own(run: Run) -> Iterator[_Open]:
    for entry in (*entries_of(run, "confirmed"), *entries_of(run, "needs_validation")):
        record, urgency = entry.record, entry.urgency
        if isinstance(record, Confirmed):
            advice, more = record.remediation.strategy, ""
        else:
            assert isinstance(record, NeedsValidation) and urgency
            reached = f" From {way_in(urgency)}." if urgency.route else ""
            advice = urgency.advice
            more = f" {urgency.priority}: {urgency.reason}{reached} Not confirmed: {' '.join(record.blockers)}"
        more += f" The same cause is at {', '.join(entry.places)}." if entry.places else ""
        if not entry.suppressed:
            yield _Open(
                fingerprint=record.fingerprint,
                cwe=entry.detail.cwe,
                title=record.title,
                text=f"{cut(record.description, MESSAGE_CHARACTERS_MAX // 2)}{more} Fix: {advice}",
                advice=advice,
                evidence=record.evidence,
                trace=record.trace,
                severity=record.level,
                urgency=urgency,
            )


def _earlier(run: Run) -> Iterator[_Open]:
    """Repeated, so that their alerts stay open."""
    reported = {record.fingerprint for record in run.findings}
    for each in run.metadata.earlier:
        if not (each.closed_in or each.fingerprint in reported or (each.triage and each.triage.suppresses)):
            yield _Open(
                fingerprint=each.fingerprint,
                cwe=each.cwe or UNKNOWN_CWE,
                title=each.title,
                text=f"Found in run {each.recorded_in}, and not shown to be fixed. {each.reason}",
                advice=(each.urgency and each.urgency.advice) or f"See the report of run {each.recorded_in}.",
                evidence=[Evidence(each.file, each.line, each.title), *each.places],
                severity=each.severity,
                urgency=None if each.severity else each.urgency or UNKNOWN,
                properties={"recorded_in": each.recorded_in},
            )


def _unjudged(run: Run) -> tuple[list[Alert], int]:
    """Those in a file of the target, and the number of the others."""
    paths = {file.path for file in run.files}
    alerts = [each for each in run.metadata.alerts if each.is_unjudged]
    placed = [each for each in alerts if each.file in paths]
    return placed, len(alerts) - len(placed)


def _imported(run: Run) -> Iterator[_Open]:
    twins: Counter[str] = Counter()
    for alert in sorted(_unjudged(run)[0], key=lambda each: (each.file, each.line)):
        twins[key := repr((alert.tool, alert.rule, alert.file))] += 1  # no line, so that it survives an edit above it
        yield _Open(
            fingerprint=f"alert-{_digest((key, twins[key]))}",
            cwe=alert.cwe or UNKNOWN_CWE,
            title=f"{alert.tool} reports {alert.rule}",
            text=f"{alert.message} {alert.outcome}",
            advice="vulnhunt neither confirmed nor disproved this. Read it yourself, or name a --model to judge it.",
            evidence=[Evidence(alert.file, max(1, alert.line), alert.rule)],
            properties={"verdict": "unjudged", "tool": alert.tool, "rule": alert.rule},
        )


def _notes(run: Run) -> Iterator[_Open]:
    twins: Counter[object] = Counter()
    located = grouped(((each.file, each.line, each.cwe), each.note) for each in run.metadata.hardening if each.line)
    for (file, line, cwe), notes in sorted(located.items()):
        twins[file, cwe] += 1
        yield _Open(
            fingerprint=f"note-{_digest((file, cwe, twins[file, cwe]))}",
            cwe=cwe or UNKNOWN_CWE,
            title=notes[0],
            text=" ".join((*notes[1:], "This is a hardening note, which no verifier checked.")),
            advice=notes[0],
            evidence=[Evidence(file, line, notes[0])],
            properties={"verdict": "hardening"},
            is_note=True,
        )


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _run(run: Run, results: Sequence[_Open], left_out: int) -> _Json:
    metadata = run.metadata
    driver = {"name": "vulnhunt", "version": metadata.vulnhunt_version, "rules": list(map(_rule, results))}
    invocation = {
        # With nothing to show, an incomplete run is better rejected than taken for a clean one.
        "executionSuccessful": metadata.run_status == "complete" or any(not each.is_note for each in results),
        "toolExecutionNotifications": [
            {"level": level, "message": _message(text)} for level, text in _notices(run, left_out)
        ],
    }
    category = _category(metadata)
    return {
        "tool": {"driver": driver},
        **({"automationDetails": {"id": category}} if category else {}),
        "invocations": [invocation],
        "results": [_result(each, metadata.source_ref.prefix) | {"ruleIndex": at} for at, each in enumerate(results)],
        "properties": {
            "run_id": metadata.run_id,
            "run_status": metadata.run_status,
            "incomplete_reason": metadata.incomplete_reason,
            "partial": metadata.partial,
            "commit": metadata.source_ref.commit,
            "results_left_out": left_out,
            "triaged": [detail.fingerprint for detail in run.details if detail.suppressed],
        },
    }


def _category(metadata: Metadata) -> str:
    """A run that left part of the target out may not know every open alert, so it keeps out of their category.

    A diff's stays in it: a pull request is compared with its base by category, and closes none of the base's alerts.
    """
    scope = (sorted(metadata.scope_paths), metadata.domain)
    parts = [f"scope-{_digest(scope)}/"] * any(scope) + ["incomplete/"] * (metadata.run_status != "complete")
    return f"vulnhunt/{metadata.source_ref.prefix}{''.join(parts)}" if parts else ""


def _notices(run: Run, left_out: int) -> list[tuple[str, str]]:
    """Why an empty list of results would not mean a clean target."""
    metadata = run.metadata
    notices = [("warning", f"This is a partial pass: {reason}") for reason in metadata.partial_reasons]
    if metadata.run_status != "complete":
        reason = metadata.incomplete_reason or metadata.run_status
        notices.insert(0, ("error", f"The audit is incomplete: {reason}. {metadata.incomplete_detail}"))
    if metadata.unvalidated:
        notices.append(("warning", f"Candidates with no verdict, and so no result: {len(metadata.unvalidated)}."))
    if unsettled := sum(not each.closed_in for each in metadata.earlier):
        notices.append(("warning", f"Earlier results that are not shown to be fixed: {unsettled}. See REPORT.md."))
    if gaps := sum(unit.status in _UNANSWERED for unit in run.ledger):
        notices.append(("warning", f"Units with no answer: {gaps} of {len(run.ledger)}. See REPORT.md."))
    if metadata.unhunted:
        notices.append(("warning", f"Requests that no hunter got: {len(metadata.unhunted)}. See REPORT.md."))
    if metadata.no_sandbox:
        notices.append(("warning", f"Nothing could be confirmed, as there was no sandbox: {metadata.no_sandbox}"))
    if unplaced := _unjudged(run)[1]:
        notices.append(("warning", f"Imported alerts with no verdict and no file here: {unplaced}. See REPORT.md."))
    if left_out:
        notices.append(("error", f"Results left out to fit GitHub's limits: {left_out}. See findings.json."))
    return notices


def _rule_id(each: _Open) -> str:
    # GitHub takes an alert's title and severity from its rule, and a new id makes a new alert. With a rule of its
    # own, a lead stays the same alert when it is confirmed or rated anew, and never shows another result's severity.
    return each.fingerprint[:255]


def _rule(each: _Open) -> _Json:
    properties: _Json = {"tags": ["hardening" if each.is_note else "security", f"external/cwe/cwe-{each.cwe:03}"]}
    if each.severity:
        properties["security-severity"] = _SEVERITIES[each.severity][1]
        head, full = "", "The defect was traced in the source, checked independently and reproduced in a sandbox."
    elif each.urgency:
        head = f"{each.urgency.priority} lead: "
        full = "One fact is missing, so it has no severity. NEEDS-VALIDATION.md has a safe plan to get it."
    elif each.is_note:
        head, full = "Hardening: ", "Good practice that is missing, but harms nobody by itself. It is no finding."
    else:
        head, full = "No verdict: ", "Another scanner's alert, imported with --leads."
    return {
        "id": _rule_id(each),
        "shortDescription": _message(cut(head + each.title, 250)),
        "fullDescription": {"text": full},
        "help": _message(each.advice),
        "helpUri": f"https://cwe.mitre.org/data/definitions/{each.cwe}.html",
        "defaultConfiguration": {"level": _level(each)},
        "properties": properties,
    }


def _level(each: _Open) -> str:
    if each.severity:
        return _SEVERITIES[each.severity][0]
    return "warning" if each.urgency and each.urgency.priority == "P1" else "note"


def _result(each: _Open, prefix: str) -> _Json:
    properties: _Json = {"verdict": "confirmed" if each.severity else "needs_validation", "cwe": f"CWE-{each.cwe}"}
    if each.severity:
        properties["severity"] = each.severity
    elif urgency := each.urgency:
        properties |= {
            "priority": urgency.priority,
            "priority_reason": urgency.reason,
            "route": urgency.route,
            "guards": urgency.guards,
        }
    root_cause, *related = (_location(place, prefix) for place in each.evidence[: RELATED_MAX + 1])
    steps = [{"location": _location(step, prefix), "properties": {"kind": step.kind}} for step in each.trace]
    return {
        "ruleId": _rule_id(each),
        "level": _level(each),
        "message": _message(f"{each.title.rstrip('. ')}. {each.text}"),
        "locations": [root_cause],
        "relatedLocations": [{"id": number, **location} for number, location in enumerate(related, 1)],
        "codeFlows": [{"threadFlows": [{"locations": steps}]}] if steps else [],
        # GitHub tracks an alert by the second key alone.
        "partialFingerprints": dict.fromkeys((FINGERPRINT_KEY, "primaryLocationLineHash"), each.fingerprint),
        "properties": properties | each.properties,
    }


def _location(place: Step | Evidence, prefix: str) -> _Json:
    return {
        "physicalLocation": {
            "artifactLocation": {"uri": quote(prefix + place.file, errors="surrogateescape"), "uriBaseId": "%SRCROOT%"},
            "region": {"startLine": place.line},
        },
        "message": _message(place.description),
    }


def _message(text: str) -> _Json:
    """Plain text. Even there, SARIF reads `[a](b)` as a link and `{0}` as a placeholder."""
    line = cut(one_line(text), MESSAGE_CHARACTERS_MAX)
    if "](" in line:
        line = line.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": line.replace("{", "{{").replace("}", "}}")}
