"""Whether a team's decision about a finding still holds."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from msgspec.structs import replace

from vulnhunt.errors import InputError
from vulnhunt.formats.project import EXCLUSIONS_MAX, Dismissal
from vulnhunt.formats.run import Metadata, Triage
from vulnhunt.formats.terms import is_fingerprint
from vulnhunt.method.contract.submissions import Claim
from vulnhunt.method.state.rows import Located, Recalled
from vulnhunt.method.target.fingerprints import digest
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.patterns import Pattern
from vulnhunt.method.target.survey import Use
from vulnhunt.method.target.weaknesses import SECRET, family_of

REASON_CHARACTERS_MAX = 4000


class Code(Protocol):
    """The hashes of a result's code, as an anchor has them."""

    @property
    def code(self) -> str: ...

    @property
    def trace_code(self) -> str: ...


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


def as_of(decision: Triage, now: Code, recalled: Recalled | None, today: str) -> Triage:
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
    return unless_expired(decision, today)


def unless_expired(decision: Triage, today: str) -> Triage:
    if decision.suppresses and decision.until is not None and decision.until < today[:10]:
        return replace(decision, reopened=f"The decision expired on {decision.until}.")
    return decision


def pin_of(code: Code) -> str:
    """For the `code` of a project file's decision."""
    return f"{code.code}:{code.trace_code}"


def lies_under(pattern: Pattern, files: Iterable[str]) -> bool:
    """With all of its places, so that a decision about a path covers none outside it."""
    return all(map(pattern.matches, files))


def check_dismissals(dismissals: Sequence[Dismissal]) -> None:
    if sum(each.path is not None for each in dismissals) > EXCLUSIONS_MAX:
        raise InputError(f"at most {EXCLUSIONS_MAX} [[triage]] entries may have a path.")
    for number, each in enumerate(dismissals, 1):
        if problem := _problem(each):
            raise InputError(f"[[triage]] entry {number} {problem}.")


def _problem(entry: Dismissal) -> str:
    if not 0 < len(entry.reason.strip()) <= REASON_CHARACTERS_MAX or len(entry.author) > 200:
        return f"must give a reason of at most {REASON_CHARACTERS_MAX:,} characters, and an author of at most 200"
    if entry.fingerprint is not None and entry.path is None and entry.cwe is None:
        whole = is_fingerprint(entry.fingerprint) and ":" in entry.fingerprint
        return "" if whole else "must give a whole fingerprint, as `vulnhunt triage --toml` prints it"
    if entry.fingerprint is not None or entry.code is not None or entry.path is None or entry.cwe is None:
        return "must have either a fingerprint, or both a path and a cwe"
    try:
        Pattern(entry.path)
    except InputError:
        return "must have a path inside the target, such as locale/"
    return ""


class ProjectDecisions:
    """Those of the project file that counted for a run."""

    def __init__(self, metadata: Metadata) -> None:
        self._metadata = metadata
        self._named = {each.fingerprint: each for each in metadata.project_triage if each.fingerprint}
        self._by_path = [(Pattern(each.path), each) for each in metadata.project_triage if each.path]

    def about(self, fingerprint: str, cwe: int | None, files: Sequence[str], now: Code) -> list[Triage]:
        """With those that no longer hold."""
        entries = [self._named[fingerprint]] if fingerprint in self._named else []
        entries += (each for pattern, each in self._by_path if each.cwe == cwe and lies_under(pattern, files))
        return [self._decision(each, fingerprint, now) for each in entries]

    def _decision(self, entry: Dismissal, fingerprint: str, now: Code) -> Triage:
        code, _, trace_code = (entry.code or pin_of(now)).partition(":")
        decision = Triage(
            fingerprint=fingerprint,
            state=entry.state,
            reason=entry.reason,
            author=entry.author,
            decided_at=self._metadata.started_at,
            until=entry.until.isoformat() if entry.until else None,
            code=code,
            trace_code=trace_code,
            source=self._metadata.project or "the project file",
        )
        return as_of(decision, now, None, self._metadata.ended_at or "")
