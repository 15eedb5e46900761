"""The analysis of a whole snapshot: computed once, in workers, and kept beside the snapshot."""

import functools
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import anyio
from msgspec.structs import replace

from vulnhunt.analyst import offers, rulebook
from vulnhunt.analyst.checks import PURPOSES, Examined, check_routes, controls_in, examine
from vulnhunt.analyst.credentials import credential_leads
from vulnhunt.analyst.flow import callers
from vulnhunt.analyst.flow.following import follow
from vulnhunt.analyst.flow.stored import Stored
from vulnhunt.analyst.interface import Analysis, Doubt, Lead
from vulnhunt.analyst.outputs import Output
from vulnhunt.analyst.repeats import without_repeats
from vulnhunt.analyst.templates import Pages, named_in, unused, writers
from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint, TargetFile
from vulnhunt.method.target.weaknesses import family_of
from vulnhunt.source.cache import Cache
from vulnhunt.source.imports import Location
from vulnhunt.source.interface import Source
from vulnhunt.source.readings import FILE_TIMEOUT_S, Reading, Results, read_files
from vulnhunt.source.worker import WorkerFailed, in_order, map_isolated

FLOW_LINES_PER_S_MIN = 200
LEADS_PER_FILE_MAX = 200
_ROUTES_OF_AN_APPLICATION_MIN = 5  # a library may have a few, such as a server to try it with
_TEMPLATES_APART_MAX = 4
# How the reason begins for a file that was skipped because a worker failed.
_FAILURES = _EXAMINING, _CHECKING, _FOLLOWING = "analysing it", "checking its routes", "following its flows"

# Give this to `open_source` for a snapshot that will be analysed, and its files are not parsed a second time.
EXAMINING = Reading(examine, Cache("examined", Results[Examined]))
_analyses = Cache("analysis", Analysis)


async def analyse(source: Source) -> Analysis:
    size = sum(file.size for file in source.files.values())
    analysis = await _analyses.get(source.root.parent, lambda: in_order(size, lambda: _compute(source)))
    await EXAMINING.cache.discard(source.root.parent)  # it is as large as the source
    return analysis


async def _compute(source: Source) -> Analysis:
    async def examine_now() -> Results[Examined]:
        return (await read_files(source.root, source.manifest, examine))[0]

    results = await EXAMINING.cache.get(source.root.parent, examine_now)
    files, examined = {path: file for path, file in source.files.items() if file.purpose in PURPOSES}, results.by_path
    # The user of a command can harm only themselves.
    offered = grouped((each.range.path, each) for each in source.survey.entry_points if each.kind != "command")
    entries = {path: own for path, own in offered.items() if any(each.kind != "library" for each in own)}
    # The rules start from the survey's entry points and secrets, so where it failed their silence shows nothing.
    skipped = {path: why for path, why in source.survey.failed if path in files}
    skipped |= {path: f"{_EXAMINING} {why}" for path, why in results.failed.items()}
    skipped |= {path: each.fault for path, each in examined.items() if each.fault}
    code = [
        (path, each.lowered.family) for path, each in examined.items() if each.lowered and files[path].purpose == "code"
    ]
    published = await anyio.to_thread.run_sync(offers.published, code, Location(source.root, source.manifest.folder))
    leads, doubts = await _flows(source, examined, offered, skipped, published)
    of_packages = {rule.id for name in rulebook.FAMILIES for rule in rulebook.family(name).rules if rule.published}
    for path, each in examined.items():
        leads += [lead for lead in each.leads if lead.rule not in of_packages]
        leads += [lead.of_a_caller() for lead in each.leads if lead.rule in of_packages and path in published]
    jobs = [(files[path], own) for path, own in entries.items() if path in examined]
    answers = await map_isolated(check_routes, jobs, source.root, timeout_s=FILE_TIMEOUT_S)
    for (file, _), answer in zip(jobs, answers, strict=True):
        if isinstance(answer, WorkerFailed):
            skipped[file.path] = f"{_CHECKING} {answer}"
        else:
            leads += answer
    serves = bool(entries) or any(each.lowered and each.lowered.serves for each in examined.values())
    outputs = [output for each in examined.values() for output in each.outputs if not output.trusted]
    if any(each.kind == "http" for each in source.survey.entry_points):  # whatever has no route may have no caller
        leads = [replace(lead, unsure=True) if lead.input and not lead.entry_point else lead for lead in leads]
    found = await _in_context(leads, outputs, files, source.root, serves)
    if published:  # nobody runs a package's examples, so only a flow in them is worth more than a note
        found = [replace(each, harmless_alone=True) if offers.is_example(each) else each for each in found]
    analysis = await anyio.to_thread.run_sync(_assembled, source, files, found, skipped)
    return replace(analysis, doubts=tuple(dict.fromkeys(doubts)))


async def _in_context(
    leads: list[Lead], outputs: Sequence[Output], files: Mapping[str, TargetFile], root: Path, serves: bool
) -> list[Lead]:
    """Applies the conditions on the whole target, such as that no rate limiter appears anywhere in it."""
    rules = {rule.id: rule for name in rulebook.FAMILIES for rule in rulebook.family(name).rules}
    control_of = {name: rule.unless_anywhere for name, rule in rules.items()}
    if not serves:
        leads = [lead for lead in leads if not rules[lead.rule].served]
    wanted = sorted({control_of[lead.rule] for lead in leads} - {""})
    wanted += sorted({writers(each) for each in outputs if not each.stored})
    paths = [path for path, file in files.items() if wanted and file.purpose != "template"]
    answers = await map_isolated(controls_in, paths, root, wanted, timeout_s=FILE_TIMEOUT_S)
    present = {control for answer in answers if isinstance(answer, list) for control in answer}
    if any(isinstance(answer, WorkerFailed) for answer in answers):  # a writer may be in the file that was not searched
        present |= set(map(writers, outputs))
    written = [each for each in outputs if each.in_page and (each.stored or writers(each) in present)]
    names = await map_isolated(named_in, list(files) if written else [], root, timeout_s=FILE_TIMEOUT_S)
    sets = [each for each in names if isinstance(each, set)]
    idle = set(unused(files, set[str]().union(*sets))) if len(sets) == len(names) else set()
    harmful = {each for each in written if each.place.file not in idle}
    return [*(lead for lead in leads if control_of[lead.rule] not in present), *_unescaped(outputs, harmful)]


async def _flows(
    source: Source,
    examined: Mapping[str, Examined],
    entries: Mapping[str, Sequence[EntryPoint]],
    skipped: dict[str, str],
    published: set[str],
) -> tuple[list[Lead], list[Doubt]]:
    """One worker follows each language, so that summaries are shared. If it fails, halving finds the file to blame."""
    outputs = [output for each in examined.values() for output in each.outputs]
    pages = Pages(outputs, {path: each.includes for path, each in examined.items() if each.includes})
    location, leads, doubts = Location(source.root, source.manifest.folder), [], []
    remote = {path for path, own in entries.items() if any(each.kind != "library" for each in own)}
    changed = source.manifest.diff.changed if source.manifest.diff else ()
    edited = Lines(source.manifest.diff.moved).lacks(changed) if source.manifest.diff else ()
    stored = Stored(edited)  # a page's scripts show what a server in another language stored
    for name in rulebook.FAMILIES:
        lowered = {
            path: each.lowered for path, each in examined.items() if each.lowered and each.lowered.family == name
        }
        own = published & lowered.keys()
        routes = [each for path in own for each in entries.get(path, ()) if each.kind == "http"]
        is_served = len(routes) >= _ROUTES_OF_AN_APPLICATION_MIN
        public = await anyio.to_thread.run_sync(callers.starts, lowered, own, is_served)
        wanted = remote | public.keys()
        pending = [[path for path, each in lowered.items() if each.is_worth_following or path in wanted]]
        while pending and (starts := pending.pop()):
            timeout_s = FILE_TIMEOUT_S + sum(source.files[path].lines for path in starts) / FLOW_LINES_PER_S_MIN
            [answer] = await map_isolated(
                follow, [starts], lowered, entries, pages, location, changed, public, stored, timeout_s=timeout_s
            )
            if not isinstance(answer, WorkerFailed):
                stored = answer.stored
                leads += answer.leads
                doubts += answer.doubts
                skipped.update(answer.partial)
            elif len(starts) == 1:
                skipped[starts[0]] = f"{_FOLLOWING} {answer}"
            else:
                pending += starts[len(starts) // 2 :], starts[: len(starts) // 2]
    return leads, doubts


def _assembled(
    source: Source, files: Mapping[str, TargetFile], found: Iterable[Lead], skipped: dict[str, str]
) -> Analysis:
    failed = {path for path, why in skipped.items() if why.startswith(_FAILURES)} | dict(source.survey.failed).keys()
    by_file: dict[str, dict[tuple[int, str], list[Lead]]] = {}
    newness = [Lines(source.manifest.diff.changed), Lines(source.survey.rebound)] if source.manifest.diff else []
    preference = functools.partial(_preference, newness=newness)
    everything = [*found, *credential_leads(source)]
    for lead in sorted(everything, key=preference):
        cause = lead.root_cause
        if cause.file in files:
            by_file.setdefault(cause.file, {}).setdefault((cause.line, family_of(lead.cwe)), []).append(lead)
    leads = []
    for path, own in sorted(by_file.items()):
        if len(own) > LEADS_PER_FILE_MAX:
            skipped[path] = f"it has {len(own)} leads, of which only {LEADS_PER_FILE_MAX} are kept"
        for best, *others in (own[key] for key in sorted(list(own)[:LEADS_PER_FILE_MAX])):
            routed = [other for other in others if other.entry_point]
            starts = tuple(dict.fromkeys(other.trace[0] for other in routed))
            is_note = all(each.harmless_alone for each in (best, *(routed if best.entry_point else others)))
            leads.append(replace(best, language=files[path].language, also_from=starts, harmless_alone=is_note))
    return Analysis(
        leads=tuple(without_repeats([lead for lead in leads if not lead.harmless_alone], source, preference)),
        notes=tuple(lead for lead in leads if lead.harmless_alone),
        skipped=tuple(sorted(skipped.items())),
        failed=tuple(sorted(failed & files.keys())),
        coverage=rulebook.coverage(),
    )


def _preference(lead: Lead, newness: Sequence[Lines]) -> tuple[int, ...]:
    """Of the leads with one root cause, the one to keep is the easiest to prove.

    But one that a diff brought comes first, or a new way to an old defect would pass for known. Many handlers store
    into one field, so there only an edited line makes a way new, and not a name that means something else.
    """
    old = [not any(lines.has(place.file, place.line) for place in lead.trace) for lines in newness]
    old[1:] = [each or lead.stored for each in old[1:]]
    entry, source = lead.entry_point, lead.input
    awkward = source is None or not source.name or source.channel == "header"
    ease = entry is None, lead.harmless_alone, bool(entry and entry.guards), awkward, len(lead.trace)
    return lead.sink is None, *old, lead.stored, lead.unsure, *ease


def _unescaped(outputs: Iterable[Output], harmful: Container[Output]) -> Iterator[Lead]:
    """A variable that many templates trust is one question to ask, so it is one lead."""
    rule = rulebook.family("templates").output[-1]
    by_variable = grouped(((each.variable, each in harmful), each.place) for each in outputs)
    for (_, is_written), places in by_variable.items():
        is_habit = len({place.file for place in places}) > _TEMPLATES_APART_MAX
        for group in [places] if is_habit else [[place] for place in places]:
            weakness = rulebook.weaknesses()[rule.weakness]
            yield weakness.lead(rule.id, group[0], tuple(group), harmless_alone=not is_written)
