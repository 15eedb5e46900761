"""What text can still do once it has passed a check against a regular expression."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

from vulnhunt.analyst.backtracking import EVERY, matched, parsed

# Each weakness needs all the characters of one of these.
_NEEDS = {
    "sql": ("'", "( "),
    "xpath": ("'",),
    "nosql_code": ("'", "("),
    "ldap": ("(", "*"),
    "command": tuple(";|&$`>\n"),
    "code": ("(",),
    "template": ("{",),
    "xss": ("<",),
    "path": ("./",),
}
DECIDED = frozenset(_NEEDS)


def _possible(characters: frozenset[str]) -> frozenset[str]:
    return frozenset(name for name, ways in _NEEDS.items() if any(map(characters.issuperset, ways)))


@functools.lru_cache(5000)
def after_match(pattern: str, *, from_start: bool = False, to_end: bool = False) -> frozenset[str] | None:
    """The weaknesses that a matching text can cause, or None if the pattern holds only a part of the text."""
    if (items := parsed(pattern)) is None:
        return frozenset()
    if not ((from_start or _is_anchored(items, 0, "BEGINNING")) and (to_end or _is_anchored(items, -1, "END"))):
        return None
    return _possible(_free(items, repeated=False)) - ({"path"} if r"\.\." in pattern or r"\.{2" in pattern else set())


@functools.lru_cache(5000)
def after_refusal(pattern: str) -> frozenset[str]:
    """Those of a text that holds none of a class of characters. Whoever refuses quotes means to quote the text."""
    return _possible(EVERY - _free(parsed(pattern) or (), repeated=True) - {" "})


def _is_anchored(items: Sequence[Any], end: int, anchor: str) -> bool:
    if not items:
        return False
    kind, value = str(items[end][0]), items[end][1]
    if kind in ("SUBPATTERN", "BRANCH"):
        return all(_is_anchored(each, end, anchor) for each in (value[1] if kind == "BRANCH" else [value[3]]))
    return kind == "AT" and anchor in str(value)


def _free(items: Iterable[Any], *, repeated: bool) -> frozenset[str]:
    """The characters that the text's writer can choose. One that the pattern spells out, once, is not among them."""
    found: frozenset[str] = frozenset()
    for kind, value in ((str(kind), value) for kind, value in items):
        if kind in ("SUBPATTERN", "BRANCH", "ATOMIC_GROUP"):
            inner = value[1] if kind == "BRANCH" else [value[3] if kind == "SUBPATTERN" else value]
            found = found.union(*(_free(each, repeated=repeated) for each in inner))
        elif kind.endswith("REPEAT"):
            found |= _free(value[2], repeated=repeated or value[1] > 1)
        elif repeated or kind != "LITERAL":
            found |= matched(kind, value)
    return found
