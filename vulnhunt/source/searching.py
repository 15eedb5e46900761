"""Matching an agent's regular expression. It runs in a worker, since it may never end."""

import re
import warnings
from pathlib import Path

from vulnhunt.source.interface import Hit, SourceError
from vulnhunt.source.text import read_lines


def search_files(root: Path, paths: list[str], pattern: str, hits_max: int) -> list[Hit]:
    try:
        with warnings.catch_warnings(action="ignore"):
            matches = re.compile(pattern).search
    except (re.error, OverflowError, ValueError) as error:
        raise SourceError(f"That is not a regular expression in Python's syntax: {error}.") from None
    hits: list[Hit] = []
    for path in paths:
        for number, line in enumerate(read_lines(root / path), 1):
            if matches(line):
                hits.append(Hit(path, number, line))
                if len(hits) == hits_max:
                    return hits
    return hits
