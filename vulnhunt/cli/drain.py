"""`vulnhunt drain`."""

from typing import Annotated

import anyio
import typer

from vulnhunt.cli.calling import call
from vulnhunt.cli.console import out
from vulnhunt.errors import InputError
from vulnhunt.service.interface import Service, open_service

_POLL_S = 0.5


def command(
    host: Annotated[str, typer.Argument(metavar="HOST", help="Its name, as `vulnhunt status` shows it.")],
    wait: Annotated[bool, typer.Option("--wait", help="Return once it has no run left.")] = False,
    undo: Annotated[bool, typer.Option("--undo", help="Let it take runs again.")] = False,
) -> None:
    """Have one of the daemons that share a database finish its runs and take no more, also after a restart."""
    if not host.strip("."):
        raise InputError("Name the host. `vulnhunt status` lists them.")
    if wait and undo:
        raise InputError("--wait does not go with --undo.")
    call(_drain, host, wait, undo)


async def _drain(host: str, wait: bool, undo: bool) -> None:
    async with open_service() as service:
        await service.drain(host, undo=undo)
        out.print(f"{host} takes runs again." if undo else f"{host} takes no more runs.")
        if wait:
            while not await _is_drained(service, host):  # noqa: ASYNC110 (it is another process)
                await anyio.sleep(_POLL_S)
            out.print(f"{host} has no run left.")


async def _is_drained(service: Service, host: str) -> bool:
    health = await service.health()
    if health is None or health.state == "no_database":
        return False
    return all(each.state in ("drained", "lost") for each in health.hosts if each.name == host)
