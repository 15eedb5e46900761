"""The analysis of a whole snapshot: computed once, in workers, and kept beside the snapshot."""

import functools
import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from weakref import WeakValueDictionary

import anyio
import msgspec
from anyio.lowlevel import RunVar
from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.checks import Examined, controls_in, examine
from vulnhunt.analyst.flow.leads import follow
from vulnhunt.analyst.interface import Analysis, Lead, Place
from vulnhunt.method.target.survey import EntryPoint, Secret, TargetFile
from vulnhunt.method.target.weaknesses import family_of
from vulnhunt.source.interface import Source
from vulnhunt.source.worker import WorkerFailed, isolated, map_isolated

FILE_TIMEOUT_S = 20.0
FLOW_LINES_PER_S_MIN = 200
LEADS_PER_FILE_MAX = 200
_SECRETS_APART_LINES_MAX = 10
_TEMPLATES_APART_MAX = 4

_running: RunVar[WeakValueDictionary[Path, anyio.Lock]] = RunVar("analyses under way")


async def analyse(source: Source) -> Analysis:
    """Callers that ask at once share one computation. If the one that computes is cancelled, the next starts afresh."""
    if (locks := _running.get(None)) is None:
        _running.set(locks := WeakValueDictionary())
    async with locks.setdefault(source.root, anyio.Lock()):
        cache = source.root.parent / f"analysis-{await anyio.to_thread.run_sync(_edition)}.json"
        with suppress(OSError, msgspec.DecodeError):
            return await anyio.to_thread.run_sync(_load, cache)
        analysis = await _compute(source)
        with suppress(OSError):  # a full disk costs only the time to compute it again
            await anyio.to_thread.run_sync(_store, cache, analysis)
        return analysis


@functools.cache
def _edition() -> str:
    """A snapshot may outlive an upgrade, so the cache is named after the code and rules that made it."""
    own = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".toml"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in own)).hexdigest()[:12]


def _load(cache: Path) -> Analysis:
    return msgspec.json.decode(cache.read_bytes(), type=Analysis)


def _store(cache: Path, analysis: Analysis) -> None:
    partial = cache.with_suffix(".partial")
    partial.write_bytes(msgspec.json.encode(analysis))
    partial.replace(cache)


async def _compute(source: Source) -> Analysis:
    files = {path: file for path, file in source.files.items() if file.purpose in ("code", "template", "config")}
    entries: dict[str, list[EntryPoint]] = {}
    for entry in source.survey.entry_points:
        if entry.kind in ("http", "message"):  # the user of a command or a library can harm only themselves
            entries.setdefault(entry.range.path, []).append(entry)
    jobs = [(file, entries.get(path, [])) for path, file in files.items() if rulebook.family_of(file.language)]
    answers = await map_isolated(examine, jobs, source.root, timeout_s=FILE_TIMEOUT_S)
    results = {file.path: answer for (file, _), answer in zip(jobs, answers, strict=True)}
    examined = {path: each for path, each in results.items() if isinstance(each, Examined)}
    # The rules start from the survey's entry points and secrets, so where it failed their silence shows nothing.
    skipped = {path: why for path, why in source.survey.failed if path in files}
    skipped |= {path: f"analysing it {each}" for path, each in results.items() if isinstance(each, WorkerFailed)}
    skipped |= {path: each.fault for path, each in examined.items() if each.fault}
    starts = [
        files[path] for path, each in examined.items() if each.lowered and (each.lowered.reads_input or path in entries)
    ]
    flows = await _flows(starts, examined, entries, skipped)
    checked = [lead for each in examined.values() for lead in each.leads]
    serves = bool(entries) or any(each.lowered and each.lowered.serves for each in examined.values())
    found = await _uncontrolled(flows + checked, files, source.root, serves)
    return await anyio.to_thread.run_sync(_assembled, source, files, examined, found, skipped)


async def _uncontrolled(leads: list[Lead], files: Mapping[str, TargetFile], root: Path, serves: bool) -> list[Lead]:
    """Applies the conditions on the whole target, such as that no rate limiter appears anywhere in it."""
    rules = {rule.id: rule for name in rulebook.FAMILIES for rule in rulebook.family(name).rules}
    control_of = {name: rule.unless_anywhere for name, rule in rules.items()}
    if not serves:
        leads = [lead for lead in leads if not rules[lead.rule].served]
    wanted = sorted({control_of[lead.rule] for lead in leads} - {""})
    paths = [path for path, file in files.items() if wanted and file.purpose != "template"]
    answers = await map_isolated(controls_in, paths, root, wanted, timeout_s=FILE_TIMEOUT_S)
    present = {control for answer in answers if isinstance(answer, list) for control in answer}
    return [lead for lead in leads if control_of[lead.rule] not in present]


async def _flows(
    starts: Sequence[TargetFile],
    examined: Mapping[str, Examined],
    entries: Mapping[str, Sequence[EntryPoint]],
    skipped: dict[str, str],
) -> list[Lead]:
    """One worker follows them all, so that summaries are shared. If it fails, halving finds the file to blame."""
    if not starts:
        return []
    lowered = {path: each.lowered for path, each in examined.items() if each.lowered}
    outputs = [output for each in examined.values() for output in each.outputs]
    timeout_s = FILE_TIMEOUT_S + sum(file.lines for file in starts) / FLOW_LINES_PER_S_MIN
    try:
        paths = [file.path for file in starts]
        leads, partial = await isolated(follow, paths, lowered, entries, outputs, timeout_s=timeout_s)
    except Exception as failure:  # a fault of the engine's own must not cost the other files either
        if len(starts) == 1:
            what = failure if isinstance(failure, WorkerFailed) else f"raised {type(failure).__name__}"
            skipped[starts[0].path] = f"following its flows {what}"
            return []
        halves = starts[: len(starts) // 2], starts[len(starts) // 2 :]
        return [lead for half in halves for lead in await _flows(half, examined, entries, skipped)]
    skipped.update(partial)
    return leads


def _assembled(
    source: Source,
    files: Mapping[str, TargetFile],
    examined: Mapping[str, Examined],
    found: Iterable[Lead],
    skipped: dict[str, str],
) -> Analysis:
    by_file: dict[str, dict[tuple[int, str], list[Lead]]] = {}
    for lead in sorted([*found, *_unescaped(examined), *_secrets(source)], key=_preference):
        cause = lead.root_cause
        if cause.file in files:
            by_file.setdefault(cause.file, {}).setdefault((cause.line, family_of(lead.cwe)), []).append(lead)
    leads = []
    for path, own in sorted(by_file.items()):
        if len(own) > LEADS_PER_FILE_MAX:
            skipped[path] = f"it has {len(own)} leads, of which only {LEADS_PER_FILE_MAX} are kept"
        for best, *others in (own[key] for key in sorted(list(own)[:LEADS_PER_FILE_MAX])):
            starts = dict.fromkeys(other.trace[0] for other in others if other.entry_point)
            leads.append(replace(best, language=files[path].language, also_from=tuple(starts)))
    return Analysis(leads=tuple(leads), skipped=tuple(sorted(skipped.items())), coverage=rulebook.coverage())


def _preference(lead: Lead) -> tuple[int, ...]:
    """Of the leads with one root cause, the one to keep is the easiest to prove."""
    entry, source = lead.entry_point, lead.input
    awkward = source is None or not source.name or source.channel == "header"
    return lead.sink is None, entry is None, bool(entry and entry.guards), awkward, len(lead.trace)


def _unescaped(examined: Mapping[str, Examined]) -> Iterator[Lead]:
    """A variable that many templates trust is one question to ask, so it is one lead."""
    rule = rulebook.family("templates").output[1]
    by_variable: dict[str, list[Place]] = {}
    for output in (output for each in examined.values() for output in each.outputs if not output.trusted):
        by_variable.setdefault(output.variable, []).append(output.place)
    for places in by_variable.values():
        is_habit = len({place.file for place in places}) > _TEMPLATES_APART_MAX
        for group in [places] if is_habit else [[place] for place in places]:
            yield rulebook.weaknesses()[rule.weakness].lead(rule.id, group[0], tuple(group))


def _secrets(source: Source) -> Iterator[Lead]:
    """Credentials of one kind that stand close together, such as a table of accounts, are one lead."""
    groups: list[list[Secret]] = []
    for secret in sorted(source.survey.secrets, key=lambda each: (each.path, each.kind, each.name, each.line)):
        last = groups[-1][-1] if groups else None
        alike = last and (last.path, last.kind, last.name) == (secret.path, secret.kind, secret.name)
        if last and alike and secret.line - last.line <= _SECRETS_APART_LINES_MAX:
            groups[-1].append(secret)
        else:
            groups.append([secret])
    for group in groups:
        said = f"A credential ({group[0].kind.replace('_', ' ')}) is written here."
        places = tuple(dict.fromkeys(Place(each.path, each.line, said) for each in group if not each.continued))
        if places:
            yield rulebook.weaknesses()["secret"].lead(rulebook.SECRETS_RULE, places[0], places)
