"""The language-neutral tree. Statements and expressions are both nodes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeAlias

from msgspec import Struct

Constant: TypeAlias = str | int | float | bool | None


class _Node(Struct, frozen=True, tag=True, array_like=True, gc=False):
    pass


class Literal(_Node, frozen=True):
    value: Constant


class Name(_Node, frozen=True):
    name: str
    line: int = 0


class Member(_Node, frozen=True):
    owner: Node
    name: str
    line: int


class Index(_Node, frozen=True):
    """`owner[key]`. With no key, any element: what a loop, a slice or a spread takes."""

    owner: Node
    key: Node | None
    line: int


class Call(_Node, frozen=True):
    callee: Node
    arguments: tuple[Node, ...]
    keywords: tuple[tuple[str, Node], ...]  # "**" and "*" name what is spread
    line: int
    last_line: int
    new: bool = False
    spread_at: int = 0  # how many arguments come before what "*" names


class Text(_Node, frozen=True):
    """A string with interpolated parts."""

    parts: tuple[Node, ...]
    line: int


class Operation(_Node, frozen=True):
    operator: str  # as Python spells it
    left: Node
    right: Node
    line: int


class Not(_Node, frozen=True):
    operand: Node


class Collection(_Node, frozen=True):
    """A list or a mapping, or a pattern that unpacks one. An item with no key is spread."""

    items: tuple[tuple[Node | None, Node], ...]
    mapping: bool = False


class Define(_Node, frozen=True):
    index: int  # into its file's definitions


class Import(_Node, frozen=True):
    module: str


class Assign(_Node, frozen=True):
    target: Node
    value: Node
    line: int
    declares: bool = True  # false if a name may belong to an enclosing function


class Block(_Node, frozen=True):
    """Its value is that of its last node."""

    body: tuple[Node, ...] = ()


class If(_Node, frozen=True):
    test: Node
    then: Node
    otherwise: Node


class Loop(_Node, frozen=True):
    body: Node


class Try(_Node, frozen=True):
    body: Node
    handlers: tuple[Node, ...]


class Return(_Node, frozen=True):
    value: Node
    line: int
    yields: bool = False


class Jump(_Node, frozen=True):
    raises: bool  # else it is `break` or `continue`


Node: TypeAlias = (
    Literal | Name | Member | Index | Call | Text | Operation | Not | Collection | Define | Import
    | Assign | Block | If | Loop | Try | Return | Jump
)  # fmt: skip

NOTHING = Block()


class Parameter(Struct, frozen=True, array_like=True):
    name: str  # "*rest" and "**rest" keep their stars
    declaration: str = ""  # its type, decorators and default, as written
    annotation: Node = NOTHING
    default: Node = NOTHING


class Definition(Struct, frozen=True, array_like=True):
    """A function or a class. The first definition of a module is its top level."""

    name: str
    parent: int
    first: int
    last: int
    start: int  # its offset in the text
    body: Block
    parameters: tuple[Parameter, ...] = ()
    receiver: str = ""  # `self` or `this`
    decorators: tuple[Node, ...] = ()
    decoration: str = ""  # a Python function's decorators, as written
    bases: tuple[Node, ...] | None = None  # only a class has them


def flattened(node: Node) -> list[Node]:
    return [each for inner in node.body for each in flattened(inner)] if isinstance(node, Block) else [node]


def last_name(node: Node) -> str:
    return node.name if isinstance(node, (Name, Member)) else ""


def root_name(node: Node) -> str:
    """The variable at the bottom of `a.b[c]`, if there is one."""
    while isinstance(node, (Member, Index)):
        node = node.owner
    return node.name if isinstance(node, Name) else ""


def statements(node: Node) -> Iterator[Node]:
    """What a statement is made of, through its blocks, branches and loops, but not into its expressions."""
    pending = [node]
    while pending:
        node = pending.pop()
        if type(node) is Block:  # `match` would take three times as long, and every file passes here often
            pending += reversed(node.body)
        elif type(node) is Assign:
            pending.append(node.value)
            yield node
        elif type(node) is If:
            pending += node.otherwise, node.then
        elif type(node) is Loop:
            pending.append(node.body)
        elif type(node) is Try:
            pending += *reversed(node.handlers), node.body
        else:
            yield node


def bound_names(node: Node) -> set[str]:
    """The variables that a statement may set or change."""
    names: set[str] = set()
    for each in statements(node):
        match each:
            case Assign(target=Collection(items=items)):
                names.update(*(bound_names(Assign(item, NOTHING, 0)) for _, item in items))
            case Assign(target=owner) | Call(callee=Member(name="append" | "update" | "push" | "add", owner=owner)):
                names.add(root_name(owner))
    return names
