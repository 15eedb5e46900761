"""The ways in which the program behind an entry point might be started, likeliest first, from what its source says."""

import re
import shlex
from collections.abc import AsyncIterator, Iterable
from pathlib import PurePosixPath

from msgspec.structs import asdict, replace

from vulnhunt.analyst.start.scanning import NODE, PYTHON, scan
from vulnhunt.formats.start import PROJECT, Start
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source

_MAKES_APPLICATION = {
    "flask": r"Flask\(",
    "quart": r"\bQuart\(",
    "bottle": r"\bBottle\(|\bbottle\.run\(|\n[ \t]*run\(",
    "falcon": r"\bfalcon\.(asgi\.)?(App|API)\(",
    "django": r"DJANGO_SETTINGS_MODULE|settings\.configure\(",
    "fastapi": r"\b(FastAPI|Starlette)\(",
    "starlette": r"\b(FastAPI|Starlette)\(",
    "aiohttp": r"\bApplication\(",
    "tornado": r"\bApplication\(|\.listen\(",
    "http.server": r"\bserve_forever\b",
}
_LISTENS = r"\.listen\("
_PROGRAMS = ("manage", "wsgi", "asgi", "run", "main", "app", "server", "serve", "__main__")
_SET_UP = re.compile(r"((init|create|setup)[_-]?(db|database)|(db|database)[_-]?(init|create|setup))\.(py|js)")
_DECLARES = re.compile(r"(dockerfile|procfile).*|.*compose.*\.ya?ml|package\.json|.*(entry|start|init|run|boot).*\.sh")
_SERVER = re.compile(
    r"\b(?:gunicorn|uvicorn|hypercorn|waitress-serve|daphne)\s.*?(?<![\w.:=-])([a-zA-Z_][\w.]*:[a-zA-Z_]\w*(?:\(\))?)"
)
_PROGRAM = re.compile(r"\b(?:python[\d.]*|node|nodemon)\s+(?:-\S+\s+)*([\w./-]+)")
_LOADS_DATA = re.compile(r"\bmanage\.py\s+(loaddata(?: +[\w./][\w./-]*)+)\s*$")
_DRAFTS_MAX = 6
_DECLARING_FILES_MAX = 40


class Drafter:
    """It only reads. Nothing that it takes from the target is run outside the sandbox."""

    def __init__(self, source: Source, given: Start | None) -> None:
        self._source, self._given = source, given
        self._makers: dict[str, set[str]] = {}

    def given_for(self, entry: EntryPoint) -> Start | None:
        given = self._given
        return given if given and PurePosixPath(entry.range.path).is_relative_to(given.folder) else None

    async def application(self, entry: EntryPoint) -> str:
        """The file that makes the application of this HTTP entry point. Empty if there is none."""
        if (given := self.given_for(entry)) and (given.command or given.app):
            return PROJECT
        if makers := await self._makers_near(entry):
            return makers[0]
        return f"{entry.range.path}:{entry.symbol.partition('.')[0]}" if entry.framework == "http.server" else ""

    async def drafts(self, entry: EntryPoint) -> list[Start]:
        found = [replace(each, setup=await self._set_up(each)) for each in await self._starts(entry)]
        if not (given := self.given_for(entry)):
            return found
        if given.command or given.app:
            found = [Start(folder=given.folder, setup=await self._set_up(given))]
        said = {name: value for name, value in asdict(given).items() if value and name != "folder"}
        return [replace(each, **said) for each in found]

    def place(self, path: str) -> tuple[str, str]:
        """The folder from which a Python file's imports resolve, and its name there."""
        file = PurePosixPath(path)
        folder = file.parent
        while folder.name and f"{folder}/__init__.py" in self._source.files and file.name != "manage.py":
            folder = folder.parent
        return _named(folder), ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")

    async def _makers_near(self, entry: EntryPoint) -> list[str]:
        path, is_python = entry.range.path, entry.range.path.endswith(".py")
        pattern = _MAKES_APPLICATION.get(entry.framework, "") if is_python else _LISTENS
        if pattern and pattern not in self._makers:
            hits = await scan(self._source, pattern, PYTHON if is_python else NODE)
            self._makers[pattern] = {each for each, _ in hits}
        makers = self._makers.get(pattern, set())
        # One repository may hold several applications. Each usually stands in a folder above its handlers.
        makers = {each for each in makers if PurePosixPath(path).is_relative_to(PurePosixPath(each).parent)} or makers
        near = _nearest(makers, path, makers)
        return sorted(near, key=lambda each: not each.endswith("manage.py")) if entry.framework == "django" else near

    async def _starts(self, entry: EntryPoint) -> list[Start]:
        path, files = entry.range.path, self._source.files
        makers = await self._makers_near(entry)
        if entry.framework == "http.server" and not makers:
            folder, module = self.place(path)
            return [Start(folder=folder, app=f"{module}:{entry.symbol.partition('.')[0]}")]
        found: list[Start] = []
        if entry.framework == "django":
            for each in makers:
                found += await self._django(each)
        elif makers:
            found += [each async for each in self._declared(makers[0])]
        if not path.endswith(".py"):
            found += (self._node(each) for each in makers)
        elif makers and entry.framework != "django":
            above = PurePosixPath(makers[0]).parents
            usual = {str(folder / f"{name}.py") for folder in above for name in _PROGRAMS} | {
                f"{each}.py" for each in above
            }
            imported = []
            for each in _nearest({*makers, *(usual & files.keys())}, path, makers):
                folder, module = self.place(each)
                # A program goes first, since it may add routes or guards to what it imports.
                if entry.framework == "http.server" or await self._has_main(each):
                    found.append(Start(folder=folder, command=_python(module)))
                if entry.framework != "http.server":
                    imported.append(Start(folder=folder, app=module))
            found = [*found[: _DRAFTS_MAX // 2], *imported]
        return list({repr(each): each for each in found}.values())[:_DRAFTS_MAX]

    async def _has_main(self, path: str) -> bool:
        return not path.endswith("__init__.py") and any("__main__" in each for each in await self._source.lines(path))

    async def _django(self, path: str) -> list[Start]:
        folder, module = self.place(path)
        text = "\n".join(await self._source.lines(path))
        if "execute_from_command_line" in text:
            return [Start(folder=folder, command=f"{_python(module)} runserver --noreload")]
        if settings := re.search(r"""DJANGO_SETTINGS_MODULE["'\]\s,=]+["']([\w.]+)["']""", text):
            return [Start(folder=folder, command=f"python -m django runserver --noreload --settings={settings[1]}")]
        return [Start(folder=folder, app=module)]

    def _node(self, path: str) -> Start:
        above = PurePosixPath(path).parents
        folder = next((each for each in above if str(each / "package.json") in self._source.files), above[0])
        return Start(folder=_named(folder), command=f"node {shlex.quote(str(PurePosixPath(path).relative_to(folder)))}")

    async def _declaring(self, near: str) -> list[str]:
        """The lines of the files that say how the application in the folder `near` is deployed."""
        folders = (PurePosixPath(near), *PurePosixPath(near).parents)
        paths = (
            PurePosixPath(each) for each in self._source.files if _DECLARES.fullmatch(each.rpartition("/")[2].lower())
        )
        own = [each for each in paths if each.parent in folders or each.parent.parent in folders]
        own.sort(key=lambda each: each.parent not in folders)
        lines = []
        for path in own[:_DECLARING_FILES_MAX]:
            text = "\n".join(line[:500] for line in (await self._source.lines(str(path)))[:1000]).replace("\\\n", " ")
            said = (line for line in text.split("\n") if path.name != "package.json" or '"start"' in line)
            lines += [re.sub(r"""["',\[\]]""", " ", line) for line in said if not line.lstrip().startswith("#")]
        return lines

    async def _declared(self, maker: str) -> AsyncIterator[Start]:
        """A server's command stands for its application alone: workers, logs and addresses do not suit the sandbox."""
        files, is_python = self._source.files, maker.endswith(".py")
        folder = self.place(maker)[0] if is_python else self._node(maker).folder
        for line in await self._declaring(folder):
            if is_python and (named := _SERVER.search(line)):
                file = _joined(folder, named[1].partition(":")[0].replace(".", "/"))
                if {f"{file}.py", f"{file}/__init__.py"} & files.keys():
                    yield Start(folder=folder, app=named[1])
            elif re.match(r"\s*(CMD|ENTRYPOINT|web\s*:|command:|exec|start\s*:)", line) and (
                named := _PROGRAM.search(line)
            ):
                file = _joined(folder, named[1])
                if is_python and file.endswith(".py") and file in files:
                    yield Start(folder=folder, command=f"python {named[1]}")
                elif not is_python and {file, f"{file}.js"} & files.keys():
                    yield Start(folder=folder, command=f"node {named[1]}")

    async def _set_up(self, start: Start) -> tuple[str, ...]:
        def has(name: str) -> bool:
            return _joined(start.folder, name) in self._source.files

        commands = []
        for path in map(PurePosixPath, self._source.files):
            if _named(path.parent) == start.folder and _SET_UP.fullmatch(path.name):
                commands.append(f"{'python' if path.suffix == '.py' else 'node'} {path.name}")
        if manage := re.fullmatch(r"(.*) runserver(?:.*( --settings=\S+))?.*", start.command):
            commands.append(f"{manage[1]} migrate --run-syncdb --noinput{manage[2] or ''}")
            loads = (_LOADS_DATA.search(line) for line in await self._declaring(start.folder))
            commands += (f"{manage[1]} {each[1]}" for each in loads if each)
        elif has("alembic.ini"):
            commands.append("python -m alembic upgrade head")
        elif module := start.app or re.sub(r"^python (?:-m )?(\S+?)(\.py)?$|.*", r"\1", start.command):
            flask = f"FLASK_APP={shlex.quote(module)} python -m flask"
            commands += [f"{flask} db upgrade"] if has("migrations/alembic.ini") else []
            own = await scan(self._source, r"""command\(["'](init[-_]?db)["']""", PYTHON)
            commands += (f"{flask} {named[1]}" for path, named in own if path.startswith(start.folder))
        return tuple(dict.fromkeys(commands))


def _nearest(candidates: Iterable[str], path: str, makers: Iterable[str]) -> list[str]:
    above, making = set(PurePosixPath(path).parents), set(makers)

    def distance(candidate: str) -> tuple[bool, bool, int, bool, int, str]:
        folders = set(PurePosixPath(candidate).parents)
        shared = len(folders & above)
        itself = candidate == path and path in making
        return not itself, shared < len(folders), -shared, candidate not in making, len(candidate), candidate

    return sorted(candidates, key=distance)


def _python(module: str) -> str:
    return f"python -m {shlex.quote(module)}" if "." in module else f"python {shlex.quote(f'{module}.py')}"


def _named(folder: PurePosixPath) -> str:
    return "/".join(folder.parts)


def _joined(folder: str, name: str) -> str:
    return str(PurePosixPath(folder, name))
