"""What one Go file binds and registers."""

import re

from vulnhunt.source.surveying.outline import Outline
from vulnhunt.source.surveying.routes import HTTP_METHODS
from vulnhunt.source.surveying.terms import Module, Term, Terms, named

KINDS = ("import_spec", "short_var_declaration", "assignment_statement", "var_spec", "const_spec", "return_statement")
_REGISTERS = {
    *HTTP_METHODS,
    *("any", "all", "handle", "handlefunc", "handler", "handlerfunc", "method", "methodfunc", "methods"),
    *("use", "mount", "route", "group", "parse"),
}
_ROUTER = re.compile(r"(?i)[( ](r|e|g|v\d|\w{0,20}(app|router|mux|api|group|engine))[,)]|\.group\(")
_RETURNED = ("identifier", "func_literal", "unary_expression", "composite_literal")


def read_module(path: str, found: Outline) -> Module:
    module, terms = Module(path, "go"), Terms(path, found.definitions)
    for definition, term in terms.defined:
        node = definition.node
        for side in ("receiver", "parameters"):
            parameters = tuple(
                Term(
                    "parameter",
                    path,
                    term.text,
                    name.text(),
                    (terms.of(each.field("type"), ""),),
                    first=term.first,
                    last=term.first - 1,
                )
                for each in named(node.field(side))
                for name in each.field_children("name")
            )
            for parameter in parameters:
                module.bind(term.text, parameter.text, parameter)
            term.parts = parameters
        module.bind("", definition.name, term)
        module.definitions.append(term)
    for scope, kind, node in found.others:
        if kind == "import_spec" and (source := node.field("path")):
            imported = source.text()[1:-1]
            alias = (
                name.text() if (name := node.field("name")) else re.sub(r"[/.]v\d+$", "", imported).rpartition("/")[2]
            )
            module.bind("", alias, Term("import", path, text=imported))
        elif kind == "return_statement":
            if (values := named(node.child(1))) and values[0].kind() in _RETURNED and values[0].text() != "err":
                module.bind(scope, "return", terms.of(values[0], scope))
        else:
            names = named(node.field("left")) or node.field_children("name")
            for name, value in zip(names, named(node.field("right") or node.field("value")), strict=False):
                if name.kind() == "identifier" and name.text() not in ("_", "err"):
                    module.bind(scope, name.text(), terms.of(value, scope))
    for scope, called, node in found.calls:
        if called.lower() in _REGISTERS or ((given := node.field("arguments")) and _ROUTER.search(given.text()[:200])):
            module.calls.append(terms.of(node, scope))
    return module
