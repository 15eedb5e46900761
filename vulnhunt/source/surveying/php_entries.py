"""Entry points of PHP: the routes of Laravel, and files that a web server runs as pages."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from ast_grep_py import SgNode

from vulnhunt.source.imports import Location
from vulnhunt.source.lowering.common import parts
from vulnhunt.source.surveying.declarations import Classes, Declarations, body_of, chain_of, texts_of
from vulnhunt.source.surveying.outline import Outline
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, is_guard, join
from vulnhunt.source.surveying.terms import Module, Term

_INPUT = re.compile(r"\$_(GET|POST|REQUEST|COOKIE|FILES)\b|php://input")
_ONLY_INCLUDED = re.compile(r"defined\s*\([^)]*\)[\s){]*(or|\|\|)?\s*(die|exit)\b", re.IGNORECASE)
_PUBLIC = re.compile(r"(^|(?<=/))(public|public_html|web|webroot|htdocs|www)/")
_NO_PAGE = re.compile(r"\.(blade\.php|inc)$|(^|/)(config|routes|migrations|lang|bin)/")
_DEFINING = ("define", "defined", "ini_set", "error_reporting", "class_exists", "function_exists", "env", "include")
_DEMANDS = re.compile(r"(?i)(require|ensure|check|verify|must).{0,8}(log|auth|admin|permi|role|user)")
_STEPS_MAX = 200_000  # files can load each other, and so multiply without end
_ACTIONS = {
    "index": ("get", ""),
    "create": ("get", "create"),
    "store": ("post", ""),
    "show": ("get", "{}"),
    "edit": ("get", "{}/edit"),
    "update": ("put patch", "{}"),
    "destroy": ("delete", "{}"),
}


class Php(Declarations):
    bodies = r"Route::|\$router->|[mM]iddleware"

    def __init__(self, path: str, text: str, root: SgNode, outline: Outline) -> None:
        super().__init__(path, text, root, outline)
        outside = (
            each.text() for each in parts(root) if not each.kind().endswith(("_declaration", "_definition", "comment"))
        )
        self.module.reads_address = any(map(_INPUT.search, outside))
        if not _ONLY_INCLUDED.search(text[:3000]):
            self.module.on_server.append(Term("other", path, first=1, last=text.rstrip("\n").count("\n") + 1))

    def note(self, node: SgNode, scope: str) -> bool:
        if is_use := node.kind() == "namespace_use_clause":
            name, _, alias = node.text().replace("\\", ".").partition(" as ")
            self.module.imports[alias.strip() or name.rpartition(".")[2]] = [name]
        return is_use


class _Group(NamedTuple):
    prefix: str = "/"
    namespace: str = ""
    controller: str = ""
    middleware: tuple[str, ...] = ()


def find(modules: dict[str, Module], location: Location, entries: Entries) -> None:
    routes = _Routes(modules, entries)
    for path in sorted(modules, key=lambda each: ("routes/" in each, not each.endswith(("/web.php", "/api.php")))):
        if path not in routes.loaded:  # providers come first, and load files into their groups
            calls = (*modules[path].calls, *(call for each in modules[path].definitions for call in body_of(each)))
            routes.follow(calls, _Group("/api" if path.endswith("routes/api.php") else "/"))
    _pages(modules, entries)


class _Routes:
    def __init__(self, modules: dict[str, Module], entries: Entries) -> None:
        self._modules, self._entries, self._classes = modules, entries, Classes(modules)
        self._steps = 0
        self.loaded: set[str] = set()

    def follow(self, calls: tuple[Term, ...], outer: _Group, depth: int = 0) -> None:
        self._steps += len(calls)
        for chain in map(chain_of, calls if depth < 30 and self._steps < _STEPS_MAX else ()):
            start, group = chain[0].receiver, outer
            if not start or start.verb not in ("Route", "$router"):
                for call in chain:
                    self._inside(call, outer, depth, loads=call.verb == "include")
                continue
            for call in chain:
                group = self._with(group, call.verb, call.parts[1:])
            for call in chain:
                if call.verb == "group":
                    for name, value in (each for given in call.parts[1:] for each in given.keywords):
                        group = self._with(group, name, (value,))
                    self._inside(call, group, depth, loads=True)
                elif call.verb in ("resource", "apiResource") and call.parts[2:]:
                    self._resource(chain, call, "".join(texts_of(call.parts[1])), call.parts[2], group)
                elif call.verb in ("resources", "apiResources") and call.parts[1:]:
                    for name, controller in call.parts[1].keywords:
                        self._resource(chain, call, name, controller, group)
                elif call.verb in (*HTTP_METHODS, "any", "match", "view") and len(call.parts) > 2:
                    verbs = {"any": [], "view": ["get"], "match": texts_of(call.parts[1])}.get(call.verb, [call.verb])
                    route, action = call.parts[1 + (call.verb == "match")], call.parts[-1]
                    own = self._with(group, "middleware", tuple(filter(None, [action.keyword("middleware")])))
                    self._add(call, own, "".join(texts_of(route)), verbs, *self._action(action, group))

    def _inside(self, call: Term, group: _Group, depth: int, *, loads: bool) -> None:
        for given in (*call.parts[1:], *(value for _, value in call.keywords)):
            if given.kind == "function":
                self.follow(given.parts, group, depth + 1)
            elif loads and (name := _file_name(given)):
                for folder in _folders(call.path):
                    path = posixpath.normpath(posixpath.join(folder, name))
                    if path in self._modules and "routes/" in path:
                        self.loaded.add(path)
                        self.follow(tuple(self._modules[path].calls), group, depth + 1)
                        break

    def _with(self, group: _Group, setting: str, given: tuple[Term, ...]) -> _Group:
        items = [item for each in given for item in (each.parts if each.kind == "list" else (each,))]
        names = [item.text if item.kind == "text" else item.spelling for item in items]
        if setting == "prefix":
            return group._replace(prefix=join(group.prefix, "".join(texts_of(*given))))
        if setting == "namespace":
            return group._replace(namespace=f"{group.namespace}.{''.join(texts_of(*given))}")
        if setting == "controller" and given:
            return group._replace(controller=self._class_name(given[0]))
        if setting in ("middleware", "can"):
            return group._replace(middleware=(*group.middleware, *(["can"] if setting == "can" else names)))
        if setting == "withoutMiddleware":
            return group._replace(middleware=tuple(each for each in group.middleware if each not in names))
        return group

    def _class_name(self, term: Term) -> str:
        first, dot, rest = term.text.replace("\\", ".").partition(".")
        return self._modules[term.path].imports.get(first, [first])[0] + dot + rest

    def _action(self, action: Term, group: _Group) -> tuple[str, str]:
        action = action.keyword("uses") or action
        if action.kind == "list" and len(action.parts) == 2:
            return self._class_name(action.parts[0]), action.parts[1].text
        controller, _, method = self._class_name(action).partition("@")
        if group.controller and action.kind == "text" and not method:
            return group.controller, action.text
        return controller, method or "__invoke"

    def _resource(self, chain: list[Term], call: Term, name: str, controller: Term, group: _Group) -> None:
        options = {each.verb: texts_of(*each.parts[1:]) for each in chain}
        options |= {key: texts_of(value) for key, value in call.parts[-1].keywords}
        *parents, own = name.split(".")
        start = "".join(f"{each}/{_parameter(each)}/" for each in parents) + own
        left_out = options.get("except", []) + ["create", "edit"] * call.verb.startswith("api")
        owner = self._classes.find(self._class_name(controller), call.path)
        for action, (verbs, rest) in _ACTIONS.items():
            is_wanted = action in options.get("only", _ACTIONS) and action not in left_out
            if is_wanted and (not owner or self._classes.method(owner, action)):
                route = join(start, rest.replace("{}", _parameter(own)))
                self._add(call, group, route, verbs.split(), self._class_name(controller), action)

    def _add(self, call: Term, group: _Group, route: str, verbs: list[str], controller: str, action: str) -> None:
        owner = self._classes.find(f"{group.namespace}.{controller}".replace("\\", "."), call.path)
        middleware = (*group.middleware, *(self._own_middleware(owner, action) if owner else ()))
        guards = [each for each in middleware if is_guard(each.partition(":")[0]) or re.match(r"(can|signed)\b", each)]
        handler = (owner and self._classes.method(owner, action)) or call
        self._entries.add(handler, "laravel", join(group.prefix, route).rstrip("/") or "/", verbs, guards, at=call)

    def _own_middleware(self, owner: Term, action: str) -> Iterator[str]:
        for chain in map(chain_of, body_of(self._classes.method(owner, "__construct") or owner)):
            if chain[0].verb == "middleware" and chain[0].parts[1:]:
                options = {each.verb: texts_of(*each.parts[1:]) for each in chain}
                options |= {key: texts_of(value) for key, value in chain[0].parts[-1].keywords}
                if action in options.get("only", [action]) and action not in options.get("except", ()):
                    yield from texts_of(chain[0].parts[1])


def _pages(modules: dict[str, Module], entries: Entries) -> None:
    """A file is a page if it reads the request as it is loaded, or does anything and is not there to be included."""
    public = {
        path[: found.start()]: found[0]
        for path in modules
        if (found := _PUBLIC.search(path)) and path[found.end() :] == "index.php"
    }
    names = (_file_name(call.parts[-1]) for each in modules.values() for call in each.calls if call.verb == "include")
    included = {posixpath.basename(name) for name in names} - {"index.php"}
    for path, module in modules.items():
        root = next((folder for folder in _folders(path) if folder in public), None)
        served = "" if root is None else root + public[root]
        if not module.on_server or _NO_PAGE.search(path.removeprefix(served)):
            continue
        acts = any(call.verb not in _DEFINING for call in module.calls) or posixpath.basename(path) == "index.php"
        is_meant = path.startswith(served) and posixpath.basename(path) not in included
        if module.reads_address or (acts and is_meant):
            entries.add(module.on_server[0], "php", f"/{path.removeprefix(served)}", (), _page_guards(module))


def _page_guards(module: Module) -> Iterator[str]:
    for call in module.calls:
        if call.verb == "include":
            name = posixpath.basename(_file_name(call.parts[-1]))
            yield from [name] * bool(re.search(r"auth|(check|require|restrict).?(login|session|admin)", name))
        elif _DEMANDS.search(call.verb) or "authenticated" in texts_of(*call.parts[1:]):
            yield call.verb


def _file_name(term: Term) -> str:
    """The constant end of a path, such as `__DIR__ . '/auth.php'` or `base_path('routes/api.php')`."""
    while term.kind in ("sum", "call") and term.parts:
        term = term.parts[-1]
    return term.text.lstrip("/") if term.kind == "text" else ""


def _folders(path: str) -> Iterator[str]:
    while path:
        path = path.rpartition("/")[0]
        yield path and f"{path}/"


def _parameter(name: str) -> str:
    return "{" + re.sub(r"ies$", "y", name.rpartition("/")[2]).removesuffix("s").replace("-", "_") + "}"
