"""What agents asked to have hunted, and what of it no hunter got."""

from collections.abc import Iterator

from vulnhunt.formats.run import Hardening, Unhunted
from vulnhunt.method.contract.submissions import Surface
from vulnhunt.method.grouping import distinct
from vulnhunt.method.state.rows import View, Work
from vulnhunt.method.target.fingerprints import name_at
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.weaknesses import class_of, family_of


def surface_of(note: Hardening, reason: str, target: Target) -> Surface:
    """Where and for what to hunt a hardening note."""
    return Surface(
        file=note.file,
        symbol=name_at(target.symbols(note.file), note.line),
        attack_class=class_of(family_of(note.cwe)),
        reason=f"{reason} The note, at {note.where}: {note.note}",
    )


def notes_of(view: View) -> tuple[Hardening, ...]:
    return distinct(note for ticket in view.tickets for note in ticket.hardening)


def unhunted(view: View) -> Iterator[Unhunted]:
    works = {work.handle: work for work in view.works}
    for ticket in view.tickets:
        for request in ticket.requests:
            if not _hunted_after(work := works[request.unit], ticket.wave):
                yield Unhunted(
                    by=ticket.id,
                    surface=work.unit.surface,
                    attack_class=work.unit.attack_class,
                    reason=request.reason,
                    why_not=work.unit.unresolved[0] if work.unit.unresolved else "No hunter was given it.",
                )


def _hunted_after(work: Work, wave: int) -> bool:
    """A verifier can own a unit too, and has not hunted it."""
    looks = [(work.unit.wave, work.unit.agent_id or ""), *((each.wave, each.agent_id) for each in work.unit.attempts)]
    return any(then > wave and owner.startswith("hunter") for then, owner in looks)
