"""The runtimes and services that a target's files ask for. Only version numbers are taken from them."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from msgspec import Struct
from packaging.specifiers import SpecifierSet

from sandbox.build.requirements import MALFORMED, poetry_range
from sandbox.manifests import Manifests

_MANIFESTS = {"python": r"pyproject\.toml|setup\.(py|cfg)|Pipfile|.*requirements?.*", "node": r"package\.json"}
_NUMBER = {"python": r"(\d\.\d{1,2})", "node": r"(\d{1,2})(?!\d)"}
_DOCKERFILE = r"(?i:(.*\.)?(docker|container)file([.-].*)?)"
_COMPOSE = r"(docker-)?compose.*\.ya?ml"
# (file name, what comes before the number), the most telling first.
_EXACT = {
    "python": (
        (r"\.python-version", r"^(?:c?python-?)?"),
        (r"runtime\.txt", r"^python-"),
        (r"\.tool-versions|\.?mise\.toml", r"^python[ =\"']+"),
        (r"Pipfile", r"^python_(?:full_)?version[ =\"']+"),
        (r"environment\.ya?ml", r"^ *- *python *==? *"),
        (_DOCKERFILE, r"^(?i:FROM) +(?:--\S+ +)?\S*python[:-]?"),
        (_COMPOSE, r"^ *image: *[\"']?\S*python:"),
    ),
    "node": (
        (r"\.nvmrc|\.node-version", r"^v?"),
        (r"\.tool-versions|\.?mise\.toml", r"^node(?:js)?[ =\"']+"),
        (r"package\.json", r"\"volta\"\s*:\s*\{[^{}]{0,200}\"node\"\s*:\s*\""),
        (_DOCKERFILE, r"^(?i:FROM) +(?:--\S+ +)?(?:\S*/)?node:"),
        (_COMPOSE, r"^ *image: *[\"']?(?:\S*/)?node:"),
    ),
}
_NODE_NAMES = {"dubnium": 10, "erbium": 12, "fermium": 14, "gallium": 16, "hydrogen": 18, "iron": 20, "jod": 22}
_NODE_NAMES |= {"krypton": 24}
_DRIVERS = {
    "postgresql": r"psycopg.*|asyncpg|aiopg|pg8000|pygresql|pg|pg-promise|postgres|slonik|@prisma/adapter-pg",
    "redis": r"(.*-|aio|io)?redis|valkey|(django-)?rq|arq|bull(mq)?|@redis/client",
}
_IMAGES = {"postgresql": r"postgres(?:ql)?|postgis|pgvector", "redis": r"redis|valkey"}
_ADDRESSES = {"postgresql": r"postgres(ql)?(\+\w+)?://|backends\.postg", "redis": r"rediss?://|\.RedisCache"}


class Asked(Struct, frozen=True):
    """`version` is a Python's first two numbers, or the first of anything else. Empty means any."""

    version: str
    origin: str


def exact(manifests: Manifests, language: str) -> list[Asked]:
    """The versions that are named outright, the most telling first."""
    found = []
    for path, text in _of_the_main_project(manifests, language):
        name = posixpath.basename(path)
        for order, (names, before) in enumerate(_EXACT[language]):
            if re.fullmatch(names, name):
                # A Dockerfile's last stage is the one that runs.
                numbers = re.findall(before + _NUMBER[language], _expanded(text), re.MULTILINE)
                for number in numbers[-1:] if names == _DOCKERFILE else numbers[:1]:
                    found.append(((path.count("/"), order, len(path)), Asked(number, path)))
    return [asked for _, asked in sorted(found, key=lambda pair: pair[0])]


def python_ranges(manifests: Manifests) -> Iterator[tuple[SpecifierSet, str]]:
    for path, text in _of_the_main_project(manifests, "python"):
        if posixpath.basename(path) in ("pyproject.toml", "setup.py", "setup.cfg"):
            key = r"(?:\brequires-python|\bpython_requires|^python(?= *= *[\"']))"
            for written in re.findall(rf"{key} *= *[\"']?([\d<>=!~^][\d<>=!~^*., |]{{0,200}})", text, re.MULTILINE)[:1]:
                with suppress(*MALFORMED):
                    yield SpecifierSet(poetry_range(re.sub(r"^ *(\d\.\d+) *$", r"\1.*", written))), path


def node_majors(manifests: Manifests) -> tuple[list[int], str] | None:
    """The major versions that the first `engines` admits."""
    for path, text in _of_the_main_project(manifests, "node"):
        with suppress(*MALFORMED):
            if posixpath.basename(path) == "package.json":
                choices = json.loads(text)["engines"]["node"][:200].split("||")
                return [major for major in range(4, 41) if any(_admits(each, major) for each in choices)], path
    return None


def _admits(wanted: str, major: int) -> bool:
    clauses = re.findall(r"([<>=^~]*)\s*v?(\d+)((?:\.[\dx*]+)*)", re.sub(r"(\S+) +- +", r">=\1 <=", wanted))
    for operator, number, rest in clauses:
        first = int(number)
        low = first + (operator == ">" and not rest) if operator[:1] != "<" else 0
        high = first - (operator == "<" and not rest.strip(".0x*")) if operator[:1] != ">" else major
        if not low <= major <= high:
            return False
    return True


def services(manifests: Manifests, packages: Iterable[str]) -> dict[str, Asked]:
    """`packages` are the names of those that the target asks for itself."""
    found: dict[str, Asked] = {}
    texts = {path: re.sub(r"(?m)^[ \t]*#.*", "", text) for path, text in manifests.set_up.items()}
    for service, drivers in _DRIVERS.items():
        image = rf"^ *image: *[\"']?(?:\S*/)?(?:{_IMAGES[service]})(?::(?:pg)?(\d{{0,2}})|[\"']? *$)"
        composed = [
            Asked(number, path)
            for path, text in texts.items()
            if re.fullmatch(_COMPOSE, posixpath.basename(path))
            for number in re.findall(image, _expanded(text), re.MULTILINE)
        ]
        driven = [Asked("", f"the package {name}") for name in packages if re.fullmatch(drivers, name)]
        addressed = [Asked("", path) for path, text in texts.items() if re.search(_ADDRESSES[service], text)]
        if reasons := composed + driven + addressed:
            found[service] = reasons[0]
    return found


def _of_the_main_project(manifests: Manifests, language: str) -> Iterator[tuple[str, str]]:
    """Leaves out the folders of examples and tools, which have manifests of their own, deeper than the first."""
    folders = [
        posixpath.dirname(path) + "/"
        for path in manifests.texts
        if re.fullmatch(_MANIFESTS[language], posixpath.basename(path))
    ]
    depth = {folder: 0 if folder == "/" else folder.count("/") for folder in folders}
    # A root that only gathers the projects below it does not hide them.
    gathers = re.search(r"tool\.uv\.workspace", manifests.texts.get("pyproject.toml", "")) and language == "python"
    apart = () if gathers else tuple(folder for folder in folders if depth[folder] > min(depth.values()))
    for path, text in (manifests.texts | manifests.set_up).items():
        if not path.startswith(apart):
            yield path, text


def _expanded(text: str) -> str:
    """With the defaults of variables, and the names of Node's long-term releases, written out."""
    values = dict(re.findall(r"(?m)^ARG +(\w+)=[\"']?([^\s\"']{1,100})", text))
    text = re.sub(r"\$\{?(\w+)(?::?-([^}\s]{0,100}))?\}?", lambda use: str(values.get(use[1], use[2] or "")), text)
    return re.sub(rf"(?:lts/|(?<=node:))({'|'.join(_NODE_NAMES)})", lambda name: str(_NODE_NAMES[name[1]]), text)
