"""What a name stands for, across the files of a target."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping

from vulnhunt.source.imports import Imports, Package
from vulnhunt.source.surveying.terms import Module, Term

_STEPS_MAX = 40
# Entry points are told by these names, so a target's own copy of one is not looked into.
_FRAMEWORK = re.compile(
    r"(flask|django|fastapi|starlette|aiohttp|tornado|http|rest_framework|click)(\..*)?"
    r"|github\.com/(go-chi|gin-gonic|labstack|gofiber|gorilla)/\w+(/v\d+)?"
)


class Project:
    """The modules of one language."""

    def __init__(self, modules: Mapping[str, Module], imports: Imports) -> None:
        self.modules, self.imports = modules, imports
        self._followed: dict[Term, Term] = {}
        self._unbound: dict[tuple[str, str, str], Term] = {}
        self._packages: dict[Term, Package] = {}
        self._shared_values: dict[Package, dict[str, list[Term]]] = {}
        self._member_names: dict[str, dict[str, list[str]]] = {}
        self._depth = 0

    def resolve(self, term: Term) -> Term:
        """The definition, literal, call or foreign name behind a term; the same object for the same thing."""
        found = self._follow(term)
        exported = [self._follow(each) for each in self._default_export(found)]
        return exported[0] if exported and exported[0].kind not in ("mapping", "other") else found

    def _follow(self, term: Term) -> Term:
        """Stops at a module, which also has named exports, where `resolve` goes on to its default one."""
        if term.kind not in ("name", "member", "call", "import"):
            return term
        if term not in self._followed:
            if self._depth > _STEPS_MAX:
                return term
            self._followed[term] = term  # what a cycle finds
            self._depth += 1
            self._followed[term] = self._step(term)
            self._depth -= 1
        return self._followed[term]

    def _step(self, term: Term) -> Term:
        if term.kind == "import":
            return self.imported(term.text, term.path)
        if term.kind == "call":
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
            return self._follow(value)
        owner = self.resolve(term.parts[0]) if term.kind == "member" else term
        if owner.kind in ("foreign", "module") and owner.text:
            return Term("foreign", term.path, text=f"{owner.text}.{term.text}")
        return self._unbound.setdefault((term.path, term.scope, term.spelling), term)

    def _default_export(self, term: Term) -> list[Term]:
        if term.kind != "module" or not self.imports.exports:
            return []
        return self._values(self._packages[term]).get(f"{self.imports.exports}default", [])[-1:]

    def bindings(self, term: Term) -> list[Term]:
        """Everything that is assigned or added to a name, a member or an import."""
        if term.kind == "member":
            return self.members(self._follow(term.parts[0]), term.text)
        if term.kind != "name":
            return self._default_export(self._follow(term)) if term.kind == "import" else []
        module, scope = self.modules[term.path], term.scope
        while scope:
            if found := module.values.get(f"{scope}.{term.text}"):
                return found
            if term.text in ("self", "cls", "this"):
                outer = module.values.get(scope, [term])[-1]
                if outer.kind == "class" or (term.text == "this" and "." not in scope and outer is not term):
                    return [outer]
            scope = scope.rpartition(".")[0]
        return self._top_level(Package((term.path,)), term.text, set())

    def _values(self, package: Package) -> dict[str, list[Term]]:
        if len(package.files) == 1:
            return self.modules[package.files[0]].values
        if package not in self._shared_values:  # its files share all that they bind but their imports
            bound = (each for path in package.files for each in self.modules[path].values.items())
            self._shared_values[package] = {name: values for name, values in bound if values[0].kind != "import"}
        return self._shared_values[package]

    def _top_level(self, package: Package, name: str, seen: set[Package]) -> list[Term]:
        if found := self._values(package).get(name):
            return found
        seen.add(package)
        for other in (other for path in package.files[:1] for other in self.starred(path)):
            if other not in seen and len(seen) < _STEPS_MAX and (found := self._top_level(other, name, seen)):
                return found
        return []

    def starred(self, path: str) -> list[Package]:
        """The modules whose every name a file takes."""
        return [found for star in self.modules[path].stars[:_STEPS_MAX] if (found := self.imports.find(star, path))]

    def members(self, owner: Term, name: str) -> list[Term]:
        if owner.kind == "module":
            return self._module_members(owner, name)
        if owner.kind == "mapping":
            return [found] if (found := owner.keyword(name)) else []
        if owner.kind in ("call", "parameter") and owner.parts:  # an instance, of what was called or of its type
            owner = self.resolve(owner.parts[0])
        for holder in self.lineage(owner) if owner.kind in ("class", "function") else ():
            is_own = holder.kind in ("class", "function")
            if is_own and (members := self._top_level(Package((holder.path,)), f"{holder.text}.{name}", set())):
                return members
        return []

    def member_names(self, definition: Term) -> list[str]:
        if definition.path not in self._member_names:
            by_owner = self._member_names[definition.path] = defaultdict(list)
            for owner, _, name in (dotted.rpartition(".") for dotted in self.modules[definition.path].values):
                by_owner[owner].append(name)
        return self._member_names[definition.path][definition.text]

    def _module_members(self, owner: Term, name: str) -> list[Term]:
        package = self._packages[owner]
        found = self._top_level(package, self.imports.exports + name, set())
        # `from . import views` in a package's own __init__ binds the name to the submodule.
        is_submodule = all(value.kind in ("member", "import") and value.verb == name for value in found)
        inner = self.imports.submodule(package, name)
        if inner and is_submodule and not any(value.parts and value.parts[0].verb == name for value in found):
            return [self._module(inner)]
        whole = [self.resolve(each) for each in ([] if found else self._default_export(owner))]
        return self.members(whole[0], name) if whole and whole[0].kind != "module" else found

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

    def _module(self, package: Package) -> Term:
        """Its text is the foreign name that it may stand for instead."""
        self._packages[term := Term("module", "", text=package.library)] = package
        return term

    def imported(self, name: str, importer: str) -> Term:
        if not _FRAMEWORK.fullmatch(name) and (package := self.imports.find(name, importer)):
            return self._module(package)
        return Term("foreign", importer, text=name)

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
        if bound := self.bindings(term):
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
