"""Which of a target's files an import names. The survey and the analyst both ask here.

A target does not say how it is run, so its search path is inferred from its layout. Paths come in and go out as the
manifest has them. Inside, they start with the folders above the target, since an import may name those too.
"""

import json
import posixpath
import re
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.source.text import read_text

_OTHER_PROJECTS_MAX = 100  # a name that more folders than this hold says nothing of which is meant
# Projects name their adapters after libraries, and import the real one in the module next door.
_PYTHON_LIBRARIES = sys.stdlib_module_names | {
    *("aiohttp", "click", "django", "fastapi", "flask", "jinja2", "requests", "rest_framework", "starlette"),
    *("tornado", "yaml"),
}
_SCRIPT_ENDINGS = (".js", ".ts", ".mjs", ".cjs", ".tsx", ".jsx", ".mts", ".cts")
PYTHON_PACKAGING = ("pyproject.toml", "setup.py", "setup.cfg")
_BUILDS_A_SITE = re.compile(r"\b(?:next|nuxt|react-scripts) (?:start|dev)\b|\bremix-serve\b")
_OFFERING = ("main", "module", "exports", "bin", "files")
_EXTENDS_MAX = 5
_DECLARES_A_PACKAGE = re.compile(r"\bsetup\(|^\[(?:project|metadata|tool\.poetry|tool\.flit\.metadata)\]", re.MULTILINE)
_STRING = r'("(?:\\.|[^"\\])*")'
_COMMENT, _LAST_COMMA = re.compile(rf"{_STRING}|//.*|/\*(?s:.*?)\*/"), re.compile(rf"{_STRING}|,(?=\s*[}}\]])")


class Location(Struct, frozen=True):
    root: Path  # of the snapshot's tree, for the files that configure imports
    folder: str  # as `Manifest.folder`


class Package(Struct, frozen=True):
    """What an import names in the target."""

    files: tuple[str, ...]  # one module, or all of a Go package; none for a bare folder
    folders: tuple[str, ...] = ()  # where the modules under it are; only `Imports` can read these
    library: str = ""  # if the import may as well mean something installed, its name


def _folders_above(path: str) -> Iterator[str]:
    while path:
        yield (path := path.rpartition("/")[0])


def _joined(*parts: str) -> str:
    return "/".join(filter(None, parts))


def _unsure(found: Package | None, name: str) -> Package | None:
    return found and replace(found, library=name)


class Imports(ABC):
    """The imports among the files of one language."""

    separator: ClassVar[str] = "/"
    exports: ClassVar[str] = ""  # a module offers NAME as the variable `exports + NAME` of its lowered tree

    def __init__(self, paths: Iterable[str], location: Location) -> None:
        self.location = location
        self._files = {_joined(location.folder, path): path for path in paths}
        self._found: dict[tuple[str, str], Package | None] = {}
        self._inside: dict[str, set[str]] = defaultdict(set)
        for path in self._files:
            for folder in _folders_above(path):
                self._inside[folder].add(path.rpartition("/")[2])
                path = folder

    def find(self, name: str, importer: str) -> Package | None:
        """None for what is outside the target. `name` is spelt as in the source."""
        if (name, importer) not in self._found:
            self._found[name, importer] = self._find(name, _joined(self.location.folder, importer))
        return self._found[name, importer]

    def is_own(self, name: str) -> bool:
        """Whether an import can only mean a module of the target, found or not."""
        return name.startswith((".", "@/", "~/"))

    def is_published(self, path: str) -> bool:
        """Whether the settings nearest to a module say that others install and import it."""
        return False

    def submodule(self, package: Package, name: str) -> Package | None:
        """The module that `package.name` is, in a language where a module is a member of its package."""
        return None

    def modules_in(self, package: Package) -> dict[str, Package]:
        """What an import may mean when its last part is computed."""
        entries = {name for folder in package.folders for name in self._inside[folder]}
        names = sorted(entries | {posixpath.splitext(name)[0] for name in entries})
        found = {name: self._first([_joined(folder, name) for folder in package.folders]) for name in names}
        return {name: module for name, module in found.items() if module}

    @abstractmethod
    def _find(self, name: str, importer: str) -> Package | None: ...

    @abstractmethod
    def _files_at(self, stem: str) -> list[str]:
        """The files of the module that has this path, but for an ending."""

    def _first(self, stems: Sequence[str]) -> Package | None:
        """The first of these that is a module. Failing that, all that are folders, as one."""
        for stem in stems:
            if files := self._files_at(stem):
                return Package(tuple(self._files[path] for path in files), (stem,) if stem in self._inside else ())
        folders = tuple(dict.fromkeys(stem for stem in stems if stem in self._inside))
        return Package((), folders) if folders else None

    def _own_folders_above(self, path: str) -> list[str]:
        return [folder for folder in _folders_above(path) if len(folder) >= len(self.location.folder)]


class PythonImports(Imports):
    separator = "."

    def is_own(self, name: str) -> bool:
        top, dot, _ = name.partition(".")
        is_inside = dot and top not in _PYTHON_LIBRARIES and self._is_package(_joined(self.location.folder, top))
        return not top or bool(is_inside)

    def is_published(self, path: str) -> bool:
        settings = (self.location.root / folder / name for folder in _folders_above(path) for name in PYTHON_PACKAGING)
        return any(each.is_file() and _DECLARES_A_PACKAGE.search(read_text(each)) for each in settings)

    def submodule(self, package: Package, name: str) -> Package | None:
        found = self._first([_joined(folder, name) for folder in package.folders])
        return _unsure(found, package.library and f"{package.library}.{name}")

    def _files_at(self, stem: str) -> list[str]:
        return [path for path in (_joined(stem, "__init__.py"), f"{stem}.py") if path in self._files][:1]

    def _is_package(self, folder: str) -> bool:
        return _joined(folder, "__init__.py") in self._files

    def _find(self, name: str, importer: str) -> Package | None:
        stem, above = name.lstrip(".").replace(".", "/"), list(_folders_above(importer))
        if dots := len(name) - len(name.lstrip(".")):
            return self._first([_joined(folder, stem) for folder in above[dots - 1 : dots]])

        def under(roots: Iterable[str], stem: str = stem) -> Package | None:
            return self._first([each for root in roots if f"{(each := _joined(root, stem))}.py" != importer])

        top, _, rest = stem.partition("/")
        own = self._own_folders_above(importer)
        projects = [root for folder in own if not self._is_package(folder) for root in (folder, _joined(folder, "src"))]
        roots = [root for root in projects if not self._is_package(root)]
        if (found := under(roots)) and found.files:
            return _unsure(found, name) if top in _PYTHON_LIBRARIES else found
        if top in _PYTHON_LIBRARIES:
            return None
        # Less surely, the path holds the folder of a package in which a script is run, the folder above a target that
        # is itself a package, or another project that is installed.
        is_package = self._is_package(self.location.folder)
        near, far = under([*roots, *own]), under(self._nearest(top, importer))
        if is_package and (outer := under(above[len(own) :])):
            near = Package(near.files or outer.files, near.folders + outer.folders) if near else outer
        if near and not near.files and far:  # a project's folder that is named after its package, or one namespace
            is_inside = far.files and any(each.startswith(f"{near.folders[0]}/") for each in far.folders)
            near = far if is_inside else Package((), near.folders + far.folders)
        # The target may be a package that was checked out under another name.
        return _unsure(near or far or (under(own[-1:], rest) if is_package and rest else None), name)

    @cached_property
    def _holders(self) -> dict[str, list[str]]:
        """For each name of a module or folder, the folders that hold one and are no packages."""
        holders = defaultdict(list)
        for folder, names in sorted(self._inside.items()):
            for name in () if self._is_package(folder) else names:
                holders[name.removesuffix(".py")].append(folder)
        return holders

    def _nearest(self, name: str, importer: str) -> list[str]:
        folders = found if len(found := self._holders.get(name, [])) <= _OTHER_PROJECTS_MAX else []
        return sorted(folders, key=lambda folder: -len(posixpath.commonpath([folder, importer])))


def _pairs(table: object, folder: str) -> list[tuple[str, str]]:
    """Each pattern of a table of aliases, with each path that it gives."""
    return [
        (pattern, _joined(folder, target))
        for pattern, targets in (table.items() if isinstance(table, dict) else ())
        for target in (targets if isinstance(targets, list) else [targets])
        if isinstance(target, str)
    ]


class ScriptImports(Imports):
    """JavaScript's and TypeScript's, in either module system."""

    exports = "exports."

    def _files_at(self, stem: str) -> list[str]:
        bare = re.sub(r"\.[cm]?jsx?$", "", stem)  # TypeScript names a file as it will be once it is compiled
        tried = (stem, *(start + ending for start in (bare, _joined(stem, "index")) for ending in _SCRIPT_ENDINGS))
        return [path for path in tried if path in self._files][:1]

    def _find(self, name: str, importer: str) -> Package | None:
        if name.partition("/")[0] not in (".", ".."):
            if found := self._first(self._configured(name, importer)):
                return found
            found = self._first(self._aliased(name, importer))
            return found if name.startswith(("@/", "~/")) else _unsure(found, name)
        stem = posixpath.normpath(f"/{posixpath.dirname(importer)}/{name}").lstrip("/")
        if name.rpartition("/")[2] in ("", ".", ".."):  # the folder, even beside a file of its name
            index = self._first([_joined(stem, "index")])
            return Package(index.files if index else (), (stem,)) if stem in self._inside else None
        return self._first([stem])

    def is_published(self, path: str) -> bool:
        above = self._own_folders_above(_joined(self.location.folder, path))
        found = (self._settings(_joined(folder, name)) for folder in above for name in ("package.json", "bower.json"))
        settings = next((each for each in found if each.keys() - {"type"}), {})
        if _BUILDS_A_SITE.search(str(settings.get("scripts"))) and settings.keys().isdisjoint(_OFFERING):
            return False
        if settings.get("private"):  # a package may be published from what is built of it
            return "main" in settings and "repository" in settings
        return "version" in settings or "main" in settings

    def _configured(self, name: str, importer: str) -> list[str]:
        """Where the `paths` and `imports` of the folders above send a name, or a package of the workspace."""
        tables = [self._aliases_in(folder) for folder in self._own_folders_above(importer)]
        stems = []
        for pattern, target in (each for table in (*tables, self._workspace) for each in table):
            start, star, end = pattern.partition("*")
            if name == pattern or (star and name.startswith(start) and name.endswith(end)):
                stems.append(target.replace("*", name[len(start) : len(name) - len(end)]))
        return [posixpath.normpath(f"/{stem}").lstrip("/") for stem in stems]

    def _aliases_in(self, folder: str) -> list[tuple[str, str]]:
        if folder not in self._aliases:
            found = _pairs(self._settings(_joined(folder, "package.json")).get("imports"), folder)
            for name in ("tsconfig.json", "jsconfig.json"):
                path = _joined(folder, name)
                for _ in range(_EXTENDS_MAX):
                    settings, home = self._settings(path), posixpath.dirname(path)
                    if isinstance(options := settings.get("compilerOptions"), dict):
                        base = _joined(home, str(options.get("baseUrl", "")))
                        found += _pairs(options.get("paths"), base)
                        found += [("*", _joined(base, "*"))] * ("baseUrl" in options)
                    if not isinstance(extended := settings.get("extends"), str):
                        break
                    path = posixpath.normpath(_joined(home, extended.removesuffix(".json") + ".json"))
            self._aliases[folder] = found
        return self._aliases[folder]

    @cached_property
    def _aliases(self) -> dict[str, list[tuple[str, str]]]:
        return {}

    @cached_property
    def _workspace(self) -> list[tuple[str, str]]:
        found = []
        for folder in sorted(folder for folder in self._inside if len(folder) > len(self.location.folder)):
            settings = self._settings(_joined(folder, "package.json"))
            if isinstance(name := settings.get("name"), str):
                found += _pairs(
                    {name: [settings.get("main"), "src/index", "index"], f"{name}/*": ["*", "src/*"]}, folder
                )
        return found

    def _settings(self, path: str) -> dict[str, object]:
        """A JSON file of the target that may have comments. One that cannot be read sets nothing."""
        inside = path[len(self.location.folder) :].lstrip("/")
        if not path.startswith(self.location.folder) or ".." in inside.split("/"):
            return {}
        try:
            found = json.loads(_LAST_COMMA.sub(r"\1", _COMMENT.sub(r"\1", read_text(self.location.root / inside))))
        except (OSError, ValueError, RecursionError):
            return {}
        return found if isinstance(found, dict) else {}

    def _aliased(self, name: str, importer: str) -> list[str]:
        """Where a name that is not relative may lead, by the usual aliases for a project's own root."""
        if name.startswith(("@/", "~/")):
            return [
                _joined(folder, src, name[2:]) for folder in self._own_folders_above(importer) for src in ("src", "")
            ]
        return [_joined(folder, name) for folder in _folders_above(importer)] if "/" in name else []


class GoImports(Imports):
    def _files_at(self, stem: str) -> list[str]:
        paths = (_joined(stem, name) for name in sorted(self._inside.get(stem, ())))
        return [path for path in paths if path in self._files]

    def _find(self, name: str, importer: str) -> Package | None:
        if name == ".":
            return self._first([posixpath.dirname(importer)])
        above, starts = list(_folders_above(importer)), [name, *_folders_above(name)][:-1]
        if start := next((start for start in starts if start in self._modules), None):
            return self._first([_joined(self._modules[start], name[len(start) + 1 :])])
        if name.startswith("net/") or not set(above).isdisjoint(self._modules.values()):
            return None
        # The target is a part of a module whose name is not known.
        ends = [name[len(start) + 1 :] for start in reversed(starts[1:])]
        found = self._first([_joined(folder, end) for end in ends for folder in above])
        return _unsure(found, name) if found and found.files else None

    @cached_property
    def _modules(self) -> dict[str, str]:
        """The folder of each `go.mod`, by the name that it declares."""
        modules, own = {}, self.location.folder
        for folder in sorted(folder for folder in self._inside if len(folder) >= len(own)):
            path = self.location.root / folder[len(own) :].lstrip("/") / "go.mod"
            if path.is_file() and (declared := re.search(r'^module\s+"?([^\s"]+)', read_text(path), re.MULTILINE)):
                modules[declared[1]] = folder
        return modules
