"""Grouping, and dropping repeats. Both keep the order of first appearance, on which plans and reports depend."""

from collections import defaultdict
from collections.abc import Iterable
from typing import TypeVar

K = TypeVar("K")
T = TypeVar("T")


def grouped(pairs: Iterable[tuple[K, T]]) -> defaultdict[K, list[T]]:
    """The items by their keys. Any other key has none."""
    groups = defaultdict(list)
    for key, item in pairs:
        groups[key].append(item)
    return groups


def distinct(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))
