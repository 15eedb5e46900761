"""What a name stands for, across the files of a target."""

import posixpath
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator

from vulnhunt.source.surveying.terms import Module, Modules, Term

_STEPS_MAX = 40
_SCRIPT_ENDINGS = [
    f"{index}.{suffix}" for index in ("", "/index") for suffix in ("js", "ts", "mjs", "cjs", "tsx", "jsx")
]
# A target's own `flask.py` or `django/` folder is an adapter far more often than a copy of the framework.
_FRAMEWORKS = {"flask", "django", "fastapi", "starlette", "aiohttp", "tornado", "http", "rest_framework", "click"}


def _folders_above(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition("/")[0]
        yield f"{path}/" if path else ""


class Project:
    def __init__(self, modules: Modules) -> None:
        self.modules = modules
        self._resolved: dict[Term, Term] = {}
        self._unbound: dict[tuple[str, str, str], Term] = {}
        self._module_terms: dict[str, Term] = {}
        self._member_names: dict[str, dict[str, list[str]]] = {}
        self._depth = 0
        self._python_folders: set[str] = set()
        self._importable: dict[str, str] = {}
        self._go_packages: dict[str, dict[str, list[Term]]] = defaultdict(dict)
        for path, module in modules.items():
            if module.language == "go":
                own = {name: values for name, values in module.values.items() if values[0].kind != "import"}
                self._go_packages[posixpath.dirname(path)].update(own)
            elif module.language == "python":
                self._python_folders.update(_folders_above(path))
                for root in _folders_above(path):
                    if f"{root}__init__.py" not in modules:
                        stem = path.removesuffix(".py").removesuffix("/__init__")
                        self._importable.setdefault(stem.removeprefix(root), stem)

    def of_language(self, *languages: str) -> list[Module]:
        return [module for module in self.modules.values() if module.language in languages]

    def resolve(self, term: Term) -> Term:
        """The definition, literal, call or foreign name behind a term; the same object for the same thing."""
        if term.kind not in ("name", "member", "call", "import"):
            return term
        if term not in self._resolved:
            if self._depth > _STEPS_MAX:
                return term
            self._resolved[term] = term  # what a cycle finds
            self._depth += 1
            self._resolved[term] = self._step(term)
            self._depth -= 1
        return self._resolved[term]

    def _step(self, term: Term) -> Term:
        if term.kind == "import":
            return self.imported(term.text, term.path)
        if term.kind == "call":
            if term.callee.spelling == "require" and term.parts[1:] and term.parts[1].kind == "text":
                return self._required(self.imported(term.parts[1].text, term.path))
            callee = self.resolve(term.callee)
            if callee.kind == "function" and (results := self.members(callee, "return")):
                return self.resolve(results[-1])
            return term
        if bound := self.bindings(term):
            # In the scope that binds it, a name means its latest binding so far; from any other, its last.
            value = bound[bisect_left(bound, term.first, key=lambda each: each.last) - 1]
            if (term.kind, term.path, term.scope) != ("name", value.path, value.scope):
                value = bound[-1]
            # `app = Middleware(app)` is still the first app, and `X = None` is only a placeholder.
            if value.kind == "other" or any(part.spelling == term.spelling for part in value.parts[1:]):
                value = next((other for other in bound if other.kind != "other"), value)
            return self.resolve(value)
        if term.kind == "member" and (owner := self.resolve(term.parts[0])).kind == "foreign":
            return Term("foreign", term.path, text=f"{owner.text}.{term.text}")
        return self._unbound.setdefault((term.path, term.scope, term.spelling), term)

    def _required(self, module: Term) -> Term:
        exported = (
            self.modules[module.path].values.get("exports")
            if module.text == "script" and module.kind == "module"
            else None
        )
        whole = self.resolve(exported[-1]) if exported else module
        return whole if whole.kind in ("call", "function", "class") else module

    def bindings(self, term: Term) -> list[Term]:
        """Everything that is assigned or added to a name."""
        if term.kind == "member":
            return self.members(self.resolve(term.parts[0]), term.text)
        module, scope = self.modules[term.path], term.scope
        while scope:
            if found := module.values.get(f"{scope}.{term.text}"):
                return found
            if term.text in ("self", "cls", "this"):
                outer = module.values.get(scope, [term])[-1]
                if outer.kind == "class" or (term.text == "this" and "." not in scope and outer is not term):
                    return [outer]
            scope = scope.rpartition(".")[0]
        return self._top_level(module, term.text, set())

    def _top_level(self, module: Module, name: str, seen: set[str]) -> list[Term]:
        if found := module.values.get(name):
            return found
        if module.language == "go":
            return self._go_packages[posixpath.dirname(module.path)].get(name, [])
        seen.add(module.path)
        for star in module.stars[:_STEPS_MAX]:
            other = self.modules.get(source.path) if (source := self.resolve(star)).kind == "module" else None
            if (
                other
                and other.path not in seen
                and len(seen) < _STEPS_MAX
                and (found := self._top_level(other, name, seen))
            ):
                return found
        return []

    def members(self, owner: Term, name: str) -> list[Term]:
        if owner.kind == "module":
            return self._module_members(owner, name)
        if owner.kind == "mapping":
            return [found] if (found := owner.keyword(name)) else []
        if owner.kind in ("call", "parameter") and owner.parts:  # an instance, of what was called or of its type
            owner = self.resolve(owner.parts[0])
        for holder in self.lineage(owner) if owner.kind in ("class", "function") else ():
            if holder.kind not in ("class", "function"):
                continue
            module = self.modules[holder.path]
            values = self._go_packages[posixpath.dirname(holder.path)] if module.language == "go" else module.values
            if members := values.get(f"{holder.text}.{name}"):
                return members
        return []

    def member_names(self, definition: Term) -> list[str]:
        if definition.path not in self._member_names:
            by_owner = self._member_names[definition.path] = defaultdict(list)
            for owner, _, name in (dotted.rpartition(".") for dotted in self.modules[definition.path].values):
                by_owner[owner].append(name)
        return self._member_names[definition.path][definition.text]

    def _module_members(self, owner: Term, name: str) -> list[Term]:
        if owner.text == "go":
            return self._go_packages[owner.path].get(name, [])
        module = self.modules.get(owner.path)
        if owner.text == "python":
            inner = self._python_module(f"{owner.path.removesuffix('__init__.py')}{name}")
            found = self._top_level(module, name, set()) if module else []
            # `from . import views` in a package's own __init__ binds the name to the submodule.
            is_submodule = all(value.kind in ("member", "import") and value.verb == name for value in found)
            if inner and is_submodule and not any(value.parts and value.parts[0].verb == name for value in found):
                return [inner]
            return found
        assert module
        if found := self._top_level(module, f"exports.{name}", set()):
            return found
        whole = [self.resolve(value) for value in module.values.get("exports", [])[-1:]]
        if name == "default":
            return whole or [owner]
        return self.members(whole[0], name) if whole and whole[0].kind != "module" else []

    def lineage(self, definition: Term) -> list[Term]:
        """A class and its bases, nearest first, whether they are the target's own or foreign."""
        found: list[Term] = []
        pending = [definition]
        while pending and len(found) < _STEPS_MAX:
            if (current := pending.pop()) not in found:
                found.append(current)
                if current.kind == "class":
                    bases = (base.parts[0] if base.kind == "list" and base.parts else base for base in current.parts)
                    pending += reversed([self.resolve(base) for base in bases])
        return found

    def _module(self, path: str, language: str) -> Term:
        return self._module_terms.setdefault(path, Term("module", path, text=language))

    def _python_module(self, stem: str) -> Term | None:
        folder = f"{stem}/" if stem else ""
        for path in (f"{folder}__init__.py", f"{stem}.py"):
            if path in self.modules:
                return self._module(path, "python")
        return self._module(folder, "python") if folder in self._python_folders else None

    def imported(self, name: str, importer: str) -> Term:
        language = self.modules[importer].language
        find = {"python": self._import_python, "go": self._import_go}.get(language, self._import_script)
        return find(name, importer) or Term("foreign", importer, text=name)

    def _import_python(self, name: str, importer: str) -> Term | None:
        stem, folders = name.lstrip(".").replace(".", "/"), list(_folders_above(importer))
        if dots := len(name) - len(name.lstrip(".")):
            return self._python_module(f"{folders[dots - 1]}{stem}".rstrip("/")) if dots <= len(folders) else None
        if stem.partition("/")[0] in _FRAMEWORKS:
            return None
        roots = sorted(folders, key=lambda folder: f"{folder}__init__.py" in self.modules)
        stems = [*(root + stem for root in roots), self._importable.get(stem, stem)]
        if "__init__.py" in self.modules and "/" in stem:  # the target is itself the package
            stems.append(stem.partition("/")[2])
        found = [module for module in map(self._python_module, stems) if module and module.path != importer]
        return min(found, key=lambda module: module.path.endswith("/"), default=None)

    def _import_script(self, name: str, importer: str) -> Term | None:
        if name.startswith("."):
            stems = [posixpath.normpath(posixpath.join(posixpath.dirname(importer), name))]
        else:
            inner = name.removeprefix("@/").removeprefix("~/")
            stems = [folder + inner for folder in _folders_above(importer)] if "/" in name else []
        for stem in stems:
            for path in (stem, *(stem.removesuffix(".js") + ending for ending in _SCRIPT_ENDINGS)):
                if (module := self.modules.get(path.removeprefix("./"))) and module.language != "python":
                    return self._module(module.path, "script")
        return None

    def _import_go(self, name: str, importer: str) -> Term | None:
        parts = name.split("/")
        folders = ("/".join(parts[start:]) for start in range(1, len(parts)))
        if parts[0] != "net":
            for folder in folders:
                for root in _folders_above(importer):
                    if root + folder in self._go_packages:
                        return self._module(root + folder, "go")
        return None

    def text(self, term: Term | None, depth: int = 0) -> str | None:
        """A term's value, where it is a constant string."""
        if term is None or depth > 8:
            return None
        if (term := self.resolve(term)).kind == "text":
            return term.text
        if term.kind != "sum":
            return None
        whole = ""
        for part in term.parts:
            if (piece := self.text(part, depth + 1)) is None or len(whole := whole + piece) > 1000:
                return None
        return whole

    def items(self, term: Term | None, seen: set[Term] | None = None) -> list[Term]:
        """The elements of a list, with all that is added to it. Anything else is its own only element."""
        seen = set() if seen is None else seen
        if term is None or term in seen:
            return []
        seen.add(term)
        if term.kind == "list":
            return list(term.parts)
        if term.kind == "sum" and not self._is_textual(term):
            return [item for part in term.parts for item in self.items(part, seen)]
        if term.kind in ("name", "member") and (bound := self.bindings(term)):
            if any(each.kind in ("list", "sum") and not self._is_textual(each) for each in map(self.resolve, bound)):
                return [item for value in bound for item in self.items(value, seen)]
        elif self.resolve(term).kind == "list":
            return self.items(self.resolve(term), seen)
        return [term]

    def _is_textual(self, term: Term) -> bool:
        return term.kind == "text" or (
            term.kind == "sum" and (any(map(self._is_textual, term.parts)) or self.text(term) is not None)
        )

    def texts(self, term: Term | None) -> list[str]:
        return [text for item in self.items(term) if (text := self.text(item)) is not None]

    def origin(self, term: Term) -> str:
        """The full foreign name of what is named or called, such as `flask.Blueprint`; or ""."""
        lineage = self.lineage(self.resolve(term.callee))
        return next((found.text for found in lineage if found.kind == "foreign"), "")
