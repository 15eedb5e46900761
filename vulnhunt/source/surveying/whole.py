"""The survey of a whole snapshot, spread over the workers."""

from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from vulnhunt.method.target.survey import EntryPoint, Manifest, Secret, Survey, Symbol
from vulnhunt.source.surveying.grammars import GRAMMARS
from vulnhunt.source.surveying.secrets import find_secrets
from vulnhunt.source.surveying.single import link, parse_file
from vulnhunt.source.worker import WorkerFailed, isolated, map_isolated

FILE_TIMEOUT_S = 20.0
_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")


async def take_survey(root: Path, manifest: Manifest) -> Survey:
    readable = [file for file in manifest.files if not file.skipped and file.lines]
    parsed = [file for file in readable if file.language in GRAMMARS and file.purpose != "vendored"]
    symbols: list[Symbol] = []
    secrets: list[Secret] = []
    modules: dict[str, bytes] = {}
    faults: dict[str, list[str]] = defaultdict(list)
    errors: dict[str, list[str]] = {}
    for file, facts in zip(parsed, await map_isolated(parse_file, parsed, root, timeout_s=FILE_TIMEOUT_S), strict=True):
        if isinstance(facts, WorkerFailed):
            faults[file.path].append(f"parsing it {facts}")
            continue
        symbols += facts.symbols
        if facts.module:
            modules[file.path] = facts.module
        if facts.error_line:
            errors[file.path] = [f"a syntax error at line {facts.error_line}; definitions after it may be missed"]
    # A pass of its own, so that a file which defeats the parser still has its secrets masked.
    searched = await map_isolated(find_secrets, readable, root, timeout_s=FILE_TIMEOUT_S)
    for file, found in zip(readable, searched, strict=True):
        if isinstance(found, WorkerFailed):
            faults[file.path].append(f"searching it for secrets {found}")
        else:
            secrets += found
    packaged = frozenset(f.path.rpartition("/")[0] for f in readable if f.path.rpartition("/")[2] in _PACKAGING)
    entry_points = await _entry_points(modules, packaged, faults)
    return Survey(
        symbols=tuple(symbols),
        entry_points=entry_points,
        secrets=tuple(secrets),
        unparsed=tuple(
            (path, "; ".join(errors.get(path, []) + faults.get(path, []))) for path in sorted(errors | faults)
        ),
        failed=tuple((path, "; ".join(faults[path])) for path in sorted(faults)),
    )


async def _entry_points(
    modules: dict[str, bytes], packaged: frozenset[str], faults: dict[str, list[str]]
) -> tuple[EntryPoint, ...]:
    timeout_s = FILE_TIMEOUT_S + sum(map(len, modules.values())) // 500_000
    with suppress(Exception):  # whatever it was, the same fault is met and recorded below
        return await isolated(link, list(modules.values()), packaged, timeout_s=timeout_s)
    alone = await map_isolated(link, [[module] for module in modules.values()], packaged, timeout_s=FILE_TIMEOUT_S)
    sound = {}
    for path, found in zip(modules, alone, strict=True):
        if isinstance(found, WorkerFailed):
            faults[path].append(f"finding its entry points {found}")
        else:
            sound[path] = found
    [together] = await map_isolated(link, [[modules[path] for path in sound]], packaged, timeout_s=timeout_s)
    if not isinstance(together, WorkerFailed):
        return together
    for path in sound:
        faults[path].append(f"following routes between files {together}")
    return tuple(entry for found in sound.values() for entry in found)
