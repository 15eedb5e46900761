"""The target's modules: which file an import means, and the scopes in which names are looked up."""

from __future__ import annotations

import posixpath
import re
import sys
from collections.abc import Mapping

import msgspec

from vulnhunt.analyst.flow.values import HOLE, Package, Referent, Value
from vulnhunt.source.lowering import tree

_DECODER = msgspec.msgpack.Decoder(tree.Module)
_CODE = re.compile(r"\.(py|[cm]?[jt]sx?)$")  # what an import can name
_FOLDER_MODULES = ("__init__", "index")


class Scope:
    """The variables of one definition.

    A running function sets them as it goes. A module, a class, or a function that is only known as the home of another
    is `lazy`: each of its names is worked out when first needed, from the statements that bind it.
    """

    def __init__(self, module: tree.Module, index: int, parent: Scope | None, *, lazy: bool = False) -> None:
        self.module, self.index, self.parent = module, index, parent
        self.definition = module.definitions[index]
        self.variables: dict[str, Value] = {}
        self.pending: dict[str, list[tree.Node]] = {}
        self.running = False
        for statement in tree.flattened(self.definition.body) if lazy else ():
            for name in tree.bound_names(statement):
                self.pending.setdefault(name, []).append(statement)


def _stem(path: str) -> str:
    folder, name = posixpath.split(posixpath.splitext(path)[0])
    return folder if name in _FOLDER_MODULES else posixpath.join(folder, name)


class Program:
    def __init__(self, lowered: Mapping[str, bytes]) -> None:
        self._lowered = lowered
        self._scopes: dict[tuple[str, int], Scope] = {}
        self._files = {(_stem(path), path.endswith(".py")): path for path in lowered if _CODE.search(path)}
        self._children: dict[str, set[str]] = {}
        self._by_name: dict[str, set[str]] = {}
        self._imports: dict[tuple[str, str], Referent] = {}
        for stem, _ in self._files:
            while stem:
                folder, name = posixpath.split(stem)
                self._children.setdefault(folder, set()).add(name)
                self._by_name.setdefault(name, set()).add(folder)
                stem = folder

    def scope(self, path: str, index: int = 0) -> Scope:
        """The lazy scope of a definition."""
        if (path, index) not in self._scopes:
            module = self.scope(path).module if index else _DECODER.decode(self._lowered[path])
            parent = self.scope(path, module.definitions[index].parent) if index else None
            self._scopes[path, index] = Scope(module, index, parent, lazy=True)
        return self._scopes[path, index]

    def top_level(self, package: Package, family: str) -> Scope | None:
        path = self._files.get((package.stem, family == "python"))
        return self.scope(path) if path else None

    def child(self, package: Package, name: str) -> Package | None:
        return Package(posixpath.join(package.stem, name)) if name in self._children.get(package.stem, ()) else None

    def imported(self, name: str, module: tree.Module) -> Referent:
        if (key := (name, module.path)) not in self._imports:
            find = self._python_import if module.family == "python" else self._javascript_import
            self._imports[key] = find(name, module.path)
        return self._imports[key]

    def matching(self, text: str, module: tree.Module) -> list[Referent]:
        """The modules that a computed import may mean, when only its last part is unknown."""
        start, _, last = text.rpartition("." if module.family == "python" else "/")
        package = self.imported(start, module) if start and HOLE not in start else None
        if not isinstance(package, Package):
            return []
        names = sorted(self._children.get(package.stem, ()))
        return [Package(posixpath.join(package.stem, name)) for name in names if fits(name, last)]

    def _exists(self, stem: str) -> bool:
        folder, name = posixpath.split(stem)
        return not stem or name in self._children.get(folder, ())

    def _python_import(self, name: str, importer: str) -> Referent:
        here, relative = posixpath.dirname(importer), name.lstrip(".").replace(".", "/")
        if dots := len(name) - len(name.lstrip(".")):
            stem = posixpath.normpath(posixpath.join(here, *[".."] * (dots - 1), relative)).removeprefix(".")
            return Package(stem) if self._exists(stem) else "?" + relative.replace("/", ".")
        top = name.partition(".")[0]
        folders = self._by_name.get(top, set()) if top not in sys.stdlib_module_names else set()
        above = [here]
        while above[-1]:
            above.append(posixpath.dirname(above[-1]))
        # Nearest first. A package's folder is on no import path, unless a script in it is run.
        for folder in [*(each for each in above if each in folders), *(sorted(folders) if len(folders) < 20 else ())]:
            stem = posixpath.join(folder, relative)
            inside_package = self._files.get((folder, True), "").endswith("__init__.py")
            if inside_package and folder not in (here, ""):
                continue
            is_module = (stem, True) in self._files or (folder in above and self._exists(stem))
            if is_module and stem != _stem(importer) and not (inside_package and top in _FRAMEWORKS):
                return Package(stem)
        return name

    def _javascript_import(self, name: str, importer: str) -> Referent:
        wanted, folder = re.sub(r"(/index)?(\.[cm]?[jt]sx?)?$", "", name), posixpath.dirname(importer)
        if name.startswith("."):
            stem = posixpath.normpath(posixpath.join(folder, wanted))
            return Package("" if stem == "." else stem)
        while name.startswith(("@/", "~/", "src/")):  # the usual aliases for a project's own root
            for start in (posixpath.join(folder, "src"), folder):
                if self._exists(stem := posixpath.join(start, wanted.partition("/")[2])):
                    return Package(stem)
            if not folder:
                break
            folder = posixpath.dirname(folder)
        return name.removeprefix("node:").replace("/", ".")


# Projects name their adapter modules after these, and import the real one in the module next door.
_FRAMEWORKS = frozenset({"flask", "django", "fastapi", "starlette", "tornado", "aiohttp", "requests", "yaml", "jinja2"})


def fits(name: str, text: str) -> bool:
    """Whether a partly known text may be this name."""
    if HOLE not in text:
        return name == text
    return name.startswith(text.partition(HOLE)[0]) and name.endswith(text.rpartition(HOLE)[2])
