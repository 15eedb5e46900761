"""Entry points of Ruby: the routes of Rails, and the callbacks that guard its actions."""

import re
from typing import NamedTuple

from vulnhunt.source.imports import Location
from vulnhunt.source.surveying.declarations import Classes, Declarations, body_of, texts_of
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, is_guard, join
from vulnhunt.source.surveying.terms import Module, Term

_ROUTES_FILE = re.compile(r"(^|(?<=/))config/routes(/.+)?\.rb$")
_STEPS_MAX = 200_000  # concerns can name each other, and so multiply without end
# For each action of a resource: its methods, and its place.
_ACTIONS = {
    "index": ("get", "{all}"),
    "create": ("post", "{all}"),
    "new": ("get", "{all}/new"),
    "edit": ("get", "{one}/edit"),
    "show": ("get", "{one}"),
    "update": ("patch put", "{one}"),
    "destroy": ("delete", "{one}"),
}


class Ruby(Declarations):
    # A callback that does none of this cannot stop a request.
    bodies = (
        r"redirect|render|\b(head|raise|throw|super)\b|require_|ensure_|authenticate|authori[sz]e|den(y|ied)|forbid|\w!"
    )


class _Scope(NamedTuple):
    root: str  # the application's folder
    path: str = "/"
    module: str = ""
    controller: str = ""
    guards: tuple[str, ...] = ()
    member: str = ""  # the paths of the resource around it
    collection: str = ""
    shallow: str | None = None  # where its members are, if not under their parents


def find(modules: dict[str, Module], location: Location, entries: Entries) -> None:
    routes = _Routes(modules, location, entries)
    files = {path: found.start() for path in modules if (found := _ROUTES_FILE.search(path))}
    for path in sorted(files, key=len):  # the main file first, which draws others into its scopes
        if path not in routes.drawn:
            routes.follow(tuple(modules[path].calls), _Scope(path[: files[path]]))


class _Routes:
    def __init__(self, modules: dict[str, Module], location: Location, entries: Entries) -> None:
        self._modules, self._tree, self._entries, self._classes = modules, location.root, entries, Classes(modules)
        self._concerns: dict[str, tuple[Term, ...]] = {}
        self._steps = 0
        self.drawn: set[str] = set()

    def follow(self, calls: tuple[Term, ...], scope: _Scope, depth: int = 0) -> None:
        self._steps += len(calls)
        for call in calls if depth < 30 and self._steps < _STEPS_MAX else ():
            verb, names = call.verb, texts_of(*call.parts[1:])
            block = call.parts[-1].parts if call.parts[-1].kind == "function" else ()
            if verb in (*HTTP_METHODS, "match", "root"):
                self._route(call, names, scope)
            elif verb in ("resources", "resource"):
                for name in names:
                    inner = self._resource(call, name, scope)
                    self.follow((*self._of_concerns(texts_of(call.keyword("concerns"))), *block), inner, depth + 1)
            elif verb == "concern" and names:
                self._concerns[names[0]] = block
            elif verb == "concerns":
                self.follow(self._of_concerns(names), scope, depth + 1)
            elif verb == "draw" and names and (other := self._modules.get(f"{scope.root}config/routes/{names[0]}.rb")):
                self.drawn.add(other.path)
                self.follow(tuple(other.calls), scope, depth + 1)
            else:
                self.follow(block, _inside(call, names[0] if names else "", scope), depth + 1)

    def _of_concerns(self, names: list[str]) -> tuple[Term, ...]:
        return tuple(call for name in names for call in self._concerns.get(name, ()))

    def _route(self, call: Term, names: list[str], scope: _Scope) -> None:
        verbs = {"root": ["get"], "match": texts_of(call.keyword("via"))}.get(call.verb, [call.verb])
        verbs = [] if "all" in verbs else verbs
        to = call.keyword("to")
        if call.verb == "root":
            names, to = [""], to or call.argument(0)
        elif not names and call.keywords:  # `get "path" => "controller#action"`
            names, to = [call.keywords[0][0]], call.keywords[0][1]
        if to and to.kind == "call" and to.verb == "redirect":
            return
        for name in names:
            base = {"member": scope.member, "collection": scope.collection}.get(_option(call, "on"), scope.path)
            controller, _, action = (to.text if to and to.kind == "text" else "").rpartition("#")
            if not (to or scope.controller or call.keyword("controller")):  # `get "photos/search"`
                controller, _, action = name.strip("/").rpartition("/")
            controller = controller or _option(call, "controller") or scope.controller
            action = action or _option(call, "action") or ("" if to else name.strip("/").replace("-", "_"))
            self._add(call, scope, join(base, _option(call, "path", name)), verbs, controller, action, named=True)

    def _resource(self, call: Term, name: str, scope: _Scope) -> _Scope:
        is_single, key = call.verb == "resource", _option(call, "param", "id")
        controller = _option(call, "controller") or (_plural(name) if is_single else name)
        scope = scope._replace(module=join(scope.module, _option(call, "module")))
        collection = join(scope.path, segment := _option(call, "path", name))
        is_shallow = (flag := call.keyword("shallow")) is not None and flag.text == "true"
        shallow = scope.shallow if scope.shallow is not None or not is_shallow else scope.path.partition("/:")[0]
        if is_shallow and scope.member and scope.shallow is None:
            shallow = (shallow or "").rpartition("/")[0] or "/"
        own = collection if shallow is None or is_single else join(shallow, segment)
        member, nested = (own, own) if is_single else (f"{own}/:{key}", f"{own}/:{_singular(name)}_{key}")
        only, left_out = call.keyword("only"), texts_of(call.keyword("except"))
        for action, (verbs, place) in _ACTIONS.items():
            if action not in left_out + ["index"] * is_single and (only is None or action in texts_of(only)):
                route = place.format(all=collection, one=member)
                self._add(call, scope, route, verbs.split(), controller, action, named=only is not None)
        return scope._replace(path=nested, controller=controller, member=member, collection=collection, shallow=shallow)

    def _add(
        self, call: Term, scope: _Scope, route: str, verbs: list[str], controller: str, action: str, *, named: bool
    ) -> None:
        """`resources` implies seven actions, of which only those count that something answers."""
        controller = (controller if controller.startswith("/") else join(scope.module, controller)).strip("/")
        owner = self._classes.find(f"controllers.{controller.replace('/', '.')}Controller", scope.root)
        lineage = self._classes.lineage(owner) if owner else []
        method = owner and self._classes.method(owner, action)
        views = self._tree / scope.root / "app/views" / controller
        has_view = action.isidentifier() and ".." not in controller and any(views.glob(f"{action}.*"))
        is_a_gems = any(each.kind == "name" and each.verb.endswith("Controller") for each in lineage)
        if method or named or has_view or is_a_gems:
            callbacks = {name: owner and self._classes.method(owner, name) for name in _callbacks(lineage, action)}
            guards = (*scope.guards, *(name for name, own in callbacks.items() if not own or own.keyword("body")))
            self._entries.add(method or call, "rails", route.rstrip("/") or "/", verbs, guards, at=call)


def _inside(call: Term, name: str, scope: _Scope) -> _Scope:
    verb = call.verb
    if verb in ("member", "collection", "new"):
        return scope._replace(
            path={"member": scope.member, "new": f"{scope.collection}/new"}.get(verb, scope.collection)
        )
    if verb == "shallow":
        return scope._replace(shallow=scope.path)
    path = _option(call, "path", name if verb in ("namespace", "scope") else "")
    checks = [each.spelling for each in (*call.parts[1:], call.keyword("constraints")) if each]
    return scope._replace(
        path=join(scope.path, path),
        module=join(scope.module, _option(call, "module", name if verb == "namespace" else "")),
        controller=_option(call, "controller", name if verb == "controller" else scope.controller),
        guards=(*scope.guards, *filter(is_guard, (verb.replace("unauthenticated", ""), *checks))),
    )


def _callbacks(lineage: list[Term], action: str) -> list[str]:
    found: list[str] = []
    for call in (call for owner in reversed(lineage) for call in body_of(owner)):
        for each in call.parts[-1].parts if call.verb == "included" else (call,):
            only, names = each.keyword("only"), texts_of(*each.parts[1:])
            if action in texts_of(each.keyword("except")) or (only and action not in texts_of(only)):
                continue
            if re.fullmatch(r"skip_before_(action|filter)", each.verb):
                found = [name for name in found if name not in names]
            elif each.verb == "allow_unauthenticated_access":
                found = [name for name in found if name != "require_authentication"]
            elif re.fullmatch(r"(prepend_)?before_(action|filter)", each.verb):
                found += names
            elif each.verb in ("load_and_authorize_resource", "authorize_resource", "http_basic_authenticate_with"):
                found.append(each.verb)
    return [name for name in found if is_guard(name) and name != "verify_authenticity_token"]


def _option(call: Term, name: str, default: str = "") -> str:
    return next(iter(texts_of(call.keyword(name))), default)


def _plural(name: str) -> str:
    name = re.sub(r"(?<=[^aeiou])y$", "ies", name)
    return re.sub(r"(ss|us|x|ch|sh)$", r"\1e", name).removesuffix("s") + "s"


def _singular(name: str) -> str:
    return re.sub(r"(?<=ss|ch|sh)es$|(?<=x)es$|(?<!s)s$", "", re.sub(r"ies$", "y", name))
