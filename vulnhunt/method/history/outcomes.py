"""What became of an earlier finding or lead that a later run does not report again. Absence alone never means fixed.

This is the one rule, for the later run itself and for `compare`.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from vulnhunt.formats.records import NeedsValidation, Record, Rejected
from vulnhunt.formats.run import BUILTIN, Basis, Earlier, Fate, Metadata
from vulnhunt.formats.units import Unit
from vulnhunt.method.state.ledger import EXAMINED
from vulnhunt.method.state.rows import Recalled, View
from vulnhunt.method.state.verdicts import finding_of

_FATES: dict[Basis, Fate] = {
    "rejected_after_change": "fixed",
    "statement_gone": "fixed",
    "rules_no_longer_match": "fixed",
    "file_gone": "fixed",
    "rejected": "disproved",
    "not_confirmed_again": "only_a_lead",
}
_REASONS: dict[Basis, str] = {
    "rejected_after_change": "Its source has changed, and a verifier rejected it: {}",
    "statement_gone": "The statement at its root cause is gone, and a hunter examined what is there now.",
    "rules_no_longer_match": "Its source has changed, and the rules that found it no longer match there.",
    "file_gone": "Its file is gone, and it was not found elsewhere.",
    "rejected": "A verifier rejected it, though its source is not known to have changed: {}",
    "not_confirmed_again": "This run could not confirm it again. {}",
    "no_verdict": "It was a candidate, but got no verdict. {}",
    "out_of_scope": "Its root cause is not among the source that this run was to examine.",
    "not_found_by_rules": "The built-in analyst did not find it before, so its silence shows nothing. Name a --model.",
    "other_rules": (
        "The built-in rules may have changed since they found it, so their silence shows nothing. If you fixed it, "
        "audit the commit of run {} again (--ref), and then the fix. Or name a --model, or triage it."
    ),
    "may_have_moved": "Its file is gone, but this run did not examine all that it may have become.",
    "not_examined": "Its source was not examined in full for its class.",
    "may_stand": "No hunter raised it, but no verifier disproved it, and its root cause may stand.",
    "run_not_at_hand": "The run that recorded it was not among those used. Name it with --prior.",
}


def conclude(view: View, metadata: Metadata) -> Iterator[Earlier]:
    """For all that the run recalled. `metadata` is its own, whole but for this."""
    final = {each.fingerprint: each for each in view.candidates if each.stage == "final"}
    units = {work.unit.coverage_id: work.unit for work in view.works}
    for recalled in view.progress.recalled:
        candidate = final.get(recalled.earlier.fingerprint)
        if earlier := outcome(recalled, metadata, finding_of(candidate)[0] if candidate else None, units):
            yield earlier


def outcome(recalled: Recalled, later: Metadata, record: Record | None, units: Mapping[str, Unit]) -> Earlier | None:
    """None if the later run reports it as strongly. `record` and `units`, by coverage id, are that run's."""
    earlier = recalled.earlier
    unvalidated = [each.reason for each in later.unvalidated if each.fingerprint == earlier.fingerprint]
    basis: Basis
    if isinstance(record, NeedsValidation) and earlier.severity:
        basis, detail = "not_confirmed_again", record.blockers[0]
    elif record and not isinstance(record, Rejected):
        return None
    elif unvalidated:
        basis, detail = "no_verdict", unvalidated[0]
    elif earlier.closed_in or (earlier.reason and record is None):
        return earlier  # an earlier run's word stands
    elif isinstance(record, Rejected):
        basis, detail = "rejected" if recalled.source in ("same", "unknown") else "rejected_after_change", record.reason
    else:
        basis, detail = _by_absence(recalled, later, units), earlier.recorded_in
    if basis == "other_rules" and recalled.closed:
        return recalled.closed  # it was shown to be fixed, and an upgrade does not reopen it
    judged = resting_on(basis, earlier, detail)
    closed_in = later.run_id if judged.fate in ("fixed", "disproved") else ""
    return replace(judged, closed_in=closed_in, predates_change=recalled.at_base is not None)


def resting_on(basis: Basis, earlier: Earlier, detail: str = "") -> Earlier:
    fate = _FATES.get(basis, "not_looked_at_again")
    return replace(earlier, fate=fate, basis=basis, reason=_REASONS[basis].format(detail))


def _by_absence(recalled: Recalled, later: Metadata, units: Mapping[str, Unit]) -> Basis:
    by_rules = later.model == BUILTIN
    if recalled.source != "deleted" and not (recalled.earlier.in_scope and recalled.units):
        return "out_of_scope"
    if by_rules and not recalled.by_rules:
        return "not_found_by_rules"
    if by_rules and not (later.rules and later.rules == recalled.rules):
        return "other_rules"
    if not all(_settles(units.get(each), recalled) for each in recalled.units):
        return "not_examined"
    if recalled.source == "deleted":
        return "may_have_moved" if later.narrowed or later.run_status != "complete" else "file_gone"
    if recalled.source == "rewritten":
        return "statement_gone"
    return "rules_no_longer_match" if recalled.source == "changed" and by_rules else "may_stand"


def _settles(unit: Unit | None, recalled: Recalled) -> bool:
    """A new question may be the defect in another guise. One that stood beside it, word for word, cannot be."""
    if unit is None or not set(unit.unresolved) <= set(recalled.beside):
        return False
    return unit.status in EXAMINED or (unit.status == "blocked" and bool(unit.unresolved))
