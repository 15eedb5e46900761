"""What the survey reads from each file, and the linking of all files' routes. Both run in a worker."""

import pickle
from collections import defaultdict

from vulnhunt.method.target.survey import EntryPoint, Symbol
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES, FrontEnd
from vulnhunt.source.parsing import Parsed
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import Entries
from vulnhunt.source.surveying.terms import Module


def symbols_of(parsed: Parsed) -> tuple[list[Symbol], int] | None:
    """With the line of the first syntax error, if there is one."""
    if parsed.file.purpose == "vendored":
        return None
    return list(parsed.outline.by_start.values()), parsed.outline.error_line


def bindings_of(parsed: Parsed) -> tuple[bytes, int] | None:
    """Pickled, since only `link` need hold their objects; with the line at which lowering gave up, if it did."""
    file = parsed.file
    if file.purpose != "code" or not parsed.language.front_end_name:
        return None
    found = parsed.language.front_end.bindings(file.path, parsed.text, parsed.lowered, parsed.outline)
    return pickle.dumps((file.language, found.module)), parsed.lowered.too_deep_line


def link(pickled: list[bytes], location: Location) -> tuple[EntryPoint, ...]:
    projects: dict[FrontEnd, dict[str, Module]] = defaultdict(dict)
    for language, module in map(pickle.loads, pickled):
        projects[LANGUAGES[language].front_end][module.path] = module
    entries = Entries()
    for each, modules in projects.items():
        each.find_entry_points(Project(modules, each.imports(modules, location)), entries)
    return entries.finish()
