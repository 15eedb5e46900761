"""Operators and formatting: what constants they give, and what text input ends up in."""

import functools
import operator
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.admitted import DECIDED, after_refusal
from vulnhunt.analyst.flow.values import (
    ANY,
    DOTLESS,
    HOLE,
    IN_FOLDER,
    IN_TEXT,
    UNKNOWN,
    Arguments,
    Taint,
    Value,
    literal,
    merged,
    shortened,
)
from vulnhunt.analyst.interface import Place

_MARKUP = re.compile(r"</[a-zA-Z]|<(?:[abpi]|br|hr|h\d|div|span|img|input|pre|li|t[dr]|script|html|body|form)\b")
_WORDS = re.compile(r"[a-zA-Z]{2}")
_NAME_AND_DOT = re.compile(r"[\w\0]\.$")
_POSITIONS = {IN_TEXT: re.compile(r"""[\s"'=(.]"""), IN_FOLDER: re.compile(r"./\x00*$")}
_BRACES = re.compile(r"(?<!\{)\{(\w*)[^{}\s]*\}")
_PERCENT = re.compile(r"%(?:\((\w+)\))?[-#0 +\d.]*([a-z%])")
_ALL_BUT_WORDS = re.compile(r"(?:\\[WD]|\[\^(?:\\[wd-]|[\w-])+\])[+*]?")
_A_CLASS = re.compile(r"\(?\[.+\][+*]?\)?")
# The weaknesses that need these characters.
WITHOUT = {"..": {"path"}, "../": {"path"}, "/": {"path"}, "'": {"sql", "xpath"}, "<": {"xss"}}
_NUMBER_MAX = 10**12
_FOLDED: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip


def concatenate(pieces: Sequence[Value], path: str, line: int) -> Value:
    text, groups = "", []
    own = "".join(piece.text for piece in pieces)
    place = Place(path, line, "The input is joined to literal text.")
    for piece in pieces:
        if piece.tainted:
            safe = safe_after(text)
            groups.append(tuple(_joined(taint, own, safe, place, text) for taint in piece.all_taints()))
        text = shortened(text + piece.text)
    if all(isinstance(piece.constant, str) for piece in pieces) and HOLE not in text:
        return literal(text)
    return Value(merged(*groups), text=text)


@functools.lru_cache(10_000)
def safe_after(text: str) -> frozenset[str]:
    """The weaknesses that input cannot cause once it follows this text."""
    listed = rulebook.weaknesses().items()
    return frozenset(name for name, each in listed if each.safe_after and rulebook.pattern(each.safe_after).match(text))


def _joined(taint: Taint, literal_text: str, safe: frozenset[str], place: Place, before: str) -> Taint:
    if DOTLESS in taint.cleared and _NAME_AND_DOT.search(before):
        safe |= {"path"}
    if taint.input.channel == "argument":
        safe |= {mark for mark, wanted in _POSITIONS.items() if wanted.search(before)}
    assembled = taint.assembled or (place if _WORDS.search(literal_text) else None)
    markup = taint.markup or (place if _MARKUP.search(literal_text) else None)
    if (assembled, markup) != (taint.assembled, taint.markup) or IN_FOLDER in safe - taint.cleared:
        taint = taint.through(place)
    return replace(taint, whole=False, assembled=assembled, markup=markup, cleared=taint.cleared - {DOTLESS} | safe)


def formatted(template: Value, arguments: Arguments, path: str, line: int, *, percent: bool = False) -> Value:
    """`template.format(...)`, or `template % ...`."""
    text = template.constant if isinstance(template.constant, str) else template.text
    if template.tainted or HOLE in text or any(name[0] == "*" for name, _ in arguments.keywords):
        return concatenate([template, *arguments.given], path, line)
    pieces, end, position = [], 0, 0
    for found in (_PERCENT if percent else _BRACES).finditer(text):
        if found[0] == "%%":
            continue
        name = found[1] or str(position)
        value = arguments.pick(int(name) if name.isascii() and name.isdigit() else name)
        if percent and found[1] and not arguments.keywords:
            value = arguments.pick(0)
        pieces += [Value(text=text[end : found.start()]), UNKNOWN if percent and found[2] in "dfx" else value]
        end, position = found.end(), position + 1
    return concatenate([*pieces, Value(text=text[end:])], path, line)


def split(pieces: Value, method: str, arguments: Arguments) -> Value:
    """What is cut at each dot, or follows the last, holds none. A file's extension holds no slash either."""
    is_at_dots = arguments.pick(0).text == "." and not arguments.pick(0).tainted
    if is_at_dots and method.endswith("split") and len(arguments.given) == 1:
        return pieces.clearing([DOTLESS])
    if method != "splitext" and not (is_at_dots and method.startswith("r")):
        return pieces
    last = pieces.clearing(["path" if method == "splitext" else DOTLESS])
    return Value(shape="list").holding([(0, pieces), (2 if method == "rpartition" else 1, last), (-1, last)])


def removes(what: str, call: str) -> Iterable[str]:
    """The weaknesses that are ruled out once every match of a text or a pattern is replaced."""
    if _ALL_BUT_WORDS.fullmatch(what):
        return (ANY,)
    if _A_CLASS.fullmatch(what):
        return DECIDED - after_refusal(what)
    return () if ".." in what or call.endswith(".sub") else WITHOUT.get(what, ())


def operate(symbol: str, left: Value, right: Value, path: str, line: int) -> Value:
    one, other = left.constant, right.constant
    if isinstance(one, int) and isinstance(other, int) and symbol in _FOLDED and (other or symbol not in "//%"):
        result = _FOLDED[symbol](one, other)
        return literal(result) if abs(result) < _NUMBER_MAX else UNKNOWN
    match symbol:
        case "==" if one is not ... and type(one) is type(other):
            return literal(one == other)
        case "in" if isinstance(one, str) and isinstance(other, str):
            return literal(one in other)
        case "in" if one is not ... and right.shape == "list" and right.fields:
            listed = [... if key == ANY else value.constant for key, value in right.fields]
            return UNKNOWN if ... in listed else literal(one in listed)
        case "+" if "list" in (left.shape, right.shape):
            return lengthened(left, right) or left.storing(ANY, right.flat())
        case "+":
            return concatenate([left, right], path, line)
        case "/":
            return concatenate([left, literal("/"), right], path, line)
        case "%" if not isinstance(other, int):
            return formatted(left, _operands(right), path, line, percent=True)
        case "slice" | "|":
            return Value(merged(left.all_taints(), right.all_taints()), text=HOLE + left.text + HOLE)
    return UNKNOWN


def lengthened(start: Value, more: Value) -> Value | None:
    """One list and then another, if the place of every item is known."""
    if all(each.shape == "list" and not (each.taints or each.field(ANY)) for each in (start, more)):
        return start.holding(enumerate(each for _, each in (*start.fields, *more.fields)))
    return None


def _operands(value: Value) -> Arguments:
    if value.shape == "list" and not value.field(ANY):
        return Arguments(tuple(each for _, each in value.fields))
    if value.shape == "mapping" and not value.field(ANY):
        return Arguments((value,), tuple((str(key), each) for key, each in value.fields if key))
    # Its parts are not known, so it may fill any place.
    return Arguments((), (("*", value),)) if value.shape else Arguments((value,) * 20, ())
