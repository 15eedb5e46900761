"""The files of `harness/`, and running one of them in a sandbox."""

import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from importlib.resources import files
from typing import Protocol

import msgspec

from sandbox.interface import Execution, File, Reproduction
from vulnhunt.formats.start import STARTING_FOLDER, Start, Startup
from vulnhunt.source.interface import Source

PYTHON = "python3 -BES"  # so that no module of the target or its packages can stand in for one of the harness
START, STATE = "start.json", "state.tar.xz.base64"
_FOR_PYTHON = ("sitecustomize", "vulnhunt_observe", "vulnhunt_frameworks", "vulnhunt_effects")
_COPY_BYTES_MAX, _COPY_FILES_MAX = 128 << 20, 20_000  # half of a default scratch
_CLEAN = "find /scratch /tmp -mindepth 1 -maxdepth 1 ! -name bundle.json ! -name .tmp -exec rm -rf {} +"
_UNPACK = (
    "import json, pathlib\n"
    'for name, text in json.load(open("/scratch/bundle.json")):\n'
    '    path = pathlib.Path("/scratch/trial", name)\n'
    "    path.parent.mkdir(parents=True, exist_ok=True)\n"
    "    path.write_text(text)"
)


class Sandbox(Protocol):
    """What is needed of an agent's tools."""

    async def write_scratch(self, file: File) -> None: ...

    async def run(self, command: str, keep: tuple[str, ...] = ()) -> tuple[int, Execution]: ...


@functools.cache
def harness(name: str) -> File:
    path = name if name.endswith(".js") else f"{name}.py"
    text = files(__package__).joinpath("harness", path).read_text(encoding="utf-8")
    return File(path, text.removeprefix("# mypy: ignore-errors\n"))


@functools.cache
def shipped() -> frozenset[str]:
    """The text of each."""
    top = files(__package__).joinpath("harness")
    paths = (*(each.name for each in top.iterdir()), *(f"inside/{each.name}" for each in (top / "inside").iterdir()))
    return frozenset(harness(path.removesuffix(".py")).content for path in paths if path.endswith((".py", ".js")))


def starting_files(start: Start, state: str) -> tuple[File, ...]:
    """What is particular to the application comes first."""
    inside = (*_FOR_PYTHON, *(["vulnhunt_serve"] if start.app else []), *(["vulnhunt_absent"] if start.absent else []))
    return (
        File(START, msgspec.json.format(msgspec.json.encode(start)).decode() + "\n"),
        *map(harness, ("application", "client", *(f"inside/{name}" for name in inside))),
        *([File(STATE, state)] if state else []),
    )


def is_copied(source: Source) -> bool:
    """Whether the application runs in a writable copy."""
    return sum(each.size for each in source.files.values()) <= _COPY_BYTES_MAX and len(source.files) <= _COPY_FILES_MAX


async def run_harness(sandbox: Sandbox, source: Source, program: str, afresh: Iterable[File] = ()) -> Execution:
    """With `afresh`, it begins with those files and nothing that an earlier run left."""
    steps = []
    if given := [(each.path, each.content) for each in afresh]:
        await sandbox.write_scratch(File("bundle.json", json.dumps(given)))
        steps += [_CLEAN, f"{PYTHON} -c '{_UNPACK}'"]
        steps += ["cp -RP /target /scratch/target && chmod -R u+w /scratch/target"] if is_copied(source) else []
    steps += ["cd /scratch/target"] if is_copied(source) else []
    return (await sandbox.run(" && ".join([*steps, f"{PYTHON} /scratch/trial/{program}"])))[1]


def files_for(command: str, startups: Sequence[Startup]) -> tuple[File, ...]:
    """What a model's command needs if it uses `run.py`, of which its briefing tells."""
    used = (each for each in enumerate(startups, 1) if f"/scratch/start-{each[0]}/run.py" in command and each[1].answer)
    return tuple(
        File(f"start-{number}/{file.path}", file.content)
        for number, startup in itertools.islice(used, 1)
        for file in (harness("run"), *starting_files(startup.start, startup.state))
    )


def completed(reproduction: Reproduction, startups: Sequence[Startup]) -> Reproduction:
    """With those files. A reviewer is not shown such folders, so nothing of the model's may stay in one."""
    own = (file for file in reproduction.files if not re.match(STARTING_FOLDER, file.path))
    return msgspec.structs.replace(reproduction, files=(*own, *files_for(reproduction.command, startups)))
