"""Entry points of Python: routes, then handler classes, tasks, command lines and libraries."""

import re

from vulnhunt.source.imports import PYTHON_PACKAGING
from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.python_django import Urls
from vulnhunt.source.surveying.python_routers import Routers, class_guards, decorator_guards, view_methods
from vulnhunt.source.surveying.routes import ASIDE, HTTP_METHODS, Entries
from vulnhunt.source.surveying.terms import Module, Term

_PARSERS = {
    "parse_args": "argparse",
    "parse_known_args": "argparse",
    "getopt": "getopt",
    "docopt": "docopt",
    "Fire": "fire",
    "argv": "sys.argv",
}
_MESSAGES = {"task": "celery", "shared_task": "celery", "actor": "dramatiq", "on": "socketio", "event": "socketio"}
_MESSAGES |= dict.fromkeys(("tool", "call_tool", "resource", "prompt"), "mcp")


def find(project: Project, entries: Entries) -> None:
    Routers(project, entries).survey()
    Urls(project, entries).survey()
    modules, rows = project.modules.values(), _tornado_rows(project)
    for module in modules:
        for definition in module.definitions:
            if definition.kind == "class":
                _handler_class(project, entries, definition, rows.get(definition, [""]))
            else:
                _function(project, entries, definition)
        _command_lines(project, entries, module)
    if all(ASIDE.search(path) or not path.endswith(".py") for path in entries.paths("http")):
        commands = entries.paths("command")
        for module in modules:
            if module.path not in commands:
                _library(project, entries, module)


def _tornado_rows(project: Project) -> dict[Term, list[str]]:
    rows: dict[Term, list[str]] = {}
    for module in project.modules.values():
        tables = [value for values in module.values.values() for value in values if value.kind in ("list", "sum")]
        for call in module.calls:
            if call.verb in ("Application", "add_handlers", "__init__"):
                tables += [*call.parts[1:], *(value for _, value in call.keywords)]
        for row in (row for table in tables for row in project.items(table) if row.kind in ("list", "call")):
            cells = row.parts[row.kind == "call" :]
            if len(cells) > 1 and (route := project.text(cells[0])) and route.startswith(("/", "^/")):
                rows.setdefault(project.resolve(cells[1]), []).append(route.removeprefix("^").removesuffix("$"))
    return rows


def _handler_class(project: Project, entries: Entries, view: Term, routes: list[str]) -> None:
    bases = [base.spelling for base in project.lineage(view)[1:] if base.kind != "class"]

    def own(name: str) -> list[Term]:
        return [found for found in project.members(view, name)[-1:] if found.kind == "function"]

    if any(base.endswith("HTTPRequestHandler") for base in bases):
        names = (name for base in project.lineage(view) if base.kind == "class" for name in project.member_names(base))
        for verb in dict.fromkeys(name[3:] for name in names if re.fullmatch("do_[A-Z]+", name)):
            for bound in project.members(view, f"do_{verb}")[-1:]:
                if (method := project.resolve(bound)).kind == "function":
                    entries.add(method, "http.server", "", [verb], decorator_guards(project, method.decorators))
    elif any("tornado" in base and base.endswith("Handler") for base in bases):
        for route in routes:
            for verb, method in view_methods(project, view):
                entries.add(method, "tornado", route, [verb], decorator_guards(project, method.decorators))
            for method in own("on_message"):
                entries.add(method, "tornado", route, kind="message")
    elif any(base.endswith(".FlaskView") for base in bases):
        for method in (method for name in project.member_names(view) for method in own(name)):
            if not method.verb.startswith(("_", "before_", "after_")):
                verbs = [method.verb if method.verb in HTTP_METHODS else "get"]
                if not entries.has(method):
                    entries.add(
                        method,
                        "flask",
                        "",
                        verbs,
                        class_guards(project, view) + decorator_guards(project, method.decorators),
                    )
    elif any(base.startswith("socketserver.") and base.endswith("RequestHandler") for base in bases):
        for method in own("handle"):
            entries.add(method, "socketserver", kind="message")
    elif any(base.startswith("channels.") for base in bases):
        for method in own("receive") + own("receive_json"):
            entries.add(method, "channels", kind="message")
    elif any(base.startswith("django.core.management") for base in bases):
        for method in own("handle"):
            entries.add(method, "django", kind="command")


def _function(project: Project, entries: Entries, function: Term) -> None:
    for decorator in function.decorators:
        origin = project.origin(project.resolve(decorator.receiver) if decorator.receiver else decorator)
        is_group = decorator.verb in ("group", "callback") and ("click" in origin or "typer" in origin)
        if decorator.verb == "command" or is_group:
            entries.add(function, "typer" if "typer" in origin else "click", kind="command")
        elif (framework := _MESSAGES.get(decorator.verb)) and framework in f"{origin} {decorator.spelling}".lower():
            guards = decorator_guards(project, function.decorators)
            event = project.text(decorator.argument(0)) if framework == "socketio" else ""
            entries.add(function, framework, event or "", (), guards, "message")
    if function.text == "lambda_handler":
        entries.add(function, "aws-lambda", kind="message")


def _command_lines(project: Project, entries: Entries, module: Module) -> None:
    for call in module.calls:
        if framework := _PARSERS.get(call.verb):
            if call.receiver and project.origin(project.resolve(call.receiver)).startswith(("flask", "webargs")):
                continue
            for around in module.values.get(call.scope or "__main__", ()):
                if around.kind == "function" and around.first <= call.first <= around.last:
                    entries.add(around, framework, kind="command")
        elif call.verb == "run" and project.origin(call) == "typer.run" and call.parts[1:]:
            function = project.resolve(call.parts[1])
            entries.add(function if function.kind == "function" else call, "typer", kind="command")


def _library(project: Project, entries: Entries, module: Module) -> None:
    """The public definitions of public modules, and what an `__init__` takes from private ones."""
    parts = module.path.removesuffix(".py").removesuffix("/__init__").split("/")
    root = project.imports.location.root
    starts = [
        at for at in range(len(parts)) if any(root.joinpath(*parts[:at], name).is_file() for name in PYTHON_PACKAGING)
    ]
    if not starts or ASIDE.search(module.path):
        return
    start = starts[-1] + (parts[starts[-1]] in ("src", "lib") and len(parts) > starts[-1] + 1)
    is_packaged = start > starts[-1] or "/".join((*parts[: start + 1], "__init__.py")) in project.modules
    if not is_packaged or any(part.startswith("_") or part == "migrations" for part in parts[start:]):
        return
    is_front = module.path.endswith("__init__.py")
    stars = [project.modules[path] for star in project.starred(module.path) for path in star.files if is_front]
    for source in (module, *stars):
        for name, values in source.values.items():
            if name.isidentifier() and not name.startswith("_"):
                offered = project.resolve(values[-1]) if is_front else values[-1]
                if offered.kind in ("function", "class") and offered.text and _has_code(project, offered):
                    entries.add(offered, "python", kind="library")


def _has_code(project: Project, definition: Term) -> bool:
    return definition.kind == "function" or definition.last - definition.first > 3
