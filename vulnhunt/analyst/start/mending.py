"""From what a failed start printed to the next thing to try."""

import re
import shlex
from collections.abc import Mapping
from pathlib import PurePosixPath

from msgspec.structs import replace

from sandbox.interface import Toolchain
from vulnhunt.analyst.start.variables import DATA, invented
from vulnhunt.formats.start import Service, Start
from vulnhunt.source.interface import Source

_NAME = r"[A-Z][A-Z0-9]*(?:_[A-Z0-9]+)+|[A-Z]{4,}"
_REQUIRED = (
    r"KeyError: '([A-Z][A-Z0-9_]+)'",
    r"(?m)^(\w+)\n\s+[Ff]ield required",  # pydantic's settings
    rf"(?:Set the|[Vv]ariable|[Mm]issing|[Pp]lease set|[Ee]ither)(?: required| env\w*| var\w*)*:? [\"'`]?({_NAME})\b",
    rf"\b({_NAME})[\"'`]?(?: env\w*| var\w*| setting)*:? (?:is |was )?(?:not (?:set|found|def)|must|required|missing)",
)
_PROGRAMS: dict[Service, str] = {"postgresql": "postgres", "redis": "redis-server"}
_REFUSED: dict[Service, str] = {
    "postgresql": r"(?s)\b5432\b.{0,200}([Rr]efused|failed|No such)|(REFUSED|failed).{0,80}\b5432\b|psycopg2?\.Oper",
    "redis": r"\b6379\b.{0,80}([Rr]efused|failed)|(REFUSED|[Ee]rror).{0,80}\b6379\b",
}
_UNKNOWN_HOST = r"""(?:translate host name|resolve host|ENOTFOUND|EAI_AGAIN|Error -\d connecting to) ["']?([\w.-]+)"""
_NO_FILE = (
    r"(?:No such file or directory|Read-only file system|Permission denied): '(.+?)'|(?:ENOENT|EROFS): .*? '(.+?)'"
)
_NO_DATABASE = r"SQLite is opening '([^'\n]+)'(?s:.*)unable to open"
_NO_FOLDER = r"[Dd]irectory '(.+?)' does not exist"
_NO_MODULE = r"No module named '([\w.]+)'|Cannot find (?:module|package) '([^./'][^']*)'"
_TRACEBACK = "Traceback (most recent call last):"
_EXAMPLE_ENDINGS = ("example", "sample", "dist", "template")


class Mender:
    def __init__(self, source: Source, toolchain: Toolchain, examples: Mapping[str, str]) -> None:
        self._source, self._examples = source, examples
        self._left_out = {each.partition(":")[0].lower().replace("-", "_") for each in toolchain.left_out}
        self._tools = {name for name, _ in toolchain.tools}

    def mended(self, start: Start, output: str) -> Start | None:
        """It only adds: what the project file said stands."""
        last = output.rpartition(_TRACEBACK)[2]
        for mend, text in (
            (self._variables, last),
            (self._services, output),
            (self._files, output),
            (self._django, last),
            (self._absent, last),
        ):
            if (better := mend(start, text)) != start:
                return better
        return None

    def advice(self, start: Start, output: str) -> str:
        if missing_package(output):
            return "Run `vulnhunt sandbox build TARGET`, with `--with NAME` for what it does not declare."
        if lacking := [each for each in (*start.services, *_refused(output)) if _PROGRAMS[each] not in self._tools]:
            return f"It needs {lacking[0]}, which the toolchain lacks. Run `vulnhunt sandbox build TARGET`."
        if names := [name for name in _required(output[-2000:]) if name not in start.env]:
            return f"Give {names[0]} a value under [start.env] in a project file. It may govern a control."
        return "Say how it starts under [start] in a project file; `vulnhunt init TARGET` drafts one."

    def _value(self, name: str) -> str | None:
        return invented(name, self._examples, postgresql="postgres" in self._tools)

    def _variables(self, start: Start, output: str) -> Start:
        values = {name: self._value(name) for name in _required(output)}
        if host := re.search(_UNKNOWN_HOST, output):
            named = re.compile(rf"(^|//|@){re.escape(host[1])}(?=$|[:/])")
            values |= {name: self._value(name) for name, value in self._examples.items() if named.search(value)}
            values |= {"PGHOSTADDR": "127.0.0.1"} if "psycopg" in output else {}
        if re.search(r"NoneType|got None|undefined", output[-500:]):  # the usual one, which was read with no default
            values |= {name: self._value(name) for name in re.findall(r"\b\w*DATABASE_UR[LI]\b", output)[-1:]}
        env = {**{name: value for name, value in values.items() if value is not None}, **start.env}
        schemes = {value.partition(":")[0][:8] for name, value in env.items() if name not in start.env}
        return self._with(replace(start, env=env), ["postgresql"] if "postgres" in schemes else [])

    def _with(self, start: Start, services: list[Service]) -> Start:
        added = (each for each in services if each not in start.services and _PROGRAMS[each] in self._tools)
        return replace(start, services=(*start.services, *added))

    def _services(self, start: Start, output: str) -> Start:
        if absent := re.search(r'(database|role) "([\w-]+)" does not exist', output):
            return _first(start, f"{'createdb' if absent[1] == 'database' else 'createuser -s'} -- {absent[2]}")
        return self._with(start, _refused(output))

    def _files(self, start: Start, output: str) -> Start:
        absent = [PurePosixPath("".join(each)) for each in re.findall(f"{_NO_FILE}|{_NO_DATABASE}", output)[-1:]]
        modules = [PurePosixPath(f"{each.replace('.', '/')}.py") for each, _ in re.findall(_NO_MODULE, output)[-1:]]
        for path in (each for each in (*absent, *modules) if each.name):
            for ending in _EXAMPLE_ENDINGS:
                for example in (f"{path}.{ending}", f"{path.with_suffix('')}.{ending}{path.suffix}"):
                    if str(PurePosixPath(start.folder, example)) in self._source.files:
                        return _first(start, f"cp -- {shlex.quote(example)} {shlex.quote(str(path))}")
        # A name with no ending may be a file's or a folder's, so the folder above it is made first.
        folders = [each for path in absent for each in (path.parent, path)[: 1 if path.suffix else 2]]
        for folder in (*folders, *map(PurePosixPath, re.findall(_NO_FOLDER, output)[-1:])):
            if "vulnhunt" in str(folder) or not folder.name:
                continue
            if not folder.is_absolute() or folder.is_relative_to(DATA) or folder.is_relative_to("/tmp"):
                # The output has lost the copy's own path, so a name may begin with the application's folder.
                if (made := _first(start, f"mkdir -p -- {shlex.quote(str(_within(folder, start.folder)))}")) != start:
                    return made
                continue
            # Nothing outside scratch can be written, so the variable that names the place is given another.
            top = PurePosixPath(*folder.parts[:3])
            moved = {
                name: re.sub(r"/+(?=[^/])", lambda found: f"{found[0][:-1]}{DATA}/", value, count=1)
                for name, value in self._examples.items()
                if re.match(rf"(sqlite:///)?{re.escape(str(top))}(/|$)", value)
                or (top.is_relative_to(value) and value != "/")
            }
            if moved.keys() - start.env.keys():
                return replace(start, env={**moved, **start.env})
        return start

    def _absent(self, start: Start, output: str) -> Start:
        """Only a package that the target declares and `sandbox build` could not get."""
        name = missing_package(output)
        is_lost = name.isidentifier() and name.lower() in self._left_out and name not in start.absent
        return replace(start, absent=(*start.absent, name)) if is_lost and "No module named" in output else start

    def _django(self, start: Start, output: str) -> Start:
        manage = start.command.partition(" runserver")[0]
        if manage != start.command and "Missing staticfiles manifest" in output:
            return _first(start, f"{manage} collectstatic --noinput --verbosity=0", at_end=True)
        return start


def missing_package(output: str) -> str:
    # Django hides the name behind an error of its own.
    last = output if "Couldn't import" in output else output.rpartition(_TRACEBACK)[2]
    return next((python.partition(".")[0] or node for python, node in re.findall(_NO_MODULE, last)[-1:]), "")


def _required(output: str) -> list[str]:
    # A traceback quotes source, which names variables that may well be set.
    said = "\n".join(line for line in output.split("\n") if not line.startswith("    ") or "ield required" in line)
    names = (name.upper() for pattern in _REQUIRED for name in re.findall(pattern, said))
    return [name for name in dict.fromkeys(names) if name not in ("ERROR", "WARNING", "FATAL", "INFO")][:50]


def _refused(output: str) -> list[Service]:
    return [service for service, pattern in _REFUSED.items() if re.search(pattern, output)]


def _within(path: PurePosixPath, folder: str) -> PurePosixPath:
    return path.relative_to(folder) if path.is_relative_to(folder) else path


def _first(start: Start, command: str, *, at_end: bool = False) -> Start:
    if command in start.setup:
        return start
    return replace(start, setup=(*start.setup, command) if at_end else (command, *start.setup))
