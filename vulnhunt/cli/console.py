"""What every command shares: exit codes, the two output streams, and `--json`."""

import sys
from enum import IntEnum
from typing import Annotated, TypeAlias

import msgspec
import typer
from rich.console import Console

from vulnhunt.method.formats.terms import visible


class Exit(IntEnum):
    OK = 0
    FOUND = 1
    USAGE = 2
    SANDBOX = 3
    INCOMPLETE = 4
    INTERNAL = 5
    TIMEOUT = 124


Json: TypeAlias = Annotated[bool, typer.Option("--json", help="Print one JSON document; progress goes to stderr.")]

# Markup is off because most of what is printed comes from a target or a model. Pass such text through `visible`.
out = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
err = Console(markup=False, emoji=False, highlight=False, soft_wrap=True, stderr=True)


def print_json(document: object) -> None:
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(document), indent=2) + b"\n")
    sys.stdout.flush()


def print_error(message: object) -> None:
    err.print("\n".join(map(visible, f"vulnhunt: {message}".split("\n"))), style="red")
