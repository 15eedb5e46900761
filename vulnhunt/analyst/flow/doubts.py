"""What the analyst says where it has no lead, and yet cannot call the code sound."""

from collections.abc import Iterable, Iterator

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.effects import Effects, Hit
from vulnhunt.analyst.interface import Doubt, Lead, Place
from vulnhunt.formats.doubts import INPUT_NOT_FOLLOWED, NO_INPUT_UNDERSTOOD
from vulnhunt.method.target.classes import INJECTION


def _doubt(code: str, at: Place, said: str, trace: Iterable[Place] = (), attack_class: str = INJECTION) -> Doubt:
    return Doubt(text=f"{code}{at.file}:{at.line} {said}", attack_class=attack_class, trace=(at, *trace))


def cut_short(handler: Place) -> Doubt:
    return _doubt(INPUT_NOT_FOLLOWED, handler, f"The analyst stopped, since {handler.description}.")


def unfollowed(hit: Hit, handler: Place) -> Iterator[Doubt]:
    taint = hit.taint
    if isinstance(taint.origin, Place) and rulebook.GRAVEST - taint.cleared and not taint.guessed:
        said = f"Outside input is passed to {hit.detail[0]}."
        at = Place(hit.site.path, hit.site.line, said)
        yield _doubt(INPUT_NOT_FOLLOWED, at, said, (handler, taint.origin, *taint.steps))


def guessed(call: Place, leads: Iterable[Lead], handler: Place) -> Iterator[Doubt]:
    """The leads that there would be, if a call ran the function that was guessed for it."""
    for lead in leads:
        if lead.sink and lead.severity in ("high", "critical"):
            said = (
                "Outside input is passed to a function that is chosen as the program runs. One that it may be "
                f"hands the input to {lead.sink.call} at {lead.sink.file}:{lead.sink.line}."
            )
            yield _doubt(INPUT_NOT_FOLLOWED, call, said, (handler, *lead.trace), lead.attack_class)


def without_input(effects: Effects) -> Iterator[Doubt]:
    for site, (call, weakness) in effects.dangers.items():
        said = f"{call.strip('?<>.=')} is given text that is not fixed, and no input that the analyst knows leads here."
        attack_class = rulebook.weaknesses()[weakness].class_id
        yield _doubt(NO_INPUT_UNDERSTOOD, Place(site.path, site.line, said), said, (), attack_class)
