"""The survey of one file, and the linking of all files' routes. Both run in a worker."""

import pickle
from pathlib import Path

from ast_grep_py import SgRoot

from vulnhunt.method.survey import EntryPoint, Secret, Symbol, TargetFile
from vulnhunt.source.surveying import python_entries, python_module
from vulnhunt.source.surveying.grammars import GRAMMARS
from vulnhunt.source.surveying.outline import outline
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import Entries
from vulnhunt.source.surveying.terms import Module
from vulnhunt.source.text import read_text


def parse_file(file: TargetFile, root: Path) -> tuple[tuple[Symbol, ...], bytes, str]:
    """Its symbols, its pickled `Module` (which only `link` opens), and what went wrong."""
    if file.language not in GRAMMARS:
        return (), b"", ""
    text = read_text(root / file.path)
    tree = SgRoot(text, file.language).root()
    module: Module | None = None
    if file.purpose == "code" and file.language == "python":
        is_web = bool(python_module.WEB.search(text))
        found = outline(tree, file.path, file.language, python_module.WEB_KINDS if is_web else python_module.KINDS)
        module = python_module.read_module(file.path, text, found, is_web)
        if "__main__" in text or "sys.argv" in text:
            python_module.command_line_uses(module, tree, found)
    else:
        found = outline(tree, file.path, file.language)
    symbols = tuple(definition.symbol() for definition in found.definitions)
    fault = f"a syntax error at line {found.error_line}; definitions after it may be missed" if found.error_line else ""
    return symbols, pickle.dumps(module) if module else b"", fault


def link(pickled: list[bytes], packaged_folders: frozenset[str]) -> tuple[EntryPoint, ...]:
    project = Project({module.path: module for module in map(pickle.loads, pickled)})
    entries = Entries()
    python_entries.find(project, entries, packaged_folders)
    return entries.finish()
