"""The targets file: a folder or git URL on each line."""

import os
import re
import sys
from pathlib import Path

from vulnhunt.errors import InputError
from vulnhunt.service.config import read_text
from vulnhunt.service.protocol import ORDERS_MAX
from vulnhunt.source.urls import is_git_url

BYTES_MAX = 4 << 20
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_COMMENT = re.compile(r"(?:^|\s)#.*")
_INVISIBLE = re.compile("[\ufeff\u200b\x1a]")


def read_targets(file: Path) -> list[tuple[str, str]]:
    """Each target with the place that it is named in. Folders are relative to the file; `-` is standard input."""
    piped = str(file) == "-"
    text = read_text(Path(f"/dev/fd/{sys.stdin.fileno()}") if piped else file, "the targets file", BYTES_MAX)
    base = Path.cwd() if piped or not file.is_file() else file.absolute().parent
    targets = []
    for number, line in enumerate(text.split("\n"), 1):
        where = f"Line {number} of {'the list' if piped else file}"
        if "\0" in line:
            raise InputError(f"{where} holds a NUL character. Save the file as UTF-8 text.")
        if target := _target(_INVISIBLE.sub("", line).strip(), base):
            targets.append((target, where))
        if len(targets) > ORDERS_MAX:
            raise InputError(f"{file} lists more than {ORDERS_MAX} targets. Split it.")
    if not targets:
        raise InputError(f"The targets file {file} lists no target. Write one folder or git URL on each line.")
    return targets


def _target(line: str, base: Path) -> str:
    for opening, closing in _QUOTES.items():
        inner, closed, rest = line[1:].partition(closing)
        if line.startswith(opening) and closed and not _COMMENT.sub("", rest).strip():
            target = inner
            break
    else:
        target = _COMMENT.sub("", line).strip()
    if not target or is_git_url(target):
        return target
    return os.path.join(base, os.path.expanduser(os.fsdecode(target.encode())))  # UTF-8 names, in any locale
