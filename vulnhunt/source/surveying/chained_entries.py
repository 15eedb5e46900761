"""Entry points of JavaScript, TypeScript and Go: routers first, then what is declared in other ways."""

import re

from vulnhunt.source.surveying.chained_routers import ChainedRouters
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import ASIDE, HTTP_METHODS, Entries, join
from vulnhunt.source.surveying.terms import Module, Term

_NEXT = re.compile(r"(?:^|/)(?:pages(?P<page>/api/.*?)(?:/index)?|app(?P<folder>/.*)?/route)\.[cm]?[jt]sx?$")
_NEXT_PAGE = re.compile(r"(?:^|/)(?:app(?P<folder>/.*)?/(?:page|layout)|pages(?P<page>/.*?)(?:/index)?)\.[jt]sx?$")
_NEXT_MIDDLEWARE = re.compile(r"(?:^|/)(?:middleware|proxy)\.[jt]s$")
_RUNS_COMMANDS = re.compile(r"child_process|shelljs|execa")
_TOOL_VERBS = ("tool", "registerTool", "setRequestHandler")
_SOCKET_EVENTS = ("connection", "connect", "disconnect", "close", "error", "end", "open", "timeout", "drain")


def find_in_scripts(project: Project, entries: Entries) -> None:
    modules = project.modules.values()
    routers = ChainedRouters(project, entries, is_go=False)
    routers.survey()
    prefixes = (call.argument(0) for module in modules for call in module.calls if call.verb == "setGlobalPrefix")
    prefix = join("/", project.text(next(prefixes, None)) or "")
    for module in modules:
        _nest(project, entries, module, prefix)
        _next(routers, module)
        _next_pages(routers, module)
        _resolvers(project, entries, module)
        for call in module.calls:
            if not call.parts[1:] or (handler := project.resolve(call.parts[-1])).kind != "function":
                continue
            is_listener = call.verb == "on" and project.text(call.argument(0)) == "request"
            server = project.resolve(call.receiver) if is_listener and call.receiver else call
            if server.verb == "createServer" and "http" in project.origin(server):
                entries.add(handler, "node:http", at=call)
            elif call.verb in _TOOL_VERBS and any("modelcontextprotocol" in each for each in module.imports):
                entries.add(handler, "mcp", project.text(call.argument(0)) or "", kind="message", at=call)
            elif call.verb == "on" and call.receiver and project.resolve(call.receiver).scope.endswith("on connection"):
                event = project.text(call.argument(0))
                if event and event not in _SOCKET_EVENTS:
                    entries.add(handler, "websocket", event, kind="message", at=call)
    if all(
        ASIDE.search(path) or path.endswith((".py", ".go")) for path in entries.paths("http") | entries.paths("message")
    ):
        for module in modules:
            _library(project, entries, module)


def _resolvers(project: Project, entries: Entries, module: Module) -> None:
    """GraphQL's, in a table by type and field, under the key `resolve`, or marked by a decorator."""
    is_schema = any("graphql" in each for each in module.imports)
    pending = [(name, value) for name, values in module.values.items() for value in values if is_schema]
    while pending:
        field, term = pending.pop()
        if (given := term.keyword("resolve")) and (resolver := project.resolve(given)).kind == "function":
            entries.add(resolver, "graphql", field, kind="message", at=given)
        elif term.kind in ("call", "mapping"):
            pending += [*term.keywords, *((field, each) for each in term.parts[1:])]
    for method in module.definitions if is_schema else ():
        for kind in (each.verb for each in method.decorators if each.verb in ("Query", "Mutation")):
            entries.add(method, "graphql", f"{kind}.{method.verb}", kind="message")
    for table in (value for values in module.values.values() for value in values if value.kind == "mapping"):
        for kind, fields in table.keywords:
            for name, value in project.resolve(fields).keywords if kind in ("Query", "Mutation") else ():
                if (resolver := project.resolve(value)).kind == "function":
                    entries.add(resolver, "graphql", f"{kind}.{name}", kind="message", at=value)


def _library(project: Project, entries: Entries, module: Module) -> None:
    """What a module of a published package exports, if it can run commands: the rest are too many to be worth units."""
    if ASIDE.search(module.path) or not any(_RUNS_COMMANDS.search(each) for each in module.imports):
        return
    if project.imports.is_published(module.path):
        for value in (values[-1] for name, values in module.values.items() if name.startswith("exports.")):
            offered = project.resolve(value)
            for each in (
                [project.resolve(held) for _, held in offered.keywords] if offered.kind == "mapping" else [offered]
            ):
                if each.kind in ("function", "class") and each.path == module.path:
                    entries.add(each, "node", kind="library")


def _nest(project: Project, entries: Entries, module: Module, prefix: str) -> None:
    def guards(definition: Term) -> list[str]:
        return [
            guard.spelling for each in definition.decorators if each.verb == "UseGuards" for guard in each.parts[1:]
        ]

    controllers = {
        definition.text: (definition, decorator.argument(0))
        for definition in module.definitions
        for decorator in definition.decorators
        if decorator.verb == "Controller"
    }
    for method in module.definitions:
        for decorator in method.decorators if method.scope in controllers else ():
            if (verb := decorator.verb.lower()) in (*HTTP_METHODS, "all"):
                controller, start = controllers[method.scope]
                start_text = project.text(start and (start.keyword("path") or start)) or ""
                route = join(join(prefix, start_text), project.text(decorator.argument(0)) or "")
                entries.add(method, "nestjs", route, [verb] * (verb != "all"), guards(controller) + guards(method))


def _next(routers: ChainedRouters, module: Module) -> None:
    if not (match := _NEXT.search(module.path)):
        return
    route = re.sub(r"/\([^/]*\)", "", match["page"] or match["folder"] or "") or "/"
    for name in ["default"] if match["page"] else map(str.upper, HTTP_METHODS):
        for value in module.values.get(f"exports.{name}", ()):
            handler = routers.unwrap(value)[0] or routers.project.resolve(value)
            if handler.kind in ("function", "call"):
                routers.entries.add(handler, "nextjs", route, [name] * (name != "default"))


def _next_pages(routers: ChainedRouters, module: Module) -> None:
    """Server actions, middleware, and the functions that are given a page's address."""
    for value in module.on_server:
        handler = routers.unwrap(value)[0] or routers.project.resolve(value)
        if handler.kind == "function":
            routers.entries.add(handler, "nextjs-action", methods=["POST"])
    for name in ("middleware", "proxy") if _NEXT_MIDDLEWARE.search(module.path) else ():
        for handler in map(routers.project.resolve, module.values.get(f"exports.{name}", ())):
            if handler.kind == "function" and "next/server" in module.imports:
                routers.entries.add(handler, "nextjs")
    if match := _NEXT_PAGE.search(module.path):
        route = re.sub(r"/\([^/]*\)", "", match["page"] or match["folder"] or "") or "/"
        for name in ("getServerSideProps",) if match["page"] else ("default", "generateMetadata"):
            for value in module.values.get(f"exports.{name}", ()):
                handler = routers.unwrap(value)[0] or routers.project.resolve(value)
                if handler.kind == "function" and module.reads_address:
                    routers.entries.add(handler, "nextjs-page", route, ["GET"])


def find_in_go(project: Project, entries: Entries) -> None:
    ChainedRouters(project, entries, is_go=True).survey()
    for module in project.modules.values():
        parsing = {call.scope for call in module.calls if call.verb == "Parse" and "flag." in project.origin(call)}
        for definition in module.definitions:
            types = [kind.spelling for parameter in definition.parts for kind in parameter.parts or [parameter]]
            is_handler = types == ["http.ResponseWriter", "http.Request"] and not definition.scope
            if (
                is_handler
                and not entries.has(definition)
                and (definition.verb == "ServeHTTP" or definition.verb[:1].isupper())
            ):
                entries.add(definition, "net/http")
            elif definition.text in parsing or types[:1] == ["cobra.Command"]:
                entries.add(definition, "cobra" if types[:1] == ["cobra.Command"] else "flag", kind="command")
