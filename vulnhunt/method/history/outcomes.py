"""What became of each earlier finding and lead that a run does not report again. Absence never means fixed."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from vulnhunt.formats.run import Earlier, Fate
from vulnhunt.formats.units import Unit
from vulnhunt.method.contract.submissions import Confirm, Suspect
from vulnhunt.method.state.endings import in_scope
from vulnhunt.method.state.ledger import EXAMINED
from vulnhunt.method.state.rows import BUILTIN, Candidate, Recalled, View


def conclude(view: View, run_id: str) -> Iterator[Earlier]:
    candidates = {each.fingerprint: each for each in view.candidates}
    units = {work.unit.coverage_id: work.unit for work in view.works if in_scope(work)}
    for recalled in view.progress.recalled:
        earlier, candidate = recalled.earlier, candidates.get(recalled.earlier.fingerprint)
        if candidate is None and earlier.reason:
            yield earlier  # an earlier run's word stands
        elif outcome := _by_verdict(recalled, candidate) if candidate else _by_absence(recalled, view, units):
            fate, reason = outcome
            closed_in = run_id if fate in ("fixed", "disproved") else ""
            yield replace(
                earlier, fate=fate, reason=reason, closed_in=closed_in, predates_change=recalled.at_base is not None
            )


def _by_verdict(recalled: Recalled, candidate: Candidate) -> tuple[Fate, str] | None:
    verdict = candidate.verdict
    if candidate.abandoned:
        return "not_looked_at_again", f"It was a candidate, but got no verdict. {candidate.abandoned.detail}"
    if isinstance(verdict, Suspect) and recalled.earlier.severity:
        return "only_a_lead", f"This run could not confirm it again. {verdict.blockers[0]}"
    if isinstance(verdict, Confirm | Suspect) or verdict is None:
        return None
    if recalled.source in ("same", "unknown"):
        return "disproved", f"A verifier rejected it, though its source is not known to have changed: {verdict.reason}"
    return "fixed", f"Its source has changed, and a verifier rejected it: {verdict.reason}"


def _by_absence(recalled: Recalled, view: View, units: Mapping[str, Unit]) -> tuple[Fate, str]:
    spec, by_rules = view.spec, view.spec.model == BUILTIN
    if recalled.source != "deleted" and not (recalled.earlier.in_scope and recalled.units):
        return "not_looked_at_again", "Its root cause is not among the source that this run was to examine."
    if by_rules and not recalled.by_rules:
        return "not_looked_at_again", "The built-in analyst did not find it before, so its silence shows nothing."
    if recalled.source == "deleted":
        if spec.scope or spec.domain or view.progress.ending:
            return "not_looked_at_again", "Its file is gone, but this run did not examine all that it may have become."
        return "fixed", "Its file is gone, and it was not found elsewhere."
    for unit in (units[each] for each in recalled.units):
        if unit.status not in EXAMINED or unit.unresolved:
            return "not_looked_at_again", f"Its source was not examined in full for {unit.attack_class}."
    if recalled.source == "rewritten":
        return "fixed", "The statement at its root cause is gone, and a hunter examined what is there now."
    if recalled.source == "changed" and by_rules:
        return "fixed", "Its source has changed, and the rules that found it no longer match there."
    return "not_looked_at_again", "No hunter raised it, but no verifier disproved it, and its root cause may stand."
