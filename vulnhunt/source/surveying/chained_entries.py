"""Entry points of JavaScript, TypeScript and Go: routers first, then what is declared in other ways."""

import re

from vulnhunt.source.surveying.chained_routers import ChainedRouters
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, join
from vulnhunt.source.surveying.terms import Module, Term

_NEXT = re.compile(r"(?:^|/)(?:pages(?P<page>/api/.*?)(?:/index)?|app(?P<folder>/.*)?/route)\.[cm]?[jt]sx?$")
_NEXT_PAGE = re.compile(r"(?:^|/)(?:app(?P<folder>/.*)?/(?:page|layout)|pages(?P<page>/.*?)(?:/index)?)\.[jt]sx?$")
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
        for call in module.calls:
            if not call.parts[1:] or (handler := project.resolve(call.parts[-1])).kind != "function":
                continue
            if call.verb == "createServer" and "http" in project.origin(call):
                entries.add(handler, "node:http", at=call)
            elif call.verb == "on" and call.receiver and project.resolve(call.receiver).scope.endswith("on connection"):
                event = project.text(call.argument(0))
                if event and event not in _SOCKET_EVENTS:
                    entries.add(handler, "websocket", event, kind="message", at=call)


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
    """Server actions, and the functions that are given a page's address."""
    for value in module.on_server:
        handler = routers.unwrap(value)[0] or routers.project.resolve(value)
        if handler.kind == "function":
            routers.entries.add(handler, "nextjs-action", methods=["POST"])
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
