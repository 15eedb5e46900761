"""The targets file: a folder or git URL on each line."""

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from vulnhunt.errors import InputError
from vulnhunt.service.protocol import ORDERS_MAX
from vulnhunt.service.typed_files import read_text
from vulnhunt.source.urls import is_git_url

BYTES_MAX = 4 << 20
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_COMMENT = re.compile(r"(?:^|\s)#.*")
_PROJECT = re.compile(r"(?<=\S)\s+--project(?:=|\s+|$)")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


class Listed(NamedTuple):
    target: str
    where: str = ""  # the place that names it
    project: str | None = None


def read_targets(file: Path) -> list[Listed]:
    """Folders are relative to the file; `-` is standard input."""
    piped = str(file) == "-"
    text = read_text(Path(f"/dev/fd/{sys.stdin.fileno()}") if piped else file, "the targets file", BYTES_MAX)
    base = Path.cwd() if piped or not file.is_file() else file.absolute().parent
    targets = []
    for number, line in enumerate(text.split("\n"), 1):
        where = f"Line {number} of {'the list' if piped else file}"
        if "\0" in line:
            raise InputError(f"{where} holds a NUL character. Save the file as UTF-8 text.")
        first, *rest = _PROJECT.split(_INVISIBLE.sub("", line).strip(), maxsplit=1)
        if target := _target(first, base):
            project = _unquoted(rest[0]) if rest and not _COMMENT.search(first) else None
            if project == "":
                raise InputError(f"{where} names no file after --project.")
            targets.append(Listed(target, where, project and os.path.expanduser(project)))
        if len(targets) > ORDERS_MAX:
            raise InputError(f"{file} lists more than {ORDERS_MAX} targets. Split it.")
    if not targets:
        raise InputError(f"The targets file {file} lists no target. Write one folder or git URL on each line.")
    return targets


def _unquoted(text: str) -> str:
    for opening, closing in _QUOTES.items():
        inner, closed, rest = text[1:].partition(closing)
        if text.startswith(opening) and closed and not _COMMENT.sub("", rest).strip():
            return inner
    return _COMMENT.sub("", text).strip()


def _target(text: str, base: Path) -> str:
    target = _unquoted(text)
    if not target or is_git_url(target):
        return target
    return os.path.join(base, os.path.expanduser(os.fsdecode(target.encode())))  # UTF-8 names, in any locale
