"""Turning stored state into assignments."""

from collections.abc import Iterable, Iterator, Sequence

from vulnhunt.audit.context import Context
from vulnhunt.audit.invocation import Invoke
from vulnhunt.method import requests
from vulnhunt.method.contract.assignments import Criticise, HuntUnits, Pointer, ReviewRecord, Validate
from vulnhunt.method.grouping import grouped
from vulnhunt.method.history import carry_over
from vulnhunt.method.planning import alerts, packing
from vulnhunt.method.state.rows import Candidate, View, Work
from vulnhunt.method.target.lines import Lines

_PEERS_MAX = 100
_KNOWN_MAX = 50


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
        candidates=tuple(map(_root_cause, view.candidates)),
        notes=requests.notes_of(view),
    )
    return Invoke(context=context, role="critic", subject=(view.progress.phase,), assignment=assignment)


def verifications(context: Context, view: View, candidates: Iterable[Candidate]) -> Iterator[Invoke]:
    """A verifier gets the claim and the finder's checks; a reviewer gets the record. Neither gets a conversation."""
    causes = _by_file(map(_root_cause, view.candidates))
    for candidate in candidates:
        claim, subject, own = candidate.located.claim, (candidate.fingerprint,), _root_cause(candidate)
        paths = dict.fromkeys(cite.file for cite in claim.cites)
        known = tuple(each for path in paths for each in causes[path][:_KNOWN_MAX] if each != own)
        if candidate.verdict is None:
            validate = Validate(claim=claim, checks=candidate.checks, artifacts=candidate.artifacts, known=known)
            yield Invoke(context=context, role="verifier", subject=subject, assignment=validate)
        else:
            review = ReviewRecord(claim=claim, verdict=candidate.verdict, receipts=candidate.receipts, known=known)
            yield Invoke(
                context=context, role="reviewer", subject=subject, assignment=review, promised=candidate.set_aside
            )


def _root_cause(candidate: Candidate) -> Pointer:
    claim = candidate.located.claim
    return Pointer(claim.root_cause.file, claim.root_cause.line, claim.title)
