"""The leads of one analysis, by place, and how a lead becomes a claim."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from vulnhunt.agents.interface import Tools
from vulnhunt.analyst.interface import Analysis, Doubt, Lead, Place
from vulnhunt.analyst.proof.wording import LINE_MAX, cut
from vulnhunt.formats.doubts import INPUT_NOT_FOLLOWED
from vulnhunt.method.contract.assignments import UnitBrief
from vulnhunt.method.contract.submissions import Cite, Claim, Note
from vulnhunt.method.grouping import grouped
from vulnhunt.method.planning.planner import AUDITED
from vulnhunt.method.target.survey import Range
from vulnhunt.source.interface import Source

_TRACE_MAX = 40


class Leads:
    def __init__(self, analysis: Analysis) -> None:
        self.analysis = analysis
        self.all = analysis.leads
        self.skipped = dict(analysis.skipped)
        places = defaultdict(set)
        for index, lead in enumerate(self.all):
            for place in (lead.root_cause, *lead.trace, *lead.also_from, *lead.places):
                places[place.file].add((place.line, index))
        self._places = {path: sorted(found) for path, found in places.items()}
        self._notes = grouped((note.root_cause.file, note) for note in analysis.notes)
        self._doubts: dict[str, list[Doubt]] = defaultdict(list)
        for doubt in analysis.doubts:
            for path in {place.file for place in doubt.trace}:
                self._doubts[path].append(doubt)

    def doubts_of(self, source: Source, unit: UnitBrief) -> list[str]:
        """Those of the unit's class that pass through its lines, with input that was not followed first."""
        found = {
            doubt.text
            for lines in unit.ranges
            for doubt in self._doubts.get(lines.path, ())
            if doubt.attack_class == unit.attack_class
            and any(lines.holds(place.file, place.line) for place in doubt.trace)
            and any(_is_changed(source, place) for place in doubt.trace)
        }
        return sorted(found, key=lambda text: (not text.startswith(INPUT_NOT_FOLLOWED), text))

    def through(self, ranges: Iterable[Range]) -> list[Lead]:
        """The leads with a root cause, a step or another way in within these lines."""
        indexes: set[int] = set()
        for each in ranges:
            places = self._places.get(each.path, [])
            held = places[bisect_left(places, (each.first, 0)) : bisect_left(places, (each.last + 1, 0))]
            indexes.update(index for _, index in held)
        return [self.all[index] for index in sorted(indexes)]

    def of_unit(self, unit: UnitBrief) -> list[Lead]:
        return [lead for lead in self.through(unit.ranges) if lead.attack_class == unit.attack_class]

    def notes_of(self, unit: UnitBrief) -> list[Lead]:
        return [
            note
            for lines in unit.ranges
            for note in self._notes.get(lines.path, ())
            if note.attack_class == unit.attack_class and lines.holds(lines.path, note.root_cause.line)
        ]

    def rules_for(self, source: Source, unit: UnitBrief) -> tuple[str, ...]:
        """The rules of the unit's class that ran on every one of its files."""
        if not is_analysed(source, unit):
            return ()
        rules = [self.analysis.rules_for(unit.attack_class, language) for language in languages(source, unit)]
        return tuple(dict.fromkeys(rule for rule in rules[0] if all(rule in each for each in rules))) if rules else ()


def _is_changed(source: Source, place: Place) -> bool:
    """Whether a diff touches the function around a place, or its file's top level, which binds the names in it."""
    if source.manifest.diff is None:
        return True
    functions = [each.range for each in source.symbols(place.file) if each.kind == "function"]
    return any(
        not (around := [each for each in functions if each.first <= change.first and change.last <= each.last])
        or any(each.holds(place.file, place.line) for each in around)
        for change in source.manifest.diff.changed
        if change.path == place.file
    )


def is_analysed(source: Source, unit: UnitBrief) -> bool:
    """A scope can give units to tests and vendored code, which no rule runs on."""
    return all(source.files[each.path].purpose in AUDITED for each in unit.ranges if each.path in source.files)


def languages(source: Source, unit: UnitBrief) -> list[str]:
    return sorted({source.files[each.path].language for each in unit.ranges if each.path in source.files})


async def claim_of(lead: Lead, tools: Tools) -> Claim:
    """Every line that it cites is served on the way."""
    trace = lead.trace if len(lead.trace) <= _TRACE_MAX else (*lead.trace[: _TRACE_MAX - 1], lead.trace[-1])
    return Claim(
        title=cut(lead.title, 200),
        description=cut(lead.description, 8000),
        cwe=lead.cwe,
        attacker=cut(lead.attacker),
        affected=cut(lead.affected),
        root_cause=await _cite(lead.root_cause, tools),
        trace=tuple([await _cite(place, tools) for place in trace]),
        places=tuple([await _cite(place, tools) for place in lead.places]),
    )


async def note_of(note: Lead, tools: Tools) -> Note:
    cite = await _cite(note.root_cause, tools)
    return Note(file=cite.file, line=cite.line, quote=cite.quote, cwe=note.cwe, note=cut(f"{note.title}. {note.fix}"))


async def _cite(place: Place, tools: Tools) -> Cite:
    quote = "".join(await tools.read(Range(place.file, place.line, place.line))).strip()
    if len(quote) > LINE_MAX:
        # Cut anywhere else, a secret might be halved, and half of one is not recognised for masking.
        quote = quote[:4]
    return Cite(place.file, place.line, quote, cut(place.description))
