"""One pass over a file's syntax tree: its definitions, and what each calls."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field

from ast_grep_py import SgNode

from vulnhunt.method.target.survey import Range, Symbol
from vulnhunt.source.surveying.grammars import DEFINING_CALLS, GRAMMARS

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
_REGISTERS = re.compile(r"(?i)get|post|put|patch|delete|del|head|options|all|any|use|on|route|handle(r?func)?|method")


@dataclass(slots=True)
class Definition:
    node: SgNode
    name: str
    is_class: bool
    range: Range
    end: int
    scope: str
    calls: dict[str, None] = field(default_factory=dict)

    def symbol(self) -> Symbol:
        kind = "class" if self.is_class else "function"
        return Symbol(name=self.name, kind=kind, range=self.range, calls=tuple(self.calls))  # type: ignore[arg-type]


@dataclass(slots=True)
class Outline:
    definitions: list[Definition] = field(default_factory=list)
    calls: list[tuple[str, str, SgNode]] = field(default_factory=list)  # scope, last name, node
    others: list[tuple[str, str, SgNode]] = field(default_factory=list)  # scope, kind, node
    error_line: int = 0


def lines_of(node: SgNode) -> tuple[int, int]:
    span = node.range()
    first, end = span.start.line + 1, span.end
    return first, max(first, end.line + (end.column > 0))


def _first_field(node: SgNode, fields: Iterable[str]) -> SgNode | None:
    for name in fields:
        if (found := node.field(name)) is not None:
            return found
    return None


def called_name(call: SgNode) -> str:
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
        if _REGISTERS.fullmatch(verb := called_name(call)) and "string" in label.kind():
            return f"{verb} {printable(label.text()[1:-1][:100])}".strip()
        if verb == "Group":  # its parameter is a router of its own
            return verb
        parent = call.parent()
    if (own := node.field("name")) is not None:
        return own.text()
    return "(anonymous)" if is_outermost else ""


def printable(text: str) -> str:
    return text if text.isprintable() else " ".join("".join(c if c.isprintable() else " " for c in text).split())


def outline(root: SgNode, path: str, language: str, other_kinds: Iterable[str] = ()) -> Outline:
    grammar, defining = GRAMMARS[language], DEFINING_CALLS.get(language, {})
    found = Outline()
    around: list[Definition] = []
    for node in root.find_all(any=[{"kind": kind} for kind in ("ERROR", *other_kinds, *frozenset().union(*grammar))]):
        kind, span = node.kind(), node.range()
        while around and around[-1].end <= span.start.index:
            around.pop()
        scope = around[-1].name if around else ""
        name, is_class = "", kind in grammar.classes
        if kind in grammar.calls:
            called = called_name(node)
            if called in defining and (head := node.child(1)) and (word := re.match(r"[\w.?!]+", head.text())):
                name, is_class = word[0], defining[called] == "class"
            elif not (defining and scope.endswith(f".{called}")):  # there, a definition's head looks like a call
                found.calls.append((scope, called, node))
                if around and called:
                    around[-1].calls[called] = None
        elif kind in grammar.nameless:
            name = _given_name(node, not around)
        elif is_class or kind in grammar.functions:
            name = _declared_name(node, kind) if node.is_named() else ""
            name = name or (_given_name(node, True) if kind == "class" and node.is_named() else "")
        elif kind == "ERROR":
            found.error_line = found.error_line or span.start.line + 1
        else:
            found.others.append((scope, kind, node))
        if name:
            name = (f"{scope}.{name}" if scope else name)[-NAME_LENGTH_MAX:]
            lines = Range(path, _first_line(node), lines_of(node)[1])
            around.append(Definition(node, name, is_class, lines, span.end.index, scope))
            found.definitions.append(around[-1])
    return found


def decorators_of(node: SgNode, language: str) -> list[SgNode]:
    if language == "python":
        parent = node.parent()
        is_decorated = parent is not None and parent.kind() == "decorated_definition"
        return [child for child in parent.children() if child.kind() == "decorator"] if parent and is_decorated else []
    found, before = node.field_children("decorator"), node.prev()
    while before is not None and before.kind() in ("decorator", "attribute_item", "export", "default"):
        found[:0] = [before] if before.is_named() else []
        before = before.prev()
    return found


def _first_line(node: SgNode) -> int:
    kind = node.kind()
    if kind in ("function_definition", "class_definition"):
        parent = node.parent()
        node = parent if parent is not None and parent.kind() == "decorated_definition" else node
    elif kind in ("method_definition", "class_declaration", "function_item"):
        node = next(iter(decorators_of(node, "")), node)
    return node.range().start.line + 1
