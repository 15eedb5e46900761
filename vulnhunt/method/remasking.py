"""A secret that an agent finds is masked in what was stored before anybody knew it for one."""

from typing import TypeVar

from msgspec.structs import replace

from vulnhunt.formats.units import Attempt, Unit
from vulnhunt.method.draft import Draft
from vulnhunt.method.grouping import distinct
from vulnhunt.method.state.rows import Candidate, Located, Work
from vulnhunt.method.target.masking import Masker

Answered = TypeVar("Answered", Unit, Attempt)


def remask(draft: Draft, masker: Masker) -> None:
    """Prose only. Ids stay, and so do receipts and artifacts, whose hashes are on record."""
    progress = draft.progress
    draft.advance(
        architecture=masker.text(progress.architecture),
        critic_assessment=masker.text(progress.critic_assessment),
        notices=masker.struct(progress.notices),
        reused=tuple(replace(each, recon=masker.struct(each.recon)) for each in progress.reused),
        gaps=masker.struct(progress.gaps),
    )
    for work in draft.works():
        if (masked := _work(work, masker)) != work:
            draft.put(masked)
    for candidate in draft.candidates():
        if (masked_candidate := _candidate(candidate, masker)) != candidate:
            draft.put(masked_candidate)
    for ticket in draft.audit.tickets.values():
        prose = {name: masker.struct(getattr(ticket, name)) for name in ("detail", "recon", "hardening", "requests")}
        if (masked_ticket := replace(ticket, **prose)) != ticket:
            draft.put(masked_ticket)


def _answer(answered: Answered, masker: Masker) -> Answered:
    checks, unresolved = masker.struct((answered.local_checks, answered.unresolved))
    return replace(answered, local_checks=checks, unresolved=distinct(unresolved))


def _work(work: Work, masker: Masker) -> Work:
    attempts = tuple(
        replace(_answer(each, masker), reassignment_reason=masker.text(each.reassignment_reason))
        for each in work.unit.attempts
    )
    unit = replace(_answer(work.unit, masker), attempts=attempts)
    return replace(work, unit=unit, notes=masker.struct(work.notes), last_fault=masker.text(work.last_fault))


def _located(located: Located, masker: Masker) -> Located:
    excerpts = tuple(replace(each, lines=tuple(map(masker.text, each.lines))) for each in located.excerpts)
    claim, reach = masker.struct((located.claim, located.reach))
    places = tuple(_located(each, masker) for each in located.places)
    return replace(located, claim=claim, excerpts=excerpts, reach=reach, places=places)


def _candidate(candidate: Candidate, masker: Masker) -> Candidate:
    return replace(
        candidate,
        located=_located(candidate.located, masker),
        other_ways=tuple(_located(each, masker) for each in candidate.other_ways),
        checks=masker.struct(candidate.checks),
        artifacts=tuple((path, masker.text(text)) for path, text in candidate.artifacts),
        verdict=masker.struct(candidate.verdict),
        trust=masker.struct(candidate.trust),
        last_fault=masker.text(candidate.last_fault),
        abandoned=masker.struct(candidate.abandoned),
    )
