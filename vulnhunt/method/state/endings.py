"""Two endings and no third: whether a run is complete, and whether it may call itself more than a partial pass."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vulnhunt.formats.run import BUILTIN, Reason
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.ledger import was_examined
from vulnhunt.method.state.rows import Candidate, Progress, Spec, Work
from vulnhunt.method.target import classes

# When there are several, the first of these is the run's reason.
GAPS: dict[Reason, str] = {
    "internal_error": "vulnhunt itself failed.",
    "cancelled": "The run was cancelled.",
    "model_unavailable": "The model could not be used.",
    "cost_ceiling_reached": "The next request did not fit under the money ceiling.",
    "validation_budget_exhausted": "The budget had no verifier left.",
    "agent_failures": "Agents failed, and no repeat finished the work.",
    "budget_cannot_reserve_critics_and_validation": "The budget had no hunter left once checking was reserved.",
    "critic_budget_exhausted": "The budget had no critic left.",
    "wave_cap_reached": "Critics were still finding work when the last wave ended.",
    "nothing_examined": "Source in scope could not be read.",
}


def in_scope(work: Work) -> bool:
    return work.unit.status not in ("out_of_scope", "not_applicable")


def ending_of(spec: Spec, progress: Progress, works: Sequence[Work], candidates: Sequence[Candidate]) -> Stop | None:
    """None if the run is complete."""
    abandoned = [candidate.abandoned for candidate in candidates if candidate.abandoned]
    for reason in GAPS:
        units = [work for work in works if work.excuse == reason]
        unjudged = [stop for stop in abandoned if stop.reason == reason]
        details = [stop.detail for stop in progress.gaps if stop.reason == reason]
        if units:
            details.append(f"Units not examined: {len(units)}.")
        if unjudged:
            details.append(f"Candidates with no verdict: {len(unjudged)}.")
        if reason == "agent_failures":
            details += [*(stop.detail for stop in unjudged), *(work.last_fault for work in units)][:1]
        if details:
            return Stop(reason, " ".join(details))
    return _nothing_examined(spec, works)


def _nothing_examined(spec: Spec, ledger: Sequence[Work]) -> Stop | None:
    works = [work for work in ledger if in_scope(work) and work.excuse != "carried"]
    if not works:
        # A change to nothing but documents has nothing to audit. A whole target with no source is a mistake.
        hint = " Tests and vendored code are audited only when --scope names them."
        hint *= any(work.unit.status == "not_applicable" for work in ledger)
        return None if spec.diff else Stop("nothing_examined", f"No source code was found in scope.{hint}")
    # A search for committed keys works in any language, and must not pass for an audit of one that has no rules.
    flows = [work for work in works if work.unit.canonical_refs.attack_class in classes.OF_ENTRY_POINTS]
    if flows and all(work.excuse == "no_rules" for work in flows):
        return Stop("nothing_examined", "The built-in analyst has no rules for this code. Name a model with --model.")
    if not any(map(_is_answered, works)):
        return Stop("nothing_examined", "No unit in scope was examined.")
    # Nor must it pass for an audit of code on which every hunter was blocked.
    blocked = [work.unit for work in flows if work.unit.status == "blocked"]
    if blocked and not any(map(_is_answered, flows)):
        why = blocked[0].unresolved[0]
        return Stop("nothing_examined", f"The handling of input was examined to a conclusion nowhere. {why}")
    return None


def _is_answered(work: Work) -> bool:
    return was_examined(work) or work.excuse == "unchanged"


def partial_reasons(spec: Spec, progress: Progress, works: Sequence[Work]) -> Iterator[str]:
    if spec.model == BUILTIN:
        yield "no model took part" if spec.verifier_model == BUILTIN else "no model hunted"
    elif spec.verifier_model == BUILTIN:
        yield "no model verified, and the built-in analyst can judge only what its own rules find"
    if spec.profile == "quick":
        yield "the quick profile has one wave and one verifier"
    if spec.scope or spec.domain or spec.diff:
        yield "only part of the target was in scope"
    if progress.unreadable:
        yield f"some source could not be read: {progress.unreadable}"
    excuses = Counter(work.excuse for work in works)
    if excuses["unchanged"]:
        yield f"unchanged units that an earlier run covered ({excuses['unchanged']}) were not looked at again"
    if unsettled := sum(work.unit.status in ("blocked", "candidate") and bool(work.unit.unresolved) for work in works):
        yield f"some units ({unsettled}) have unresolved questions"
    if progress.ending is not None:
        yield "the run ended before its work was done"


def coverage_clean(progress: Progress, works: Sequence[Work]) -> bool:
    """The final critic agreed, no unit in scope says that something is left, and no source lacks a unit."""
    settled = not any(work.unit.unresolved for work in works if in_scope(work))
    return progress.final_critic_agreed and progress.ending is None and settled and not progress.unreadable
