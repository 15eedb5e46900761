"""What a package offers to the programs that install it: which files, and which of their functions."""

import functools
import posixpath
import re
from collections.abc import Container, Iterable, Iterator

from vulnhunt.analyst.backtracking import growth
from vulnhunt.analyst.interface import Lead
from vulnhunt.analyst.rulebook import Family
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import Lowering
from vulnhunt.source.surveying.routes import ASIDE

_NOT_OFFERED = re.compile(
    r"(^|/)(dist|build|compiled|external|vendors?|tests?|gulpfile.js|(web)?site|static|public|assets|migrations|specs?|perf|\.\w+)/"
    r"|(^|/)(?i:setup|conf|tasks|noxfile|fabfile|versioneer|_version|gulpfile|gruntfile|[\w.-]+\.conf(ig)?)\.\w+$"
)
_EXAMPLES = re.compile(r"(^|/)(examples?|demos?|samples?|docs?)/")
_PRIVATE = re.compile(r"[_#](?!_(?:init|call)__)")
_MATCHING = frozenset(
    {"test", "exec", "match", "matchAll", "replace", "search", "split", "fullmatch", "sub", "findall"}
)


def published(files: Iterable[tuple[str, str]], location: Location) -> set[str]:
    """Of these paths, each with its language."""

    @functools.cache
    def holds_a_package(folder: str, language: str) -> bool:
        return LANGUAGES[language].front_end.imports((), location).is_published(posixpath.join(folder, "any"))

    kept = ((path, language) for path, language in files if not (ASIDE.search(path) or _NOT_OFFERED.search(path)))
    return {path for path, language in kept if holds_a_package(posixpath.dirname(path), language)}


def is_example(lead: Lead) -> bool:
    return lead.input is None and bool(_EXAMPLES.search(lead.root_cause.file))


def names(lowered: Lowering) -> list[str]:
    """What each definition is called by."""
    held = lowered.held_as
    return [
        held.get(index, "").rpartition(".")[2].replace("exports", "") or each.name
        for index, each in enumerate(lowered.definitions)
    ]


def outermost(lowered: Lowering, offered: Container[int]) -> list[int]:
    """For each definition, the nearest that is no callback."""
    found: list[int] = []
    for index, each in enumerate(lowered.definitions):
        is_callback = index and not each.name and index not in lowered.held_as and index not in offered
        found.append(found[each.parent] if is_callback else index)
    return found


def near_sinks(lowered: Lowering, family: Family) -> Iterator[int]:
    """With the functions around each, whose variables it sees."""
    words = {*family.danger_words, *family.caller_words}
    patterns = (
        each.arguments[0] for _, each in lowered.calls if each.arguments and tree.last_name(each.callee) == "RegExp"
    )
    if any(isinstance(each, tree.Literal) and growth(str(each.value)) for each in patterns):
        words |= _MATCHING
    naming = [each for each in lowered.definitions if each.parent <= 0 and not each.name]  # the top, or its wrapper
    for statement in (one for each in naming for one in tree.statements(each.body)):  # a sink under another name
        match statement:
            case tree.Assign(target=tree.Name(name=name), value=value):
                named = value.arguments[0] if isinstance(value, tree.Call) and value.arguments else value
                words.update([name] if tree.last_name(named) in family.danger_words + family.caller_words else [])
    for index in {*(index for index, own in enumerate(lowered.words) if not own.isdisjoint(words)), *lowered.with_tags}:
        yield index
        while (index := lowered.definitions[index].parent) > 0:
            yield index


def public(lowered: Lowering, language: str) -> frozenset[int]:
    """The top level counts too: it is what runs when the file is a command."""
    definitions, called = lowered.definitions, names(lowered)
    handed = [each for definition in definitions for each in _handed_out(definition)] if language != "python" else []
    by_name = {each.name for each in handed if isinstance(each, tree.Name)}
    # A script that is no module leaves its functions to the whole page.
    is_global = language == "python" or not (
        lowered.imports or any(name.startswith("exports") for name in tree.bound_names(definitions[0].body))
    )
    found = {0} | {each.index for each in handed if isinstance(each, tree.Define)}
    for index, each in enumerate(definitions):
        is_member = definitions[each.parent].bases is not None or "." in lowered.held_as.get(index, "")
        takes_request = any(parameter.name in ("request", "req") for parameter in each.parameters)
        is_offered = is_member or called[index] in by_name or (is_global and each.parent == 0 and bool(called[index]))
        if each.bases is None and (takes_request or (is_offered and not _PRIVATE.match(called[index]))):
            found.add(index)
    return frozenset(found)


def _handed_out(definition: tree.Definition) -> Iterator[tree.Node]:
    """What it exports, returns or makes a member of something, also inside an object or a wrapper."""
    pending = []
    for statement in tree.statements(definition.body):
        match statement:
            case tree.Return(value=value) | tree.Assign(target=tree.Member(), value=value):
                pending.append(value)
            case tree.Assign(target=tree.Name(name=name), value=value) if name.startswith("exports"):
                pending.append(value)
    while pending:
        match node := pending.pop():
            case tree.Collection():
                pending += (value for _, value in node.items)
            case tree.Assign():
                pending.append(node.value)
            case tree.Operation() | tree.If():
                pending += (node.left, node.right) if isinstance(node, tree.Operation) else (node.then, node.otherwise)
            case tree.Call() if definition.parent < 0:
                pending += node.arguments
            case tree.Name() | tree.Define():
                yield node
