"""Two endings and no third: whether a run is complete, and whether it may call itself more than a partial pass."""

from collections import Counter
from collections.abc import Iterator, Sequence

from vulnhunt.formats.doubts import INPUT_NOT_FOLLOWED, NO_INPUT_UNDERSTOOD
from vulnhunt.formats.run import BUILTIN, Reason, Unexamined
from vulnhunt.method.grouping import grouped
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

_NO_ANSWER = "No hunter examined it."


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
    flows = [work for work in flows if work.application or not spec.diff]  # a change to a script alone is no mistake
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
    """The analyst's doubts are an answer, which the gate weighs."""
    doubts = (why.startswith((INPUT_NOT_FOLLOWED, NO_INPUT_UNDERSTOOD)) for why in work.unit.unresolved)
    return was_examined(work) or work.excuse == "unchanged" or (work.unit.status == "blocked" and all(doubts))


def unexamined(spec: Spec, progress: Progress, works: Sequence[Work]) -> tuple[Unexamined, ...]:
    """The application code in scope that nobody examined to a conclusion, by reason."""
    held = [work for work in works if in_scope(work) and work.application and work.excuse != "carried"]
    answered = {path for work in held if _is_answered(work) for path in work.unit.starting_paths}
    found = [(why, path) for work in held for why in _left_open(spec, work) for path in _meant(why, work)]
    named = answered | {path for _, path in found}
    found += [(_NO_ANSWER, path) for work in held for path in work.unit.starting_paths if path not in named]
    listed = (Unexamined(tuple(sorted(set(paths))), why) for why, paths in sorted(grouped(found).items()))
    unreadable = [Unexamined((progress.unreadable,), "It could not be read.")] if progress.unreadable else []
    return (*progress.skipped, *unreadable, *listed)


def _left_open(spec: Spec, work: Work) -> Sequence[str]:
    unit = work.unit
    if work.excuse == "no_rules":
        # No language has rules for every class. One with none for injection has none that follow input.
        return unit.unresolved[:1] if unit.canonical_refs.attack_class == classes.INJECTION else ()
    if work.excuse in ("unchanged", "quick"):
        return ()
    if unit.status == "candidate" and spec.model != BUILTIN and work.excuse is None:
        return ()  # a model's open questions are about its candidates, which verifiers then judge
    if work.excuse in GAPS:
        return (GAPS[work.excuse],)
    questions = unit.unresolved or (() if was_examined(work) else (_NO_ANSWER,))
    return [why.removeprefix(INPUT_NOT_FOLLOWED) for why in questions if not why.startswith(NO_INPUT_UNDERSTOOD)]


def _meant(why: str, work: Work) -> Sequence[str]:
    """A unit can hold many files, and a reason that names some of them is about those."""
    return [path for path in work.unit.starting_paths if f" {path}:" in why] or work.unit.starting_paths


def partial_reasons(spec: Spec, progress: Progress, works: Sequence[Work]) -> Iterator[str]:
    if spec.model == BUILTIN:
        yield "no model took part" if spec.verifier_model == BUILTIN else "no model hunted"
    elif spec.verifier_model == BUILTIN:
        yield "no model verified, and the built-in analyst can judge only what its own rules find"
    if spec.profile == "quick":
        yield "the quick profile has one wave and one verifier"
    if spec.scope or spec.domain or spec.diff:
        yield "only part of the target was in scope"
    if spec.exclude:
        yield "the operator excluded some files"
    if unexamined(spec, progress, works):
        yield "some application code was not examined"
    excuses = Counter(work.excuse for work in works)
    if excuses["unchanged"]:
        yield f"unchanged units that an earlier run covered ({excuses['unchanged']}) were not looked at again"
    if unsettled := sum(work.unit.status in ("blocked", "candidate") and bool(work.unit.unresolved) for work in works):
        yield f"some units ({unsettled}) have unresolved questions"
    if progress.ending is not None:
        yield "the run ended before its work was done"


def coverage_clean(spec: Spec, progress: Progress, works: Sequence[Work]) -> bool:
    """The final critic agreed, no unit in scope says that something is left, and no source lacks a unit."""
    settled = not any(work.unit.unresolved for work in works if in_scope(work))
    return (
        progress.final_critic_agreed and progress.ending is None and settled and not unexamined(spec, progress, works)
    )
