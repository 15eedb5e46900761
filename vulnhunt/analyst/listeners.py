"""The functions that a file registers under a name: of an event, a signal, a command, or a template's filter."""

import re
from collections.abc import Iterator, Sequence

from vulnhunt.source.lowering import tree

_COMMAND = re.compile(r"management/commands/(\w+)\.py$")
_FILTERS = re.compile(r"filter|simple_tag|\w*template_(?:filter|global)|registerHelper|add(?:Filter|Global)")


def listeners_in(
    path: str, definitions: Sequence[tree.Definition], calls: Sequence[tuple[int, tree.Call]]
) -> Iterator[tuple[str, int, tree.Node]]:
    """Each name, with the definition that registers it and what is registered.

    An event is known by its text, a signal by its variable, a command by its file, and a filter by `|` and its name.
    """
    for index, call in calls:
        if isinstance(call.callee, tree.Member):
            yield from ((name, index, node) for name, node in _registered(call.callee, call))
    command = _COMMAND.search(path)
    for index, each in enumerate(definitions):
        if command and each.name == "handle":
            yield command[1], each.parent, tree.Define(index)
        for decorator in each.decorators:
            match decorator:
                case tree.Call(callee=tree.Name(name="receiver"), arguments=(signal, *_)):
                    yield tree.last_name(signal), each.parent, tree.Define(index)
                case tree.Member(owner=signal, name="connect"):
                    yield tree.last_name(signal), each.parent, tree.Define(index)
                case tree.Call() if _FILTERS.fullmatch(tree.last_name(decorator.callee)):
                    yield f"|{_named(decorator) or each.name}", each.parent, tree.Define(index)
                case tree.Member() if _FILTERS.fullmatch(decorator.name):
                    yield f"|{each.name}", each.parent, tree.Define(index)
        for statement in tree.statements(each.body):
            match statement:
                case tree.Assign(target=tree.Index(tree.Member(name="filters" | "globals"), tree.Literal(name))):
                    yield f"|{name}", index, statement.value


def _registered(method: tree.Member, call: tree.Call) -> Iterator[tuple[str, tree.Node]]:
    if method.name == "update" and tree.last_name(method.owner) in ("filters", "globals"):
        yield from ((f"|{name}", node) for name, node in call.keywords)
    elif method.name in ("on", "once", "addListener") and _named(call) and call.arguments:
        yield _named(call), call.arguments[-1]
    elif method.name == "connect" and call.arguments and isinstance(call.arguments[0], tree.Name):
        yield tree.last_name(method.owner), call.arguments[0]
    elif len(call.arguments) == 2 and _named(call) and _FILTERS.fullmatch(method.name):
        yield from ((f"|{_named(call)}", each) for each in call.arguments if not isinstance(each, tree.Literal))


def _named(call: tree.Call) -> str:
    given = (*call.arguments, *(node for name, node in call.keywords if name == "name"))
    return next((each.value for each in given if isinstance(each, tree.Literal) and isinstance(each.value, str)), "")
