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
# Each begins with fixed text and is searched for alone, which is many times quicker than one pattern of them all.
_WRITTEN: dict[Sign, str] = {
    "input": r"""def\x20\w+\((?!(?:request)?\)) req(?<!\wreq)\w*\.(?!user\.is_|method) => func(?<!\wfunc) \)\s*\{
        session exec""",
    "resources": r"""open\b file(?!r) \.path\b path[.(] dirs?\b folder upload download shutil fs(?<!\wfs)\. stream zip
        tar(?<!\wtar) xml etree urllib requests\. http(?:x|s?\.(?:get|request|client|newrequest)) fetch\( axios socket
        image url(?<!\wurl)\b""",
    "state": r"""commit save insert update delete create remove destroy \.add\( \.set\w*\( balance price amount quantity
        quota coupon session\[[^\]\n]*\]\x20*=[^=]""",
}
_SIGNS = {sign: [re.compile(each) for each in written.split()] for sign, written in _WRITTEN.items()}


def contents_of(parsed: Parsed) -> tuple[list[Range], list[tuple[Sign, Range]]] | None:
    """As `Survey.idle` and `Survey.signs`. A file that did not parse whole has no idle lines."""
    if parsed.file.purpose != "code" or not parsed.language.front_end_name:
        return None
    folded = parsed.text.lower()
    lines = folded.split("\n")
    held = {sign: [each.search for each in shapes if each.search(folded)] for sign, shapes in _SIGNS.items()}
    functions = [each.range for each in parsed.outline.by_start.values() if each.kind == "function"]
    signs: list[tuple[Sign, Range]] = []
    for function in functions:
        text = "\n".join(lines[function.first - 1 : function.last])
        signs += ((sign, function) for sign, searches in held.items() if any(search(text) for search in searches))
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
