"""Java, PHP and Ruby, whose names are not followed from file to file: what a file declares and calls, as terms."""

import re
from collections.abc import Iterator
from typing import ClassVar

from ast_grep_py import SgNode

from vulnhunt.source.lowering.common import lines_of, parts, text_of
from vulnhunt.source.surveying.outline import NAME_LENGTH_MAX, Outline
from vulnhunt.source.surveying.terms import Kind, Module, Term

_DEPTH_MAX = 150
_TEXTS = (
    "string",
    "string_literal",
    "encapsed_string",
    "simple_symbol",
    "hash_key_symbol",
    "bare_symbol",
    "bare_string",
)
_LISTS = (
    "array",
    "symbol_array",
    "string_array",
    "hash",
    "array_creation_expression",
    "element_value_array_initializer",
)
_BLOCKS = ("do_block", "block", "lambda", "anonymous_function", "arrow_function", "lambda_expression")
_PAIRS = ("pair", "element_value_pair", "array_element_initializer", "argument")
_INCLUDES = ("require_expression", "require_once_expression", "include_expression", "include_once_expression")
_CALLS = (
    *("call", "method_invocation", "annotation", "marker_annotation", *_INCLUDES),
    *("function_call_expression", "member_call_expression", "scoped_call_expression"),
)
_ANNOTATIONS = ("annotation", "marker_annotation")


class Declarations:
    """A definition's `parts` are its bases, and its keyword `body` holds the calls that it makes itself.

    A block or closure is a function whose `parts` are its calls. `Module.calls` are those outside any definition.
    """

    bodies: ClassVar[str] = ""  # the calls of a function are kept only if its text matches

    def __init__(self, path: str, text: str, root: SgNode, outline: Outline) -> None:
        self.module, self._symbols = Module(path), outline.by_start
        self.module.calls += self._calls(root, "", 0)

    def _calls(self, node: SgNode, scope: str, depth: int) -> Iterator[Term]:
        for child in parts(node) if depth < _DEPTH_MAX else ():
            kind = child.kind()
            if child.field("name") and kind not in _CALLS and (found := self._symbols.get(child.range().start.index)):
                self._define(child, found.kind, found.name, depth)
            elif kind in _CALLS:
                yield self._term(child, scope, depth)
            elif not self.note(child, scope):
                yield from self._calls(child, scope, depth + 1)

    def note(self, node: SgNode, scope: str) -> bool:
        """Takes what the language needs of a node, and says whether that is all that it holds."""
        return False

    def _define(self, node: SgNode, kind: Kind, name: str, depth: int) -> None:
        first, last = lines_of(node)
        term = Term(kind, self.module.path, name.rpartition(".")[0], name, first=first, last=last)
        self.module.definitions.append(term)
        for child in parts(node):
            if child.kind() == "modifiers":
                term.decorators = tuple(
                    self._term(each, name, depth) for each in parts(child) if each.kind() in _ANNOTATIONS
                )
            elif child.kind() in ("superclass", "super_interfaces", "extends_interfaces", "base_clause"):
                listed = re.sub(r"<.*>", "", child.text()[:1000]).removeprefix("<")
                names = (each for each in re.findall(r"[\w.:\\]+", listed) if each not in ("extends", "implements"))
                term.parts += tuple(Term("name", term.path, text=_dotted(each)) for each in names)
        if (body := node.field("body")) and (kind == "class" or (self.bodies and re.search(self.bodies, body.text()))):
            term.keywords = (("body", Term("list", term.path, parts=tuple(self._calls(body, name, depth + 1)))),)

    def _term(self, node: SgNode, scope: str, depth: int) -> Term:
        kind, (first, last) = node.kind(), lines_of(node)
        term = Term("other", self.module.path, scope, first=first, last=last)
        if depth > _DEPTH_MAX:
            return term
        if kind in _TEXTS:
            written = node.text()[:NAME_LENGTH_MAX]
            if ("$" if kind == "encapsed_string" else "#{") not in written:
                term.kind, term.text = "text", written.removeprefix(":").strip("\"'").replace("\\\\", "\\")
        elif kind in _BLOCKS:
            term.kind, term.parts = "function", tuple(self._calls(node, scope, depth + 1))
        elif kind in _LISTS:
            term.kind = "list"
            term.parts, term.keywords = self._arguments(parts(node), scope, depth)
        elif kind in _CALLS:
            receiver = node.field("receiver") or node.field("object") or node.field("scope")
            name = text_of(node, "method") or text_of(node, "name") or text_of(node, "function") or "include"
            owner = (self._term(receiver, scope, depth + 1),) if receiver else ()
            callee = Term("member" if owner else "name", term.path, scope, name[:NAME_LENGTH_MAX], owner)
            given = parts(node if kind in _INCLUDES else node.field("arguments")) + node.field_children("block")
            positional, term.keywords = self._arguments(given, scope, depth)
            term.kind, term.parts = "call", (callee, *positional)
        elif kind == "binary_expression":
            term.kind, term.parts = "sum", tuple(self._term(each, scope, depth + 1) for each in parts(node))
        elif kind == "parenthesized_expression" and (inner := parts(node)):
            return self._term(inner[0], scope, depth + 1)
        elif re.fullmatch(r"[\w$.:\\]+", written := node.text()[:NAME_LENGTH_MAX]):
            term.kind, term.text = "name", _dotted(written.removesuffix("::class"))
        return term

    def _arguments(
        self, nodes: list[SgNode], scope: str, depth: int
    ) -> tuple[tuple[Term, ...], tuple[tuple[str, Term], ...]]:
        positional, keywords = [], []
        for node in nodes:
            terms = [self._term(each, scope, depth + 1) for each in (parts(node) if node.kind() in _PAIRS else [node])]
            if len(terms) > 1:
                keywords.append((terms[0].text, terms[-1]))
            else:
                positional += terms
        return tuple(positional), tuple(keywords)


def _dotted(name: str) -> str:
    return re.sub(r"::|\\", ".", name).strip(".")


def body_of(definition: Term) -> tuple[Term, ...]:
    return body.parts if (body := definition.keyword("body")) else ()


def chain_of(call: Term) -> list[Term]:
    """The calls of `a().b().c()`, in that order."""
    found = [call]
    while (receiver := found[-1].receiver) and receiver.kind == "call":
        found.append(receiver)
    return found[::-1]


def texts_of(*terms: Term | None) -> list[str]:
    """The strings and symbols among some terms, and in the lists among them."""
    items = (item for term in terms if term for item in (term.parts if term.kind == "list" else (term,)))
    return [item.text for item in items if item.kind == "text"]


class Classes:
    """The classes of one language, known by the ends of their dotted names."""

    def __init__(self, modules: dict[str, Module]) -> None:
        self._by_name: dict[str, list[Term]] = {}
        self._methods: dict[tuple[str, str], Term] = {}
        for definition in (each for module in modules.values() for each in module.definitions):
            if definition.kind == "class":
                self._by_name.setdefault(definition.verb.lower(), []).append(definition)
            else:
                self._methods.setdefault((definition.path, definition.text), definition)

    def find(self, name: str, near: str) -> Term | None:
        """Of several, the one whose folders spell most of the name, and then the one nearest to the path `near`."""
        *wanted, last = name.lower().replace("_", "").split(".")

        def fit(found: Term) -> tuple[int, int, int]:
            folders = found.path.lower().replace("_", "").split("/")[:-1]
            return shared(wanted[::-1], folders[::-1]), shared(near.split("/"), found.path.split("/")), -len(folders)

        return max(self._by_name.get(last, ()), key=fit, default=None)

    def lineage(self, definition: Term) -> list[Term]:
        """A class, then its bases and what they mix in. One that is not the target's own stays a name."""
        found = [definition]
        for each in found:
            mixed = [name for call in body_of(each) if call.verb == "include" for name in call.parts[1:]]
            for base in (*mixed, *each.parts) if each.kind == "class" and len(found) < 40 else ():
                folder = each.path.rpartition("/")[0]
                own = self.find(base.text if "." in base.text else f"{folder.replace('/', '.')}.{base.text}", folder)
                if own not in found:
                    found.append(own or base)
        return found

    def method(self, definition: Term, name: str) -> Term | None:
        methods = (self._methods.get((each.path, f"{each.text}.{name}")) for each in self.lineage(definition))
        return next(filter(None, methods), None)


def shared(one: list[str], other: list[str]) -> int:
    """How many items two lists start with in common."""
    return next((at for at, (a, b) in enumerate(zip(one, other, strict=False)) if a != b), min(len(one), len(other)))
