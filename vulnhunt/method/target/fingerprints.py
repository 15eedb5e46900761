"""The identity of a root cause: made from the source, so that no wording and no line number changes it."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from vulnhunt.errors import InputError, suggestion
from vulnhunt.formats.run import Anchor
from vulnhunt.method.target.survey import Symbol
from vulnhunt.method.target.weaknesses import SECRET

MODULE = "<module>"
STATEMENT_LINES_MAX = 30
_LINE_CHARS_MAX = 2000

LITERAL = re.compile(r""""(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|`[^`]*`""")
_LITERAL_OR_COMMENT = re.compile(rf"({LITERAL.pattern})|(?:^|\s)(?:#|//)(?:\s.*|$)")
_VALUE = re.compile(r"[=:].*")


def digest(*parts: object) -> str:
    return hashlib.sha256("\0".join(map(str, parts)).encode(errors="replace")).hexdigest()[:16]


def enclosing(symbols: Iterable[Symbol], line: int) -> Symbol | None:
    holders = (symbol for symbol in symbols if symbol.range.first <= line <= symbol.range.last)
    return min(holders, key=lambda symbol: symbol.range.lines, default=None)


def name_at(symbols: Iterable[Symbol], line: int) -> str:
    symbol = enclosing(symbols, line)
    return symbol.name if symbol else MODULE


def _statements(lines: Sequence[str], first: int, last: int, family: str) -> list[tuple[int, int, str]]:
    """(first line, last line, normalised text) of each statement.

    A statement goes on while a round or square bracket is open, unless the line opens a block. That is no parser,
    but it works alike on every language, and agents that cite different lines of one call agree.
    """
    found: list[tuple[int, int, str]] = []
    start, depth, text = first, 0, ""
    for number in range(first, last + 1):
        line = _LITERAL_OR_COMMENT.sub(r"\1", lines[number - 1][:_LINE_CHARS_MAX]).strip()
        bare = LITERAL.sub("", line)
        depth += bare.count("(") + bare.count("[") - bare.count(")") - bare.count("]")
        # A hash of a short password can be guessed, and a rotated secret is the same defect.
        text += _VALUE.sub("", line) if family == SECRET else line
        goes_on = (depth > 0 and not bare.endswith("{")) or bare.endswith("\\")
        if not goes_on or family == SECRET or number == last or number - start >= STATEMENT_LINES_MAX:
            normal = re.sub(r",(?=[)\]}])|;$", "", "".join(text.split()).replace("'", '"').replace("\\", ""))
            found.append((start, number, normal))
            start, depth, text = number + 1, 0, ""
    return found


def code_of(lines: Sequence[str], first: int, last: int) -> str:
    """A hash of these lines that no layout and no comment changes."""
    return digest(*(text for _, _, text in _statements(lines, first, min(last, len(lines)), "") if text))


def anchor_at(
    path: str, line: int, family: str, lines: Sequence[str], symbols: Sequence[Symbol]
) -> tuple[Anchor, frozenset[str]]:
    """The anchor of a root cause, and the hashes of all the statements that share its symbol."""
    name = name_at(symbols, line)
    # Two definitions may share a name, and then their statements are twins.
    spans = [(each.range.first, min(each.range.last, len(lines))) for each in symbols if each.name == name]
    statements = [each for span in sorted(spans) or [(1, len(lines))] for each in _statements(lines, *span, family)]
    index, own = next((i, text) for i, (first, last, text) in enumerate(statements) if first <= line <= last)
    twins = [first for first, _, text in statements[:index] if text == own and name_at(symbols, first) == name]
    if family == SECRET:
        # Enough to notice that the value changed, and too little to guess it from.
        code = digest(own, digest(lines[line - 1].strip())[:3])
    else:
        code = digest(*(text for _, _, text in statements if text)) if name != MODULE else digest(own)
    anchor = Anchor(
        file=path, line=line, symbol=name, family=family, statement=digest(own), ordinal=len(twins), code=code
    )
    return anchor, frozenset(digest(text) for _, _, text in statements)


def line_of(anchor: Anchor, lines: Sequence[str], symbols: Sequence[Symbol], name: str) -> int | None:
    """Where the anchor's statement starts, if the symbol `name` of this file holds it."""
    spans = sorted((each.range.first, min(each.range.last, len(lines))) for each in symbols if each.name == name)
    found = [
        first
        for span in ([(1, len(lines))] if name == MODULE else spans)
        for first, _, text in _statements(lines, *span, anchor.family)
        if digest(text) == anchor.statement and name_at(symbols, first) == name
    ]
    # With a twin gone, nothing says which one is left.
    return found[min(anchor.ordinal, len(found) - 1)] if found else None


def fingerprint_of(anchor: Anchor) -> str:
    return f"{anchor.family}:{digest(*place_of(anchor), anchor.family)}"


def named_by(given: str, known: Collection[str], where: str) -> str:
    """The one fingerprint that is `given`, or starts with it, or whose hash does. `where` names what has them."""
    if given in known:
        return given
    matches = sorted(each for each in known if given and (each.startswith(given) or f":{given}" in each))
    if len(matches) > 1:
        raise InputError(f"{given!r} could be any of {len(matches)} fingerprints: {', '.join(matches[:5])}. Give more.")
    if not matches:
        raise InputError(f"There is no fingerprint {given[:200]!r} in {where}.{suggestion(given, known)}")
    return matches[0]


def place_of(anchor: Anchor) -> tuple[str, str, str, int]:
    return anchor.file, anchor.symbol, anchor.statement, anchor.ordinal


def recognise(
    anchor: Anchor, neighbours: frozenset[str], known: Mapping[str, Anchor], exists: Callable[[str, str], bool]
) -> str | None:
    """The fingerprint that an earlier run gave this root cause, also after a rename or an edit.

    `exists(file, symbol)` speaks of today's source. An earlier root cause that is still in its place is never taken
    for another, and where two could be meant, neither is.
    """
    kin = {fingerprint: old for fingerprint, old in known.items() if old.family == anchor.family}

    def here(old: Anchor) -> bool:
        return (old.file, old.symbol) == (anchor.file, anchor.symbol)

    def moved(old: Anchor) -> bool:
        return not exists(old.file, old.symbol) and (old.file == anchor.file or old.symbol == anchor.symbol)

    def same(old: Anchor) -> bool:
        return (old.statement, old.ordinal) == (anchor.statement, anchor.ordinal)

    tests: tuple[Callable[[Anchor], bool], ...] = (
        lambda old: moved(old) and same(old),
        lambda old: here(old) and old.statement not in neighbours and old.symbol != MODULE,
        lambda old: moved(old) and old.symbol == anchor.symbol != MODULE and old.statement not in neighbours,
    )
    if exact := [fingerprint for fingerprint, old in kin.items() if here(old) and same(old)]:
        return exact[0]
    for test in tests:
        if matches := [fingerprint for fingerprint, old in kin.items() if test(old)]:
            return matches[0] if len(matches) == 1 else None
    return None
