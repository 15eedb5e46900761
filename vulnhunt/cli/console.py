"""What every command shares: exit codes, the two output streams, and `--json`."""

import os
import sys
from enum import IntEnum
from typing import IO, Annotated, TextIO, TypeAlias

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
    write_bytes(sys.stdout, msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n")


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
