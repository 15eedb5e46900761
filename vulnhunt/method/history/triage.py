"""Whether a team's decision about a finding still holds."""

from msgspec.structs import replace

from vulnhunt.formats.run import Anchor, Earlier, Triage
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.state.rows import Located, Recalled
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.survey import Use
from vulnhunt.method.target.weaknesses import SECRET, family_of


def rests_on(claim: Claim, target: Target) -> list[Use]:
    return target.used_by((cite.file, cite.line) for cite in (*claim.trace[:-1], claim.root_cause, claim.trace[-1]))


def trace_code(claim: Claim, target: Target) -> str:
    if family_of(claim.cwe) == SECRET:
        return ""
    return digest(*sorted(each.code for each in rests_on(claim, target)))


def whole_code(located: Located) -> str:
    """With the code around its other places, so that a decision does not cover a new one."""
    own = located.anchor.trace_code
    return digest(own, *sorted(each.anchor.code for each in located.places)) if located.places else own


def as_of(decision: Triage, now: Anchor | Earlier, recalled: Recalled | None, today: str) -> Triage:
    """`today` is an ISO date. A decision holds through the whole of its last day."""
    if decision.state == "open":
        return decision
    if not decision.trace_code and recalled:
        decision = replace(decision, trace_code=recalled.decided_on or now.trace_code * recalled.undisturbed)
    if decision.code != now.code:
        return replace(decision, reopened="The code of its root cause has changed.")
    if decision.trace_code != now.trace_code:
        how = "has" if decision.trace_code else "may have"
        return replace(decision, reopened=f"A function on its trace, or code that one uses, {how} changed.")
    if decision.until is not None and decision.until < today[:10]:
        return replace(decision, reopened=f"The decision expired on {decision.until}.")
    return decision
