"""`vulnhunt ui`."""

from typing import Annotated

import anyio
import typer

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import out
from vulnhunt.service import places
from vulnhunt.service.interface import open_service
from vulnhunt.service.signals import stop_signals


def command(
    port: Annotated[int, typer.Option(min=0, max=65535, help="On 127.0.0.1. By default, any free one.")] = 0,
    local: Annotated[bool, typer.Option("--local", help="Show your own state folder, not the daemon's.")] = False,
) -> None:
    """Show the findings and repositories in a browser, with your own rights."""
    call(_serve, port, local)


async def _serve(port: int, local: bool) -> None:
    from vulnhunt.ui.server import serving

    socket = None if local else places.daemon_socket()
    source = f"the daemon at {socket}" if socket else "your own state, with no daemon"
    with anyio.open_signal_receiver(*stop_signals()) as signals:
        async with open_service(local=not socket) as service, serving(service, source, port) as address:
            out.print(
                f"{address}\nIt shows {source}. Whoever has this address acts as you. Ctrl-C stops it.", soft_wrap=True
            )
            await anext(signals)
