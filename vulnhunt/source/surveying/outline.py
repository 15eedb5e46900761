"""One pass over a file's syntax tree: its definitions, and what each calls."""

import re
from collections.abc import Iterable
from typing import Literal

from ast_grep_py import SgNode
from msgspec import Struct
from msgspec.structs import astuple

from vulnhunt.method.target.survey import Range, Symbol
from vulnhunt.source.lowering.common import decorators_of, line, lines_of, parts

NAME_LENGTH_MAX = 300
_WORD = re.compile(r"[\w$]+[!?]?")
_CALLEE_FIELDS = ("function", "method", "name", "constructor", "type", "target")
_LAST_FIELDS = ("attribute", "property", "field", "name", "method")
_NAMING_FIELDS = {
    "variable_declarator": "name",
    "assignment_expression": "left",
    "pair": "key",
    "field_definition": "property",
    "public_field_definition": "name",
}
_DECORATED = ("function_definition", "class_definition", "method_definition", "class_declaration", "function_item")
_REGISTERS = re.compile(r"(?i)get|post|put|patch|delete|del|head|options|all|any|use|on|route|handle(r?func)?|method")


class Grammar(Struct, frozen=True, forbid_unknown_fields=True):
    """The kinds of node that define and call, with spaces between."""

    functions: str
    classes: str = ""
    calls: str = ""
    nameless: str = ""  # functions that take a name from where they stand
    defines_by_call: bool = False  # `functions` and `classes` are then the names of the calls that define


class Outline(Struct, frozen=True):
    by_start: dict[int, Symbol]  # by offset in the text, outer before inner
    error_line: int


def _first_field(node: SgNode, fields: Iterable[str]) -> SgNode | None:
    for name in fields:
        if (found := node.field(name)) is not None:
            return found
    return None


def _called_name(call: SgNode) -> str:
    if (callee := _first_field(call, _CALLEE_FIELDS) or call.child(0)) is None:
        return ""
    if not callee.is_leaf():
        callee = _first_field(callee, _LAST_FIELDS) or callee
    if (text := callee.text()).isidentifier():
        return text[:NAME_LENGTH_MAX]
    words = _WORD.findall(text[-100:].partition("<")[0])
    return words[-1] if words and not text.endswith((")", "}", "]")) else ""


def _declared_name(node: SgNode, kind: str) -> str:
    if kind.endswith("_specifier") and node.field("body") is None:
        return ""
    named = node
    while inner := _first_field(named, ("declarator", "signature")):
        named = inner
    if named.kind() in ("reference_declarator", "method_signature") and (children := named.named_children()):
        return _declared_name(children[-1], "")
    found = _first_field(named, ("name", "type") if kind == "impl_item" else ("name",))
    if named is not node and (found is None or named.kind() == "qualified_identifier"):
        found = named
    found = found or next((child for child in node.children() if child.kind().endswith("identifier")), None)
    if found is None:
        return ""
    name = ".".join(_WORD.findall(found.text()[:NAME_LENGTH_MAX].partition("<")[0]))
    if (receiver := node.field("receiver")) and (owner := re.search(r"(\w+)(\[.*\])?\s*\)$", receiver.text()[-200:])):
        return f"{owner[1]}.{name}"
    return name


def _given_name(node: SgNode, is_outermost: bool) -> str:
    """A nameless function is a symbol when it is assigned, handles a route, or has no symbol around it."""
    parent = node.parent()
    for _ in range(3):  # through wrappers, as in `const show = catchErrors(async () => ...)`
        if parent is None:
            break
        if (kind := parent.kind()) in _NAMING_FIELDS and (target := parent.field(_NAMING_FIELDS[kind])):
            words = _WORD.findall(target.text()[:NAME_LENGTH_MAX])
            return ".".join(w for w in words if w not in ("this", "module", "exports", "prototype")) or "exports"
        if kind == "export_statement":
            return "default"
        if kind not in ("arguments", "argument_list") or (call := parent.parent()) is None:
            break
        label = next(iter(parent.named_children()), node)
        if _REGISTERS.fullmatch(verb := _called_name(call)) and "string" in label.kind():
            return f"{verb} {printable(label.text()[1:-1][:100])}".strip()
        if verb == "Group":  # its parameter is a router of its own
            return verb
        parent = call.parent()
    if (own := node.field("name")) is not None:
        return own.text()
    return "(anonymous)" if is_outermost else ""


def printable(text: str) -> str:
    return text if text.isprintable() else " ".join("".join(c if c.isprintable() else " " for c in text).split())


class _Definition(Struct):
    name: str
    kind: Literal["function", "class"]
    range: Range
    end: int
    calls: list[str]

    def symbol(self) -> Symbol:
        calls = tuple(dict.fromkeys(filter(_WORD.fullmatch, self.calls)))
        return Symbol(name=self.name, kind=self.kind, range=self.range, calls=calls)


def outline(root: SgNode, path: str, grammar: Grammar) -> Outline:
    functions, classes, calls, nameless = (set(kinds.split()) for kinds in astuple(grammar)[:4])
    kinds = calls if grammar.defines_by_call else functions | classes | calls | nameless
    found: dict[int, _Definition] = {}
    around: list[_Definition] = []
    error_line = 0
    for node in root.find_all(any=[{"kind": kind} for kind in ("ERROR", *kinds)]):
        kind, span = node.kind(), node.range()
        while around and around[-1].end <= span.start.index:
            around.pop()
        name, scope = "", around[-1].name if around else ""
        if kind in calls:
            called = _called_name(node)
            defines = grammar.defines_by_call and called in functions | classes
            if defines and (head := node.child(1)) and (word := re.match(r"[\w.?!]+", head.text())):
                name, kind = word[0], called
            elif around and not (grammar.defines_by_call and scope.endswith(f".{called}")):  # a head looks like a call
                # A dependency or a decorator runs when the function is called, as surely as what its body calls.
                given = parts(node.field("arguments"))[:1] if called == "Depends" else ()
                around[-1].calls += called, *(_applied(each).rpartition(".")[2] for each in given)
        elif kind in nameless:
            name = _given_name(node, not around)
        elif kind == "ERROR":
            error_line = error_line or span.start.line + 1
        elif node.is_named():
            name = _declared_name(node, kind) or (_given_name(node, True) if kind == "class" else "")
        if name:
            name = (f"{scope}.{name}" if scope else name)[-NAME_LENGTH_MAX:]
            decorators = decorators_of(node) if kind in _DECORATED else []
            lines = Range(path, line(decorators[0] if decorators else node), lines_of(node)[1])
            applied = [_applied(inner) for each in decorators for inner in parts(each)]
            around.append(_Definition(name, "class" if kind in classes else "function", lines, span.end.index, applied))
            found[span.start.index] = around[-1]
    return Outline({start: definition.symbol() for start, definition in found.items()}, error_line)


def _applied(node: SgNode) -> str:
    return node.text()[:NAME_LENGTH_MAX].partition("(")[0]
