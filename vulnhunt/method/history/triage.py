"""Whether a team's decision about a finding still holds."""

from msgspec.structs import replace

from vulnhunt.formats.run import Triage


def as_of(decision: Triage, code: str, today: str) -> Triage:
    """`code` is that of the anchor, and `today` an ISO date. A decision holds through the whole of its last day."""
    if decision.state == "open":
        return decision
    if decision.code != code:
        return replace(decision, reopened="The code of its root cause has changed.")
    if decision.until is not None and decision.until < today[:10]:
        return replace(decision, reopened=f"The decision expired on {decision.until}.")
    return decision
