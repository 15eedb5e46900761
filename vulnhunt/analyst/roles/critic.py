"""The analyst as a critic: has every entry point a unit, and every lead a unit of its class?"""

from collections import defaultdict

from vulnhunt.analyst.interface import Lead
from vulnhunt.analyst.proof.wording import count, cut
from vulnhunt.analyst.roles.leads import Leads
from vulnhunt.method.contract.assignments import Briefing, Criticise
from vulnhunt.method.contract.submissions import Critique, Surface
from vulnhunt.method.target.classes import INJECTION
from vulnhunt.source.interface import Source

SURFACES_MAX = 100


def criticise(assignment: Criticise, source: Source, briefing: Briefing, leads: Leads) -> Critique:
    """It proposes only whole files that lack a unit, and reopens nothing, so it never asks for the same thing twice."""
    spans = defaultdict(set)
    owned: set[Lead] = set()
    for unit in assignment.units:
        owned.update(leads.of_unit(unit))
        for each in unit.ranges:
            spans[each.path].add(each)

    entries = [each for each in source.survey.entry_points if is_audited(each.range.path, source, briefing)]
    bare = [
        entry
        for entry in entries
        if entry.range not in spans[entry.range.path]
        and not any(each.holds(entry.range.path, entry.range.last) for each in spans[entry.range.path])
    ]
    stray = [lead for lead in leads.all if lead not in owned and is_audited(lead.root_cause.file, source, briefing)]
    missing = surfaces_of(stray) | {
        (entry.range.path, INJECTION): Surface(
            file=entry.range.path, attack_class=INJECTION, reason=cut(f"No unit holds the entry point {entry.symbol}.")
        )
        for entry in bare
    }
    outcome = (
        f"{count(len(bare), 'entry point')} and {count(len(stray), 'lead')} have no unit"
        if missing
        else "each entry point and each lead of the rules has a unit"
    )
    return Critique(
        assessment=f"The built-in analyst compared the survey's {count(len(entries), 'entry point')} with "
        f"{count(len(assignment.units), 'unit')}: {outcome}. It cannot notice a surface that the survey missed.",
        missing=tuple(missing.values())[:SURFACES_MAX],
    )


def surfaces_of(leads: list[Lead]) -> dict[tuple[str, str], Surface]:
    """The units that would hold these leads, by file and class."""
    return {
        (lead.root_cause.file, lead.attack_class): Surface(
            file=lead.root_cause.file,
            attack_class=lead.attack_class,
            reason=cut(f"The built-in rule {lead.rule} matches at line {lead.root_cause.line}."),
        )
        for lead in leads
    }


def is_audited(path: str, source: Source, briefing: Briefing) -> bool:
    if path not in source.files or source.files[path].purpose in ("test", "vendored"):
        return False
    return not briefing.scope or any(f"{path}/".startswith(f"{each.rstrip('/')}/") for each in briefing.scope)
