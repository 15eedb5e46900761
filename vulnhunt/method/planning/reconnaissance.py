"""Which reconnaissance is still due, and what the finished part adds up to."""

from collections.abc import Iterable, Iterator, Sequence

from vulnhunt.formats.run import Reason
from vulnhunt.method.contract.assignments import Reconnoitre, Topic
from vulnhunt.method.contract.submissions import Trust
from vulnhunt.method.contract.trust import id_of
from vulnhunt.method.planning.planner import Planner
from vulnhunt.method.planning.surfaces import Surface
from vulnhunt.method.state import ledger
from vulnhunt.method.state.budget import Stop
from vulnhunt.method.state.rows import STRIKES, STRIKES_MAX, Ticket, Work
from vulnhunt.method.target import classes
from vulnhunt.method.target.lines import is_under

HEADINGS: dict[Topic, str] = {
    "product": "Product and stack",
    "principals": "Principals and controls",
    "surfaces": "Entry surfaces and sinks",
    "execution": "What can be run, and what only a deployment can tell",
}
_WORDS = 1000
_FOCUS_WORDS = 50
_FOCUSES_MAX = 4
_REUSED = "Some or all are from an earlier run. Where the source that you are shown differs from them, it is right."


def subject_of(assignment: Reconnoitre) -> tuple[str, ...]:
    return (assignment.topic, assignment.path)


def strikes(tickets: Sequence[Ticket]) -> int:
    return sum(STRIKES[each.state] for each in tickets if each.state != "open" and each.state != "done")


def _wanted(tickets: Sequence[Ticket]) -> Iterator[tuple[Reconnoitre, list[Ticket]]]:
    recons = [ticket for ticket in tickets if ticket.role == "recon"]
    asked = {
        focus.path: focus.question
        for ticket in recons
        if ticket.recon and ticket.subject[0] != "focus"
        for focus in ticket.recon.focus
    }
    for assignment in (
        *(Reconnoitre(topic=topic) for topic in HEADINGS),
        *(Reconnoitre(topic="focus", path=path, question=question) for path, question in asked.items()),
    ):
        yield assignment, [ticket for ticket in recons if ticket.subject == subject_of(assignment)]


def due(tickets: Sequence[Ticket]) -> list[tuple[Reconnoitre, bool]]:
    """Each with whether the gate has paid for it already."""
    return [
        (assignment, assignment.topic != "focus" and not tried)
        for assignment, tried in _wanted(tickets)
        if not any(ticket.recon for ticket in tried) and strikes(tried) < STRIKES_MAX
    ]


def architecture(tickets: Sequence[Ticket], reused: Sequence[Ticket] = ()) -> str:
    answered = [
        (assignment, ticket.recon) for assignment, tried in _wanted(tickets) for ticket in tried if ticket.recon
    ]
    focuses = [each for each in answered if each[0].topic == "focus"][:_FOCUSES_MAX]
    words = (_WORDS - _FOCUS_WORDS * len(focuses)) // len(HEADINGS)
    sections = [(HEADINGS[each.topic], recon.summary, words) for each, recon in answered if each.topic != "focus"]
    sections += [(" ".join(each.path.split()), recon.summary, _FOCUS_WORDS) for each, recon in focuses]
    if reused:
        sections.append(("Age of these notes", _REUSED, _FOCUS_WORDS))
    return "\n\n".join(f"## {heading}\n\n{_cut(text.strip(), limit)}" for heading, text, limit in sections)


def trust(tickets: Iterable[Ticket]) -> dict[str, Trust]:
    """By id. One agent settles it."""
    recons = (ticket.recon for ticket in tickets if ticket.recon and ticket.subject[0] == "principals")
    settled = next((recon.trust for recon in recons), ())
    return {id_of(number): each for number, each in enumerate(settled, 1)}


def _cut(text: str, words_max: int) -> str:
    *kept, rest = text.split(maxsplit=words_max)
    return text if len(kept) < words_max else f"{text.removesuffix(rest)}…"


def shortfall(tickets: Sequence[Ticket], planner: Planner, refusal: Reason | None) -> tuple[list[Stop], list[Work]]:
    """A topic that nobody finished is a gap in the run, and an area that nobody looked into is a deferred unit."""
    gaps, works = [], []
    for assignment, tried in _wanted(tickets):
        if any(ticket.recon for ticket in tried):
            continue
        priced_out = refusal == "cost_ceiling_reached" and strikes(tried) < STRIKES_MAX
        reason: Reason = refusal if refusal and (priced_out or not tried) else "agent_failures"
        last = f" The last agent: {tried[-1].detail}" if tried else ""
        if assignment.topic != "focus":
            gaps.append(Stop(reason, f"Reconnaissance of {assignment.topic} was not finished.{last}"))
            continue
        paths = [path for path in planner.target.files if is_under(path, assignment.path.rstrip("/"))]
        surface = Surface(
            ref=f"focus/{assignment.path}",
            label=f"reconnaissance of {assignment.path}",
            ranges=tuple(map(planner.target.whole, paths[:100])),
            classes=(classes.WILDCARD,),
        )
        for work in planner.units_for(surface, assignment.question):
            works.append(ledger.defer(work, reason) if work.unit.status == "planned" else work)
    return gaps, works
