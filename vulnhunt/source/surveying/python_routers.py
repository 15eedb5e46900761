"""Entry points of the Python frameworks that hang routes on an object: Flask, FastAPI, aiohttp and their like."""

from collections import defaultdict

from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, Mounts, Place, guards_among, is_guard, join
from vulnhunt.source.surveying.terms import Term

_FRAMEWORKS = ("fastapi", "starlette", "aiohttp", "flask", "quart", "sanic", "bottle", "ninja", "litestar", "falcon")
_DECORATORS = {*HTTP_METHODS, "route", "api_route", "websocket", "websocket_route", "view", "resource"}
_PATH = ("rule", "path", "uri")
_HANDLER = ("view_func", "endpoint", "handler")


def class_guards(project: Project, view: Term) -> tuple[str, ...]:
    """What guards every method of a class-based view."""
    lineage = project.lineage(view)
    terms = [
        Term("name", "", text=base.verb) for base in lineage[1:] if "Mixin" in base.verb or "Required" in base.verb
    ]
    terms += [decorator for base in lineage for decorator in base.decorators]
    for name in ("decorators", "method_decorators", "permission_classes"):
        terms += [item for value in project.members(view, name)[-1:] for item in project.items(value)]
    terms += [decorator for method in project.members(view, "dispatch") for decorator in method.decorators]
    return decorator_guards(project, terms)


def decorator_guards(project: Project, decorators: list[Term] | tuple[Term, ...]) -> tuple[str, ...]:
    found: list[Term] = []
    for decorator in decorators:
        if decorator.verb in ("method_decorator", "permission_classes"):
            found += project.items(decorator.argument(0))
        elif decorator.verb not in (*_DECORATORS, "errorhandler"):
            found.append(decorator)
    return guards_among(found)


def view_methods(project: Project, view: Term, start: str = "") -> list[tuple[str, Term]]:
    found = ((verb, project.members(view, start + verb)) for verb in HTTP_METHODS)
    return [
        (verb, method) for verb, bound in found if bound and (method := project.resolve(bound[-1])).kind == "function"
    ]


def unwrap(project: Project, term: Term) -> tuple[Term | None, tuple[str, ...]]:
    """The definition behind a view such as `login_required(Page.as_view())`, and the guards around it."""
    guards: tuple[str, ...] = ()
    for _ in range(8):
        if term.kind != "call":
            bound = project.bindings(term)
            term = bound[-1] if bound and bound[-1].kind == "call" else project.resolve(term)
        if term.kind != "call":
            break
        if term.verb in ("as_view", "as_asgi") and term.receiver:
            term = term.receiver
        elif term.parts[1:] and project.resolve(term.parts[1]).kind in ("function", "class", "call"):
            guards, term = (*guards, *guards_among([term])), term.parts[1]
        else:  # a factory, or an instance
            made = project.resolve(term)
            term = made if made.kind == "function" else project.resolve(term.callee)
    return term if term.kind in ("function", "class") else None, guards


class Routers:
    def __init__(self, project: Project, entries: Entries) -> None:
        self.project, self.entries = project, entries
        self.mounts = Mounts(self._own_place)
        self._hooks: dict[Term, list[str]] = defaultdict(list)
        self._tables: dict[Term, Term] = {}  # a route in a list, to what the list was given to
        self._imported: dict[str, str] = {}

    def survey(self) -> None:
        modules = self.project.modules.values()
        for module in modules:
            names = " ".join(module.imports)
            self._imported[module.path] = next((name for name in _FRAMEWORKS if name in names), "")
            for call in module.calls:
                self._mount(call)
            for definition in module.definitions:
                for hook in definition.decorators:
                    if hook.verb == "before_request" and hook.receiver and is_guard(definition.text):
                        self._hooks[self._router(hook.receiver)].append(definition.text)
        for module in modules:
            decorating = {decorator for definition in module.definitions for decorator in definition.decorators}
            for definition in module.definitions:
                for decorator in reversed(definition.decorators):
                    self._decorated(decorator, definition)
            for call in module.calls:
                if call.kind == "call" and call not in decorating:
                    self._registered(call)

    def _router(self, term: Term) -> Term:
        return self.project.resolve(
            term.parts[0]
            if term.kind == "member" and term.text == "router" and not self.project.bindings(term)
            else term
        )

    def _own_place(self, router: Term, mounted_at: str | None) -> Place:
        guards = (*self._dependencies(router.keyword("dependencies")), *self._hooks[router])
        guards += guards_among(self.project.items(router.keyword("middlewares", "decorators")))
        own = self.project.text(router.keyword("url_prefix", "prefix")) or ""
        if router.verb == "Blueprint":  # Flask lets the prefix given at registration replace the blueprint's own
            return Place(own if mounted_at is None else mounted_at, guards)
        if router.verb in ("Namespace", "namespace") and mounted_at is None:
            own = self.project.text(router.keyword("path")) or f"/{self.project.text(router.argument(0, 'name')) or ''}"
        return Place(join(mounted_at or "", own), guards)

    def _mount(self, call: Term) -> None:
        project, verb, first = self.project, call.verb, call.argument(0, "router", "blueprint", "app")
        if call.kind != "call":
            return
        if verb == "Api" and first:
            self.mounts.add(self._router(first), call, None)
        elif verb == "Mount":
            self._tables |= dict.fromkeys(project.items(call.keyword("routes")), call)
            self.mounts.add(self._tables.get(call, call.callee), call, project.text(first))
        if not call.receiver or not first:
            return
        router = self._router(call.receiver)
        if verb in ("register_blueprint", "include_router", "add_namespace"):
            prefix = project.text(call.keyword("url_prefix", "prefix", "path"))
            self.mounts.add(router, self._router(first), prefix, self._dependencies(call.keyword("dependencies")))
        elif verb in ("mount", "add_subapp") and (child := call.argument(1, "app", "subapp")):
            self.mounts.add(router, self._router(child), project.text(first))
        elif verb == "add_routes":
            self.mounts.add(router, self._router(first), None)
            self._tables |= dict.fromkeys(project.items(first), router)
        elif verb == "init_app" and router.verb == "Api":
            self.mounts.add(self._router(first), router, None)
        elif verb == "before_request":
            self._hooks[router] += guards_among([first])

    def _dependencies(self, term: Term | None, depth: int = 0) -> tuple[str, ...]:
        """The guards among FastAPI dependencies, also those that a dependency itself depends on."""
        found: list[str] = []
        for item in self.project.items(term) if depth < 5 else ():
            if item.kind in ("list", "parameter"):
                found += [name for part in item.parts for name in self._dependencies(part, depth)]
            elif (item := self.project.resolve(item)).verb in ("Depends", "Security") and (
                on := item.argument(0, "dependency")
            ):
                needs = self.project.resolve(on)
                inner = needs.parts[:20] if needs.kind == "function" else ()
                named = (
                    item.verb == "Security" or is_guard(on.spelling) or (needs.kind == "call" and is_guard(needs.verb))
                )
                if named or any(self._dependencies(part, depth + 2) for part in inner):
                    found.append(on.spelling)
        return tuple(found)

    def _framework(self, call: Term, router: Term) -> str:
        origin = self.project.origin(router) or self.project.origin(call)
        if known := next((name for name in _FRAMEWORKS if name in origin.partition(".")[0]), ""):
            return known
        if router.kind == "foreign" or (router.kind == "call" and origin):
            return ""
        return self._imported[call.path] or ("flask" if call.verb in ("route", "add_url_rule") else "")

    def _decorated(self, call: Term, handler: Term) -> None:
        if call.kind != "call" or call.verb not in _DECORATORS:
            return
        router = self._router(call.receiver or call.callee)
        framework, route = self._framework(call, router), call.argument(0, *_PATH)
        methods = self._methods(call, call.argument(1) if framework == "bottle" else None)
        if framework == "aiohttp" and call.verb == "route":
            methods, route = self.project.texts(route), call.argument(1, "path")
        if self.project.origin(call).startswith("flask_class"):
            route = None  # its prefix is made from the class's name at run time
        if (
            not framework
            and call.receiver
            and call.verb != "patch"
            and (self.project.text(route) or "").startswith("/")
        ):
            framework = "python"
        if framework and not (router.kind == "foreign" and "mock" in router.text):
            self._add(call, router, framework, route, methods, handler, ())

    def _methods(self, call: Term, otherwise: Term | None = None) -> list[str] | None:
        """None where the framework's default applies; empty where any may."""
        if (verb := call.verb.removeprefix("add_")) in HTTP_METHODS:
            return [verb]
        if "websocket" in verb.lower():
            return ["WEBSOCKET"]
        given = call.keyword("methods", "method") or otherwise
        return self.project.texts(given) if given else None

    def _registered(self, call: Term) -> None:
        verb, project = call.verb, self.project
        if call.callee.kind == "call":
            if call.parts[1:] and (handler := unwrap(project, call.parts[1])[0]):
                self._decorated(call.callee, handler)
            return
        router = self._tables.get(call) or self._router(call.receiver or call.callee)
        routes, view, methods = [call.argument(0, *_PATH)], call.argument(1, *_HANDLER), self._methods(call)
        is_table_row = project.origin(call).startswith(("aiohttp.web.", "starlette.routing.", "fastapi.routing."))
        if verb == "add_url_rule":
            view = call.argument(2, "view_func")
        elif verb == "add_resource":
            routes, view = list(call.parts[2:]), call.argument(0)
        elif verb in ("add_route", "route") and len(call.parts) > 3:
            routes, view, methods = [call.parts[2]], call.parts[3], project.texts(call.parts[1])
        if not view or verb in ("add_subapp", "add_namespace", "add_handlers", "Mount"):
            return
        if not verb.startswith("add_") and not is_table_row:
            return
        handler, guards = unwrap(project, view)
        framework = self._framework(call, router)
        if not framework and handler and routes and (project.text(routes[0]) or "").startswith("/"):
            framework = "aiohttp" if call.receiver and call.receiver.verb == "router" else "python"
        if framework and (handler or project.resolve(view).kind != "foreign"):
            for route in routes:
                self._add(call, router, framework, route, methods, handler or call, guards)

    def _add(
        self,
        call: Term,
        router: Term,
        framework: str,
        route: Term | None,
        methods: list[str] | None,
        handler: Term,
        guards: tuple[str, ...],
    ) -> None:
        project, text = self.project, self.project.text(route)
        guards += self._dependencies(call.keyword("dependencies"))
        if "*" in (methods or ()):
            methods = []
        handlers = [(["get"] if methods is None else methods, handler)]
        if handler.kind == "class":
            guards += class_guards(project, handler)
            allowed = [method.lower() for method in methods or HTTP_METHODS]
            found = view_methods(project, handler) or view_methods(project, handler, "on_")
            listed = [text for value in project.members(handler, "methods") for text in project.texts(value)]
            whole = next(iter(project.members(handler, "dispatch_request")), handler)
            handlers = [([verb], method) for verb, method in found if verb in allowed]
            handlers = handlers or [(methods or listed or ["get"], whole)]
        for verbs, function in handlers:
            # A decorator above the route's own wraps a function that is already registered, and guards nothing.
            below = (
                function.decorators[function.decorators.index(call) + 1 :]
                if call in function.decorators
                else function.decorators
            )
            own = decorator_guards(project, below)
            if function.kind == "function":
                own += tuple(name for part in function.parts for name in self._dependencies(part))
            for place in self.mounts.places(router):
                whole_route = "" if text is None else join(place.prefix, text)
                self.entries.add(function, framework, whole_route, verbs, (*place.guards, *guards, *own), at=call)
