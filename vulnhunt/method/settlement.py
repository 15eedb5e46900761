"""What an agent's result does to the ledger and the candidates.

A candidate goes proposed -> validating -> drafted -> reviewing -> final. A failure sends it one step back, a material
replacement sends it back to drafted, and what cannot go on is abandoned: it stays in the ledger, with no record.
One that is merged into another waits there as a place, and is proposed again if a verdict leaves that place out.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec.structs import replace

from vulnhunt.formats.run import BUILTIN, Hardening, Usage
from vulnhunt.formats.units import Check
from vulnhunt.method import merging
from vulnhunt.method.contract import proof, trust
from vulnhunt.method.contract.submissions import Checked, Confirm, Recon, Reject, Reopen, Trust, Uphold
from vulnhunt.method.draft import Draft
from vulnhunt.method.grouping import distinct, grouped
from vulnhunt.method.history.locating import with_places
from vulnhunt.method.planning import reconnaissance
from vulnhunt.method.state import events, ledger
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.events import Failed, Illegal
from vulnhunt.method.state.rows import STRIKES, STRIKES_MAX, Candidate, Ticket, Work, verdict_of
from vulnhunt.method.state.verdicts import needs_another_check
from vulnhunt.method.target.lines import Lines

# Verifiers that keep rewriting a record, or keep finding more, would otherwise never stop where there is no budget.
VERIFIERS_MAX = 6
GENERATIONS_MAX = 3
_RETAINED_CHARS_MAX = 8000
_VERDICTS = {"confirmed": "Confirmed", "needs_validation": "Lead", "rejected": "Rejected"}


def settle(draft: Draft, ticket: Ticket, settled: events.Settled) -> None:
    usage = settled.usage
    if settled.held_microusd:
        usage += Usage(requests=1, cost_microusd=settled.held_microusd, estimated=True)
    hashes = tuple((each.path, hashlib.sha256(each.content).hexdigest()) for each in settled.artifacts)
    ticket = replace(ticket, state="done", usage=usage, held_microusd=0, served=settled.served, artifacts=hashes)
    ticket = replace(ticket, served_in_part=settled.served_in_part, sandbox_fault=settled.sandbox_fault)
    match ticket.role, settled.result:
        case _, Failed() as failure:
            ticket = replace(ticket, state=failure.fault, detail=failure.detail)
            _fail(draft, ticket, failure)
        case "recon", Recon() as recon:
            ticket = replace(ticket, recon=recon)
        case "hunter", events.Hunted() as hunted:
            _hunted(draft, ticket, hunted, settled.artifacts)
            notes = tuple(Hardening(each.file, each.note, each.line, each.cwe) for each in hunted.hunt.hardening)
            unowned = [work for work in hunted.proposed if _is_unowned(draft, work)]
            ticket = replace(ticket, hardening=notes, requests=_request(draft, unowned, ())[0])
        case "critic", events.Criticised() as criticised:
            ticket = replace(ticket, requests=_criticised(draft, criticised))
        case "verifier" | "reviewer", events.Judged() as judged:
            _judged(draft, ticket, judged)
        case _:
            raise Illegal(f"a {ticket.role} cannot give this kind of result")
    draft.put(ticket)


def _fail(draft: Draft, ticket: Ticket, failure: Failed) -> None:
    draft.news.append(f"{ticket.id}: {ledger.describe(failure)}")
    if ticket.role == "hunter":
        works = [draft.work(handle) for handle in ticket.subject]
        surfaces = {work.unit.canonical_refs.surface for work in works}
        for work in works:
            draft.put(ledger.fail(work, failure, among_others=len(surfaces) > 1))
    elif ticket.role in ("verifier", "reviewer"):
        candidate = draft.audit.candidates[ticket.subject[0]]
        candidate = replace(
            candidate,
            stage="proposed" if ticket.role == "verifier" else "drafted",
            set_aside=False,
            strikes=candidate.strikes + STRIKES[failure.fault],
            last_fault=ledger.describe(failure),
        )
        if candidate.strikes >= STRIKES_MAX:
            candidate = abandon(candidate, Stop("agent_failures", candidate.last_fault))
        draft.put(candidate)


def abandon(candidate: Candidate, stop: Stop) -> Candidate:
    return replace(candidate, stage="abandoned", set_aside=False, abandoned=stop)


def _require_artifacts(ticket: Ticket, checks: Iterable[Check]) -> None:
    if not {check.artifact for check in checks} <= {None, *(path for path, _ in ticket.artifacts)}:
        raise Illegal(f"a local check of {ticket.id} has no artifact")


def _hunted(draft: Draft, ticket: Ticket, hunted: events.Hunted, artifacts: Sequence[events.Artifact]) -> None:
    answers = [(handle, answer) for answer in hunted.hunt.answers for handle in answer.units]
    if sorted(handle for handle, _ in answers) != sorted(ticket.subject):
        raise Illegal(f"{ticket.id} must answer for each of its own units exactly once", "ownership")
    checks = {handle: ledger.checks_of(ticket.id, answer.checks) for handle, answer in answers}
    for found in hunted.hunt.candidates:
        for handle in checks.keys() & found.units if found.checks else ():
            checks[handle] = ledger.joined((*checks[handle], *ledger.checks_of(ticket.id, found.checks)))
    _require_artifacts(ticket, (check for each in checks.values() for check in each))
    texts = {each.path: each.content.decode(errors="replace")[:_RETAINED_CHARS_MAX] for each in artifacts}
    fingerprints: dict[str, list[str]] = {handle: [] for handle in checks}
    for found, located, checked in zip(hunted.hunt.candidates, hunted.located, _own_checks(hunted), strict=True):
        if not set(found.units) <= set(checks):
            raise Illegal(f"{ticket.id} put a candidate on a unit that is not its own", "ownership")
        own = distinct(ledger.checks_of(ticket.id, checked))
        runs = {check.artifact.removesuffix(".txt") for check in own if check.artifact}
        retained = tuple(
            each for each in texts.items() if "/".join(each[0].split("/")[:4]).removesuffix(".txt") in runs
        )
        new = Candidate(located=located, units=found.units, finders=(ticket.id,), checks=own, artifacts=retained)
        fingerprint = merging.propose(draft, new)
        for handle in found.units:
            fingerprints[handle].append(fingerprint)

    served = Lines(ticket.served)
    reached_any = any(answer.status != "not_reached" for _, answer in answers)
    for handle, answer in answers:
        work = draft.work(handle)
        unread = sum(each.lines for each in served.lacks(work.ranges))
        if answer.status == "not_reached" and not reached_any:
            draft.put(ledger.fail(work, Failed("failed", "it reached none of its units")))
        elif answer.status == "not_reached":
            draft.put(ledger.plan_again(work, ticket.wave + (draft.spec.profile != "quick")))
        elif answer.status == "covered" and unread:
            raise Illegal(f"{ticket.id} was not served the source of {handle}", "served")
        else:
            note = [f"{unread} of this unit's lines were not read."] if unread else []
            unresolved = (*answer.unresolved, *note)
            draft.put(ledger.answer(work, answer.status, checks[handle], fingerprints[handle], unresolved))
    rules = hunted.hunt.rules if isinstance(hunted.hunt, events.HuntByRules) else None
    if draft.spec.model == BUILTIN and rules != draft.progress.rules:
        draft.advance(rules="")  # the run has outlived an upgrade, so no one set of rules answers for it
    draft.news.append(f"{ticket.id} answered (units: {len(answers)}, candidates: {len(hunted.located)})")


def _own_checks(hunted: events.Hunted) -> Iterator[Iterable[Checked]]:
    """For each candidate, those given with it, or else those of the answers that hold no other claim."""
    pairs = list(zip(hunted.hunt.candidates, hunted.located, strict=True))
    claims = grouped((unit, located.fingerprint) for found, located in pairs for unit in found.units)
    held = (
        (distinct(each for unit in answer.units for each in claims[unit]), answer) for answer in hunted.hunt.answers
    )
    alone = grouped((each[0], check) for each, answer in held if len(each) == 1 for check in answer.checks)
    for found, located in pairs:
        files = {cite.file for cite in found.claim.cites}
        yield found.checks or [check for check in alone[located.fingerprint] if files.intersection(check.paths)]


def _for_next_wave(draft: Draft, work: Work) -> Work:
    if work.unit.status != "planned":
        return work
    work = ledger.plan_again(work, draft.progress.wave + 1)
    return ledger.defer(work, "quick", ledger.QUICK) if draft.spec.profile == "quick" else work


def _is_unowned(draft: Draft, work: Work) -> bool:
    """A hunter may add to what waits for a later wave. Only a critic may reopen a unit."""
    if (handle := draft.handle_of(work.unit.coverage_id)) is None:
        return True
    known = draft.work(handle)
    return known.excuse == "quick" or (known.unit.status == "planned" and known.unit.wave > draft.progress.wave)


def _request(draft: Draft, proposed: Iterable[Work], again: Iterable[Reopen]) -> tuple[tuple[Reopen, ...], int]:
    """Plan what can be planned. Gives every request, granted or not, and how many units a hunter is now to get."""
    requests, added = list(again), {}
    for work in proposed:
        if (handle := draft.handle_of(work.unit.coverage_id)) is None:
            handle = draft.add(_for_next_wave(draft, replace(work, notes=())))
            added[handle] = work.unit.status == "planned"
        requests += (Reopen(handle, note) for note in work.notes)
    wanted = sum(added.values())
    for handle, reasons in grouped((each.unit, each.reason) for each in distinct(requests)).items():
        work = draft.work(handle)
        if reopened := ledger.reopen(work, " ".join(reasons), draft.progress.wave + 1):
            draft.put(_for_next_wave(draft, reopened))
            wanted += 1
        else:
            draft.put(replace(work, notes=distinct((*work.notes, *reasons))))
    return distinct(requests), wanted


def _criticised(draft: Draft, criticised: events.Criticised) -> tuple[Reopen, ...]:
    for merge in criticised.critique.merge:
        merging.join(draft, merge.candidates)
    requests, wanted = _request(draft, criticised.proposed, criticised.critique.reopen)
    final = draft.progress.phase == "final_critic"
    draft.advance(critic_assessment=criticised.critique.assessment, final_critic_agreed=final and not wanted)
    asked = f"asks for more (units: {wanted})" if wanted else "asks for nothing more"
    draft.news.append(f"The {'final ' * final}critic {asked}")
    return requests


def _judged(draft: Draft, ticket: Ticket, judged: events.Judged) -> None:
    candidate = draft.audit.candidates[ticket.subject[0]]
    if ticket.id in (*candidate.finders, *candidate.verifiers):
        raise Illegal(f"{ticket.id} has taken part in {candidate.fingerprint} before", "independence")
    checks = (*ledger.checks_of(ticket.id, judged.result.checks), *_replay_checks(ticket.id, candidate, judged))
    _require_artifacts(ticket, checks)
    before, candidate = (
        candidate,
        _next_stage(draft, replace(candidate, verifiers=(*candidate.verifiers, ticket.id)), ticket, judged),
    )
    draft.put(candidate)
    if candidate.stage == "final":
        claim = candidate.located.claim
        place = f"{claim.root_cause.file}:{claim.root_cause.line}"
        draft.news.append(f"{_VERDICTS[verdict_of(candidate)]}: {claim.title} ({place})")

    works = [draft.work(handle) for handle in candidate.units]
    hosts = [work for work in works if work.unit.agent_id or work.excuse == "carried"] or works[:1]
    fresh = (each for each in judged.others if draft.candidate(each.fingerprint) is None)
    raised = (Candidate(located=each, units=(), finders=(ticket.id,)) for each in fresh)
    others = []
    for other in chain(merging.left_out(draft, before, candidate), raised):
        other = replace(other, units=distinct((*other.units, hosts[0].handle)), generation=candidate.generation + 1)
        if other.generation > GENERATIONS_MAX:
            other = abandon(other, Stop("agent_failures", "Verifiers kept raising further root causes."))
        draft.put(replace(other, stage="final") if other.located.disproved else other)
        others.append(other.fingerprint)
    for host in hosts:
        fingerprints = (candidate.fingerprint, *(others if host is hosts[0] else ()))
        draft.put(ledger.attach(host, ticket.id, checks, fingerprints))


def _next_stage(draft: Draft, candidate: Candidate, ticket: Ticket, judged: events.Judged) -> Candidate:
    result, old = judged.result, candidate.verdict
    if isinstance(result, Uphold):
        if old is None:
            raise Illegal("there is no record yet to uphold")
        return replace(candidate, stage="final")
    cause = proof.watch((judged.corrected or candidate.located).claim).cause
    if isinstance(result, Confirm) and (shortfalls := proof.shortfalls(judged.receipts, cause)):
        raise Illegal(f"no receipt, no confirmed: {shortfalls[0]}", "receipts")
    located = candidate.located
    if judged.corrected is not None:
        located = replace(judged.corrected, fingerprint=located.fingerprint, prior_status=located.prior_status)
    grounds = _grounds(draft, candidate, result) if isinstance(result, Reject) else ()
    if isinstance(result, Reject) and not result.everywhere:
        if candidate.other_ways:
            return _by_the_next_way(candidate)
        located = with_places(located, ())
    if old is None:
        again = draft.spec.profile != "quick" and not isinstance(result, Reject)
    else:
        again = needs_another_check(candidate.located.claim, old, located.claim, result)
    candidate = replace(
        candidate,
        located=replace(located, disproved=None),
        verdict=result if isinstance(result, Reject) else replace(result, claim=None),
        derived=judged.derived,
        trust=grounds,
        receipts=judged.receipts,
        receipt_paths=tuple(events.receipt_artifact(ticket.id, receipt) for receipt in judged.receipts),
        stage="drafted" if again else "final",
        set_aside=again and candidate.set_aside,
        strikes=0,
    )
    if again and len(candidate.verifiers) >= VERIFIERS_MAX:
        return abandon(candidate, Stop("agent_failures", f"{VERIFIERS_MAX} verifiers did not agree on the record."))
    return candidate


def _by_the_next_way(candidate: Candidate) -> Candidate:
    """One finder's account is disproved, which says nothing of another's."""
    way, *rest = candidate.other_ways
    return Candidate(
        located=with_places(way, candidate.located.places),
        other_ways=tuple(rest),
        units=candidate.units,
        finders=candidate.finders,
        generation=candidate.generation,
    )


def _grounds(draft: Draft, candidate: Candidate, reject: Reject) -> tuple[Trust, ...]:
    settled = reconnaissance.trust((*draft.progress.reused, *draft.audit.tickets.values()))
    replayed = isinstance(candidate.verdict, Confirm)
    if objection := trust.objection(reject, candidate.located.claim, settled, dict(draft.spec.facts), replayed):
        raise Illegal(objection, "trust")
    return distinct(settled[each] for each in reject.rests_on if each in settled)


def _replay_checks(agent_id: str, candidate: Candidate, judged: events.Judged) -> Iterable[Check]:
    paths = distinct(cite.file for cite in (judged.corrected or candidate.located).claim.traced)
    for receipt in judged.receipts:
        seen = "appeared" if receipt.failure_text_seen else "did not appear"
        yield Check(
            agent_id=agent_id,
            reviewed_paths=paths,
            invariant=f"The failure shows only with the hostile input on the real source ({receipt.trial} trial).",
            method="local",
            result=f"The failure text {seen} ({receipt.ending}).",
            artifact=events.receipt_artifact(agent_id, receipt),
        )
