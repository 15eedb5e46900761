"""`vulnhunt sandbox build`: make the toolchain that later audits of a target use."""

from pathlib import Path
from typing import Annotated

import anyio
import typer

from sandbox.interface import Toolchain
from vulnhunt.cli.console import Json, err, out, print_json
from vulnhunt.errors import InputError
from vulnhunt.formats.terms import visible
from vulnhunt.service import config, places


def build(
    target: Annotated[str, typer.Argument(help="A folder or a git URL.")],
    extra: Annotated[
        list[str] | None,
        typer.Option("--with", metavar="NAME", help="Also get this: 'flask', 'flask==2.3', 'npm:express'. Repeatable."),
    ] = None,
    unpack_sources: Annotated[
        bool,
        typer.Option("--unpack-sources", help="Where a version has no wheel, unpack its source if it is pure Python."),
    ] = False,
    ref: Annotated[str | None, typer.Option("--ref", metavar="REF", help="Read this commit's manifests.")] = None,
    json: Json = False,
) -> None:
    """Download a target's Python and Node dependencies, which later audits of it then use. Runs none of their code."""
    from sandbox.build import toolchain as building
    from vulnhunt.cli.sandbox import working_folder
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
                unpack_sources=unpack_sources,
                aliases=() if ref or is_git_url(target) else (Path(target),),
                progress=err.print,
            )
        except building.BadRequest as error:
            raise InputError(str(error)) from None
    if json:
        print_json({"name": built.name, "packages": dict(built.packages), "left_out": built.left_out})
    else:
        _describe(built)
        if not unpack_sources and any("no wheel" in note for note in built.left_out):
            out.print("\nIf the target does not start, --unpack-sources may get the versions that have no wheel.")


def _describe(built: Toolchain) -> None:
    out.print(f"Built {built.name}. Audits of this target use it until its manifests change.", style="bold")
    out.print(f"\nPackages ({len(built.packages)}):")
    out.print(visible(", ".join(" ".join(package) for package in built.packages)) or "none", soft_wrap=False)
    if built.left_out:
        out.print(f"\nLeft out, or not as asked ({len(built.left_out)}):", style="yellow")
        for note in built.left_out:
            out.print(f"  {visible(note)}")
