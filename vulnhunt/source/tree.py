"""The copied tree as it is being written, with an entry for everything that was met."""

import hashlib
import os
import stat
from collections.abc import Callable
from pathlib import Path
from urllib.parse import quote

from vulnhunt.errors import InputError
from vulnhunt.formats.terms import is_path
from vulnhunt.method.target.survey import TargetFile
from vulnhunt.source.purposes import classify
from vulnhunt.source.text import decode, is_binary

FILES_MAX = 200_000
BYTES_MAX = 4 * 2**30
TEXT_BYTES_MAX = 4 * 2**20
COPY_BYTES_MAX = 64 * 2**20
DEPTH_MAX = 64
PATH_BYTES_MAX = 2048
LINK = "a symbolic link, which is never followed"
LINK_TO_CODE = "a symbolic link that may lead to a folder of code, and is never followed"
SUBMODULE = "a submodule or nested repository; audit it as a target of its own"
GITS_OWN = "git's own data"
IGNORED = "ignored by git"
OUR_OWN = "vulnhunt's own folder"
PACKAGES = "installed packages"
ENVIRONMENT = "a virtual environment"
SPECIAL = "a FIFO, socket or device"
# What is skipped for any other reason may be the target's own source.
NOT_SOURCE = frozenset({GITS_OWN, IGNORED, OUR_OWN, PACKAGES, ENVIRONMENT, SPECIAL})


def is_usable(path: str) -> bool:
    try:
        path.encode()
    except UnicodeEncodeError:
        return False
    return is_path(path)


def obstacle(path: str, size: int = 0) -> str | None:
    """Why a path is not even copied."""
    parts = os.fsencode(path).split(b"/")
    if not is_usable(path) or {b"", b".", b".."} & set(parts):
        return "its name is not UTF-8 or cannot stand in a report"
    if b".git" in parts:
        return GITS_OWN
    if len(parts) > DEPTH_MAX or sum(map(len, parts)) > PATH_BYTES_MAX or max(map(len, parts)) > 255:
        return f"its path is over {DEPTH_MAX} folders deep or {PATH_BYTES_MAX} bytes long"
    if size > COPY_BYTES_MAX:
        return f"larger than {COPY_BYTES_MAX >> 20} MiB, and not copied"
    return None


def shown(path: str) -> str:
    return path if is_usable(path.removesuffix("/")) else quote(os.fsencode(path))


class Tree:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, TargetFile] = {}
        self.links: dict[str, str] = {}  # where each leads, as it is written
        self.watch: Callable[[str, bytes], None] = lambda path, data: None
        self._bytes = 0
        self._folders = {""}
        root.mkdir()
        root.chmod(0o755)

    def skip(self, path: str, reason: str, size: int = 0) -> None:
        name = shown(path)
        while name in self.files:  # an escaped name may equal a real one
            name += "~"
        self._record(TargetFile(path=name, size=size, skipped=reason))

    def make_folder(self, path: str) -> None:
        if path not in self._folders:
            self.make_folder(path.rpartition("/")[0])
            (self.root / path).mkdir()
            (self.root / path).chmod(0o755)
            self._folders.add(path)
            self.admit(len(self._folders), 0)

    def add(self, path: str, data: bytes, mode: int) -> None:
        self._bytes += len(data)
        self.make_folder(path.rpartition("/")[0])
        with open(self.root / path, "xb") as file:
            file.write(data)
            os.fchmod(file.fileno(), 0o755 if mode & stat.S_IXUSR else 0o644)
        self.watch(path, data)
        language, purpose = classify(path, "")
        text, skipped = "", None
        # A zero byte in a comment must not hide a source file, so one with a known language needs many.
        if is_binary(data) and not (language and data.count(0) * 100 < max(len(data), 400)):
            skipped = "binary"
        elif len(data) > TEXT_BYTES_MAX:
            skipped = f"larger than {TEXT_BYTES_MAX >> 20} MiB"
        else:
            text = decode(data)
            language, purpose = classify(path, text)
        displaced = self.files.get(path)
        self._record(
            TargetFile(
                path=path,
                sha256=hashlib.sha256(data).hexdigest(),
                size=len(data),
                lines=text.count("\n") + (text[-1] != "\n") if text.strip() else 0,  # a blank file counts as empty
                language=language,
                purpose=purpose,
                skipped=skipped,
            )
        )
        if displaced:
            self.skip(path, displaced.skipped or "")

    def _record(self, file: TargetFile) -> None:
        self.files[file.path] = file
        self.admit(len(self.files), self._bytes)

    @staticmethod
    def admit(files: int, size: int) -> None:
        if files > FILES_MAX or size > BYTES_MAX:
            raise InputError(
                f"The target has over {FILES_MAX:,} files or {BYTES_MAX / 2**30:g} GiB. Audit its folders one by one."
            )
