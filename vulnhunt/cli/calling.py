"""Running a command's async part, and what the service's errors mean for its exit code."""

from collections.abc import Awaitable, Callable
from typing import TypeVar, TypeVarTuple

import anyio
import typer

from vulnhunt.cli.console import Exit, print_error
from vulnhunt.service.protocol import ServiceError

R = TypeVar("R")
Args = TypeVarTuple("Args")


def call(work: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
    try:
        return anyio.run(work, *args)
    except Exception as caught:
        error = caught
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        if not isinstance(error, ServiceError):
            raise
        print_error(error)
        raise typer.Exit(Exit.INTERNAL) from None
