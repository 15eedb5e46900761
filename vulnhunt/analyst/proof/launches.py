"""The ways in which the program behind an entry point might be started, likeliest first."""

import re
from pathlib import PurePosixPath

from msgspec import Struct

from vulnhunt.analyst.proof.shapes import path_of
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.interface import Source

_MAKES_APPLICATION = {
    "flask": r"\bFlask\(",
    "django": r"DJANGO_SETTINGS_MODULE|settings\.configure\(",
    "fastapi": r"\b(FastAPI|Starlette)\(",
    "starlette": r"\b(FastAPI|Starlette)\(",
    "aiohttp": r"\bApplication\(",
    "tornado": r"\bApplication\(|\.listen\(",
    "http.server": r"\bserve_forever\b",
}
_PROGRAMS = ("manage", "wsgi", "asgi", "run", "main", "app", "server", "__main__")
_SET_UP = re.compile(r"((init|create|setup)_?(db|database)|(db|database)_?(init|create|setup))\.py")
_SIGN_UP = re.compile(r"regist|sign.?up|(user|account)s?\W(create|new)", re.IGNORECASE)
_SIGN_IN = re.compile(r"log.?in|sign.?in", re.IGNORECASE)
_LAUNCHES_MAX = 4


class Launch(Struct, frozen=True, kw_only=True):
    file: str
    folder: str  # where it starts, and from where its imports resolve
    module: str
    as_main: bool
    set_up: tuple[str, ...] = ()  # the project's own scripts in that folder that create its database


async def launches(entry: EntryPoint, source: Source) -> list[Launch]:
    path = entry.range.path
    if entry.kind != "http":
        return [_launch(path, source, as_main=entry.kind == "command")]
    pattern = _MAKES_APPLICATION.get(entry.framework)
    makers = {hit.path for hit in await source.search(pattern, "", 500)} if pattern else set()
    makers = {each for each in makers if each.endswith(".py") and source.files[each].purpose == "code"}
    if entry.framework == "http.server" and not makers:
        return [_launch(path, source, as_main=False)]
    # One repository may hold several applications. Each usually stands in a folder above its handlers.
    makers = {each for each in makers if PurePosixPath(path).is_relative_to(PurePosixPath(each).parent)} or makers
    usual = {str(folder / f"{name}.py") for folder in PurePosixPath(path).parents for name in _PROGRAMS}
    candidates = makers if entry.framework == "django" else makers | (usual & source.files.keys())

    def distance(candidate: str) -> tuple[bool, bool, int, bool, int, str]:
        folders = set(PurePosixPath(candidate).parents)
        shared = len(folders.intersection(PurePosixPath(path).parents))
        itself = candidate == path and path in makers
        return not itself, shared < len(folders), -shared, candidate not in makers, len(candidate), candidate

    found = []
    for candidate in sorted(candidates, key=distance)[:_LAUNCHES_MAX]:
        has_main = not candidate.endswith("__init__.py") and any(
            "__main__" in line for line in await source.lines(candidate)
        )
        if has_main or entry.framework == "http.server":
            found.append(_launch(candidate, source, as_main=True))
        if entry.framework != "http.server" and not (has_main and entry.framework == "django"):
            found.append(_launch(candidate, source, as_main=False))
    return found[:_LAUNCHES_MAX]


def _launch(path: str, source: Source, *, as_main: bool) -> Launch:
    file = PurePosixPath(path)
    folder = file.parent
    while folder.name and f"{folder}/__init__.py" in source.files and file.name != "manage.py":
        folder = folder.parent
    module = ".".join(file.relative_to(folder).with_suffix("").parts).removesuffix(".__init__")
    scripts = (PurePosixPath(each) for each in source.files if _SET_UP.fullmatch(each.rpartition("/")[2]))
    set_up = tuple(script.name for script in scripts if script.parent == folder)
    return Launch(file=path, folder=str(folder), module=module, as_main=as_main, set_up=set_up)


def account_pages(entry: EntryPoint, launch: Launch, source: Source) -> tuple[str, ...]:
    """The application's own pages for signing up and then in, if it has both."""
    routes = sorted(
        {
            path_of(each.route)
            for each in source.survey.entry_points
            if each.framework == entry.framework != "django"
            and PurePosixPath(each.range.path).is_relative_to(launch.folder)
        },
        key=lambda route: (len(route), route),
    )
    pages = [next(filter(pattern.search, routes), "") for pattern in (_SIGN_UP, _SIGN_IN)]
    return tuple(pages) if all(pages) else ()
