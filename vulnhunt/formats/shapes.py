"""A small vocabulary for the shape of decoded JSON.

A shape maps a value to what is wrong with it. Each error starts with its place below that value, such as
`[0].line: must be...`, and places are only spelled out once something is wrong, so valid input is cheap.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from vulnhunt.formats import terms

Shape: TypeAlias = Callable[[Any], Sequence[str]]
Rule: TypeAlias = Callable[[Any], Iterable[str]]  # relates the parts of a value whose shape is already right

ERRORS_MAX = 100
ITEMS_MAX = 1000


def quoted(value: object) -> str:
    """A value from a file, short and safe enough to put in a message."""
    if isinstance(value, str):
        return f'"{terms.visible(value[:120])}{"…" if len(value) > 120 else ""}"'
    if isinstance(value, dict | list | tuple):
        return "an object" if isinstance(value, dict) else "an array"
    return "null" if value is None else str(value).lower()[:40]


def located(errors: Sequence[str]) -> tuple[str, ...]:
    return tuple(f"${error}" for error in errors[:ERRORS_MAX])


def scalar(holds: Callable[[Any], bool], wanted: str) -> Shape:
    return lambda value: () if holds(value) else (f": must be {wanted}, not {quoted(value)}",)


def one_of(words: Sequence[str]) -> Shape:
    return scalar(lambda value: value in words, f"one of {', '.join(words)}")


def nullable(shape: Shape) -> Shape:
    return lambda value: () if value is None else shape(value)


def array(
    item: Shape, *, least: int = 0, most: int = ITEMS_MAX, distinct: bool = False, rules: Sequence[Rule] = ()
) -> Shape:
    def check(value: Any) -> Sequence[str]:
        if not isinstance(value, list | tuple):
            return (f": must be an array, not {quoted(value)}",)
        if len(value) < least:
            return (": must not be empty",)
        if len(value) > most:
            return (f": has {len(value):,} items, and the limit is {most:,}",)
        errors: list[str] = []
        for index, each in enumerate(value):
            if found := item(each):
                errors += (f"[{index}]{error}" for error in found)
                if len(errors) >= ERRORS_MAX:
                    break
        if errors:
            return errors
        if distinct and len(value) > 1:
            errors += (f"[{index}]: repeats item {first}" for index, first in repeats(map(_frozen, value)))
        for rule in rules:
            errors += rule(value)
        return errors

    return check


def members(
    required: Mapping[str, Shape],
    optional: Mapping[str, Shape] | None = None,
    *,
    closed: bool = True,
    rules: Sequence[Rule] = (),
) -> Shape:
    known = {**required, **(optional or {})}

    def check(value: Any) -> Sequence[str]:
        if not isinstance(value, dict):
            return (f": must be an object, not {quoted(value)}",)
        errors = [f': the key "{key}" is missing' for key in required if key not in value]
        for key, each in value.items():
            if shape := known.get(key):
                if found := shape(each):
                    errors += (f".{key}{error}" for error in found)
            elif closed and len(errors) < ERRORS_MAX:
                errors.append(f": the key {quoted(key)} is not allowed here")
        return errors or [error for rule in rules for error in rule(value)]

    return check


def repeats(keys: Iterable[Hashable]) -> Iterable[tuple[int, int]]:
    """For each key seen before, its index and that of its first appearance."""
    firsts: dict[Hashable, int] = {}
    return ((index, first) for index, key in enumerate(keys) if (first := firsts.setdefault(key, index)) != index)


def sorted_by(key: str) -> Rule:
    """The items' values for `key`, which are ASCII, are unique and ascend."""

    def rule(items: Any) -> Iterable[str]:
        values = [item[key] for item in items]
        for index, first in repeats(values):
            yield f"[{index}].{key}: repeats that of item {first}"
        for index in range(1, len(values)):
            if values[index] < values[index - 1]:
                yield f"[{index}].{key}: is out of order; it sorts before that of item {index - 1}"

    return rule


def _frozen(value: Any) -> Hashable:
    return frozenset(value.items()) if isinstance(value, dict) else value  # distinct objects hold only scalars


def _is_posint(value: object) -> bool:
    if type(value) is int:
        return 1 <= value < 2**1024
    return isinstance(value, float) and math.isfinite(value) and value >= 1 and value.is_integer()


STRING = scalar(lambda value: isinstance(value, str), "a string")
POSINT = scalar(_is_posint, "a whole number of 1 or more")
PROSE = scalar(terms.is_prose, "well-formed text with something visible in it")
TEXT = scalar(terms.is_text, f"visible text with no outer spaces, of at most {terms.TEXT_UNITS:,} UTF-16 units")
REF = scalar(terms.is_ref, f"trimmed NFC text with no hidden character, of at most {terms.REF_UNITS:,} UTF-16 units")
PATH = scalar(terms.is_path, "a portable relative path such as src/app.py")
FINGERPRINT = scalar(terms.is_fingerprint, "an ASCII letter or digit, then letters, digits and . _ : / @ + -")
AGENT = scalar(terms.is_agent, "an agent id: 1 to 64 of a-z, 0-9, _ and -, and no Windows device name")
