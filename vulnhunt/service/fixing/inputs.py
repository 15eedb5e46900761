"""The source that is patched, and its project file. All that is wrong with them is found before anything is spent."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

import anyio
from msgspec import Struct

from vulnhunt.errors import InputError
from vulnhunt.formats.project import Project
from vulnhunt.formats.run import Metadata
from vulnhunt.formats.terms import some, visible
from vulnhunt.service import places
from vulnhunt.service.projects import read_project
from vulnhunt.source.access import read_bytes
from vulnhunt.source.interface import Source
from vulnhunt.source.patches import copy_snapshot
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import read_manifest, take_snapshot
from vulnhunt.source.tree import COPY_BYTES_MAX


class Subject(Struct, frozen=True, kw_only=True):
    target: str
    source: Source
    project: Project
    project_paths: frozenset[str]  # what the project file is called in the source
    folder: str | None  # the target, if it is a folder here and the source is an older copy of it

    def changed(self, paths: Iterable[str]) -> list[str]:
        """Those that the target's folder now holds otherwise. It blocks."""
        files = self.source.files
        return [
            path for path in paths if self.folder and path in files and _hash(self.folder, path) != files[path].sha256
        ]

    def refuse_changed(self, cited: Iterable[str]) -> None:
        if changed := self.changed(sorted(set(cited))):
            raise InputError(
                f"The source has changed since the audit: {visible(some(changed, 5))}. To patch it as it is now, give "
                f"--against {visible(self.target)}. Add --ref to patch another commit."
            )


def _hash(folder: str, path: str) -> str:
    try:
        return hashlib.sha256(read_bytes(Path(folder, path), "", COPY_BYTES_MAX, pipe=False)).hexdigest()
    except InputError:
        return ""


async def open_subject(
    metadata: Metadata,
    snapshot: Path | None,
    folder: Path,
    *,
    against: str | None,
    ref: str | None,
    project: str | None,
) -> Subject:
    """The source is copied into `folder`, since the run's own snapshot may be swept away at any time."""
    target, name = against or metadata.target, project or metadata.project
    if against is not None:
        manifest = await take_snapshot(against, folder, ref=ref, exclude=(places.home().root,))
    elif ref is not None:
        raise InputError("--ref names a commit of --against TARGET. Give both.")
    elif snapshot is None:
        raise InputError("The run's snapshot is not on this machine. Name the source with --against TARGET.")
    else:
        manifest = await anyio.to_thread.run_sync(read_manifest, snapshot)
        try:
            await anyio.to_thread.run_sync(copy_snapshot, snapshot / "tree", manifest, folder, {})
        except OSError as error:
            raise InputError(f"Cannot copy the run's snapshot: {str(error)[:300]}") from None
    paths = frozenset(_spellings(name, (target, metadata.target)) if name else ())
    if project is None and manifest.diff and paths & {each.path for each in manifest.diff.changed}:
        raise InputError(
            f"The audited change edits the project file {name!r}. Name the one that counts with --project."
        )
    read = (
        await anyio.to_thread.run_sync(read_project, name, target, manifest, folder / "tree", None, None)
        if name
        else None
    )
    return Subject(
        target=target,
        source=await open_source(folder),
        project=read or Project(),
        project_paths=paths,
        folder=target if against is None and os.path.isdir(target) else None,
    )


def _spellings(name: str, targets: Iterable[str]) -> set[str]:
    paths = ((os.path.join(target, name), target) for target in targets)
    return {os.path.relpath(spell(path), spell(target)) for path, target in paths for spell in (str, os.path.realpath)}
