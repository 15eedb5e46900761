"""Turning stored state into assignments."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from sandbox.interface import Receipt
from vulnhunt.audit.context import Context
from vulnhunt.audit.invocation import Invoke
from vulnhunt.formats.records import rank_of
from vulnhunt.method import merging, requests
from vulnhunt.method.contract.assignments import Criticise, HuntUnits, Pointer, ReviewRecord, Validate
from vulnhunt.method.contract.submissions import Claim, Confirm
from vulnhunt.method.grouping import grouped
from vulnhunt.method.history import carry_over
from vulnhunt.method.planning import alerts, packing
from vulnhunt.method.state import budget
from vulnhunt.method.state.rows import Candidate, View, Work
from vulnhunt.method.target.lines import Lines

_PEERS_MAX = 100
_KNOWN_MAX = 50
_CONFIRMED_MAX = 12
_HOSTILE_CHARS = 1200
_CONTROL_CHARS = 450


def hunts(context: Context, view: View, packs: Sequence[Sequence[Work]], leads: Iterable[Pointer]) -> Iterator[Invoke]:
    history = context.admission.history
    skip = _by_file(carry_over.to_skip(history, view.candidates))
    hints = _by_file((*alerts.as_hints(view.spec.alerts), *carry_over.to_revisit(view.progress.recalled), *leads))
    owners = grouped((work.unit.starting_paths[0], work) for pack in packs for work in pack)
    for pack in packs:
        handles = tuple(work.handle for work in pack)
        paths = dict.fromkeys(path for work in pack for path in work.unit.starting_paths)
        own, mine = Lines(each for work in pack for each in work.ranges), set(handles)
        peers = [work for path in paths for work in owners[path] if work.handle not in mine][:_PEERS_MAX]
        assignment = HuntUnits(
            units=tuple(map(packing.brief, pack)),
            skip=tuple(each for path in paths for each in skip[path]),
            hints=tuple(each for path in paths for each in hints[path] if own.has(path, each.line)),
            peers=tuple(packing.brief(work, ()) for work in peers),
        )
        yield Invoke(context=context, role="hunter", subject=handles, assignment=assignment)


def _by_file(pointers: Iterable[Pointer]) -> dict[str, list[Pointer]]:
    return grouped((pointer.file, pointer) for pointer in pointers)


def critique(context: Context, view: View) -> Invoke:
    units = (
        packing.brief(work, (*work.unit.unresolved, *(check.result for check in work.unit.local_checks)))
        for work in view.works
        # A model cannot reopen what is out of scope, which for a small diff is nearly all that it would be sent.
        if work.excuse != "carried" and not (context.model and work.unit.status == "out_of_scope")
    )
    assignment = Criticise(
        final=view.progress.phase == "final_critic",
        units=tuple(units),
        candidates=tuple(map(_for_critic, view.candidates)),
        mergeable=tuple((each.fingerprint, kind) for each in view.candidates if (kind := merging.kind_to_merge(each))),
        notes=requests.notes_of(view),
    )
    return Invoke(context=context, role="critic", subject=(view.progress.phase,), assignment=assignment)


def first_to_verify(view: View, proposed: Sequence[Candidate]) -> Sequence[Candidate]:
    """If the budget covers all, what needs no account goes first, so that later verifiers know what it gives."""
    if (affordable := proposed[: budget.candidates_affordable(view.account)]) != proposed:
        return affordable or proposed
    return [each for each in proposed if each.located.claim.access == "anonymous"] or proposed


def verifications(context: Context, view: View, candidates: Iterable[Candidate]) -> Iterator[Invoke]:
    """A verifier gets the claim and the finder's checks; a reviewer gets the record. Neither gets a conversation."""
    causes = _by_file(pointer for each in view.candidates for pointer in _causes(each))
    confirmed = _confirmed(view.candidates)
    for candidate in candidates:
        claim, subject, own = candidate.located.claim, (candidate.fingerprint,), _causes(candidate)
        paths = dict.fromkeys(cite.file for cite in claim.cites)
        known = tuple(each for path in paths for each in causes[path][:_KNOWN_MAX] if each not in own)
        merged = (each for each in candidate.located.places if len(each.claim.trace) > 1)
        ways = tuple(_way_in(each.claim) for each in (*candidate.other_ways, *merged))
        # A verdict on a trace through this claim's own lines would be another verifier's opinion of it.
        lines = {cite.place for cite in (*claim.causes, claim.trace[-1])}
        chained = tuple(islice((pointer for cited, pointer in confirmed if lines.isdisjoint(cited)), _CONFIRMED_MAX))
        if (verdict := candidate.verdict) is None:
            validate = Validate(
                claim=claim,
                checks=candidate.checks,
                artifacts=candidate.artifacts,
                known=known,
                other_ways=ways,
                confirmed=chained,
            )
            yield Invoke(context=context, role="verifier", subject=subject, assignment=validate)
        else:
            texts = (
                (verdict.reproduction.failure_text, verdict.reproduction.ran_text)
                if isinstance(verdict, Confirm)
                else ()
            )
            receipts = tuple(_shortened(each, texts) for each in candidate.receipts)
            review = ReviewRecord(
                claim=claim, verdict=verdict, receipts=receipts, known=known, other_ways=ways, confirmed=chained
            )
            yield Invoke(
                context=context, role="reviewer", subject=subject, assignment=review, promised=candidate.set_aside
            )


def _causes(candidate: Candidate) -> list[Pointer]:
    claim = candidate.located.claim
    return [Pointer(cite.file, cite.line, claim.title) for cite in claim.causes]


def _for_critic(candidate: Candidate) -> Pointer:
    claim = candidate.located.claim
    cause, name = claim.root_cause, f"[{candidate.fingerprint}] " * bool(merging.kind_to_merge(candidate))
    return Pointer(cause.file, cause.line, f"{name}{claim.title}. {cause.description}")


def _way_in(claim: Claim) -> Pointer:
    cause = claim.root_cause
    return Pointer(*claim.trace[0].place, f"reaches {cause.file}:{cause.line}. Attacker: {claim.attacker}")


def _confirmed(candidates: Iterable[Candidate]) -> list[tuple[set[tuple[str, int]], Pointer]]:
    """What has been reproduced, the most severe first, each with the lines that it cites."""
    found = []
    for each in candidates:
        if isinstance(each.verdict, Confirm) and not each.abandoned:
            claim, result = each.located.claim, each.verdict.observed_result
            pointer = Pointer(*claim.root_cause.place, f"{claim.title[:80]}. By: {claim.attacker[:80]} Gives: {result}")
            found.append(
                (rank_of(each.verdict.severity.overall_severity), {cite.place for cite in claim.cites}, pointer)
            )
    return [each[1:] for each in sorted(found, key=lambda each: each[0])]


def _shortened(receipt: Receipt, texts: Iterable[str]) -> Receipt:
    """The output around the first of the texts that it holds, and its end."""
    output = receipt.output
    size = _HOSTILE_CHARS if receipt.failure_text_seen else _CONTROL_CHARS
    at = next((output.index(text) for text in texts if text in output), 0)
    start, end = max(0, at - size // 3), len(output) - size // 3
    if len(output) <= size:
        return receipt
    if (stop := start + size * 2 // 3) >= end:
        return replace(receipt, output=f"[{len(output) - size} left out]\n{output[-size:]}")
    head = f"[{start} left out]\n" * bool(start)
    return replace(receipt, output=f"{head}{output[start:stop]}\n[{end - stop} left out]\n{output[end:]}")
