"""What every command shares: exit codes, the two output streams, and `--json`."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import IO, Annotated, Any, TextIO, TypeAlias

import msgspec
import typer
from rich.console import Console

from vulnhunt.formats.terms import visible


class Exit(IntEnum):
    OK = 0
    FOUND = 1
    USAGE = 2
    SANDBOX = 3
    INCOMPLETE = 4
    INTERNAL = 5
    TIMEOUT = 124


Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print one JSON document; progress goes to stderr.")]


# Runners obey `##vso[`, `##[` or `##teamcity[` anywhere in a line of the log, and `::` at its start.
_COMMAND = re.compile(r"(?<=#)#(?=[A-Za-z]{0,20}\[)|(?:^|(?<=\r))([^\S\r\n]*+):(?=:)", re.MULTILINE)


def inert(text: str) -> str:
    """With one character of each command for a CI runner spelled as an escape. JSON keeps its meaning."""
    return _COMMAND.sub(lambda found: f"{found[1] or ''}\\u{ord(found[0][-1]):04x}", text)


class _Inert:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._stream.write(inert(text))
        return len(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


@contextmanager
def inert_streams() -> Iterator[None]:
    """Below all layout, since wrapping can bring any word to the start of a line."""
    streams = sys.stdout, sys.stderr
    sys.stdout, sys.stderr = (stream and _Inert(stream) for stream in streams)
    try:
        yield
    finally:
        sys.stdout, sys.stderr = streams


class _Console(Console):
    """A reader that goes away, as `head` does, changes neither a run nor the exit code. Rich would exit 1."""

    def on_broken_pipe(self) -> None:
        self.quiet = True
        _discard(self.file)


def _discard(stream: IO[str]) -> None:
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


# Markup is off because most of what is printed comes from a target or a model. Pass such text through `visible`.
out = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = _Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def print_json(document: object) -> None:
    text = msgspec.json.format(msgspec.json.encode(document), indent=2).decode()
    write_bytes(sys.stdout, f"{inert(text)}\n".encode())


def write_bytes(stream: TextIO | None, content: bytes) -> None:
    """A stream that was closed before the start is None."""
    if stream is not None:
        try:
            stream.buffer.write(content)
            stream.flush()
        except BrokenPipeError:
            _discard(stream)


def print_error(message: object) -> None:
    err.print("\n".join(map(visible, f"vulnhunt: {message}".split("\n"))), style="red")
