"""The survey of a whole snapshot, spread over the workers."""

from pathlib import Path
from typing import Any

from vulnhunt.method.survey import EntryPoint, Manifest, Survey
from vulnhunt.source.surveying.grammars import GRAMMARS
from vulnhunt.source.surveying.single import link, parse_file
from vulnhunt.source.worker import WorkerFailed, isolated, map_isolated

FILE_TIMEOUT_S = 20.0
_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")


async def take_survey(root: Path, manifest: Manifest) -> Survey:
    readable = [file for file in manifest.files if not file.skipped and file.lines]
    parsed = [file for file in readable if file.language in GRAMMARS and file.purpose != "vendored"]
    symbols, modules, unparsed = [], {}, {}
    for file, result in zip(
        parsed, await map_isolated(parse_file, parsed, root, timeout_s=FILE_TIMEOUT_S), strict=True
    ):
        if isinstance(result, WorkerFailed):
            unparsed[file.path] = f"parsing it {result}"
            continue
        symbols += result[0]
        if result[1]:
            modules[file.path] = result[1]
        if result[2]:
            unparsed[file.path] = result[2]
    packaged = frozenset(f.path.rpartition("/")[0] for f in readable if f.path.rpartition("/")[2] in _PACKAGING)
    entry_points = await isolated(link, list(modules.values()), packaged, timeout_s=120)
    return Survey(symbols=tuple(symbols), entry_points=entry_points, unparsed=tuple(sorted(unparsed.items())))
