"""Fitting text into the fields of a submission."""

from collections.abc import Iterable

LINE_MAX = 2000


def cut(text: str, length_max: int = LINE_MAX) -> str:
    """One printable line. Names and messages from a target may hold anything."""
    text = text[: 2 * length_max]
    text = " ".join((text if text.isprintable() else "".join(c if c.isprintable() else " " for c in text)).split())
    return text if len(text) <= length_max else text[: length_max - 1] + "…"


def listing(names: Iterable[str], shown_max: int = 5) -> str:
    """`a, b and c`, or `a, b and 7 more`."""
    names = list(dict.fromkeys(names))
    shown = [cut(name, 80) for name in names[:shown_max]]
    if len(names) > shown_max:
        shown.append(f"{len(names) - shown_max:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
