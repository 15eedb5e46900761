"""What one JavaScript or TypeScript file binds and registers."""

import re

from ast_grep_py import SgNode

from vulnhunt.source.surveying.outline import Outline, decorators_of
from vulnhunt.source.surveying.routes import HTTP_METHODS
from vulnhunt.source.surveying.terms import Module, Term, Terms, named

KINDS = ("import_statement", "export_statement", "variable_declarator", "assignment_expression", "return_statement")
_REGISTERS = {*HTTP_METHODS, "all", "del", "ws", "use", "route", "register", "createServer", "on", "setGlobalPrefix"}
_ROUTER = re.compile(r"(?i)app|router|server|api|fastify")
_LITERAL_BYTES_MAX = 20_000


def read_module(path: str, language: str, found: Outline) -> Module:
    module, terms = Module(path, language), Terms(path, found.definitions)
    for definition, term in terms.defined:
        node, kind = definition.node, definition.node.kind()
        if kind in ("method_definition", "class_declaration"):
            term.decorators = tuple(terms.of(each, definition.scope) for each in decorators_of(node, language))
        if not definition.is_class:
            names = [each.field("pattern") or each for each in named(node.field("parameters"))]
            names += node.field_children("parameter")
            term.parts = tuple(
                Term("parameter", path, term.text, name.text()[:100], first=term.first) for name in names
            )
            for parameter in term.parts:
                module.bind(term.text, parameter.text, parameter)
        if kind.endswith(("declaration", "definition")):
            module.bind("", definition.name, term)
        module.definitions.append(term)
    for scope, kind, node in found.others:
        if kind == "import_statement":
            _read_import(module, node)
        elif kind == "export_statement":
            _read_export(module, terms, node)
        elif kind == "return_statement":
            if (value := node.child(1)) and value.kind() in ("identifier", "arrow_function", "function_expression"):
                module.bind(scope, "return", terms.of(value, scope))
        else:
            _read_assignment(module, terms, scope, node)
    for scope, called, node in found.calls:
        first = (arguments := node.field("arguments")) and arguments.child(1)
        if called in _REGISTERS or (first and first.kind() == "identifier" and _ROUTER.search(first.text())):
            module.calls.append(terms.of(node, scope))
    return module


def _source(module: Module, node: SgNode) -> Term | None:
    return Term("import", module.path, text=source.text()[1:-1]) if (source := node.field("source")) else None


def _specifiers(node: SgNode) -> list[tuple[str, str]]:
    names = ((each.field("name"), each.field("alias")) for each in named(node))
    return [(name.text(), (alias or name).text()) for name, alias in names if name]


def _read_import(module: Module, node: SgNode) -> None:
    clause = next(iter(named(node)), None)
    if clause is None or not (source := _source(module, node) or _source(module, clause)):
        return
    for part in named(clause):
        if part.kind() == "identifier":
            module.bind("", part.text(), source.member("default"))
        elif part.kind() == "namespace_import":
            module.bind("", part.text().split()[-1], source)
        for name, alias in _specifiers(part):
            module.bind("", alias, source.member(name))


def _read_export(module: Module, terms: Terms, node: SgNode) -> None:
    source = _source(module, node)
    is_default = any(child.kind() in ("default", "=") for child in node.children())
    if value := node.field("value"):
        module.bind("", "exports.default", terms.of(value, ""))
    elif declaration := node.field("declaration"):
        for each in [declaration] if declaration.field("name") else named(declaration):
            if name := each.field("name"):
                module.bind(
                    "exports", "default" if is_default else name.text(), Term("name", module.path, text=name.text())
                )
    elif clause := next((child for child in named(node) if child.kind() == "export_clause"), None):
        for own, alias in _specifiers(clause):
            module.bind("exports", alias, source.member(own) if source else Term("name", module.path, text=own))
    elif source:
        module.stars.append(source)


def _read_assignment(module: Module, terms: Terms, scope: str, node: SgNode) -> None:
    left, right = node.field("name") or node.field("left"), node.field("value") or node.field("right")
    while right is not None and right.kind() == "assignment_expression":
        right = right.field("right")
    if left is None or right is None or (right.kind() == "array" and len(right.text()) > _LITERAL_BYTES_MAX):
        return
    value, name = terms.of(right, scope), left.text()
    if left.kind() == "object_pattern":
        for each in named(left):
            module.bind(scope, (each.field("value") or each).text(), value.member((each.field("key") or each).text()))
    elif name.startswith("this."):
        owner = scope.removesuffix(".constructor")
        module.bind(owner, name.removeprefix("this."), value)
    elif name.startswith(("module.exports", "exports.")):
        module.bind("", name.removeprefix("module."), value)
    elif len(name) < 200:
        module.bind(scope, name.replace(".prototype.", "."), value)
