"""Matching an agent's regular expression. It runs in a worker, since it may never end."""

import re
import warnings
from pathlib import Path

from vulnhunt.source.interface import LINE_CHARS_MAX, Hit, SourceError
from vulnhunt.source.text import read_lines

EXCERPTS_MAX = 8  # of one line
_APART_CHARS = 200


def search_files(root: Path, paths: list[str], pattern: str, hits_max: int) -> list[Hit]:
    try:
        with warnings.catch_warnings(action="ignore"):
            matches = re.compile(pattern).search
    except (re.error, OverflowError, ValueError) as error:
        raise SourceError(f"That is not a regular expression in Python's syntax: {error}.") from None
    hits: list[Hit] = []
    for path in paths:
        for number, line in enumerate(read_lines(root / path), 1):
            if found := matches(line):
                starts: list[int] = []
                while found and len(line) > LINE_CHARS_MAX and len(starts) <= EXCERPTS_MAX:
                    starts.append(found.start())
                    after = found.start() + _APART_CHARS
                    found = matches(line, after) if after < len(line) else None
                hits.append(Hit(path, number, line, tuple(starts)))
                if len(hits) == hits_max:
                    return hits
    return hits
