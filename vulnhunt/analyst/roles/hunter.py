"""The analyst as a hunter: each unit gets the leads of its class that pass through its lines."""

from collections import defaultdict

from anyio.lowlevel import checkpoint

from vulnhunt.agents.interface import Tools
from vulnhunt.analyst.interface import Lead
from vulnhunt.analyst.proof.wording import count, cut, listing
from vulnhunt.analyst.roles.leads import Leads, claim_of, is_analysed, languages, note_of
from vulnhunt.formats.terms import is_prose
from vulnhunt.method.contract.assignments import HuntUnits, UnitBrief
from vulnhunt.method.contract.submissions import Answer, Checked, Claim, Found, Hunt
from vulnhunt.source.interface import Source

_CANDIDATES_MAX = 500
_NOTES_MAX = 50
_PATHS_MAX = 1000
_UNRESOLVED_MAX = 20
_DOUBTS_MAX = 10
_LIMITS = "Defects that no rule describes were not looked for. Input is followed mainly from the network."


def no_rules(source: Source, unit: UnitBrief) -> str:
    if not is_analysed(source, unit):
        return "The built-in analyst does not analyse tests, vendored code or documents. A model can (--model)."
    language = listing(each or "plain text" for each in languages(source, unit)) or "these files"
    name = unit.attack_class.partition("#")[2]
    return f'The built-in analyst has no rules for "{name}" in {language}. A model can review it (--model).'


async def hunt(assignment: HuntUnits, tools: Tools, leads: Leads) -> Hunt:
    known = defaultdict(list)
    for pointer in assignment.skip:
        known[pointer.file, pointer.line].append(pointer.text)
    for lines in sorted({each for unit in assignment.units for each in unit.ranges}):
        await tools.read(lines)

    owners: dict[Lead, list[str]] = {}
    claims: dict[Lead, Claim] = {}
    noted: dict[Lead, None] = {}
    answers = []
    for unit in assignment.units:
        await checkpoint()
        rules = leads.rules_for(tools.source, unit)
        held = leads.of_unit(unit)
        # One line can hold defects of two families, so the place alone does not show that this one is known.
        fresh = [
            lead
            for lead in held
            if not any(lead.title in text for text in known.get((lead.root_cause.file, lead.root_cause.line), ()))
        ]
        for lead in fresh:
            claims[lead] = claims.get(lead) or await claim_of(lead, tools)
        # One claim that the gate refuses would take the whole submission with it.
        unquoted = [lead for lead in fresh if not all(is_prose(cite.quote) for cite in claims[lead].cites)]
        fresh = [lead for lead in fresh if lead not in unquoted]
        new = [lead for lead in fresh if lead not in owners]
        room = _CANDIDATES_MAX - len(owners)
        if owners and len(new) > room:
            answers.append(Answer(units=(unit.handle,), status="not_reached"))
            continue
        unlisted = set(new[room:])
        listed = [lead for lead in fresh if lead not in unlisted]
        for lead in listed:
            owners.setdefault(lead, []).append(unit.handle)

        paths = tuple(dict.fromkeys(each.path for each in unit.ranges))
        gaps = [] if rules else [no_rules(tools.source, unit)]
        if unlisted:
            gaps.append(f"One hunter can submit {_CANDIDATES_MAX} leads, and this unit has {len(unlisted):,} more.")
        if unquoted:
            gaps.append(f"A rule matched at {_places(unquoted)}, but its trace has a line that cannot be quoted.")
        gaps += _unanalysed(paths, leads)
        gaps[:0] = map(cut, leads.doubts_of(tools.source, unit)[: min(_DOUBTS_MAX, _UNRESOLVED_MAX - len(gaps))])
        noted |= dict.fromkeys(notes := leads.notes_of(unit))
        result = _result(listed, len(held) - len(fresh) - len(unquoted), notes, whole=not gaps)
        answers.append(
            Answer(
                units=(unit.handle,),
                status="candidate" if listed else "blocked" if gaps else "covered",
                checks=_checks(paths, rules, result),
                unresolved=tuple(gaps),
            )
        )
    candidates = [Found(tuple(handles), claims[lead]) for lead, handles in owners.items()]
    hardening = [await note_of(note, tools) for note in list(noted)[:_NOTES_MAX]]
    quoted = tuple(note for note in hardening if is_prose(note.quote))
    return Hunt(answers=tuple(answers), candidates=tuple(candidates), hardening=quoted)


def _unanalysed(paths: tuple[str, ...], leads: Leads) -> list[str]:
    skipped = [path for path in paths if path in leads.skipped]
    gaps = [cut(f"The built-in analyst could not analyse {path}: {leads.skipped[path]}") for path in skipped[:15]]
    if skipped[15:]:
        gaps.append(f"Nor could it analyse {listing(skipped[15:], 20)}.")
    return gaps


def _places(leads: list[Lead]) -> str:
    return listing(f"{lead.root_cause.file}:{lead.root_cause.line}" for lead in leads)


def _result(listed: list[Lead], known: int, notes: list[Lead], *, whole: bool) -> str:
    if listed:
        result = f"Matched at {_places(listed)}."
    else:
        result = f"No {'new ' if known else ''}match{'' if whole else ' in what could be analysed'}."
    if known:
        result += f" Passed over as known already: {count(known, 'root cause')}."
    if notes:
        result += f" Only a matter of hardening: {_places(notes)}."
    return cut(f"{result} {_LIMITS}")


def _checks(paths: tuple[str, ...], rules: tuple[str, ...], result: str) -> tuple[Checked, ...]:
    invariant = cut(f"No built-in rule for this class matches: {', '.join(rules) or 'there are none'}.")
    return tuple(
        Checked(paths=paths[start : start + _PATHS_MAX], invariant=invariant, result=result)
        for start in range(0, len(paths), _PATHS_MAX)
    )[:20]
