"""`vulnhunt serve`."""

from typing import Annotated, Literal

import typer

from vulnhunt.cli.calling import call
from vulnhunt.service import config


def command(
    log_level: Annotated[
        Literal["debug", "info", "warning", "error"], typer.Option(help="The log is JSON lines, on stderr.")
    ] = "info",
) -> None:
    """Run the daemon in the foreground. SIGTERM or Ctrl-C stops it, and its runs go on at the next start."""
    settings = config.load()
    from vulnhunt.service.daemon import serve
    from vulnhunt.service.logs import log_as_json

    log_as_json(log_level)
    call(serve, settings)
