"""The survey of a whole snapshot, spread over the workers."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from vulnhunt.method.target.survey import EntryPoint, Manifest, Survey
from vulnhunt.source.imports import Location
from vulnhunt.source.linking import with_uses
from vulnhunt.source.parts import parts_of
from vulnhunt.source.readings import FILE_TIMEOUT_S, Reading, read_files
from vulnhunt.source.surveying.contents import contents_of
from vulnhunt.source.surveying.secrets import find_secrets
from vulnhunt.source.surveying.single import bindings_of, link, symbols_of
from vulnhunt.source.worker import WorkerFailed, isolated, map_isolated


async def take_survey(root: Path, manifest: Manifest, also: Sequence[Reading[Any]]) -> Survey:
    readers = (symbols_of, bindings_of, find_secrets, parts_of, contents_of, *(each.reader for each in also))
    outlined, bound, secrets, cut, contents, *others = await read_files(root, manifest, *readers)
    for reading, results in zip(also, others, strict=True):
        await reading.cache.put(root.parent, results)
    faults: dict[str, list[str]] = defaultdict(list)
    for doing, failed in (("parsing it", bound.failed | outlined.failed), ("searching it for secrets", secrets.failed)):
        for path, why in failed.items():
            faults[path].append(f"{doing} {why}")
    errors = {
        path: [f"{what} at line {line}; definitions after it may be missed"]
        for what, results in (("code that is nested too deeply", bound), ("a syntax error", outlined))
        for path, (_, line) in results.by_path.items()
        if line
    }
    modules = {path: module for path, (module, _) in bound.by_path.items()}
    entry_points = await _entry_points(modules, Location(root, manifest.folder), faults)
    survey = Survey(
        symbols=tuple(symbol for symbols, _ in outlined.by_path.values() for symbol in symbols),
        entry_points=entry_points,
        secrets=tuple(secret for found in secrets.by_path.values() for secret in found),
        unparsed=tuple(
            (path, "; ".join(errors.get(path, []) + faults.get(path, []))) for path in sorted(errors | faults)
        ),
        failed=tuple((path, "; ".join(faults[path])) for path in sorted(faults)),
        idle=tuple(lines for idle, _ in contents.by_path.values() for lines in idle),
        signs=tuple(sign for _, signs in contents.by_path.values() for sign in signs),
    )
    return await with_uses(survey, root, manifest, cut)


async def _entry_points(
    modules: dict[str, bytes], location: Location, faults: dict[str, list[str]]
) -> tuple[EntryPoint, ...]:
    timeout_s = FILE_TIMEOUT_S + sum(map(len, modules.values())) // 500_000
    with suppress(Exception):  # whatever it was, the same fault is met and recorded below
        return await isolated(link, list(modules.values()), location, timeout_s=timeout_s)
    alone = await map_isolated(link, [[module] for module in modules.values()], location, timeout_s=FILE_TIMEOUT_S)
    sound = {}
    for path, found in zip(modules, alone, strict=True):
        if isinstance(found, WorkerFailed):
            faults[path].append(f"finding its entry points {found}")
        else:
            sound[path] = found
    [together] = await map_isolated(link, [[modules[path] for path in sound]], location, timeout_s=timeout_s)
    if not isinstance(together, WorkerFailed):
        return together
    for path in sound:
        faults[path].append(f"following routes between files {together}")
    return tuple(entry for found in sound.values() for entry in found)
