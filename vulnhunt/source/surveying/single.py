"""What the survey reads from each file, and the linking of all files' routes. Both run in a worker."""

import pickle
from collections import defaultdict

from vulnhunt.method.target.survey import EntryPoint, Symbol
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES, ROUTINGS, FrontEnd
from vulnhunt.source.parsing import Parsed
from vulnhunt.source.surveying import openapi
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
    if file.language in ("json", "yaml") and file.purpose not in ("test", "vendored"):
        operations = openapi.operations_in(file.path, parsed.text)
        return (pickle.dumps((file.language, operations)), 0) if operations else None
    if file.purpose == "code" and (routing := ROUTINGS.get(file.language)):
        declared = routing.declarations(file.path, parsed.text, parsed.syntax, parsed.outline)
        return pickle.dumps((file.language, declared.module)), 0
    if file.purpose != "code" or not parsed.language.front_end_name:
        return None
    found = parsed.language.front_end.bindings(file.path, parsed.text, parsed.lowered, parsed.outline)
    return pickle.dumps((file.language, found.module)), parsed.lowered.too_deep_line


def link(pickled: list[bytes], location: Location) -> tuple[EntryPoint, ...]:
    projects: dict[FrontEnd, dict[str, Module]] = defaultdict(dict)
    declared: dict[str, dict[str, Module]] = defaultdict(dict)
    operations: list[openapi.Operation] = []
    for language, found in map(pickle.loads, pickled):
        if isinstance(found, list):
            operations += found
        else:
            (declared[language] if language in ROUTINGS else projects[LANGUAGES[language].front_end])[found.path] = (
                found
            )
    entries = Entries()
    for each, modules in projects.items():
        project = Project(modules, each.imports(modules, location))
        openapi.find(project, operations, entries)
        each.find_entry_points(project, entries)
    for language, modules in declared.items():
        ROUTINGS[language].find_entry_points(modules, location, entries)
    return entries.finish()
