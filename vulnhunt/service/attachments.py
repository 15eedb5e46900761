"""The files that an order names besides its target, read as the one who sent it could. These functions block."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from vulnhunt.errors import InputError
from vulnhunt.method.history.recall import History
from vulnhunt.method.target.survey import Manifest
from vulnhunt.reports.access import FOLDER_BYTES_MAX
from vulnhunt.service.config import read_bytes
from vulnhunt.service.history import history_of
from vulnhunt.source.access import Reader, open_folder

_FILES_MAX = 1000


def read_as(reader: Reader | None, name: str, what: str, bytes_max: int) -> bytes:
    if reader is None:
        return read_bytes(Path(name), what, bytes_max)
    try:
        parent, base = os.path.split(os.path.realpath(name))
        with open_folder(parent, reader) as folder, folder.open(base) as file:
            content = file.read(bytes_max + 1)
    except OSError:
        # One answer for all causes, or it would tell what is in a folder that the caller cannot list.
        raise InputError(f"{what} {name} does not exist, or is not a file that you can read.") from None
    if len(content) > bytes_max:
        raise InputError(f"Cannot read {what} {name}: it is larger than {bytes_max >> 20} MiB.")
    return content


def history_as(
    reader: Reader | None, repository: Path, named: Sequence[str], manifest: Manifest, scratch: Path
) -> tuple[History, list[str]]:
    """For a client, `named` folders are read from copies, so that nothing can be swapped once it is checked."""
    if reader is None or not named:
        return history_of(repository, [Path(each) for each in named], manifest)
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        copies = {os.path.join(folder, f"{number:02}", Path(name).name): name for number, name in enumerate(named)}

        def as_named(text: str) -> str:
            for copy, name in copies.items():
                text = text.replace(copy.rstrip("/"), name)
            return text

        for copy, name in copies.items():
            _copy_documents(reader, name, Path(copy))
        try:
            history, notices = history_of(repository, [Path(each) for each in copies], manifest)
        except InputError as error:
            raise InputError(as_named(str(error))) from None
    return replace(history, paths=tuple(map(as_named, history.paths))), list(map(as_named, notices))


def _copy_documents(reader: Reader, name: str, copy: Path) -> None:
    room = FOLDER_BYTES_MAX
    copy.mkdir(parents=True, exist_ok=True)
    for document in _documents(reader, name):
        content = read_as(reader, os.path.join(name, document), "--prior", room)
        room -= (copy / document).write_bytes(content)


def _documents(reader: Reader, name: str) -> list[str]:
    try:
        with open_folder(os.path.realpath(name), reader) as folder:
            return [each for each in folder.names() if each.endswith(".json")][:_FILES_MAX]
    except OSError:
        raise InputError(f"--prior {name} does not exist, or is not a folder that you can read.") from None
