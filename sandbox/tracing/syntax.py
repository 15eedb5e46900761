"""Where in a Python or JavaScript file a probe can stand so that it runs just when a given line does."""

import re
from collections.abc import Iterable
from typing import Literal, TypeAlias

from ast_grep_py import SgNode, SgRoot
from msgspec import Struct

# What the probe stands in front of. `after` is the end of a statement, and `branch` a JavaScript body with no braces.
Form: TypeAlias = Literal["statement", "expression", "branch", "after"]

_TAKES_A_REQUEST = re.compile(r"\(?\s*_?(req|request|ctx)\b")
_CLOSERS = re.compile(r"[ \t\f})\],;]*")


class Spot(Struct, frozen=True):
    offset: int  # in characters
    form: Form


class Found(Struct, frozen=True):
    """The line has run once any of the spots has. With none, it cannot be traced."""

    spots: tuple[Spot, ...]
    on_load: bool  # it is in no function, so loading the file may run it


def find(text: str, grammar: str, lines: Iterable[int]) -> list[Found]:
    """`text` has no byte order mark. A line with no code stands for the next that has some."""
    text = re.sub(r"\r(?!\n)", "\n", text)
    syntax = (_Python if grammar == "python" else _JavaScript)(text, grammar)
    starts = [0, *(each.end() for each in re.finditer("\n", text)), len(text) + 1]
    found = []
    for line in lines:
        start, end = starts[min(line, len(starts) - 1) - 1 :][:2]
        # In `} else {` it is the `else` that matters.
        closers = _CLOSERS.match(text, start)
        rest = text[closers.end() : end].strip() if closers else ""
        found.append(syntax.at(closers.end() if closers and rest and not rest.startswith(("#", "//")) else start, end))
    return found


def _start(node: SgNode) -> int:
    return node.range().start.index


def _end(node: SgNode) -> int:
    return node.range().end.index


def _parts(node: SgNode) -> list[SgNode]:
    return [each for each in node.children() if each.is_named() and each.kind() not in ("comment", "hash_bang_line")]


def _is_string(statement: SgNode) -> bool:
    """A docstring or "use strict", either of which must stay first."""
    kinds = [each.kind() for each in _parts(statement)]
    return statement.kind() == "expression_statement" and kinds in (["string"], ["concatenated_string"])


def _is_handler(function: SgNode) -> bool:
    parameters = function.field("parameters") or function.field("parameter")
    return bool(parameters and _TAKES_A_REQUEST.match(parameters.text()))


class _Syntax:
    functions: tuple[str, ...]

    def __init__(self, text: str, grammar: str) -> None:
        self._text, self._root = text, SgRoot(text, grammar).root()

    def at(self, offset: int, line_end: int) -> Found:
        path = [self._root]
        while inner := next((n for n in path[-1].children() if _end(n) > offset and n.kind() != "comment"), None):
            path.append(inner)
            if inner.kind() == "string":  # before Python 3.12, an f-string could not hold a probe's quotes
                break
        for depth in reversed(range(len(path))):
            if (found := self.held_by(path[depth], path[depth - 1] if depth else None)) is None:
                continue
            if not found.on_load:
                return found
            # Setting up `route("/", request => ...)` runs the line, but not the code that is written on it. Inside a
            # function, anything but a handler is more likely a callback that need not be called.
            inside = any(each.kind() in self.functions for each in path[:depth])
            written = (each for each in self._outermost_functions(path[depth]) if offset <= _start(each) < line_end)
            called = tuple(spot for each in written if not inside or _is_handler(each) for spot in self.called(each))
            return Found(called or found.spots, on_load=not (called or inside))
        return Found((), on_load=True)

    def _outermost_functions(self, node: SgNode) -> list[SgNode]:
        found, waiting = [], [node]
        while waiting:
            if (node := waiting.pop()).kind() in self.functions:
                found.append(node)
            elif node.kind() != "string":
                waiting += _parts(node)
        return found

    def called(self, function: SgNode) -> tuple[Spot, ...]:
        """What a call runs first. Of `a => b => ...`, a call of the last."""
        body: SgNode | None = function
        while body and body.kind() in self.functions:
            body = body.field("body")
        if body is None:
            return ()
        return self.entered(body) if body.kind().endswith("block") else (Spot(_start(body), "expression"),)

    def held_by(self, node: SgNode, parent: SgNode | None) -> Found | None:
        """The spots for a line that starts in `node`, or None if that is for a node around it to say."""
        raise NotImplementedError

    def entered(self, block: SgNode) -> tuple[Spot, ...]:
        raise NotImplementedError


class _Python(_Syntax):
    functions = ("function_definition", "lambda")
    _BLOCKS = ("module", "block")
    _CLAUSES = ("else_clause", "except_clause", "except_group_clause", "finally_clause", "case_clause")

    def held_by(self, node: SgNode, parent: SgNode | None) -> Found | None:
        definition = node.field("definition") or node
        if definition.kind() in self.functions and definition.is_named():
            return Found(self.called(definition), on_load=False)
        if parent is None or node.kind() == "block":
            return Found(self.entered(node), on_load=True)
        if node.kind() not in (*self._CLAUSES, "elif_clause") and parent.kind() not in self._BLOCKS:
            return None
        if spots := (parent.kind() == "module" and self._above_setting(node)) or self._reached(node):
            return Found(spots, on_load=True)
        methods = self._outermost_functions(node)
        return Found(tuple(spot for each in methods for spot in self.called(each)), on_load=False) if methods else None

    def entered(self, block: SgNode) -> tuple[Spot, ...]:
        return next(filter(None, map(self._reached, _parts(block))), ())

    def _above_setting(self, statement: SgNode) -> tuple[Spot, ...]:
        """A reproduction may read a committed key from the source, so that line is left as it is if there is room."""
        line = statement.range().start
        if [each.kind() for each in _parts(statement)] != ["assignment"] or line.column or not line.line:
            return ()
        before = next((each for each in statement.prev_all() if each.kind() != "comment"), None)
        if before and before.kind() in ("expression_statement", "import_statement", "import_from_statement"):
            return (Spot(_end(before), "after"),)
        above = self._text.rfind("\n", 0, line.index - 1) + 1
        is_free = line.line > 2 and self._text[above : line.index].isspace()  # the first two may name the encoding
        return (Spot(above, "statement"),) if is_free else ()

    def _reached(self, statement: SgNode) -> tuple[Spot, ...]:
        """Python allows nothing in front of a compound statement, so the probe goes where that begins its work."""
        statement = statement.field("definition") or statement
        kind, parts = statement.kind(), _parts(statement)
        if kind in ("function_definition", "ERROR"):
            return ()
        if kind == "future_import_statement" or _is_string(statement):
            following = next((each for each in statement.next_all() if each.kind() == "future_import_statement"), None)
            return (Spot(_end(statement), "after"),) if following is None else self._reached(following)
        if kind in ("try_statement", "class_definition", *self._CLAUSES):
            return next((self.entered(each) for each in parts if each.kind() == "block"), ())
        if not any(each.kind() == "block" for each in parts):
            return (Spot(_start(statement), "statement"),)
        head = statement.field("right") or parts[0]
        while head.kind() in ("with_clause", "named_expression"):
            head = head.field("value") or _parts(head)[0]
        return () if head.text().startswith("*") else (Spot(_start(head), "expression"),)


class _JavaScript(_Syntax):
    functions = (
        "arrow_function",
        "function_declaration",
        "function_expression",
        "generator_function",
        "generator_function_declaration",
        "method_definition",
    )
    _BLOCKS = ("program", "statement_block", "switch_case", "switch_default")
    _CLAUSES = ("else_clause", "catch_clause", "finally_clause")

    def held_by(self, node: SgNode, parent: SgNode | None) -> Found | None:
        if node.kind() == "decorator" and parent and parent.kind() == "class_body":
            node = next((each for each in node.next_all() if each.kind() not in ("decorator", "comment")), node)
        if node.kind() in self.functions:
            return Found(self.called(node), on_load=False)
        if node.kind() in self._CLAUSES:
            return self.held_by(_parts(node)[-1], node)
        if parent is None or node.kind() in self._BLOCKS:
            return Found(self.entered(node), on_load=True)
        if _is_string(node) or not node.kind().endswith(("_statement", "_declaration")):
            return None
        if parent.kind() in self._BLOCKS:
            return Found((Spot(_start(node), "statement"),), on_load=True)
        bodies = (parent.field("body"), parent.field("consequence"), node if parent.kind() == "else_clause" else None)
        if parent.kind() != "labeled_statement" and any(each and _start(each) == _start(node) for each in bodies):
            return Found((Spot(_start(node), "branch"),), on_load=True)
        return None

    def entered(self, block: SgNode) -> tuple[Spot, ...]:
        statements = _parts(block)[block.kind() == "switch_case" :]
        first = next((each for each in statements if not _is_string(each)), None)
        if first is None and block.kind() == "program":
            return ()
        return (Spot(_start(first) if first else _end(block) - (block.kind() == "statement_block"), "statement"),)
