"""Handlers that an OpenAPI description routes to, as with Connexion and express-openapi-validator."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import yaml

from vulnhunt.source.surveying.project import Project
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, join
from vulnhunt.source.surveying.terms import Term

_VERSION = re.compile(r"""^\s{0,8}\{?["']?(openapi|swagger)["']?\s*:\s*["']?[23]\.""", re.MULTILINE)
_LOADER = yaml.CBaseLoader if yaml.__with_libyaml__ else yaml.BaseLoader
_CONTROLLERS = ("x-openapi-router-controller", "x-swagger-router-controller", "x-eov-operation-handler")
# With these, an operation's id alone names its function.
_ROUTERS = re.compile(r"connexion|openapi-backend|express-openapi|fastify-openapi-glue|oas3?-tools|exegesis")


class Operation(NamedTuple):
    at: Term
    route: str
    method: str
    controller: str
    name: str
    guards: tuple[str, ...]


def operations_in(path: str, text: str) -> list[Operation]:
    if "operationId" not in text or not _VERSION.search(text):
        return []
    try:  # composed and not loaded, which keeps the lines and expands no alias
        root = _members(yaml.compose(text.replace("\t", " "), _LOADER))
    except (yaml.YAMLError, RecursionError):
        return []
    servers = _items(root.get("servers"))
    base = _text(root.get("basePath")) or _text(_members(servers[0]).get("url") if servers else None)
    return list(_operations(path, root, re.sub(r"^[^/]*//[^/]*|^[^/]+", "", base)))


def _operations(path: str, root: dict[str, Any], base: str) -> Iterator[Operation]:
    for route, item in _members(root.get("paths")).items():
        for method, node in (shared := _members(item)).items():
            if method not in HTTP_METHODS:
                continue
            own = root | shared | _members(node)
            controller = next((_text(own[key]) for key in _CONTROLLERS if key in own), "")
            ways = [tuple(_members(each)) for each in _items(own.get("security"))]
            at = Term("other", path, first=node.start_mark.line + 1, last=node.start_mark.line + 1)
            if name := _text(own.get("x-eov-operation-id") or own.get("operationId")):
                yield Operation(at, join(base, route), method, controller, name, min(ways or [()], key=len))


def _members(node: object) -> dict[str, Any]:
    return {_text(key): value for key, value in node.value} if isinstance(node, yaml.MappingNode) else {}


def _items(node: object) -> list[object]:
    return node.value if isinstance(node, yaml.SequenceNode) else []


def _text(node: object) -> str:
    return node.value[:300] if isinstance(node, yaml.ScalarNode) else ""


def find(project: Project, operations: Sequence[Operation], entries: Entries) -> None:
    functions: dict[str, list[Term]] = {}
    for module in project.modules.values() if operations else ():
        for each in module.definitions:
            functions.setdefault(each.verb, []).append(each)
    by_id = any(_ROUTERS.match(name) for module in project.modules.values() for name in module.imports)
    for operation in operations:
        *folders, name = re.split(r"[./:]+", f"{operation.controller}.{operation.name}".strip("./"))
        wanted = "".join(f"/{each}" for each in folders)
        found = [each for each in functions.get(name, ()) if each.kind == "function" and _place(each).endswith(wanted)]
        for handler in found[:4] if folders or (by_id and len(found) == 1) else ():
            framework = "connexion" if handler.path.endswith(".py") else "express"
            entries.add(handler, framework, operation.route, [operation.method], operation.guards, at=operation.at)


def _place(function: Term) -> str:
    module = re.sub(r"(/__init__|/index)?\.\w+$", "", f"/{function.path}")
    return "/".join((module, *function.text.split(".")[:-1]))
