"""The survey of one file, and the linking of all files' routes. Both run in a worker."""

import pickle
import re
from pathlib import Path
from typing import NamedTuple

from ast_grep_py import SgRoot

from vulnhunt.method.target.survey import EntryPoint, Symbol, TargetFile
from vulnhunt.source.surveying import chained_entries, go_module, python_entries, python_module, script_module
from vulnhunt.source.surveying.outline import outline
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import Entries
from vulnhunt.source.text import read_text

_AROUND_PHP = re.compile(r"""(?:\A|\?>(?!['"])).*?(?:<\?(?:php|=)?(?!xml)|\Z)""", re.DOTALL)


class Facts(NamedTuple):
    symbols: tuple[Symbol, ...]
    module: bytes  # a pickled `Module`, which only `link` opens: the daemon need not hold its objects
    error_line: int


def parse_file(file: TargetFile, root: Path) -> Facts:
    text, path, language = read_text(root / file.path), file.path, file.language
    if language == "php":  # the grammar knows nothing of the page around the code
        text = _AROUND_PHP.sub(lambda page: ";" + "\n" * page[0].count("\n"), text)
    tree = SgRoot(text, language).root()
    if file.purpose != "code" or language not in ("python", "go", "javascript", "typescript", "tsx"):
        found, module = outline(tree, path, language), None
    elif language == "python":
        is_web = bool(python_module.WEB.search(text))
        found = outline(tree, path, language, python_module.WEB_KINDS if is_web else python_module.KINDS)
        module = python_module.read_module(path, text, found, is_web)
        if "__main__" in text or "sys.argv" in text:
            python_module.command_line_uses(module, tree, found)
    elif language == "go":
        found = outline(tree, path, language, go_module.KINDS)
        module = go_module.read_module(path, found)
    else:
        found = outline(tree, path, language, script_module.KINDS)
        module = script_module.read_module(path, language, found)
    symbols = tuple(definition.symbol() for definition in found.definitions)
    return Facts(symbols, pickle.dumps(module) if module else b"", found.error_line)


def link(pickled: list[bytes], packaged_folders: frozenset[str]) -> tuple[EntryPoint, ...]:
    project = Project({module.path: module for module in map(pickle.loads, pickled)})
    entries = Entries()
    python_entries.find(project, entries, packaged_folders)
    chained_entries.find_in_scripts(project, entries)
    chained_entries.find_in_go(project, entries)
    return entries.finish()
