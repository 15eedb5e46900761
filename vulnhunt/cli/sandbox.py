"""`vulnhunt sandbox`: prove the controls, run a command under them, or prepare a target's dependencies."""

import os
import sys
from pathlib import Path
from typing import Annotated, TextIO, TypeAlias

import anyio
import msgspec
import typer
from rich.table import Table
from rich.text import Text

from sandbox.interface import Check, Control, Execute, Execution, Lease, Prepare, SandboxError
from sandbox.mountable import mountable
from sandbox.settings import Settings
from vulnhunt.cli.console import Exit, Json, inert, out, print_error, print_json, write_bytes
from vulnhunt.cli.own_sandbox import broker_for, own_broker, running, working_folder
from vulnhunt.cli.sandbox_build import build
from vulnhunt.cli.sandbox_try import try_starting
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.service import config

command = typer.Typer(no_args_is_help=True, help="Check, use and equip the sandbox in which target code runs.")

_Toolchain: TypeAlias = Annotated[
    str | None,
    typer.Option("--toolchain", metavar="NAME", help="'host', a built toolchain, or an image on the engine."),
]
_PATIENCE_S = 600.0
_TIMEOUT_MAX_S = 86_400
_LIMITS = {
    "timeout": "ran out of time",
    "out_of_memory": "ran out of memory",
    "process_limit": "reached the limit on processes",
    "disk_limit": "reached a limit on disk space, file size or file count",
    "output_limit": "was ended for printing too much",
}


@command.command()
def check(toolchain: _Toolchain = None, json: Json = False) -> None:
    """Prove every control by its effect in a throwaway container. Exits 3 if one is not enforced."""
    settings = config.load().sandbox

    broker = broker_for(settings)

    async def ask() -> tuple[Control, ...]:
        async with running(broker) as address:
            return await address.ask(Check(toolchain=toolchain), timeout_s=_PATIENCE_S)

    name = toolchain or settings.toolchain
    try:
        controls = anyio.run(ask)
    except* SandboxError as group:
        controls = (Control("engine", False, str(group.exceptions[0])),)
    failed = [control for control in controls if not control.enforced]
    if json:
        print_json(
            {
                "enforced": not failed,
                "engine": broker.engine_name,
                "toolchain": name,
                "limits": settings.limits,
                "controls": controls,
            }
        )
    elif len(controls) > 1:
        table = Table("Control", "Enforced", "What was seen", box=None, pad_edge=False)
        for control in controls:
            verdict = Text("yes", "green") if control.enforced else Text("NO", "bold red")
            table.add_row(Text(control.name), verdict, Text(visible(control.evidence)))
        out.print(table)
    if failed:
        print_error("the sandbox cannot be used\n" + "\n".join(f"  {each.name}: {each.evidence}" for each in failed))
        raise typer.Exit(Exit.SANDBOX)
    if not json:
        out.print(
            f"\nAll {len(controls)} controls are enforced by {broker.engine_name}, with the toolchain {visible(name)}."
        )


@command.command(context_settings={"allow_interspersed_args": False})
def run(
    argv: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="Run in /target, with no input.")],
    target: Annotated[Path, typer.Option(metavar="DIR", help="The folder that is mounted read-only at /target.")],
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="Instead of the configured one.")] = None,
    env: Annotated[list[str] | None, typer.Option(metavar="NAME=VALUE", help="Add a variable. Repeatable.")] = None,
    toolchain: _Toolchain = None,
    json: Json = False,
) -> None:
    """Run a command in the sandbox that agents get. Exits with its status, or 124 if time ran out."""
    settings = config.load().sandbox
    variables = tuple(map(_variable, env or ()))
    if timeout is not None:
        if not 0 < timeout <= _TIMEOUT_MAX_S:
            raise InputError(f"--timeout must be above 0 and at most {_TIMEOUT_MAX_S} seconds, not {timeout:g}.")
        limits = msgspec.structs.replace(settings.limits, wall_clock_s=timeout)
        settings = msgspec.structs.replace(settings, limits=limits)

    async def ask(folder: Path) -> Execution:
        async with own_broker(settings) as broker:
            chosen = await broker.ask(Prepare(target=str(folder), toolchain=toolchain), timeout_s=_PATIENCE_S)
            lease = Lease(id="run", group="run", target=str(folder), toolchain=chosen.name)
            asked = Execute(lease=lease, argv=tuple(argv), env=variables)
            return await broker.ask(asked, timeout_s=settings.limits.wall_clock_s + _PATIENCE_S)

    with working_folder() as working:
        try:
            folder = mountable(target.resolve(), working / "target") if target.is_dir() else None
        except OSError as error:
            raise InputError(f"Cannot use {error.filename or target} as a target: {error.strerror}.") from None
        if folder is None:
            raise InputError(f"--target {str(target)!r} is not a folder.")
        execution = anyio.run(ask, folder)
    _report(execution, settings, json)
    if execution.exit_status is None:
        raise typer.Exit(128 + 9 if execution.ending == "output_limit" else Exit.TIMEOUT)
    raise typer.Exit(execution.exit_status)


command.command()(build)
command.command("try")(try_starting)


def _report(execution: Execution, settings: Settings, json: bool) -> None:
    if json:
        fields = {name: getattr(execution, name) for name in ("ending", "exit_status", "truncated", "duration_s")}
        stdout, stderr = (stream.decode(errors="replace") for stream in (execution.stdout, execution.stderr))
        print_json(fields | {"stdout": stdout, "stderr": stderr})
        return
    _pass_on(execution.stdout, sys.stdout)
    _pass_on(execution.stderr, sys.stderr)
    if execution.truncated:
        print_error(f"output was cut to {settings.limits.output_bytes} bytes (output_bytes under [sandbox.limits])")
    if execution.ending != "exited":
        print_error(f"the command {_LIMITS[execution.ending]} ({execution.ending})")


def _pass_on(output: bytes, stream: TextIO | None) -> None:
    """Byte for byte, except to a terminal or under a CI runner, which target code must not steer."""
    if stream and stream.isatty():
        lines = output.decode(errors="replace").replace("\r\n", "\n").expandtabs().split("\n")
        output = "\n".join(map(visible, lines)).encode()
    elif os.environ.keys() & {"GITHUB_ACTIONS", "TF_BUILD", "TEAMCITY_VERSION"}:
        output = inert(output.decode(errors="surrogateescape")).encode(errors="surrogateescape")
    write_bytes(stream, output)


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (equals and name.isascii() and name.isidentifier()):
        raise InputError(f"--env takes NAME=VALUE, not {name[:100]!r}. The host's variables are never passed on.")
    return name, value
