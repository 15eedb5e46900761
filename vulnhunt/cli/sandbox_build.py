"""`vulnhunt sandbox build`: make the toolchain that later audits of a target use."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import anyio
import typer

from vulnhunt.cli.console import Json, err, out, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.service import config, places

if TYPE_CHECKING:
    from sandbox.build.toolchain import Built

_FAILURES_SHOWN = 30


def build(
    target: Annotated[str, typer.Argument(help="A folder or a git URL.")],
    extra: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME", help="Also get this: 'flask', 'flask==2.3', 'npm:express'. Repeatable."),
    ] = None,
    runtimes: Annotated[
        list[str] | None,
        typer.Option(
            "--runtime",
            metavar="NAME[=VERSION]",
            help="Also get python, node, go, java, php, ruby, postgresql or redis, as in 'python=3.9'. Repeatable.",
        ),
    ] = None,
    unpack_sources: Annotated[
        bool,
        typer.Option("--unpack-sources", help="Where a version cannot be built, unpack it if it is pure Python."),
    ] = False,
    ref: Annotated[str | None, typer.Option("--ref", metavar="REF", help="Read this commit's manifests.")] = None,
    json: Json = False,
) -> None:
    """Get the runtimes, services and packages that a target needs, for later audits of it to use."""
    from sandbox.build import toolchain as building
    from vulnhunt.cli.own_sandbox import working_folder
    from vulnhunt.source.snapshot import take_snapshot
    from vulnhunt.source.urls import is_git_url

    settings = config.load().sandbox
    with working_folder() as working:
        # From a snapshot, because that is what an audit will look its toolchain up by.
        anyio.run(lambda: take_snapshot(target, working / "snapshot", ref=ref, exclude=(places.home().root,)))
        try:
            built = building.build(
                places.home().sandbox,
                settings,
                working / "snapshot" / "tree",
                extra=extra or (),
                extra_runtimes=runtimes or (),
                unpack_sources=unpack_sources,
                aliases=() if ref or is_git_url(target) else (Path(target),),
                progress=err.print,
            )
        except building.BadRequest as error:
            raise InputError(str(error)) from None
    toolchain = built.toolchain
    if json:
        print_json(
            {
                "name": toolchain.name,
                "runtimes": {name: version for name, version, _ in built.runtimes},
                "packages": dict(toolchain.packages),
                "left_out": toolchain.left_out,
                "imports": built.imports,
                "imports_not_tried": built.untried,
            }
        )
    else:
        _describe(built)
        if not unpack_sources and any("no wheel" in note for note in toolchain.left_out):
            out.print("\nIf the target does not start, --unpack-sources may get the versions that have no wheel.")


def _describe(built: "Built") -> None:
    toolchain = built.toolchain
    out.print(f"Built {toolchain.name}. Audits of this target use it until its manifests change.", style="bold")
    if built.runtimes:
        out.print("\nRuntimes and services:")
        for name, version, why in built.runtimes:
            out.print(visible(f"  {name} {version}, for {why}"))
    out.print(f"\nPackages ({len(toolchain.packages)}):")
    out.print(visible(", ".join(" ".join(package) for package in toolchain.packages)) or "none", soft_wrap=False)
    if toolchain.left_out:
        out.print(f"\nLeft out, or not as asked ({len(toolchain.left_out)}):", style="yellow")
        for note in toolchain.left_out:
            out.print(f"  {visible(note)}")
    if built.untried:
        out.print(f"\nThe target's imports were not tried: {visible(built.untried)}", style="yellow")
    elif failed := [each for each in built.imports if each.error]:
        out.print(f"\nImports that fail in the sandbox ({len(failed)} of {len(built.imports)}):", style="yellow")
        for each in failed[:_FAILURES_SHOWN]:
            where = f", in {each.file}" if each.file not in ("", each.name) else ""
            out.print(visible(f"  {each.name}{where}: {each.error}"))
        if len(failed) > _FAILURES_SHOWN:
            out.print(f"  and {len(failed) - _FAILURES_SHOWN} more, which --json lists")
        out.print("If the application needs one of these, add its package with --with NAME.")
    elif built.imports:
        out.print(f"\nEvery import that was tried works in the sandbox ({len(built.imports)}).")
