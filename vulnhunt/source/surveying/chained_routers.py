"""Entry points of the routers that take a path and a chain of handlers: Express and its like, and those of Go."""

import re
from collections import defaultdict

from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, Mounts, Place, guards_among, join
from vulnhunt.source.surveying.terms import Term

_FRAMEWORK = re.compile(r"\b(express|fastify|koa|hono|restify|polka|hapi|gin|echo|chi|fiber|mux|httprouter|net/http)\b")
_ROUTER_NAME = re.compile(r"(?i)(app|router|routes?|server|fastify|mux)$")
_ANY_METHOD = ("all", "any", "handle", "handlefunc", "handler", "handlerfunc", "method", "methodfunc")
_VERBS = {*HTTP_METHODS, *_ANY_METHOD, "del", "ws"}
_RENAMED = {"del": "delete", "ws": "websocket"}
_BRANCHES = ("route", "group", "with", "pathprefix", "path", "subrouter", "basepath")
_SAME_ROUTER = {*_VERBS, "use", "methods", "routes", "middleware", "name"}


class ChainedRouters:
    def __init__(self, project: Project, entries: Entries, is_go: bool) -> None:
        self.project, self.entries, self.is_go = project, entries, is_go
        self.mounts = Mounts(lambda router, prefix: Place(join(prefix or "", self._own_prefix(router))))
        self._uses: dict[Term, list[tuple[Term, str, tuple[str, ...]]]] = defaultdict(list)
        self._parents: dict[Term, Term] = {}
        self._links: list[tuple[Term, Term, str | None, tuple[str, ...], Term]] = []
        self._methods: dict[Term, list[str]] = {}
        self._by_last_name: dict[str, list[Term]] = defaultdict(list)
        for definition in (definition for module in project.modules.values() for definition in module.definitions):
            self._by_last_name[definition.verb].append(definition)

    def survey(self) -> None:
        calls = [call for module in self.project.modules.values() for call in module.calls if call.kind == "call"]
        for call in calls:
            self._mount(call)
        for parent, child, prefix, guards, call in self._links:
            self.mounts.add(parent, child, prefix, (*self._used(parent, call, prefix or ""), *guards))
        for call in calls:
            if call.receiver and call.verb.lower() in _VERBS:
                self._route(call, call.receiver)
            elif call.receiver and call.verb == "route":
                for row in self.project.items(call.argument(0)):
                    self._described_route(call, self._router(call.receiver), row)

    def _own_prefix(self, router: Term) -> str:
        options = router.argument(0) if router.kind == "call" and router.verb.endswith("Router") else None
        return (options and self.project.text(options.keyword("prefix"))) or ""

    def _router(self, term: Term, depth: int = 0) -> Term:
        """The router behind a name or a chain. One that branches off another, as `api.Group("/v1")`, is hung on it."""
        router = self.project.resolve(term)
        for _ in range(100):
            if not (router.kind == "call" and router.receiver and router.verb.lower() in _SAME_ROUTER):
                break
            router = self.project.resolve(router.receiver)
        is_branch = router.kind == "call" and router.verb.lower() in _BRANCHES
        if is_branch and router.receiver and router not in self._parents and depth < 20:
            self._parents[router] = router
            prefix = self.project.text(router.argument(0))
            self._link(self._router(router.receiver, depth + 1), router, prefix, self._guards(router.parts[1:]), router)
        return router

    def _link(self, parent: Term, child: Term, prefix: str | None, guards: tuple[str, ...], call: Term) -> None:
        self._parents[child] = parent
        self._links.append((parent, child, prefix, guards, call))

    def _guards(self, terms: tuple[Term, ...] | list[Term]) -> tuple[str, ...]:
        items = [item for term in terms for item in self.project.items(term)]
        return guards_among(item for item in items if item.kind != "function" and not self._is_router(item))

    def _is_router(self, term: Term) -> bool:
        router = self._router(term)
        return (
            router.kind == "call"
            and (router in self._parents or bool(_FRAMEWORK.search(self._origin(router))))
            and (bool(re.search(r"(?i)(router|mux|express|hono|group|new|default)$", router.spelling)))
        )

    def _origin(self, router: Term) -> str:
        return self.project.origin(router.parts[0] if router.kind == "parameter" and router.parts else router)

    def _mount(self, call: Term) -> None:
        project, verb, arguments = self.project, call.verb.lower(), call.parts[1:]
        if (callee := project.resolve(call.callee)).kind != "function" and self.is_go and verb not in _SAME_ROUTER:
            callee = self._only_definition(call.callee) or callee
        if callee.kind == "function":  # a function that is handed a router to fill
            for argument, parameter in zip(arguments, callee.parts, strict=False):
                self._link(self._router(argument), parameter, None, (), call)
            return
        if not call.receiver or not arguments:
            return
        router, prefix = self._router(call.receiver), project.text(arguments[0])
        filler = project.resolve(arguments[0 if verb == "register" else -1])
        if verb == "methods":
            self._methods[call.receiver] = [self._method(argument) for argument in arguments]
        elif verb in ("route", "group", "register") and filler.kind == "function" and filler.parts:
            self._link(router, filler.parts[0], project.text(arguments[-1].keyword("prefix")) or prefix, (), call)
        elif verb in ("use", "mount", "route", "handle"):
            if arguments[-1].verb == "StripPrefix" and arguments[-1].parts[2:]:
                prefix, arguments = project.text(arguments[-1].parts[1]), arguments[-1].parts[2:]
            elif verb == "handle":
                prefix = None
            guards, children = self._guards(arguments), [each for each in arguments if self._is_router(each)]
            for at, child in [(prefix, child) for child in children] or self._listed_mounts(call):
                self._link(router, self._router(child), at, guards, call)
            if verb == "use" and not children:
                self._uses[router].append((call, prefix or "", guards))

    def _listed_mounts(self, call: Term) -> list[tuple[str | None, Term]]:
        """`router.use(row.path, row.router)`, in a loop over a list in the same file."""
        if len(call.parts) != 3 or any(part.kind != "member" for part in call.parts):
            return []
        lists = (value for values in self.project.modules[call.path].values.values() for value in values)
        cells = (
            (row.keyword(call.parts[1].text), row.keyword(call.parts[2].text))
            for each in lists
            if each.kind == "list"
            for row in each.parts
        )
        return [(self.project.text(at), child) for at, child in cells if at and child]

    def _used(self, router: Term, call: Term, route: str) -> tuple[str, ...]:
        """Middleware guards only what is registered after it, under its path."""
        return tuple(
            guard
            for use, prefix, guards in self._uses[router][:200]
            if (use.path != call.path or use.last <= call.last) and f"{route}/".startswith(f"{prefix.rstrip('/*')}/")
            for guard in guards
        )

    def _method(self, term: Term) -> str:
        return self.project.text(term) or term.verb.removeprefix("Method")

    def _framework(self, router: Term) -> str:
        for _ in range(20):
            if known := _FRAMEWORK.search(self._origin(router)):
                return known[1]
            router = self._parents.get(router, router)
        return ""

    def _route(self, call: Term, receiver: Term) -> None:
        project, verb, chain = self.project, call.verb.lower(), list(call.parts[1:])
        router = self._router(receiver)
        methods = self._methods.get(call) or ([] if verb in _ANY_METHOD else [_RENAMED.get(verb, verb)])
        if verb in _ANY_METHOD and len(chain) > 2 and self._method(chain[0]).lower() in HTTP_METHODS:
            methods = [self._method(chain.pop(0))]
        has_own_path = router.verb.lower() in ("route", "path", "pathprefix", "subrouter") and len(chain) > 0
        if has_own_path and project.text(chain[0]) is None:
            routes: list[str | None] = [""]
        elif len(chain) > 1:
            routes = [project.text(item) for item in project.items(chain.pop(0))]
        else:
            return
        chain = [item for term in chain for item in project.items(term)]
        framework = self._framework(router)
        if not chain or self._is_router(chain[-1]) or chain[-1].verb == "StripPrefix":
            return
        view = chain.pop(0 if framework == "echo" else -1)
        handler, guards = self.unwrap(view)
        if not self._is_route(call, router, framework, routes, view, handler):
            return
        for route in routes:
            if route and self.is_go and " " in route:
                method, route = route.split(None, 1) if route.strip().count(" ") else ("", route)
                methods = [method] if method else methods
            self._add(call, router, framework, route, methods, handler, (*self._guards(chain), *guards))

    def _is_route(
        self, call: Term, router: Term, framework: str, routes: list[str | None], view: Term, handler: Term | None
    ) -> bool:
        """HTTP clients, caches and maps also have `get` and `post`."""
        is_path = any(route is not None and re.match(r"([A-Z]+ +)?/|\*|$", route) for route in routes)
        if self.project.resolve(view).kind in ("text", "mapping", "sum", "other", "foreign"):
            return False
        if handler is None and view.kind == "call" and self.project.origin(view):
            return False  # all of its code is a library's
        if framework == "net/http":
            return call.verb in ("Handle", "HandleFunc")
        if framework:
            return is_path or handler is not None or (None in routes and not self.is_go)
        if self.is_go:
            return is_path and (handler is not None or call.verb.isupper() or call.verb.startswith("Handle"))
        root = self._parents.get(router, router) if router.kind == "call" else router
        name = root.text if root.kind == "parameter" else (call.receiver or call).spelling.removesuffix(".route")
        is_named = bool(_ROUTER_NAME.search(name) or _ROUTER_NAME.search(root.spelling))
        takes_request = bool(
            handler and handler.parts and handler.parts[0].text.lstrip("_") in ("req", "request", "ctx")
        )
        return is_path and (is_named or takes_request)

    def _described_route(self, call: Term, router: Term, row: Term) -> None:
        """Fastify's and hapi's `route({method, path, handler})`."""
        options = row.keyword("options", "config")
        view = row.keyword("handler") or (options.keyword("handler") if options else None)
        if view and (route := row.keyword("url", "path")):
            hooks = [value for name, value in row.keywords if name in ("preHandler", "onRequest", "preValidation")]
            methods = [method for method in self.project.texts(row.keyword("method")) if method != "*"]
            handler, guards = self.unwrap(view)
            guards += self._guards(hooks)
            self._add(call, router, self._framework(router), self.project.text(route), methods, handler, guards)

    def _only_definition(self, term: Term) -> Term | None:
        """For a method of something whose type is unknown, the one function of that name."""
        if term.kind != "member" or self.project.resolve(term).kind == "foreign":
            return None
        found = self._by_last_name.get(term.text, [])
        return found[0] if len(found) == 1 and found[0].kind == "function" else None

    def unwrap(self, term: Term) -> tuple[Term | None, tuple[str, ...]]:
        """The definition behind a handler such as `requireLogin(catchErrors(show))`, and the guards around it."""
        project = self.project
        guards: list[str] = []
        for _ in range(12):
            if bound := project.bindings(term):
                term = bound[-1]
            elif term.kind != "call":
                break
            elif term.verb == "bind" and term.receiver:
                term = term.receiver
            elif inner := next((p for p in reversed(term.parts[1:]) if self._may_handle(p)), None):
                guards += guards_among([term])
                term = inner
            else:
                term = term.callee
        term = project.resolve(term)
        if term.kind == "class" and (serves := project.members(term, "ServeHTTP")):
            term = serves[-1]
        return term if term.kind == "function" else self._only_definition(term), tuple(guards)

    def _may_handle(self, term: Term, depth: int = 0) -> bool:
        if self.project.resolve(term).kind == "function" or self._only_definition(term):
            return True
        return term.kind == "call" and depth < 5 and any(self._may_handle(part, depth + 1) for part in term.parts[1:])

    def _add(
        self,
        call: Term,
        router: Term,
        framework: str,
        route: str | None,
        methods: list[str],
        handler: Term | None,
        guards: tuple[str, ...],
    ) -> None:
        guards = (*self._used(router, call, route or ""), *guards)
        framework = framework or ("go" if self.is_go else "express")
        for place in self.mounts.places(router):
            whole = "" if route is None else join(place.prefix, route)
            if whole and route in ("", "/") and not self.is_go:  # Go's routers keep the slash after a prefix
                whole = whole.rstrip("/") or "/"
            self.entries.add(handler or call, framework, whole, methods, (*place.guards, *guards), at=call)
