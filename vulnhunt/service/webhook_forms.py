"""A webhook's request: its body in either form, and its signature, which is that of Standard Webhooks."""

import base64
import hmac

from msgspec.json import encode

from vulnhunt.formats.terms import one_line
from vulnhunt.method.index.events import Event, Mention
from vulnhunt.reports.wording import count, cut

_LINES_MAX = 10
# Slack reads the first three as markup, also within code. The last would end the code.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'"})


def signed(key: bytes, event_id: str, timestamp: int, body: bytes) -> dict[str, str]:
    signature = base64.b64encode(hmac.digest(key, f"{event_id}.{timestamp}.".encode() + body, "sha256")).decode()
    return {"webhook-id": event_id, "webhook-timestamp": str(timestamp), "webhook-signature": f"v1,{signature}"}


def for_slack(event: Event) -> bytes:
    lines = [_headline(event), *map(_line, event.findings[:_LINES_MAX])]
    if (more := len(event.findings) - _LINES_MAX) > 0:
        lines.append(f"and {more} more")
    return encode({"text": "\n".join(lines), "unfurl_links": False})


def _code(text: str) -> str:
    """A name from a target can then neither link nor mention anyone."""
    return f"`{cut(one_line(text), 200).translate(_ESCAPES)}`"


def _headline(event: Event) -> str:
    repo, leads = _code(event.repo or ""), sum(each.grade.startswith("P") for each in event.findings)
    numbers = {"confirmed finding": len(event.findings) - leads, "lead": leads}
    what = " and ".join(count(number, noun) for noun, number in numbers.items() if number)
    ceiling = f" of ${event.limit_usd:,.2f}" if event.limit_usd else ""
    if event.ceiling == "day":
        return f"The daily ceiling{ceiling} holds audits back."
    return {
        "findings.new": f"New in {repo}: {what}",
        "findings.fixed": f"Fixed in {repo}: {what}",
        "run.incomplete": f"Run {event.run_id} of {repo} ended incomplete: `{event.incomplete_reason}`",
        "ceiling.reached": f"Run {event.run_id} of {repo} reached its ceiling{ceiling}.",
    }[event.type]


def _line(each: Mention) -> str:
    place = _code(f"{each.file}:{each.line}")
    return f"• {each.grade}{', reopened' * each.reopened}: CWE-{each.cwe} ({each.family}) at {place}, id {each.id}"
