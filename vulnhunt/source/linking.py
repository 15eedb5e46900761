"""The survey's last step: linking the parts of all files, as they are and as they were before a change."""

from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from vulnhunt.method.target.survey import Manifest, Range, Survey
from vulnhunt.source.changes import BASE
from vulnhunt.source.imports import Location
from vulnhunt.source.parts import parts_of
from vulnhunt.source.readings import FILE_TIMEOUT_S, Results, read_files
from vulnhunt.source.uses import link_uses
from vulnhunt.source.worker import WorkerFailed, map_isolated


async def with_uses(survey: Survey, root: Path, manifest: Manifest, cut: Results[bytes]) -> Survey:
    """Code whose uses could not be found counts as rebound."""
    files, base = cut.by_path, None
    if diff := manifest.diff:
        purposes = {file.path: file.purpose for file in manifest.files}
        old = (replace(file, purpose=purposes.get(file.path, "code")) for file in diff.kept)
        [kept] = await read_files(root.parent / BASE, replace(manifest, files=tuple(old)), parts_of)
        changed = dict(diff.before)
        before: Mapping[str, bytes] = {path: files[path] for path in files if path not in changed} | kept.by_path
        base = before, Location(root.parent / BASE, manifest.folder)
    timeout_s = FILE_TIMEOUT_S + sum(map(len, files.values())) // 100_000
    location = Location(root, manifest.folder)
    [linked] = await map_isolated(link_uses, [files], location, base, survey.entry_points, timeout_s=timeout_s)
    lost = {*cut.failed, *(files if isinstance(linked, WorkerFailed) else ())} if diff else ()
    uses, rebound = ((), ()) if isinstance(linked, WorkerFailed) else linked
    unknown = (Range(file.path, 1, file.lines) for file in manifest.files if file.path in lost and file.lines)
    return replace(survey, uses=uses, rebound=(*rebound, *unknown))
