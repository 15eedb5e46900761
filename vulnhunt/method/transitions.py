"""The one way in which an audit's state changes: `step(audit, event)` gives a change, or raises `Illegal`."""

from msgspec.structs import replace

from vulnhunt.formats.run import Reason, Role
from vulnhunt.method.draft import Draft
from vulnhunt.method.remasking import remask
from vulnhunt.method.settlement import abandon, settle
from vulnhunt.method.state import budget, events, ledger
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.endings import GAPS, ending_of
from vulnhunt.method.state.events import Event, Failed, Illegal
from vulnhunt.method.state.rows import STRIKES, TOPICS, Audit, Change, Phase, Ticket

_PHASES_OF_ROLE: dict[Role, tuple[Phase, ...]] = {
    "recon": ("reconnaissance",),
    "hunter": ("hunting",),
    "critic": ("critic", "final_critic"),
    "verifier": ("validation",),
    "reviewer": ("validation",),
}
_COMES_AFTER: dict[Phase, tuple[Phase, ...]] = {
    "planning": ("critic", "final_critic"),
    "critic": ("hunting",),
    "final_critic": ("critic",),
    "validation": ("planning", "critic", "final_critic"),
}


def step(audit: Audit, event: Event) -> Change:
    draft = Draft(audit)
    match event:
        case events.Started():
            _require(draft, "accepted")
            draft.advance(phase="reconnaissance", toolchain=event.toolchain, no_sandbox=event.no_sandbox)
            draft.advance(reused=event.reused, recon_bases=event.recon_bases)
            draft.news += [f"Source-only, so nothing can be confirmed: {event.no_sandbox}"] if event.no_sandbox else []
            draft.news.append("Reconnaissance")
        case events.Tried():
            _require(draft, "reconnaissance", "hunting", "validation")
            known = {each.application: each for each in (*draft.progress.startups, *event.startups)}
            draft.advance(startups=tuple(known.values()))
            draft.news += (each.summary for each in event.startups if each.answer or each.error)
        case events.Planned():
            _plan(draft, event)
        case events.Declined():
            _require(draft, "planning")
            for handle, reason in event.reasons:
                draft.put(ledger.defer(draft.work(handle), "no_rules", reason))
        case events.Unfunded():
            _unfunded(draft, event)
        case events.WaveOpened():
            _require(draft, "planning")
            draft.advance(phase="hunting", wave=draft.progress.wave + 1, reserves=budget.reserve(audit.account()))
            draft.news.append(f"Hunting, wave {draft.progress.wave} (units: {audit.tally['unit:planned']})")
        case events.Advanced():
            _advance(draft, event)
        case events.Issued():
            _issue(draft, event)
        case events.Metered():
            _meter(draft, event)
        case events.Settled():
            # A second settlement of one ticket, or one that comes after it was given up, changes nothing.
            if audit.tickets[event.ticket].state == "open":
                settle(draft, audit.tickets[event.ticket], event)
        case events.Reclaimed():
            _reclaim(draft, "it was cut off by a restart")
        case events.Remasked():
            remask(draft, event.masker)
        case events.Ending():
            _end(draft, event)
        case events.Published():
            _require(draft, "reporting")
            draft.advance(phase="ended", ending=event.stop or draft.progress.ending)
            ending = draft.progress.ending
            draft.news.append(f"Incomplete: {ending.reason}" if ending else "Complete")
    return draft.change()


def is_promised(audit: Audit, role: Role, subject: tuple[str, ...]) -> bool:
    """Whether this invocation was paid for beforehand: by the gate, or along with its candidate's first verifier."""
    if role == "recon":
        return subject[0] in TOPICS and not audit.tally[f"topic:{subject[0]}"]
    return role == "reviewer" and audit.candidates[subject[0]].set_aside


def _require(draft: Draft, *phases: Phase) -> None:
    if draft.progress.phase not in phases:
        raise Illegal(f"the run is in its {draft.progress.phase} phase", "phase")


def _plan(draft: Draft, plan: events.Planned) -> None:
    _require(draft, "reconnaissance")
    for work in plan.works:
        if draft.handle_of(work.unit.coverage_id) is None:
            draft.add(work)
    for candidate in plan.carried:
        draft.put(replace(candidate, units=tuple(filter(None, map(draft.handle_of, candidate.units)))))
    draft.advance(
        phase="planning",
        architecture=plan.architecture,
        recalled=plan.recalled,
        rules=plan.rules,
        agents_planned=plan.agents_planned,
        notices=plan.notices,
        gaps=plan.gaps,
        skipped=plan.skipped,
        failed=plan.failed,
    )
    draft.news += plan.notices


def _unfunded(draft: Draft, event: events.Unfunded) -> None:
    _require(draft, "hunting", "validation")
    for subject in event.subjects:
        if draft.progress.phase == "hunting":
            if (work := draft.work(subject)).unit.status == "planned":
                draft.put(ledger.leave_unfunded(work, event.reason))
        elif (candidate := draft.audit.candidates[subject]).stage in ("proposed", "drafted"):
            stop = Stop(event.reason, GAPS[event.reason])
            if candidate.strikes >= STRIKES["failed"] and event.reason == "validation_budget_exhausted":
                stop = Stop("agent_failures", f"{candidate.last_fault} No repeat could be funded.")
            draft.put(abandon(candidate, stop))


def _advance(draft: Draft, event: events.Advanced) -> None:
    _require(draft, *_COMES_AFTER[event.phase])
    draft.advance(phase=event.phase)
    if event.gap is not None:
        draft.advance(gaps=(*draft.progress.gaps, event.gap))
        _defer_planned(draft, event.gap.reason)
    if event.phase == "validation":
        draft.advance(reserves=budget.Reserves())
        draft.news.append(f"Validation (candidates: {draft.audit.tally['stage:proposed']})")


def _defer_planned(draft: Draft, reason: Reason) -> None:
    for work in draft.works():
        if work.unit.status == "planned":
            draft.put(ledger.leave_unfunded(work, reason))


def _issue(draft: Draft, event: events.Issued) -> None:
    audit, role = draft.audit, event.role
    _require(draft, *_PHASES_OF_ROLE[role])
    # The bank has decided this already, from its own copy of the account.
    if reason := budget.refusal(audit.account(), role, promised=is_promised(audit, role, event.subject)):
        raise Illegal(reason, "budget")
    ticket = Ticket(
        id=f"{role}-{audit.tally[f'role:{role}'] + 1}", role=role, wave=draft.progress.wave, subject=event.subject
    )
    draft.put(ticket)
    if role == "hunter":
        for handle in event.subject:
            draft.put(ledger.assign(draft.work(handle), ticket.id, ticket.wave))
    elif role == "critic":
        reserves = draft.progress.reserves
        draft.advance(reserves=replace(reserves, critics=max(0, reserves.critics - 1)))
    elif role != "recon":
        candidate = audit.candidates[event.subject[0]]
        if candidate.stage != ("proposed" if role == "verifier" else "drafted"):
            raise Illegal(f"{candidate.fingerprint} is {candidate.stage}")
        set_aside = role == "verifier" and draft.spec.profile != "quick"
        draft.put(replace(candidate, stage="validating" if role == "verifier" else "reviewing", set_aside=set_aside))


def _meter(draft: Draft, event: events.Metered) -> None:
    ticket = draft.audit.tickets[event.ticket]
    if ticket.state != "open":
        raise Illegal(f"ticket {ticket.id} is closed")
    more = event.held_microusd - ticket.held_microusd
    if more > 0 and budget.may_hold(draft.audit.account(), ticket.role, more) != "now":
        raise Illegal("the request does not fit under the money ceiling", "budget")
    draft.put(replace(ticket, usage=event.usage, held_microusd=event.held_microusd))


def _reclaim(draft: Draft, why: str) -> None:
    for ticket in draft.audit.tickets.values() if draft.audit.tally["open"] else ():
        if ticket.state == "open":
            lost = Failed("lost", why)
            settled = events.Settled(
                ticket=ticket.id, result=lost, usage=ticket.usage, held_microusd=ticket.held_microusd
            )
            settle(draft, ticket, settled)


def _end(draft: Draft, event: events.Ending) -> None:
    if draft.progress.phase in ("reporting", "ended"):
        return
    if event.stop is None:
        _require(draft, "validation")
    _reclaim(draft, "the run ended first")
    unfinished = event.stop or Stop("internal_error", "The run ended with work still open.")
    _defer_planned(draft, unfinished.reason)
    for candidate in draft.candidates():
        if candidate.stage not in ("final", "abandoned", "merged"):
            draft.put(abandon(candidate, unfinished))
    ending = event.stop or ending_of(draft.spec, draft.progress, draft.works(), draft.candidates())
    draft.advance(phase="reporting", ending=ending, ended_at=event.at)
