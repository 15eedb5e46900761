"""What may happen to one unit.

    planned -> in_progress -> covered | candidate | blocked
       ^  \\        |                     |
       |   deferred '-- not reached, lost  '-- reopened: the attempt is archived
       '---------------------------------------'

A unit has an owner exactly when somebody has looked at it or is looking.
"""

from collections.abc import Iterable, Sequence
from typing import Any, Literal

from msgspec.structs import replace

from vulnhunt.formats.run import Reason
from vulnhunt.formats.terms import as_text
from vulnhunt.formats.units import Attempt, Check
from vulnhunt.method.contract.submissions import Checked
from vulnhunt.method.grouping import distinct
from vulnhunt.method.state.events import Failed, Illegal, run_artifact
from vulnhunt.method.state.rows import STRIKES, STRIKES_MAX, Work

QUICK = "quick_profile_final_critic"
EXAMINED = ("covered", "candidate")
_LIST_MAX = 1000
_UNOWNED: dict[str, Any] = {
    "agent_id": None,
    "reviewed_paths": (),
    "local_checks": (),
    "result_fingerprints": (),
    "unresolved": (),
}


def _tidy(prose: str) -> str:
    return as_text(" ".join(prose.split()))


def _with(work: Work, **fields: Any) -> Work:
    return replace(work, unit=replace(work.unit, **fields))


def checks_of(agent_id: str, checked: Iterable[Checked]) -> tuple[Check, ...]:
    return tuple(
        Check(
            agent_id=agent_id,
            reviewed_paths=distinct(each.paths),
            invariant=_tidy(each.invariant),
            method="source" if each.run is None else "local",
            result=_tidy(each.result),
            artifact=None if each.run is None else run_artifact(agent_id, each.run),
        )
        for each in checked
    )


def joined(checks: Iterable[Check]) -> tuple[Check, ...]:
    """No two checks of a unit may have one artifact, once it is archived."""
    return tuple({check.artifact or check: check for check in checks}.values())[:_LIST_MAX]


def assign(work: Work, agent_id: str, wave: int) -> Work:
    if work.unit.status != "planned" or work.unit.wave > wave:
        raise Illegal(f"unit {work.handle} is {work.unit.status}, not planned for wave {wave}", "ownership")
    return _with(work, status="in_progress", agent_id=agent_id, wave=wave)


def answer(
    work: Work, status: str, checks: Sequence[Check], fingerprints: Iterable[str], unresolved: Iterable[str]
) -> Work:
    return _with(
        work,
        status=status,
        reviewed_paths=distinct(path for check in checks for path in check.reviewed_paths),
        local_checks=tuple(checks),
        result_fingerprints=distinct(fingerprints),
        unresolved=distinct(map(_tidy, unresolved)),
    )


def defer(work: Work, excuse: Reason | Literal["no_rules", "unchanged", "quick", "carried"], *why: str) -> Work:
    unresolved = distinct(map(_tidy, why or (excuse,)))
    return replace(_with(work, **_UNOWNED | {"status": "deferred", "unresolved": unresolved}), excuse=excuse)


def leave_unfunded(work: Work, reason: Reason) -> Work:
    """A repeat that cannot be paid for is work lost to the failure before it."""
    if work.strikes >= STRIKES["failed"] and reason.startswith("budget"):
        return defer(work, "agent_failures", work.last_fault, reason)
    return defer(work, reason)


def plan_again(work: Work, wave: int) -> Work:
    return replace(_with(work, **_UNOWNED, status="planned", wave=wave), excuse=None)


def fail(work: Work, failure: Failed, *, among_others: bool = False) -> Work:
    """`among_others`: its hunter had other surfaces too, so a refusal does not say which one was meant."""
    if failure.fault == "cost_ceiling":
        return defer(work, "cost_ceiling_reached")
    strikes = STRIKES[failure.fault]
    if failure.fault == "refused" and among_others:
        work, strikes = replace(work, apart=True), STRIKES["failed"]
    work = replace(work, strikes=work.strikes + strikes, last_fault=describe(failure))
    if work.strikes >= STRIKES_MAX:
        return defer(work, "agent_failures", work.last_fault)
    return plan_again(work, work.unit.wave)


def describe(failure: Failed) -> str:
    return f"{'The model refused' if failure.fault == 'refused' else 'The agent did not finish'}: {failure.detail}"


def reopen(work: Work, reason: str, wave: int) -> Work | None:
    """Plan it again for `wave`. None if it is planned already, or a second look would fare no better."""
    unit = work.unit
    noted = replace(work, notes=(*work.notes, f"Reopened by a critic: {reason}"))
    if work.excuse == "unchanged":
        return plan_again(noted, wave)
    if unit.agent_id is None or unit.status not in ("covered", "candidate", "blocked"):
        return None
    attempt = Attempt(
        wave=unit.wave,
        status=unit.status,
        agent_id=unit.agent_id,
        reviewed_paths=unit.reviewed_paths,
        local_checks=unit.local_checks,
        result_fingerprints=unit.result_fingerprints,
        unresolved=unit.unresolved,
        reassignment_reason=_tidy(reason),
    )
    return plan_again(_with(noted, attempts=(*unit.attempts, attempt)), wave)


def attach(work: Work, agent_id: str, checks: Sequence[Check], fingerprints: Iterable[str]) -> Work:
    """Add a verifier's checks. A unit that has no owner becomes the verifier's, and keeps saying what it lacks."""
    unit = work.unit
    if unit.agent_id is None:
        work = _with(work, agent_id=agent_id)
    # On a unit with hundreds of candidates, the format has room only for the checks that carry evidence.
    kept = [*unit.local_checks, *checks]
    if len(kept) > _LIST_MAX:
        kept = [kept[0], *(check for check in kept[1:] if check.artifact)]
    unresolved = () if work.excuse == "carried" else unit.unresolved
    return answer(work, "candidate", kept, (*unit.result_fingerprints, *fingerprints), unresolved)


def rename(work: Work, old: str, new: str) -> Work:
    """In its archived attempts too, or they would name a candidate that has no record."""

    def renamed(fingerprints: Iterable[str]) -> tuple[str, ...]:
        return distinct(new if each == old else each for each in fingerprints)

    attempts = (replace(each, result_fingerprints=renamed(each.result_fingerprints)) for each in work.unit.attempts)
    return _with(work, result_fingerprints=renamed(work.unit.result_fingerprints), attempts=tuple(attempts))


def was_examined(work: Work) -> bool:
    statuses = (work.unit.status, *(attempt.status for attempt in work.unit.attempts))
    return work.excuse != "carried" and any(status in EXAMINED for status in statuses)
