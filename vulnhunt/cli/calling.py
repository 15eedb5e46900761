"""Running a command's async part, and what the service's errors mean for its exit code."""

import sys
from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
import typer

from actors.tasks import first_cause
from vulnhunt.cli.console import Exit, print_error
from vulnhunt.service.protocol import ServiceError
from vulnhunt.store.interface import StoreError

R = TypeVar("R")
Args = TypeVarTuple("Args")


def call(work: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
    # httpx loads its own command line unless that fails, which would be a fifth of a client's start.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    try:
        return anyio.run(work, *args)
    except Exception as caught:
        if not isinstance(error := first_cause(caught), ServiceError | StoreError):
            raise
        print_error(error)
        raise typer.Exit(Exit.INTERNAL) from None
