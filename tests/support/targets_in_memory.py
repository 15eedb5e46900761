"""Surveyed targets that exist only in memory, for tests of the method and for the simulation."""

import hashlib
import re
from pathlib import Path

from vulnhunt.formats.run import SourceRef
from vulnhunt.method.target.lookup import Target
from vulnhunt.method.target.survey import EntryPoint, Manifest, Range, Survey, Symbol, TargetFile
from vulnhunt.source.interface import SourceError


class MemorySource:
    """Each `def` runs to the next line that is not indented, and one named `view...` is an entry point."""

    def __init__(self, texts, name="run", purposes=None, diff=None):
        self.root = Path("/nowhere", name, "tree")
        self.text = {path: tuple(text.splitlines()) for path, text in sorted(texts.items())}
        self.files = {
            path: TargetFile(
                path=path,
                sha256=hashlib.sha256(texts[path].encode()).hexdigest(),
                size=len(texts[path]),
                lines=len(lines),
                language="python",
                purpose=(purposes or {}).get(path, "code"),
            )
            for path, lines in self.text.items()
        }
        self.manifest = Manifest(source_ref=SourceRef(snapshot="0" * 64), files=tuple(self.files.values()), diff=diff)
        symbols = tuple(symbol for path, lines in self.text.items() for symbol in _symbols(path, lines))
        entries = tuple(
            EntryPoint(kind="http", framework="test", symbol=each.name, range=each.range, route=f"/{each.name}")
            for each in symbols
            if each.name.startswith("view")
        )
        self.survey = Survey(symbols=symbols, entry_points=entries)
        self.target = Target(self.manifest, self.survey)

    def symbols(self, path):
        return tuple(self.target.symbols(path))

    async def lines(self, path):
        if path not in self.text:
            raise SourceError(f"There is no file {path!r}.")
        return self.text[path]


def _symbols(path, lines):
    for first, line in enumerate(lines, 1):
        if found := re.match(r"def (\w+)", line):
            last = first
            while last < len(lines) and lines[last].startswith(" "):
                last += 1
            yield Symbol(name=found[1], kind="function", range=Range(path, first, last))
