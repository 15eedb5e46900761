"""A snapshot may have to outlast a power cut, after which a file that was never synced can hold zeros."""

import hashlib
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.method.target.survey import Manifest
from vulnhunt.source.changes import BASE

_SYNCS_AT_ONCE = 16  # a file system serves those that wait together with one write of its journal


class Damaged(InputError):
    """A snapshot is gone, or no longer holds what was copied."""


def sync_snapshot(folder: Path) -> None:
    """It blocks: call it in a thread."""

    def sync(path: str | Path) -> None:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    paths = (os.path.join(parent, name) for parent, _, names in os.walk(folder) for name in (*names, "."))
    try:
        with ThreadPoolExecutor(_SYNCS_AT_ONCE) as threads:
            list(threads.map(sync, (*paths, folder.parent)))
    except OSError as error:
        raise InputError(f"Cannot write the snapshot in {str(folder)!r} to disk: {error.strerror}.") from error


def check_snapshot(folder: Path, manifest: Manifest) -> None:
    """It blocks: call it in a thread."""
    for root, files in (("tree", manifest.files), (BASE, manifest.diff.kept if manifest.diff else ())):
        for file in (file for file in files if file.sha256):
            try:
                with open(folder / root / file.path, "rb") as stream:
                    if hashlib.file_digest(stream, "sha256").hexdigest() == file.sha256:
                        continue
                fault = "does not match its hash"
            except OSError as error:
                fault = f"cannot be read ({error.strerror})"
            raise Damaged(f"The snapshot is damaged: its copy of {file.path!r} {fault}. Audit the target again.")
