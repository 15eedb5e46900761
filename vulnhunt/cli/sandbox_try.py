"""`vulnhunt sandbox try`: start a target's applications as a proof would, and say what stopped them."""

import os
from pathlib import Path
from typing import Annotated

import anyio
import typer
from msgspec.structs import replace

from actors import Address
from sandbox.interface import BrokerMessage, Execute, Execution, File, Lease, Prepare, Write
from vulnhunt.cli import flags
from vulnhunt.cli.console import Exit, Json, err, out, print_json
from vulnhunt.cli.own_sandbox import own_broker, working_folder
from vulnhunt.cli.start_toml import start_toml
from vulnhunt.formats.start import Startup
from vulnhunt.formats.terms import visible
from vulnhunt.service import config, places

_PATIENCE_S = 24 * 3600.0  # the broker bounds each command, at a limit that the operator sets
_OUTPUT_LINES = 25


class _Leased:
    def __init__(self, broker: Address[BrokerMessage], lease: Lease) -> None:
        self._broker, self._lease = broker, lease

    async def write_scratch(self, file: File) -> None:
        await self._broker.ask(Write(self._lease, file), timeout_s=_PATIENCE_S)

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]:
        return 0, await self._broker.ask(Execute(lease=self._lease, argv=("sh", "-c", command)), timeout_s=_PATIENCE_S)


def try_starting(
    target: Annotated[str, typer.Argument(help="A folder or a git URL.")],
    project: Annotated[str | None, typer.Option(metavar="FILE", help="A project file, for its way to start.")] = None,
    ref: flags.Ref = None,
    toolchain: flags.Toolchain = None,
    json: Json = False,
) -> None:
    """Start the target's web applications as a proof would. Exits 1 unless each answers a request."""
    with working_folder() as working:
        startups = anyio.run(_try, target, working / "snapshot", project, ref, toolchain)
    if json:
        print_json([replace(each, state="", routes=()) for each in startups])
    elif not startups:
        out.print("No web application was found. Functions and commands are called directly, and need no start.")
    for each in () if json else startups:
        _describe(each)
    raise typer.Exit(Exit.OK if startups and all(each.answer for each in startups) else Exit.FOUND)


async def _try(target: str, folder: Path, name: str | None, ref: str | None, toolchain: str | None) -> list[Startup]:
    # Imported here, so that the other `sandbox` commands start quickly.
    from vulnhunt.analyst.start.drafts import Drafter
    from vulnhunt.analyst.start.finding import APPLICATIONS_MAX, Finder, applications
    from vulnhunt.service.projects import read_project
    from vulnhunt.source.reader import open_source
    from vulnhunt.source.snapshot import take_snapshot
    from vulnhunt.source.urls import is_git_url

    settings = config.load().sandbox
    manifest = await take_snapshot(target, folder, ref=ref, exclude=(places.home().root,))
    if name and not is_git_url(target) and await anyio.Path(name).exists():
        name = os.fspath(await anyio.Path(name).absolute())
    project = read_project(name, target, manifest, folder / "tree", None, None) if name else None
    source, given = await open_source(folder), project.start if project else None
    names = list(await applications(Drafter(source, given), source.survey.entry_points))
    if names[APPLICATIONS_MAX:]:
        err.print(f"Only the largest {APPLICATIONS_MAX} of its {len(names)} applications are tried.")
    async with own_broker(settings) as broker:
        chosen = await broker.ask(Prepare(target=str(source.root), toolchain=toolchain), timeout_s=_PATIENCE_S)
        err.print(f"Trying with the toolchain {visible(chosen.name)}")
        sandbox = _Leased(broker, Lease(id="try", group="try", target=str(source.root), toolchain=chosen.name))
        return [
            await Finder(source, chosen, sandbox, given, lambda text: err.print(f"  {visible(text[:300])}")).find(each)
            for each in names[:APPLICATIONS_MAX]
        ]


def _describe(startup: Startup) -> None:
    out.print(f"\n{visible(startup.summary)}", style="bold green" if startup.answer else "bold red")
    if startup.answer:
        none = "no account could sign in. If proofs need one, give `sign_in`, and `sign_up` or `accounts`"
        out.print(f"Accounts: {f'{startup.accounts} signed in' if startup.accounts else none}.")
    if startup.invented:
        out.print(f"Variables that were made up: {visible(', '.join(startup.invented))}.")
    out.print(f"\n{start_toml(startup.start)}")
    if startup.output.strip() and (not startup.answer or " answered 5" in startup.answer):
        out.print("\nThe end of its output:")
        for line in startup.output.rstrip().expandtabs().split("\n")[-_OUTPUT_LINES:]:
            out.print(f"  {visible(line)}")
    if startup.advice:
        out.print(f"\nNext: {visible(startup.advice)}")
