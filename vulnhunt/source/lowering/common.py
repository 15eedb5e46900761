"""What the lowering of every language shares. A subclass has a method `on_KIND` for each kind of syntax it knows."""

import re
from collections.abc import Callable, Iterable
from typing import ClassVar

from ast_grep_py import SgNode
from msgspec.structs import replace

from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.tree import NOTHING, Node

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\n": ""}


def line(node: SgNode) -> int:
    return node.range().start.line + 1


def last_line(node: SgNode) -> int:
    return node.range().end.line + 1


def parts(node: SgNode | None) -> list[SgNode]:
    return [each for each in node.named_children() if each.kind() != "comment"] if node else []


def text_of(node: SgNode, field: str) -> str:
    found = node.field(field)
    return found.text() if found else ""


def string(text: str, raw: bool = False) -> tree.Literal:
    if not raw and "\\" in text:
        text = re.sub(r"\\([nrt\n\\'\"`])", lambda found: _ESCAPES.get(found[1], found[1]), text)
    return tree.Literal(text)


def number(text: str) -> Node:
    return tree.Literal(int(text)) if text.isascii() and text.isdigit() and len(text) < 18 else NOTHING


class Lowering:
    constants: ClassVar[dict[str, tree.Constant]] = {"true": True, "false": False}
    ignored: ClassVar[frozenset[str]] = frozenset()

    def __init__(self, input_words: Iterable[str]) -> None:
        self.definitions: list[tree.Definition] = []
        self.stars: list[str] = []
        self._input_words = frozenset(input_words)
        self._reading_input: set[int] = set()
        self._parent = -1
        self._methods: dict[str, Callable[[SgNode], Node]] = {
            name.removeprefix("on_"): getattr(self, name) for name in dir(self) if name.startswith("on_")
        }

    def module(self, root: SgNode) -> tuple[tree.Definition, ...]:
        self.define(root, "", lambda: self.block(parts(root)))
        return tuple(self.definitions)

    def lower(self, node: SgNode | None) -> Node:
        if node is None:
            return NOTHING
        kind = node.kind()
        if method := self._methods.get(kind):
            return method(node)
        if kind in self.constants:
            return tree.Literal(self.constants[kind])
        if kind in self.ignored:
            return NOTHING
        # Brackets, `await`, blocks and syntax errors: what is inside still runs.
        inside = parts(node)
        return self.lower(inside[0]) if len(inside) == 1 else self.block(inside)

    def field(self, node: SgNode, name: str) -> Node:
        return self.lower(node.field(name))

    def block(self, nodes: Iterable[SgNode]) -> tree.Block:
        return tree.Block(tuple([self.lower(each) for each in nodes]))

    def define(self, node: SgNode, name: str, body: Callable[[], Node], **details: object) -> tree.Define:
        index, parent = len(self.definitions), self._parent
        head = tree.Definition(name, parent, line(node), last_line(node), NOTHING)
        self.definitions.append(replace(head, **details))
        self._parent = index
        lowered = body()
        self._parent = parent
        block = lowered if isinstance(lowered, tree.Block) else tree.Block((lowered,))
        self.definitions[index] = replace(self.definitions[index], body=block, reads_input=index in self._reading_input)
        return tree.Define(index)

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

    def each(self, target: Node, source: SgNode | None, body: Node, at: int) -> tree.Loop:
        return tree.Loop(tree.Block((tree.Assign(target, tree.Index(self.lower(source), None, at), at), body)))

    def on_identifier(self, node: SgNode) -> Node:
        # Only a source needs its line, and asking for one is a large part of the cost of lowering.
        name = self.noted(node.text())
        return tree.Name(name, line(node) if name in self._input_words else 0)

    def noted(self, name: str) -> str:
        if name in self._input_words:
            self._reading_input.add(self._parent)
        return name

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
