"""One connection to either database. Statements are written once, in SQL that both accept, with `?` for values."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ClassVar, TypeVar

import msgspec

from vulnhunt.store.interface import StoreError

T = TypeVar("T")

# What a database cannot hold in text is stored as this noncharacter and four hexadecimal digits.
_ESCAPE = "\uffff"
_ESCAPED = re.compile(f"{_ESCAPE}([0-9a-f]{{4}})")


class Database(ABC):
    """For one thread at a time. Every method blocks, and raises `StoreError`."""

    shared: ClassVar[bool]  # whether other hosts can use it
    _unstorable: ClassVar[re.Pattern[str]]
    connection: Any
    _is_writing = False

    @property
    def is_writing(self) -> bool:
        return self._is_writing

    def rows(self, query: str, *values: object) -> list[Any]:
        found, _ = self._execute(query, self._stored(values))
        return [tuple(map(_restored, row)) for row in found]

    def decoded(self, kind: type[T], query: str, *values: object) -> tuple[T, ...]:
        """Of a query for one column of JSON."""
        found, _ = self._execute(query, self._stored(values))
        try:
            return tuple(msgspec.json.decode(value, type=kind) for (value,) in found)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise self.damaged(f"a row cannot be read ({error})") from None

    def run(self, query: str, *values: object) -> int:
        """How many rows it changed."""
        return self._execute(query, self._stored(values))[1]

    def many(self, query: str, rows: Iterable[Sequence[object]]) -> None:
        if stored := list(map(self._stored, rows)):
            with self.writing():
                self._execute_many(query, stored)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One transaction, or a part of the one that is open. If it raises a `StoreError`, no row has changed."""
        if self._is_writing:
            yield
            return
        with self._transaction():
            self._is_writing = True
            try:
                yield
            finally:
                self._is_writing = False

    def _stored(self, values: Sequence[object]) -> list[object]:
        return [self._unstorable.sub(_escaped, each) if isinstance(each, str) else each for each in values]

    @abstractmethod
    def define(self, statement: str) -> None:
        """Make or alter a table whose columns have SQLite's types."""

    @abstractmethod
    def lock(self, name: str) -> None:
        """Until this transaction ends, no other gets past the lock of that name."""

    @abstractmethod
    def version(self) -> int:
        """Of the format. 0 for a database with none of our tables."""

    @abstractmethod
    def set_version(self, number: int) -> None: ...

    @abstractmethod
    def damaged(self, how: str) -> StoreError: ...

    @abstractmethod
    def close(self) -> None: ...

    @abstractmethod
    def _execute(self, query: str, values: Sequence[object]) -> tuple[list[Any], int]: ...

    @abstractmethod
    def _execute_many(self, query: str, rows: Sequence[Sequence[object]]) -> None: ...

    @abstractmethod
    def _transaction(self) -> AbstractContextManager[None]: ...


def _escaped(found: re.Match[str]) -> str:
    return f"{_ESCAPE}{ord(found[0]):04x}"


def _restored(value: object) -> object:
    if isinstance(value, str) and _ESCAPE in value:
        return _ESCAPED.sub(lambda found: chr(int(found[1], 16)), value)
    return value
