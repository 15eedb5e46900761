"""Expressions of Python, JavaScript and Go, cut down to what it takes to follow a route to its handler."""

import ast
import warnings
from collections.abc import Mapping
from typing import Literal

from ast_grep_py import SgNode
from msgspec import Struct

from vulnhunt.source.surveying.outline import Definition, lines_of

Kind = Literal[
    "name",
    "member",
    "call",
    "text",
    "list",
    "mapping",
    "sum",
    "function",
    "class",
    "import",
    "module",
    "foreign",
    "parameter",
    "other",
]
_DEPTH_MAX = 60
_TEXT_LENGTH_MAX = 500
_NAMES = {"identifier", "this", "shorthand_property_identifier", "type_identifier", "package_identifier"}
_MEMBERS = {
    "attribute": ("object", "attribute"),
    "member_expression": ("object", "property"),
    "selector_expression": ("operand", "field"),
    "qualified_type": ("package", "name"),
}
_CALLS = {"call", "call_expression", "new_expression"}
_TEXTS = {"string", "template_string", "interpreted_string_literal", "raw_string_literal"}
_LISTS = {"list", "tuple", "set", "array", "expression_list", "generic_type", "type_parameter", "subscript"}
_FUNCTIONS = {"lambda", "arrow_function", "function_expression", "func_literal", "method_definition", "class"}
_AROUND_FIRST = {
    *("parenthesized_expression", "await", "await_expression", "as_expression", "satisfies_expression", "type"),
    *("non_null_expression", "list_splat", "spread_element", "unary_expression", "pointer_type", "decorator"),
    "literal_element",
}


class Term(Struct, eq=False, array_like=True, gc=False):
    """`parts` are a member's owner, a call's callee and arguments, a class's bases, or a function's parameters."""

    kind: Kind
    path: str
    scope: str = ""
    text: str = ""
    parts: tuple["Term", ...] = ()
    keywords: tuple[tuple[str, "Term"], ...] = ()
    first: int = 0
    last: int = 0
    decorators: tuple["Term", ...] = ()

    def keyword(self, *names: str) -> "Term | None":
        return next((value for name, value in self.keywords if name in names), None)

    def argument(self, position: int, *names: str) -> "Term | None":
        return self.parts[position + 1] if 0 <= position < len(self.parts) - 1 else self.keyword(*names)

    @property
    def callee(self) -> "Term":
        return self.parts[0] if self.kind == "call" else self

    @property
    def verb(self) -> str:
        """The last name of what is named or called."""
        return self.callee.text.rpartition(".")[2]

    @property
    def receiver(self) -> "Term | None":
        return self.callee.parts[0] if self.callee.kind == "member" else None

    @property
    def spelling(self) -> str:
        """Its dotted name, without arguments."""
        if self.kind == "call":
            return self.callee.spelling
        if self.kind == "member":
            return f"{self.parts[0].spelling}.{self.text}".lstrip(".")
        return self.text if self.kind in ("name", "function", "class", "foreign") else ""

    def member(self, name: str) -> "Term":
        return Term("member", self.path, self.scope, name, (self,), first=self.first, last=self.last)


class Module(Struct, gc=False):
    """What one file binds, by name dotted from its top, and the calls in it that may register something."""

    path: str
    language: str
    values: dict[str, list[Term]] = {}
    definitions: list[Term] = []
    calls: list[Term] = []
    stars: list[Term] = []  # modules all of whose names it takes

    def bind(self, scope: str, name: str, value: Term) -> None:
        self.values.setdefault(f"{scope}.{name}" if scope else name, []).append(value)


def named(node: SgNode | None) -> list[SgNode]:
    return [child for child in node.named_children() if child.kind() != "comment"] if node else []


class Terms:
    """Makes the terms of one file. One call in the source is one term, so a router can be known by its identity."""

    def __init__(self, path: str, definitions: list[Definition]) -> None:
        self.path = path
        self._made: dict[tuple[int, int], Term] = {}
        self.defined: list[tuple[Definition, Term]] = []
        for found in definitions:
            kind: Kind = "class" if found.is_class else "function"
            term = Term(kind, path, found.scope, found.name, first=found.range.first, last=found.range.last)
            self._made[found.node.range().start.index, found.end] = term
            self.defined.append((found, term))

    def of(self, node: SgNode | None, scope: str, depth: int = 0) -> Term:
        if node is None or depth > _DEPTH_MAX:
            return Term("other", self.path)
        kind = node.kind()
        if kind in _NAMES:
            line = node.range().start.line + 1
            return Term("name", self.path, scope, node.text()[:_TEXT_LENGTH_MAX], first=line, last=line)
        if kind in _AROUND_FIRST:
            return self.of(next(iter(named(node)), None), scope, depth + 1)
        if kind not in _CALLS and kind not in _FUNCTIONS:
            return self._make(node, kind, scope, depth + 1)
        span = node.range()
        if (key := (span.start.index, span.end.index)) not in self._made:
            self._made[key] = self._make(node, kind, scope, depth + 1)
        return self._made[key]

    def _make(self, node: SgNode, kind: str, scope: str, depth: int) -> Term:
        term = Term("other", self.path, scope)
        term.first, term.last = lines_of(node)
        if kind in _MEMBERS:
            owner, name = (node.field(side) for side in _MEMBERS[kind])
            term.kind, term.text, term.parts = "member", name.text() if name else "", (self.of(owner, scope, depth),)
        elif kind in _CALLS:
            term.kind = "call"
            self.fill(term, named(node.field("arguments")), scope, depth)
            term.parts = (self.of(node.field("function") or node.field("constructor"), scope, depth), *term.parts)
        elif kind == "composite_literal":
            term.kind = "call"
            self.fill(term, named(node.field("body")), scope, depth)
            term.parts = (self.of(node.field("type"), scope, depth), *term.parts)
        elif kind in _LISTS or kind in ("dictionary", "object"):
            term.kind = "list" if kind in _LISTS else "mapping"
            self.fill(term, named(node), scope, depth)
        elif kind in _TEXTS:
            self._text(term, node, depth)
        elif kind == "concatenated_string" or (
            kind in ("binary_operator", "binary_expression") and (sign := node.field("operator")) and sign.text() == "+"
        ):
            term.kind, term.parts = "sum", tuple(self.of(child, scope, depth) for child in named(node))
        elif kind in _FUNCTIONS:
            term.kind = "function"
        elif kind in ("true", "false", "none", "regex"):
            term.text = node.text()[:_TEXT_LENGTH_MAX]
        return term

    def fill(self, term: Term, children: list[SgNode], scope: str, depth: int = 0) -> None:
        parts, keywords = [], []
        for child in children:
            kind = child.kind()
            if kind in ("keyword_argument", "pair", "keyed_element") and len(sides := named(child)) == 2:
                keywords.append((sides[0].text()[:_TEXT_LENGTH_MAX].strip("'\""), self.of(sides[1], scope, depth)))
            elif kind in ("shorthand_property_identifier", "method_definition"):
                keywords.append(((child.field("name") or child).text(), self.of(child, scope, depth)))
            elif kind != "dictionary_splat":
                parts.append(self.of(child, scope, depth))
        term.parts, term.keywords = tuple(parts), tuple(keywords)

    def _text(self, term: Term, node: SgNode, depth: int) -> None:
        if len(source := node.text()) > _TEXT_LENGTH_MAX:
            return
        children = node.named_children()
        if any(child.kind() in ("interpolation", "template_substitution") for child in children):
            term.kind = "sum"
            term.parts = tuple(
                self.of(next(iter(named(child)), None), term.scope, depth)
                if child.kind() in ("interpolation", "template_substitution")
                else Term("text", self.path, text=child.text().replace("{{", "{").replace("}}", "}"))
                for child in children
                if child.kind() not in ("string_start", "string_end")
            )
        else:
            term.kind, term.text = "text", _unquoted(source)


def _unquoted(source: str) -> str:
    body = source.lstrip("rRbBuUfF")
    prefix = source[: len(source) - len(body)].lower()
    if "\\" in body and "r" not in prefix and body[0] != "`":
        try:
            with warnings.catch_warnings(action="ignore"):
                return str(ast.literal_eval(body))
        except (SyntaxError, ValueError):
            pass
    text = body[3:-3] if body[:3] in ('"""', "'''") else body[1:-1]
    return text.replace("{{", "{").replace("}}", "}") if "f" in prefix else text


Modules = Mapping[str, Module]
