"""The entry point: finds the command, and turns what escapes it into a message and an exit code."""

import atexit
import gc
import importlib
import logging
import os
import sys
from typing import Annotated

import typer

from actors.tasks import first_cause
from sandbox.interface import SandboxError
from vulnhunt import __version__
from vulnhunt.cli.console import Exit, inert_streams, out, print_error
from vulnhunt.errors import InputError

# Each is a module here with a function, or for a group a Typer, named `command`. Only the one in use is imported.
COMMANDS = (
    *("audit", "plan", "init", "ask", "validate", "replay", "fix", "compare", "triage"),
    *("findings", "repos", "decisions"),
    *("serve", "ui", "status", "watch", "cancel", "drain", "sandbox", "doctor", "move"),
)


def _print_version(wanted: bool) -> None:
    if wanted:
        out.print(f"vulnhunt {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Audit source repositories for security defects, and say what nobody looked at."""


def _build(first_argument: str) -> typer.Typer:
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in [first_argument] if first_argument in COMMANDS else COMMANDS:
        command = importlib.import_module(f"vulnhunt.cli.{name}").command
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


@inert_streams()
def main() -> None:
    gc.set_threshold(20_000)  # most of what a command makes it keeps, so looking for garbage often is wasted
    atexit.register(gc.freeze)  # and so is looking for it on the way out
    logging.getLogger().addHandler(logging.NullHandler())
    try:
        _build("".join(sys.argv[1:2]))(prog_name="vulnhunt")
    except Exception as caught:
        if os.environ.get("VULNHUNT_DEBUG"):
            raise
        error = first_cause(caught)
        if isinstance(error, InputError | SandboxError):
            print_error(error)
            sys.exit(Exit.USAGE if isinstance(error, InputError) else Exit.SANDBOX)
        print_error(f"internal error: {type(error).__name__}: {error}\nSet VULNHUNT_DEBUG=1 for a traceback.")
        sys.exit(Exit.INTERNAL)
