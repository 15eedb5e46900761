"""The tools that a model is offered, and what it is shown when it calls one."""

import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta

from sandbox.interface import Execution, File, SandboxError
from vulnhunt.agents import listings
from vulnhunt.agents.corrections import Correct
from vulnhunt.agents.interface import ToolError, Tools
from vulnhunt.agents.reader import Reader
from vulnhunt.agents.schemas import schema_of
from vulnhunt.agents.texts import phrase
from vulnhunt.formats.records import Closed
from vulnhunt.formats.terms import one_line
from vulnhunt.method.contract.schemas import decode_within_limits
from vulnhunt.models.interface import Call, Tool
from vulnhunt.source.interface import SourceError

T = TypeVar("T")
Position = Annotated[int, Meta(ge=1)]
Text = Annotated[str, Meta(max_length=4096)]

SUBMIT = "submit"
CORRECT = "correct"
_RUN_OUTPUT_BYTES_MAX = 12_000


class ListFiles(Closed, frozen=True):
    path: Text = ""


class ReadFile(Closed, frozen=True):
    path: Text
    first: Position = 1
    last: Position | None = None
    column: Annotated[Position, Meta(description="Only to continue a line that was cut.")] = 1


class Search(Closed, frozen=True):
    pattern: Annotated[str, Meta(min_length=1, max_length=1000)]
    path: Text = ""


class Outline(Closed, frozen=True):
    path: Text = ""
    symbol: Text = ""


class Run(Closed, frozen=True):
    command: Annotated[str, Meta(min_length=1, max_length=100_000)]
    keep: Annotated[
        tuple[Text, ...], Meta(max_length=10, description="Files under /scratch to retain as evidence, relative to it.")
    ] = ()


class Extra(NamedTuple):
    """A tool that only one role has."""

    shape: type
    call: Callable[[Any], Awaitable[str]]


_READING: dict[str, type] = {"list_files": ListFiles, "read_file": ReadFile, "search": Search, "outline": Outline}
_RUNNING: dict[str, type] = {**_READING, "write_scratch": File, "run": Run}


@functools.cache
def offered(result: type, runs: bool, extras: tuple[tuple[str, type], ...] = ()) -> tuple[Tool, ...]:
    shapes = {**(_RUNNING if runs else _READING), **dict(extras), CORRECT: Correct, SUBMIT: result}
    return tuple(Tool(name, phrase("tools", name), schema_of(shape)) for name, shape in shapes.items())


def decode(call: Call, shape: type[T]) -> T:
    """The arguments exactly as written, or an error: nothing is repaired."""
    try:
        return decode_within_limits(call.arguments.strip() or "{}", shape)
    except msgspec.ValidationError as error:
        raise ToolError(f"The arguments do not fit the schema: {str(error)[:500]}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ToolError(f"The arguments must be one JSON object and nothing else: {str(error)[:500]}") from None


class Toolset:
    """Every tool but `submit` and `correct`, for one invocation."""

    def __init__(self, tools: Tools, reader: Reader, runs: bool, extras: Mapping[str, Extra] | None = None) -> None:
        self._tools = tools
        self._reader = reader
        self._extras = extras or {}
        self._shapes = (_RUNNING if runs else _READING) | {name: each.shape for name, each in self._extras.items()}

    async def call(self, call: Call, bytes_max: int) -> str:
        if call.name not in self._shapes:
            raise ToolError(f"There is no tool {call.name[:80]!r}. You have {', '.join(self._shapes)} and {SUBMIT}.")
        try:
            request: object = decode(call, self._shapes[call.name])
            if extra := self._extras.get(call.name):
                return _ends((await extra.call(request)).encode(errors="replace"), bytes_max)
            return await self._carry_out(request, bytes_max)
        except (SourceError, SandboxError) as error:
            raise ToolError(str(error)) from None

    async def _carry_out(self, request: object, bytes_max: int) -> str:
        match request:
            case ListFiles(path):
                return listings.list_files(self._tools.source, path, bytes_max)
            case ReadFile(path, first, last, column):
                return await self._reader.read_file(path, first, last, column, bytes_max)
            case Search(pattern, path):
                return await self._reader.search(pattern, path, bytes_max)
            case Outline(path, symbol):
                return listings.outline(self._tools.source, path, symbol, bytes_max)
            case File(path, content):
                await self._tools.write_scratch(File(_in_scratch(path), content))
                return f"Wrote /scratch/{one_line(_in_scratch(path))}."
            case Run(command, keep):
                number, execution = await self._tools.run(command, tuple(map(_in_scratch, keep)))
                return _ran(number, execution, min(bytes_max, _RUN_OUTPUT_BYTES_MAX))
        raise TypeError(request)


def _in_scratch(path: str) -> str:
    return path.removeprefix("/scratch/")


def _ran(number: int, execution: Execution, bytes_max: int) -> str:
    ending = f"exit status {execution.exit_status}" if execution.ending == "exited" else f"stopped: {execution.ending}"
    lines = [f"Run {number}: {ending}{', output cut' if execution.truncated else ''}."]
    lines += [f"Kept {one_line(each.path)}." for each in execution.promoted]
    lines += [f"Not kept: {one_line(path)}: {one_line(why)}" for path, why in execution.refused]
    streams = (("stdout", execution.stdout, execution.stderr), ("stderr", execution.stderr, execution.stdout))
    for name, output, other in streams:
        if output:
            lines += [f"{name}:", _ends(output, max(bytes_max // 2, bytes_max - len(other)))]
    return "\n".join(lines)


def _ends(output: bytes, bytes_max: int) -> str:
    """Both ends of a long output: the first error is at the top and a traceback's cause is at the bottom."""
    if len(output) > bytes_max:
        half = bytes_max // 2
        output = b"%b\n[%d bytes left out]\n%b" % (output[:half], len(output) - 2 * half, output[-half:])
    return output.decode(errors="replace").replace("\ufffd", "?").rstrip("\n")
