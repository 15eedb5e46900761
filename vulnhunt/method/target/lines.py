"""Sets of source lines, as one bit mask a file."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from vulnhunt.method.grouping import distinct
from vulnhunt.method.target.survey import Range

Texts: TypeAlias = Mapping[str, Sequence[str]]  # the lines of some files, by path
_ONES = re.compile("1+")


def _mask(lines: Range) -> int:
    return ((1 << lines.lines) - 1) << lines.first


class Lines:
    def __init__(self, ranges: Iterable[Range] = ()) -> None:
        self._masks: dict[str, int] = {}
        for each in ranges:
            self.add(each)

    def add(self, lines: Range) -> None:
        if lines.lines > 0:
            self._masks[lines.path] = self._masks.get(lines.path, 0) | _mask(lines)

    def has(self, path: str, line: int) -> bool:
        return bool(self._masks.get(path, 0) >> line & 1)

    def count(self, path: str) -> int:
        return self._masks.get(path, 0).bit_count()

    def covers(self, lines: Range) -> bool:
        return not _mask(lines) & ~self._masks.get(lines.path, 0)

    def touches(self, lines: Range) -> bool:
        return bool(self._masks.get(lines.path, 0) & _mask(lines))

    def within(self, ranges: Iterable[Range]) -> tuple[Range, ...]:
        """The parts of `ranges` that are in this set."""
        return tuple(part for each in ranges for part in _runs(each.path, _mask(each) & self._masks.get(each.path, 0)))

    def lacks(self, ranges: Iterable[Range]) -> tuple[Range, ...]:
        """The parts of `ranges` that are not in this set."""
        return tuple(part for each in ranges for part in _runs(each.path, _mask(each) & ~self._masks.get(each.path, 0)))

    def ranges(self) -> tuple[Range, ...]:
        return tuple(part for path, mask in sorted(self._masks.items()) for part in _runs(path, mask))


class Pieces:
    """What was shown of lines that are too long to show at once."""

    def __init__(self) -> None:
        self._spans: dict[tuple[str, int], list[tuple[int, int]]] = {}

    def add(self, path: str, line: int, start: int, end: int) -> None:
        joined: list[tuple[int, int]] = []
        for first, last in sorted([*self.of(path, line), (start, end)]):
            if joined and first <= joined[-1][1]:
                joined[-1] = joined[-1][0], max(last, joined[-1][1])
            else:
                joined.append((first, last))
        self._spans[path, line] = joined

    def of(self, path: str, line: int) -> Sequence[tuple[int, int]]:
        """Slices of the line, in order, no two of which touch."""
        return self._spans.get((path, line), ())

    @property
    def paths(self) -> tuple[str, ...]:
        return distinct(path for path, _ in self._spans)


def _runs(path: str, mask: int) -> Iterator[Range]:
    lowest = mask & -mask
    first = lowest.bit_length() - 1
    if (mask + lowest) & mask:
        for run in _ONES.finditer(f"{mask >> first:b}"[::-1]):
            yield Range(path, first + run.start(), first + run.end() - 1)
    elif mask:  # one run, which is usual
        yield Range(path, first, mask.bit_length() - 1)


def paths_of(ranges: Iterable[Range]) -> tuple[str, ...]:
    return distinct(each.path for each in ranges)


def is_under(path: str, folder: str) -> bool:
    """Whether `path` is `folder` or inside it. Everything is under ""."""
    return not folder or path == folder or path.startswith(f"{folder}/")
