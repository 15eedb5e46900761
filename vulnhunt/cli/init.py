"""`vulnhunt init`: draft a project file. Nothing of the target is run."""

from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import anyio
import msgspec
import typer

from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.finding import applications
from vulnhunt.analyst.start.variables import required_in
from vulnhunt.cli import flags
from vulnhunt.cli.console import Json, out, print_json
from vulnhunt.cli.own_sandbox import working_folder
from vulnhunt.cli.start_toml import start_toml, toml
from vulnhunt.formats.project import FORMAT_VERSION, Project
from vulnhunt.formats.start import Start
from vulnhunt.service import places
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

_HEAD = f"""\
# A project file for vulnhunt. It counts once you name it: vulnhunt audit TARGET --project FILE
format_version = {FORMAT_VERSION}

[exclude]
# "legacy/" = "Retired, and no longer deployed."

[facts]
# administrators = "Administrators may run any command on the host."
"""


def command(
    target: Annotated[str, typer.Argument(help="A folder or a git URL.")],
    ref: flags.Ref = None,
    json: Json = False,
) -> None:
    """Print a project file, drafted from what the repository says of itself."""
    with working_folder() as working:
        drafts, variables = anyio.run(_draft, target, working / "snapshot", ref)
    if json:
        project: dict[str, Any] = msgspec.to_builtins(Project(start=next(iter(drafts.values()), None)))
        print_json({"project": project, "applications": drafts, "variables": variables})
    else:
        out.print("\n".join((_HEAD, *_start(drafts, variables))))


async def _draft(target: str, folder: Path, ref: str | None) -> tuple[dict[str, Start], list[str]]:
    await take_snapshot(target, folder, ref=ref, exclude=(places.home().root,))
    source = await open_source(folder)
    drafter, drafts = Drafter(source, None), {}
    for name, entries in (await applications(drafter, source.survey.entry_points)).items():
        if found := await drafter.drafts(entries[0]):
            drafts[name] = found[0]
    return drafts, await required_in(source)


def _start(drafts: dict[str, Start], variables: list[str]) -> Iterator[str]:
    if not drafts:
        yield '# No web application was found. If there is one, say how it starts.\n# [start]\n# command = "..."'
        return
    (name, start), *others = drafts.items()
    yield f"# Drafted for {toml(name)}, and not tried. Whatever you leave out is worked out."
    yield "# To try it: vulnhunt sandbox try TARGET --project FILE"
    if others:
        yield f"# With no [start], these are started too: {', '.join(toml(each) for each, _ in others[:10])}"
    yield start_toml(start)
    yield '# services = ["postgresql", "redis"]'
    if variables:
        yield "\n# The source may insist on these. Those left out get dummy values, unless they may govern a control."
        yield "# [start.env]"
        yield from (f'# {each} = ""' for each in variables)
