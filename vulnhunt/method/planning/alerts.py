"""Another scanner's alerts: they move work to the front, and each ends with a verdict or the reason for none."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.formats.run import Alert
from vulnhunt.method.contract.assignments import Pointer
from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.planner import TIER, reranked
from vulnhunt.method.state import ledger
from vulnhunt.method.state.rows import Candidate, Work, verdict_of
from vulnhunt.method.target.fingerprints import LITERAL
from vulnhunt.method.target.masking import MASK, Masker
from vulnhunt.method.target.survey import TargetFile
from vulnhunt.method.target.weaknesses import OTHER, SECRET, class_of, family_of

_NEAR_LINES = 2  # scanners and agents may point at different lines of one statement


def fit_to_store(alerts: Iterable[Alert], files: Mapping[str, TargetFile], masker: Masker) -> Iterator[Alert]:
    """Scanners quote the secrets that they find, and may have scanned another version of the source."""
    for alert in alerts:
        message = masker.text(alert.message)
        alert = replace(alert, message=LITERAL.sub(MASK, message) if family_of(alert.cwe) == SECRET else message)
        if not alert.outcome and alert.line > files[alert.file].lines:
            alert = replace(alert, outcome="No verdict: the file has no such line, so another version was scanned.")
        yield alert


def as_hints(alerts: Sequence[Alert]) -> list[Pointer]:
    placed = (alert for alert in alerts if not alert.outcome)
    return [Pointer(each.file, each.line, f"{each.tool} reports {each.rule}: {each.message[:300]}") for each in placed]


def _owners(alerts: Sequence[Alert], works: Sequence[Work]) -> Iterator[Work | None]:
    """For each alert, the unit that holds its line: of its class if there is one, and in scope if there is one."""
    hunted = [work for work in works if work.excuse != "carried"] if alerts else []
    by_path = grouped((path, work) for work in hunted for path in work.unit.starting_paths)
    for alert in alerts:
        wanted = class_of(family_of(alert.cwe))
        holders = (
            work for work in by_path[alert.file] if any(each.holds(alert.file, alert.line) for each in work.ranges)
        )
        yield min(
            holders,
            key=lambda work: (work.unit.canonical_refs.attack_class != wanted, work.unit.status == "out_of_scope"),
            default=None,
        )


def prioritise(works: Sequence[Work], alerts: Sequence[Alert]) -> Iterator[Work]:
    wanted = {work.unit.coverage_id for work in _owners(alerts, works) if work}
    for work in works:
        if work.unit.coverage_id in wanted and (work.unit.status == "planned" or work.excuse == "unchanged"):
            work = reranked(ledger.plan_again(work, 1), TIER, 0)
        yield work


def conclude(alerts: Sequence[Alert], works: Sequence[Work], candidates: Sequence[Candidate]) -> Iterator[Alert]:
    by_path = grouped((path, each) for each in candidates for path in {cite.file for cite in each.located.claim.cites})
    for alert, work in zip(alerts, _owners(alerts, works), strict=True):
        matches = [(distance, each) for each in by_path[alert.file] if (distance := _distance(alert, each)) is not None]
        if alert.outcome:
            yield alert
        elif not matches:
            yield replace(alert, outcome=_why_none(work), unit_status=work.unit.status if work else None)
        elif (candidate := min(matches, key=lambda match: match[0])[1]).abandoned:
            yield replace(alert, outcome=f"No verdict: its candidate was not validated. {candidate.abandoned.detail}")
        else:
            yield replace(alert, fingerprint=candidate.fingerprint, outcome=verdict_of(candidate))


def _distance(alert: Alert, candidate: Candidate) -> int | None:
    """An alert of the same family may be on any step. One that names no known CWE must be on the root cause or sink."""
    claim, family = candidate.located.claim, family_of(alert.cwe)
    if family == candidate.located.anchor.family:
        cites, near = claim.cites, _NEAR_LINES
    elif family == OTHER or class_of(family) == class_of(candidate.located.anchor.family):
        cites, near = (claim.root_cause, claim.trace[-1]), 0
    else:
        return None
    distance = min((abs(cite.line - alert.line) for cite in cites if cite.file == alert.file), default=near + 1)
    return distance if distance <= near else None


def _why_none(work: Work | None) -> str:
    if work is None:
        return "No verdict: no unit holds that line."
    unit = work.unit
    if unit.status in ledger.EXAMINED and not unit.unresolved:
        return f"No verdict: {unit.agent_id} examined that line for {unit.attack_class} and raised no candidate on it."
    return f"No verdict: its unit is {unit.status.replace('_', ' ')} ({' '.join(unit.unresolved[:1])})"
