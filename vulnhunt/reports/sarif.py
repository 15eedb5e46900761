"""findings.sarif: confirmed findings and leads as SARIF 2.1.0, within the limits of GitHub code scanning."""

import zlib
from collections.abc import Sequence
from typing import Any, TypeAlias
from urllib.parse import quote

from vulnhunt.formats.documents import encode
from vulnhunt.formats.records import Confirmed, Evidence, NeedsValidation, Rejected, Step, rank_of
from vulnhunt.formats.run import Detail, Run
from vulnhunt.formats.terms import one_line, visible
from vulnhunt.reports.wording import cut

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
_Reported: TypeAlias = Confirmed | NeedsValidation


def render_sarif(run: Run) -> bytes:
    """Results go most severe first, then leads. What would pass a limit is left off the end, with a notice."""
    details = {detail.fingerprint: detail for detail in run.details}
    reported = (record for record in run.findings if not isinstance(record, Rejected))
    records = sorted(reported, key=lambda record: rank_of(record.level))
    kept = min(len(records), RESULTS_MAX)
    while True:
        pairs = [(record, details[record.fingerprint]) for record in records[:kept]]
        content = encode({"$schema": _SCHEMA, "version": "2.1.0", "runs": [_run(run, pairs, len(records) - kept)]})
        if not kept or len(content) <= GZIP_BYTES_MAX or len(zlib.compress(content, 1)) <= GZIP_BYTES_MAX:
            return content
        kept = kept * 3 // 4


def _run(run: Run, pairs: Sequence[tuple[_Reported, Detail]], left_out: int) -> _Json:
    metadata = run.metadata
    rules = {_rule_id(*pair): _rule(*pair) for pair in pairs}
    indexes = {rule_id: index for index, rule_id in enumerate(rules)}
    driver = {"name": "vulnhunt", "version": metadata.vulnhunt_version, "rules": list(rules.values())}
    invocation = {
        "executionSuccessful": metadata.run_status == "complete",
        "toolExecutionNotifications": [
            {"level": level, "message": _message(text)} for level, text in _notices(run, left_out)
        ],
    }
    return {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [_result(*pair) | {"ruleIndex": indexes[_rule_id(*pair)]} for pair in pairs],
        "properties": {
            "run_id": metadata.run_id,
            "run_status": metadata.run_status,
            "incomplete_reason": metadata.incomplete_reason,
            "partial": metadata.partial,
            "commit": metadata.source_ref.commit,
            "results_left_out": left_out,
        },
    }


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
    if metadata.no_sandbox:
        notices.append(("warning", f"Nothing could be confirmed, as there was no sandbox: {metadata.no_sandbox}"))
    if left_out:
        notices.append(("error", f"Results left out to fit GitHub's limits: {left_out}. See findings.json."))
    return notices


def _rule_id(record: _Reported, detail: Detail) -> str:
    # GitHub takes the severity from the rule, so a weakness has one rule for each severity, and one for leads.
    return f"CWE-{detail.cwe}/{record.level or 'lead'}"


def _rule(record: _Reported, detail: Detail) -> _Json:
    weakness = f"CWE-{detail.cwe} ({detail.anchor.family})"
    properties: _Json = {"tags": ["security", f"external/cwe/cwe-{detail.cwe:03}"]}
    if isinstance(record, Confirmed):
        properties["security-severity"] = _SEVERITIES[record.severity.overall_severity][1]
        short = f"Confirmed: {weakness}"
        full = "The defect was traced in the source, checked independently and reproduced in a sandbox."
        advice = "The result gives the fix. `vulnhunt replay` runs the reproduction again."
    else:
        short = f"Needs validation: {weakness}"
        full = "The defect was traced in the source, but one fact is missing. It has no severity."
        advice = "The result names the missing fact. NEEDS-VALIDATION.md has a safe plan to get it."
    return {
        "id": _rule_id(record, detail),
        "shortDescription": _message(short),
        "fullDescription": {"text": full},
        "help": {"text": advice},
        "helpUri": f"https://cwe.mitre.org/data/definitions/{detail.cwe}.html",
        "defaultConfiguration": {"level": _level(record)},
        "properties": properties,
    }


def _level(record: _Reported) -> str:
    return _SEVERITIES[record.severity.overall_severity][0] if isinstance(record, Confirmed) else "none"


def _result(record: _Reported, detail: Detail) -> _Json:
    properties = {"verdict": record.verdict, "cwe": f"CWE-{detail.cwe}"}
    if isinstance(record, Confirmed):
        properties["severity"] = record.severity.overall_severity
        closing = f"Fix: {record.remediation.strategy}"
    else:
        closing = f"Not confirmed: {' '.join(record.blockers)}"
    root_cause, *related = record.evidence
    steps = [{"location": _location(step), "properties": {"kind": step.kind}} for step in record.trace]
    result: _Json = {
        "ruleId": _rule_id(record, detail),
        "kind": "fail" if isinstance(record, Confirmed) else "review",
        "level": _level(record),
        "message": _message(f"{record.title.rstrip('. ')}. {record.description} {closing}"),
        "locations": [_location(root_cause)],
        "relatedLocations": [{"id": number, **_location(each)} for number, each in enumerate(related[:RELATED_MAX], 1)],
        "codeFlows": [{"threadFlows": [{"locations": steps}]}],
        # GitHub tracks an alert by the second key alone.
        "partialFingerprints": dict.fromkeys((FINGERPRINT_KEY, "primaryLocationLineHash"), record.fingerprint),
        "suppressions": [],
        "properties": properties,
    }
    if (triage := detail.triage) and triage.suppresses:
        decision = {"state": triage.state, "author": visible(triage.author), "until": triage.until}
        result["suppressions"].append(
            {"kind": "external", "status": "accepted", "justification": visible(triage.reason), "properties": decision}
        )
    return result


def _location(place: Step | Evidence) -> _Json:
    return {
        "physicalLocation": {
            "artifactLocation": {"uri": quote(place.file), "uriBaseId": "%SRCROOT%"},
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
