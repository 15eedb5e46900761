"""Leads with one cause and one fix become one lead with several places."""

from collections.abc import Callable, Iterator, Sequence

from msgspec.structs import replace

from vulnhunt.analyst.interface import PASSED_TO, Lead
from vulnhunt.analyst.rulebook import SECRETS_RULE
from vulnhunt.method.grouping import grouped
from vulnhunt.source.interface import Source

_PLACES_MAX = 20


def without_repeats(
    leads: Sequence[Lead], source: Source, preference: Callable[[Lead], tuple[int, ...]]
) -> Iterator[Lead]:
    for alike in grouped(((lead.rule, _cause(lead, source)), lead) for lead in leads).values():
        for start in range(0, len(alike), _PLACES_MAX):
            best, *others = sorted(alike[start : start + _PLACES_MAX], key=preference)
            ways = (place for other in others if other.entry_point for place in (other.trace[0], *other.also_from))
            also_from = tuple(dict.fromkeys((*best.also_from, *ways)))
            # In the order that a claim keeps them in, or its verifier would take it for another finder's.
            places = sorted((other.root_cause for other in others), key=lambda place: (place.file, place.line))
            yield replace(best, places=tuple(places), also_from=also_from)


def _cause(lead: Lead, source: Source) -> object:
    """What a lead shares with its repeats. For one that can have none, it is the lead itself."""
    at = lead.root_cause
    if source.files[at.file].purpose == "template":  # with input, they are namesakes that one call may render
        return lead.trace[:-1] or at.file
    if lead.by_caller:  # whether a file's callers may be trusted is one question, unless they can run code
        return at.file, lead.trace[0] if lead.severity == "critical" else None
    around = (each for each in source.symbols(at.file) if each.kind == "function")
    function = next(reversed([each.range for each in around if each.range.holds(at.file, at.line)]), None)
    if not lead.sink:
        is_check = len(lead.trace) == 1 and not lead.entry_point and lead.rule != SECRETS_RULE
        return function if is_check and function else lead
    if (lead.sink.file, lead.sink.line) != (at.file, at.line):  # branches that build text for one call
        return lead.sink, function or at
    if lead.sink.kind == "redirect" and function and len(lead.trace) > 2:
        helper = lead.trace[-2]
        if function.holds(helper.file, helper.line) and helper.description.startswith(PASSED_TO):
            return helper.description  # one helper chose each destination
    if lead.sink.kind == "path" or (lead.sink.kind == "ssrf" and lead.entry_point):
        return lead.input, frozenset((lead.trace[0], *lead.also_from))  # one check of the input mends them all
    return lead
