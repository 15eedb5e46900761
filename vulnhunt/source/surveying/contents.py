"""What a file's lines hold, as far as a plan cares: nothing that runs, or signs of some kind of work."""

import re
from collections.abc import Iterator

from ast_grep_py import SgNode

from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Range, Sign
from vulnhunt.source.parsing import Parsed

_DECLARATIONS = {
    "comment",
    "import_statement",
    "import_from_statement",
    "future_import_statement",
    "import_declaration",
    "package_clause",
}
# A sign that is missed costs a handler only a unit of its own, so these need not be complete.
_SIGNS: dict[Sign, re.Pattern[str]] = {
    "input": re.compile(r"\breq\w*\.(?!user\.is_|method)|\bdef \w+\((?!(?:request)?\))|=>|\bfunc|\)\s*\{|session|exec"),
    "resources": re.compile(
        r"open\b|file(?!r)|\.path\b|path[.(]|dir\b|dirs\b|folder|upload|download|shutil|\bfs\.|stream|zip|\btar|xml"
        r"|etree|urllib|requests\.|httpx|https?\.(?:get|request|client|newrequest)|fetch\(|axios|socket|image|\burl\b"
    ),
    "state": re.compile(
        r"commit|save|insert|update|delete|create|remove|destroy|\.add\(|\.set\w*\(|session\[[^\]\n]*\] *=[^=]"
        r"|balance|price|amount|quantity|quota|coupon"
    ),
}


def contents_of(parsed: Parsed) -> tuple[list[Range], list[tuple[Sign, Range]]] | None:
    """As `Survey.idle` and `Survey.signs`. A file that did not parse whole has no idle lines."""
    if parsed.file.purpose != "code" or not parsed.language.front_end_name:
        return None
    lines = parsed.text.lower().split("\n")
    functions = [each.range for each in parsed.outline.by_start.values() if each.kind == "function"]
    signs: list[tuple[Sign, Range]] = []
    for function in functions:
        text = "\n".join(lines[function.first - 1 : function.last])
        signs += ((sign, function) for sign, pattern in _SIGNS.items() if pattern.search(text))
    if parsed.outline.error_line:
        return [], signs
    path = parsed.file.path
    busy = Lines(_statements(parsed.syntax, path))
    blank = Lines(Range(path, number, number) for number, line in enumerate(lines, 1) if not line.strip())
    # Between the methods of a class, only blank lines are idle.
    busy = Lines((*blank.lacks(busy.ranges()), *functions))
    return list(busy.lacks([Range(path, 1, parsed.file.lines)])), signs


def _statements(root: SgNode, path: str) -> Iterator[Range]:
    for node in root.children():
        if not _is_idle(node):
            yield Range(path, node.range().start.line + 1, node.range().end.line + 1)


def _is_idle(node: SgNode) -> bool:
    if node.kind() == "expression_statement":  # a docstring
        return [each.kind() for each in node.named_children()] == ["string"] and "{" not in node.text()
    return not node.text().strip() or (node.kind() in _DECLARATIONS and not re.search("[\u2028\u2029]", node.text()))
