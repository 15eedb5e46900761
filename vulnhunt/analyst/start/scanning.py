"""Looking for our own fixed patterns in a target's code. A search of all its files can run out of time."""

import re

from vulnhunt.source.interface import Source

PYTHON, NODE = (".py",), (".js", ".mjs", ".cjs", ".ts", ".mts")
_FILES_MAX, _FILE_BYTES_MAX, _LINE_CHARS_MAX = 4000, 300_000, 500


async def scan(source: Source, pattern: str, endings: tuple[str, ...]) -> list[tuple[str, re.Match[str]]]:
    """Each match with its file's path. In a very large target, only the files nearest the root are read."""
    code = (each for each in source.files.values() if each.purpose == "code" and each.size <= _FILE_BYTES_MAX)
    paths = sorted((each.path for each in code if each.path.endswith(endings)), key=lambda path: path.count("/"))
    found: list[tuple[str, re.Match[str]]] = []
    for path in paths[:_FILES_MAX]:
        text = "\n".join(line for line in await source.lines(path) if len(line) <= _LINE_CHARS_MAX)
        found += ((path, match) for match in re.finditer(pattern, text))
    return found
