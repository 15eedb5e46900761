"""What one Python file binds and registers."""

import re

from ast_grep_py import SgNode

from vulnhunt.source.surveying.outline import Outline, decorators_of, lines_of
from vulnhunt.source.surveying.terms import Module, Term, Terms, named

KINDS = ("import_statement", "import_from_statement", "assignment", "augmented_assignment")
WEB_KINDS = (*KINDS, "return_statement")
# Only in a file that speaks of these are a function's own variables worth their time.
WEB = re.compile(
    r"flask|fastapi|starlette|aiohttp|tornado|urlpatterns|django\.(conf\.)?urls|Blueprint|_router|add_url_rule"
)
REGISTERS = {
    *("add_url_rule", "register_blueprint", "include_router", "add_resource", "add_namespace", "add_api_route"),
    *("add_route", "add_view", "add_subapp", "add_routes", "add_websocket_route", "add_api_websocket_route"),
    *("add_get", "add_post", "add_put", "add_patch", "add_delete", "add_head", "add_options"),
    *("path", "re_path", "url", "Route", "WebSocketRoute", "Mount", "Api", "init_app", "Application", "add_handlers"),
    *("register", "mount", "before_request", "parse_args", "parse_known_args", "getopt", "docopt", "Fire"),
}
_WEB_REGISTERS = {"get", "post", "put", "patch", "delete", "route", "view", "__init__", "run"}
_LITERAL_BYTES_MAX = 2000


def read_module(path: str, text: str, found: Outline, is_web: bool) -> Module:
    module, terms = Module(path, "python"), Terms(path, found.definitions)
    classes = {definition.name for definition in found.definitions if definition.is_class}
    has_dependencies = "Depends" in text or "Security" in text or "fastapi" in text or "APIRouter" in text
    for definition, term in terms.defined:
        node, scope = definition.node, definition.scope
        term.decorators = tuple(terms.of(decorator, scope) for decorator in decorators_of(node, "python"))
        if definition.is_class:
            terms.fill(term, named(node.field("superclasses")), scope)
        elif term.decorators or has_dependencies:
            sides = (each.field(side) for each in named(node.field("parameters")) for side in ("type", "value"))
            term.parts = tuple(terms.of(side, scope) for side in sides if side)
        # A decorator or a dependency runs when the function is called, as surely as what its body calls.
        definition.calls |= {each.verb: None for each in term.decorators if each.callee.kind == "name"}
        given = (
            inner for part in term.parts for inner in (part, *part.parts, *(p for q in part.parts for p in q.parts))
        )
        definition.calls |= {each.parts[1].verb: None for each in given if each.verb == "Depends" and each.parts[1:]}
        module.bind("", definition.name, term)
        module.definitions.append(term)
    for scope, kind, node in found.others:
        if kind.startswith("import"):
            _read_import(module, scope, node)
        elif kind == "return_statement":
            if (value := node.child(1)) and value.kind() in ("identifier", "list", "binary_operator"):
                module.bind(scope, "return", terms.of(value, scope))
        elif is_web or not scope or scope in classes:
            _read_assignment(module, terms, scope, node, is_web)
    for scope, called, node in found.calls:
        if called in REGISTERS or (is_web and called in _WEB_REGISTERS):
            module.calls.append(terms.of(node, scope))
        elif is_web and called in ("append", "extend") and (call := terms.of(node, scope)).receiver and call.parts[1:]:
            added = call.parts[1] if called == "extend" else Term("list", path, scope, parts=call.parts[1:])
            if call.receiver.kind == "name" and "pattern" in call.receiver.text:
                module.bind(scope, call.receiver.text, added)
        elif not called and (callee := node.field("function")) and callee.kind() == "call":
            module.calls.append(terms.of(node, scope))  # a decorator applied by hand
    for values in module.values.values():
        values.sort(key=lambda value: value.first)
    return module


def command_line_uses(module: Module, root: SgNode, found: Outline) -> None:
    """Record each use of `sys.argv` as a call, and the block under `if __name__ == "__main__"` as a definition."""
    for node in root.children():
        if node.kind() == "if_statement" and (test := node.field("condition")) and "__main__" in test.text():
            first, last = lines_of(node)
            module.bind("", "__main__", Term("function", module.path, text="__main__", first=first, last=last))
    spans = [definition for definition in found.definitions if not definition.is_class]
    for node in root.find_all(kind="identifier", regex="^argv$")[:50]:
        if (parent := node.parent()) and parent.text() == "sys.argv":
            line = lines_of(node)[0]
            scope = next((span.name for span in spans if span.range.holds(module.path, line)), "")
            module.calls.append(Term("name", module.path, scope, "argv", first=line, last=line))


def _read_import(module: Module, scope: str, node: SgNode) -> None:
    source = node.field("module_name")
    origin = Term("import", module.path, text="".join(source.text().split())) if source else None
    if origin and node.text().endswith("*"):
        module.stars.append(origin)
    for each in node.field_children("name"):
        name, alias = (each.field("name") or each).text(), each.field("alias")
        if origin:
            module.bind(scope, alias.text() if alias else name, origin.member(name))
        else:
            name = name if alias else name.partition(".")[0]
            module.bind(scope, alias.text() if alias else name, Term("import", module.path, text=name))


def _read_assignment(module: Module, terms: Terms, scope: str, node: SgNode, is_web: bool) -> None:
    left, right = node.field("left"), node.field("right")
    while right is not None and right.kind() == "assignment":
        right = right.field("right")
    if left is None or right is None:
        return
    span = right.range()
    if not is_web and span.end.index - span.start.index > _LITERAL_BYTES_MAX and right.kind() != "list":
        return
    name = left.text()
    if name.isidentifier():
        module.bind(scope, name, terms.of(right, scope))
    elif name.startswith("self.") and name[5:].isidentifier():
        module.bind(scope.rpartition(".")[0], name[5:], terms.of(right, scope))
