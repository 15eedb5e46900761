"""What the lowering of every language shares. A subclass has a method `on_KIND` for each kind of syntax it knows."""

import re
from collections.abc import Callable, Iterable
from typing import ClassVar

from ast_grep_py import SgNode
from msgspec.structs import replace

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.tree import NOTHING, Node

DEPTH_MAX = 800
_SPREADS = {"list_splat": "*", "spread_element": "*", "dictionary_splat": "**"}
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\n": ""}


def line(node: SgNode) -> int:
    return node.range().start.line + 1


def lines_of(node: SgNode) -> tuple[int, int]:
    span = node.range()
    first, end = span.start.line + 1, span.end
    return first, max(first, end.line + (end.column > 0))


def parts(node: SgNode | None) -> list[SgNode]:
    return [each for each in node.named_children() if each.kind() != "comment"] if node else []


def text_of(node: SgNode, field: str) -> str:
    found = node.field(field)
    return found.text() if found else ""


def decorators_of(node: SgNode) -> list[SgNode]:
    """Those that it holds, and those that stand before it."""
    found, before = node.field_children("decorator"), node.prev()
    while before is not None and before.kind() in ("decorator", "attribute_item", "export", "default", "comment"):
        found[:0] = [before] if before.kind() in ("decorator", "attribute_item") else []
        before = before.prev()
    return found


def string(text: str, raw: bool = False) -> tree.Literal:
    if not raw and "\\" in text:
        text = re.sub(r"\\([nrt\n\\'\"`])", lambda found: _ESCAPES.get(found[1], found[1]), text)
    return tree.Literal(text)


def number(text: str) -> Node:
    return tree.Literal(int(text)) if text.isascii() and text.isdigit() and len(text) < 18 else NOTHING


class Lowering:
    """One file, lowered."""

    constants: ClassVar[dict[str, tree.Constant]] = {"true": True, "false": False}
    operators: ClassVar[dict[str, str]] = {}  # those that Python spells otherwise
    ignored: ClassVar[frozenset[str]] = frozenset()
    _methods: ClassVar[dict[str, Callable[["Lowering", SgNode], Node]]]

    def __init_subclass__(cls) -> None:
        """Bound methods would make a cycle, which keeps each file's tree until garbage is next looked for."""
        cls._methods = {name.removeprefix("on_"): getattr(cls, name) for name in dir(cls) if name.startswith("on_")}

    def __init__(self, root: SgNode) -> None:
        self.definitions: list[tree.Definition] = []
        self.words: list[set[str]] = []  # for each definition, the variables and members that its own text names
        self.held_as: dict[int, str] = {}  # what a function is assigned to, or its key: `a.b`, `b` or `.b`
        self.with_tags: set[int] = set()  # the definitions of a script that hold text with an HTML tag
        self.calls: list[tuple[int, tree.Call]] = []  # inner before outer, with the definition that makes each
        self.imports: dict[str, list[str]] = {}  # each module that it names, with the names taken from it
        self.stars: list[str] = []  # modules whose every name it imports
        self.main = (0, 0)  # the lines that run only when the file is run as a program
        self.too_deep_line = 0  # where code was first left out, for being nested past DEPTH_MAX
        self._parent, self._depth = -1, 0
        self.define(root, lambda: self.lower(root))

    def lower(self, node: SgNode | None) -> Node:
        if node is None or (kind := node.kind()) in self.ignored:
            return NOTHING
        if kind in self.constants:
            return tree.Literal(self.constants[kind])
        if self._depth > DEPTH_MAX:
            self.too_deep_line = self.too_deep_line or line(node)
            return NOTHING
        self._depth += 1
        lowered = self._methods.get(kind, Lowering._inside)(self, node)
        self._depth -= 1
        return lowered

    def _inside(self, node: SgNode) -> Node:
        """Brackets, `await`, blocks and syntax errors: what is inside still runs."""
        inside = parts(node)
        return self.lower(inside[0]) if len(inside) == 1 else self.block(inside)

    def field(self, node: SgNode, name: str) -> Node:
        return self.lower(node.field(name))

    def block(self, nodes: Iterable[SgNode]) -> tree.Block:
        return tree.Block(tuple([self.lower(each) for each in nodes]))

    def define(
        self, node: SgNode, body: Callable[[], Node], decorators: Iterable[SgNode] = (), **details: object
    ) -> tree.Define:
        index, parent = len(self.definitions), self._parent
        head = tree.Definition(text_of(node, "name"), parent, *lines_of(node), node.range().start.index, NOTHING)
        self.definitions.append(head := replace(head, **details))
        self.words.append(set())
        self._parent = index  # of a function in its decorators too, which is thus not taken for the handler
        applied, lowered = self.block(inner for each in decorators for inner in parts(each)).body, body()
        self._parent = parent
        block = lowered if isinstance(lowered, tree.Block) else tree.Block((lowered,))
        self.definitions[index] = replace(head, body=block, decorators=applied)
        return tree.Define(index)

    def imported(self, module: str, *names: str) -> tree.Import:
        self.imports.setdefault(module, []).extend(names)
        return tree.Import(module)

    def declared(self, node: SgNode, value: Node) -> tree.Assign:
        return tree.Assign(tree.Name(text_of(node, "name")), value, line(node))

    @property
    def in_class(self) -> bool:
        return self.definitions[self._parent].bases is not None

    def sequence(self, nodes: Iterable[SgNode], spreads: tuple[str, ...]) -> tree.Collection:
        return tree.Collection(
            tuple(
                (None if each.kind() in spreads else tree.Literal(position), self.lower(each))
                for position, each in enumerate(nodes)
            )
        )

    def call(self, node: SgNode, callee: Node, given: Iterable[SgNode], *, new: bool = False) -> tree.Call:
        arguments: list[Node] = []
        keywords: list[tuple[str, Node]] = []
        spread_at = 0
        for each in given:
            if (kind := each.kind()) in ("keyword_argument", "keyed_element") and len(sides := parts(each)) == 2:
                keywords.append((sides[0].text(), self.lower(sides[1])))
            elif kind in _SPREADS:
                keywords.append((_SPREADS[kind], self.lower(each)))
                spread_at = len(arguments) if _SPREADS[kind] == "*" else spread_at
            else:
                arguments.append(self.lower(each))
        call = tree.Call(callee, tuple(arguments), tuple(keywords), *lines_of(node), new, spread_at)
        self.calls.append((self._parent, call))
        return call

    def operation(self, node: SgNode, written: str, left: Node, right: Node) -> Node:
        operation = tree.Operation(self.operators.get(written, written), left, right, line(node))
        return tree.Not(operation) if written in ("!=", "!==", "is not", "not in") else operation

    def each(self, target: Node, source: SgNode | None, body: Node, at: int) -> tree.Loop:
        return tree.Loop(tree.Block((tree.Assign(target, tree.Index(self.lower(source), None, at), at), body)))

    def on_identifier(self, node: SgNode) -> Node:
        self.words[self._parent].add(name := node.text())
        return tree.Name(name, node.range().start.line + 1)  # a third of all nodes come here

    def noted(self, name: str) -> str:
        self.words[self._parent].add(name)
        return name

    def on_binary_expression(self, node: SgNode) -> Node:
        return self.operation(node, text_of(node, "operator"), self.field(node, "left"), self.field(node, "right"))

    def on_augmented_assignment(self, node: SgNode, *, declares: bool = True) -> Node:
        target = self.field(node, "left")
        value = self.operation(node, text_of(node, "operator")[:-1], target, self.field(node, "right"))
        return tree.Assign(target, value, line(node), declares)

    def on_return_statement(self, node: SgNode) -> Node:
        inside = parts(node)
        return tree.Return(self.lower(inside[0]) if inside else tree.Literal(None), line(node))

    def on_while_statement(self, node: SgNode) -> Node:
        return tree.Loop(tree.Block((self.field(node, "condition"), self.field(node, "body"))))

    def on_break_statement(self, node: SgNode) -> Node:
        return tree.Jump(raises=False)

    on_continue_statement = on_break_statement

    def on_raise_statement(self, node: SgNode) -> Node:
        return tree.Block((self.block(parts(node)), tree.Jump(raises=True)))

    on_throw_statement = on_raise_statement
