"""The Python packages that manifests ask for. Only names, versions, extras and markers are taken: never an address."""

import ast
import configparser
import json
import posixpath
import re
import tomllib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any

from msgspec import Struct
from packaging.requirements import InvalidRequirement, Requirement

from sandbox.manifests import Manifests

_ARCHIVES = (".whl", ".zip", ".tar.gz", ".tgz", ".tar.bz2")
_FOR_DEVELOPERS = re.compile(r"(?<![a-z])(dev(elop(ment)?)?|test(s|ing)?|lint(ing)?|docs?|ci)(?![a-z])")
# A manifest is whatever its author typed: any shape may come where a table or a string should.
MALFORMED = (ValueError, TypeError, AttributeError, KeyError, SyntaxError, RecursionError, configparser.Error)
OURS, WEAKEST = "vulnhunt", 1000  # the origin and usual rank of what we add ourselves


class Want(Struct, frozen=True):
    requirement: Requirement
    origin: str
    rank: int  # the lowest wins: the operator's is -2, and a manifest's is its depth, or one more for developers'


class Wants(Struct, frozen=True):
    """Earlier ones win where two disagree."""

    required: tuple[Want, ...]
    locked: tuple[Want, ...]  # versions to use if the package turns out to be needed


def parse(text: str) -> Requirement:
    try:
        requirement = Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"{_shown(text)} is not a requirement") from None
    if requirement.url or requirement.name.endswith(_ARCHIVES):
        raise ValueError(f"{_shown(text)} names a file or an address")
    return requirement


def gather(manifests: Manifests, extra: Sequence[Requirement], notes: list[str]) -> Wants:
    required = [Want(requirement, "--with", -2) for requirement in extra]
    locked: list[Want] = []
    for path, text in manifests.texts.items():
        name = posixpath.basename(path)
        if name.endswith(".json") or name == "yarn.lock":
            continue
        is_lock = name.endswith(".lock") or path in manifests.constraints
        try:
            lines = list(_READERS.get(name, _requirements_file)(text))
        except MALFORMED as error:
            notes.append(f"{path}: not understood, so not used ({type(error).__name__}: {str(error)[:100]})")
            continue
        alone = name == "Pipfile.lock" and path.removesuffix(".lock") not in manifests.texts
        rank = path.count("/") + bool(_FOR_DEVELOPERS.search(name))
        for line in lines:
            if requirement := _from_line(str(line), path, notes):
                (locked if is_lock and not alone else required).append(Want(requirement, path, rank))
    return Wants(tuple(required), tuple(locked))


def _from_line(line: str, path: str, notes: list[str]) -> Requirement | None:
    with suppress(ValueError):
        return parse(line)
    if re.fullmatch(r"(file:)?\.[./]*(\[.*\])?", line):
        return None  # the target itself
    if re.search(r"/|\\|@", line) or line.endswith(_ARCHIVES):
        # The index's package of that name may be a stranger's, so fetching it is for the operator to decide.
        named = re.search(r"[#&]egg=([\w.-]+)|^([\w.-]+)\s*(?:\[.*?\])?\s*@", line)
        name = (named[1] or named[2]) if named else None
        advice = f"; --with {name} gets the index's" if name else ""
        notes.append(f"{name or _shown(line)}: left out, as {path} takes it from a path or an address{advice}")
    elif near := re.match(r"([A-Za-z0-9][\w.-]*[A-Za-z0-9])\s*(?:=\s*(\d[\d.]*\d)|[<>=~!])", line):
        # Older installers took such versions, and so does conda.
        requirement = parse(f"{near[1]}=={near[2]}" if near[2] and ".." not in near[2] else near[1])
        notes.append(f"{path}: {_shown(line)} is not a requirement; read as {requirement}")
        return requirement
    else:
        notes.append(f"{path}: {_shown(line)} is not a requirement; left out")
    return None


def _shown(line: str) -> str:
    return repr(re.sub(r"//[^/@\s]*@", "//", line).partition("?")[0][:120])


def _requirements_file(text: str) -> Iterator[str]:
    for raw in re.sub(r"(?m)(^|\s)#.*", "", text).replace("\\\n", " ").split("\n"):
        line = " ".join(raw.replace("\ufeff", "").replace("\x1a", "").split())[:2000]
        line = re.sub(r"^(-e|--editable)[ =]*", "", line)
        if line and not line.startswith("-"):
            yield line.partition(" --")[0]


def _pyproject(text: str) -> Iterator[str]:
    document = tomllib.loads(text)
    yield from _strings(document.get("project", {}).get("dependencies", []))
    for name, wanted in document.get("tool", {}).get("poetry", {}).get("dependencies", {}).items():
        if name != "python":
            yield from _table_entry(name, wanted[-1] if isinstance(wanted, list) and wanted else wanted)


def _pipfile(text: str) -> Iterator[str]:
    for name, wanted in tomllib.loads(text).get("packages", {}).items():
        yield from _table_entry(name, wanted)


def _pipfile_lock(text: str) -> Iterator[str]:
    for name, wanted in json.loads(text).get("default", {}).items():
        yield from _table_entry(name, wanted)


def _table_entry(name: str, wanted: Any) -> Iterator[str]:
    """A dependency as Poetry and Pipenv write it."""
    table = {"version": wanted} if isinstance(wanted, str) else wanted
    if table.get("optional") or table.get("path") == ".":
        return
    if table.keys() & {"git", "path", "url", "file"}:
        yield f"{name} @ elsewhere"
        return
    extras = f"[{','.join(table['extras'])}]" if table.get("extras") else ""
    marker = f"; {table['markers']}" if table.get("markers") else ""
    yield f"{name}{extras}{poetry_range(table.get('version', ''))}{marker}"


def poetry_range(text: str) -> str:
    """In the standard's form. Of alternatives, the last is taken."""
    return ",".join(_clause(*clause) for clause in re.findall(r"([<>=!~^]*)\s*(\d[^\s,]*)", text.split("|")[-1]))


def _clause(operator: str, version: str) -> str:
    if operator not in ("^", "~"):
        return f"{'==' if operator in ('', '=') else operator}{version}"
    numbers = [int(number) for number in re.findall(r"\d+", re.split(r"[^\d.]", version)[0])]
    fixed = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1) if operator == "^" else 1
    *kept, last = numbers[: fixed + 1]
    return f">={version.removesuffix('.*')},<{'.'.join(map(str, (*kept, last + 1)))}"


def _toml_lock(text: str) -> Iterator[str]:
    for package in tomllib.loads(text).get("package", []):
        source = package.get("source", {})
        if "version" in package and (not source or "registry" in source or source.get("type") == "legacy"):
            yield f"{package['name']}=={package['version']}"


def _setup_cfg(text: str) -> Iterator[str]:
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.read_string(text)
    listed = parser.get("options", "install_requires", fallback="")
    if not listed.strip().startswith("file:"):
        yield from _requirements_file(listed)


def _setup_py(text: str) -> Iterator[str]:
    """A literal `install_requires`, also through one variable. The file is parsed, never run."""
    if "install_requires" not in text:
        return
    with warnings.catch_warnings(action="ignore"):
        nodes = list(ast.walk(ast.parse(text)))
    values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    for node in nodes:
        if isinstance(node, ast.keyword) and node.arg == "install_requires":
            try:
                yield from _strings(ast.literal_eval(values.get(ast.unparse(node.value), node.value)))
            except ValueError:
                raise ValueError("install_requires is computed") from None


def _strings(listed: Any) -> Iterator[str]:
    return _requirements_file(listed if isinstance(listed, str) else "\n".join(listed))


_READERS: dict[str, Callable[[str], Iterator[str]]] = {
    "pyproject.toml": _pyproject,
    "Pipfile": _pipfile,
    "Pipfile.lock": _pipfile_lock,
    "setup.cfg": _setup_cfg,
    "setup.py": _setup_py,
    **dict.fromkeys(("poetry.lock", "pdm.lock", "uv.lock"), _toml_lock),
}
