"""The checks that a pattern cannot express. Each gives, for each defect, its line and then other lines that show it."""

import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ast_grep_py import Rule, SgNode

from vulnhunt.analyst.backtracking import growth
from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.common import line, parts, text_of
from vulnhunt.source.parsing import Parsed

_FUNCTIONS = ("function_declaration", "function_expression", "arrow_function", "method_definition")
_BINDING: list[Rule] = [{"kind": "variable_declarator"}, {"kind": "assignment_expression"}]
_LAST_OF_A_LIST = re.compile(r"\.pop\(\)$|\.length ?- ?1\]$")
_COMPARING = re.compile(r"(?i)equal|compare|same|^is|concat|assign")
_FIXED_KEY = re.compile(r"""[\d'"]|.*\+\+|[\w.]+\.length|[A-Z_]+$""")


def exponential_patterns(parsed: Parsed) -> Iterator[list[int]]:
    for _, call in parsed.lowered.calls:
        match call:
            case tree.Call(
                callee=tree.Name(name="RegExp") | tree.Member(owner=tree.Name(name="re")),
                arguments=(tree.Literal(value=str(pattern)), *rest),
            ) if re.search(r"\)[*+{]", pattern) and "\n" not in pattern and len(rest) < 3:
                if growth(pattern) == "exponential":
                    yield [call.line]


class _Write(NamedTuple):
    """`owner[key] = value`."""

    key: str
    value: SgNode
    line: int


def deep_writes(parsed: Parsed) -> Iterator[list[int]]:
    """Functions that go down into an object by keys that they were given, and write there: merges and path setters."""
    by_owner: dict[tuple[SgNode, str], list[_Write]] = {}
    for node in parsed.syntax.find_all(
        kind="assignment_expression", has={"field": "left", "kind": "subscript_expression"}
    ):
        target, *_, value = parts(node)
        if not _FIXED_KEY.match(key := text_of(target, "index")) and (function := _function_of(node)):
            by_owner.setdefault((function, text_of(target, "object")), []).append(_Write(key, value, line(node)))
    for (function, owner), every in by_owner.items():
        text, name = function.text(), re.escape(owner)
        writes = [each for each in every if not _is_counter(each.key, text)]
        filling = [each for each in writes if each.value.kind() not in ("object", "array")]
        if not filling or re.search(
            rf"hasOwn\w*(?:\.call)?\(\s*{name}\s*,|\b{name}\.hasOwnProperty\(\s*\w+\s*\)\s*(?:&&|\?)", text
        ):
            continue
        is_bare = f"{owner.partition('[')[0]} = Object.create(null)" in parsed.text
        if not is_bare and (step := _descent(function, owner, writes)) and not _refuses_keys(function, parsed):
            yield list(dict.fromkeys((filling[-1].line, step, *(each.line for each in writes))))


def _function_of(node: SgNode) -> SgNode | None:
    """The nearest that is no callback."""
    around = [each for each in node.ancestors() if each.kind() in _FUNCTIONS]
    own = (each for each in around if each.field("name") or (each.parent() or each).kind() != "arguments")
    return next(own, around[0] if around else None)


def _refuses_keys(function: SgNode, parsed: Parsed) -> bool:
    """Whether it names `__proto__`, itself or through a helper or a list, or has a helper that may judge keys."""
    text = function.text()
    if "__proto__" in text or re.search(
        r"(?i)(?:valid|safe|forbid|illegal|block|dangerous)\w*(?:key|prop)|pollut", text
    ):
        return True
    strings = parsed.syntax.find_all(kind="string", regex="__proto__") if "__proto__" in parsed.text else []
    names = {next(filter(None, (text_of(each, "name") for each in one.ancestors())), "") for one in strings}
    return not names.isdisjoint(re.findall(r"[\w$]+", text))


def _is_counter(key: str, text: str) -> bool:
    key = re.escape(re.sub(r"\s*[-+]\s*\d+$", "", key))
    return bool(re.search(rf"\b{key}\s*(?:\+\+|--|[-+]=\s*\d|=\s*-?\d)|(?:\+\+|--){key}\b", text))


def _descent(function: SgNode, owner: str, writes: list[_Write]) -> int:
    """The line at which what `owner` holds under a key is itself taken as the object to write to, or 0."""
    keys, given = {each.key for each in writes}, set(re.findall(r"[\w$]+", text_of(function, "parameters")))
    if (outer := re.fullmatch(r"[\w$.]+\[([\w$]+)\]", owner)) and outer[1] in given and keys & given:
        return writes[0].line
    read = rf"""(?<![\w$.]){re.escape(owner)}\[(?![\d'"])"""
    bindings = [parts(each) for each in function.find_all(any=_BINDING)]
    values = [(sides[0].text(), sides[-1]) for sides in bindings if sides[1:] and sides[-1].kind() not in _FUNCTIONS]
    for _ in range(2):  # and the variables that hold what was read
        names = {name for name, value in values if name.isidentifier() and re.search(read, value.text())} - {owner}
        read = "|".join([read, *(rf"(?<![\w$.]){name}(?![\w$.\[])" for name in sorted(names))])
    if step := next((value for name, value in values if name == owner and re.search(read, value.text())), None):
        return line(step)
    last_keys = {name for name, value in values if _LAST_OF_A_LIST.search(value.text())}
    if ".split(" in function.text() and any(key in last_keys or _LAST_OF_A_LIST.search(key) for key in keys):
        # The last key of a path is written to whatever the others led to.
        return next((line(value) for name, value in values if name == owner and value.kind() == "call_expression"), 0)
    keyed = {name for name, value in values for key in keys if value.text().endswith(f"[{key}]")}
    holder = function if function.field("name") else function.parent() or function
    own_name = (text_of(holder, "name") or text_of(holder, "left") or text_of(holder, "key")).rpartition(".")[2]
    is_given = owner in given or bool(
        re.search(rf"\b{re.escape(owner)}\s*=[^=;\n]*\b(?:arguments|args)\b", function.text())
    )
    for call in function.find_all(kind="call_expression"):
        callee, arguments = (
            text_of(call, "function").rpartition(".")[2],
            [each.text() for each in parts(call.field("arguments"))],
        )
        is_walk = callee == "reduce" and re.search(
            rf"(?:return|=>)\s*\(?(?:{read})(?!.*, *{re.escape(owner)}\b)", call.text()
        )
        others = [each for each in arguments if not re.match(read, each)]
        is_merge = not _COMPARING.search(callee) and any(
            (is_given or each.value == call) and (other.endswith(f"[{each.key}]") or other in keyed)
            for each in writes
            for other in others
        )
        if is_walk or (others and others != arguments and (is_merge or (is_given and callee == own_name))):
            return line(call)
    return 0


FINDERS: dict[str, Callable[[Parsed], Iterator[list[int]]]] = {
    each.__name__: each for each in (exponential_patterns, deep_writes)
}
