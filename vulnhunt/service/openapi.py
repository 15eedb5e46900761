"""The OpenAPI description of the socket's routes. Its schemas are generated from the types that the routes use."""

import functools
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec

from vulnhunt import __version__
from vulnhunt.formats.run import Triage
from vulnhunt.method.index.events import Event
from vulnhunt.method.index.queries import DecisionQuery, FindingQuery, OverviewQuery, RepoQuery
from vulnhunt.method.index.rows import Decided, Finding, Overview, Repo
from vulnhunt.service import protocol
from vulnhunt.service.orders import Order
from vulnhunt.store.rows import News, Status

_JSON = "application/json"
_NEXT = {"Link": {"description": "The next page, if there is one.", "schema": {"type": "string"}}}


class Operation(NamedTuple):
    summary: str
    answer: Any = None  # its type, or that of each line of a stream
    query: type[msgspec.Struct] | None = None
    body: Any = None
    status: int = 200
    media: str = _JSON


OPERATIONS: Mapping[str, Operation] = {
    "POST /v1/audits": Operation(
        "Start one audit, or several.", Status | tuple[Status, ...], body=Order | protocol.Orders, status=201
    ),
    "GET /v1/audits": Operation("List runs, the newest first.", tuple[Status, ...], protocol.RunQuery),
    "GET /v1/audits/{id}": Operation("One run's status.", Status),
    "GET /v1/audits/{id}/events": Operation(
        "A run's news, until it ends.", News, protocol.NewsQuery, media="application/x-ndjson"
    ),
    "POST /v1/audits/{id}/cancel": Operation("Cancel a run.", Status),
    "GET /v1/audits/{id}/files": Operation("List a run's folder.", tuple[str, ...]),
    "GET /v1/audits/{id}/files/{path}": Operation("One file of a run's folder.", media="application/octet-stream"),
    "GET /v1/overview": Operation("Totals of all that the caller may see.", Overview, OverviewQuery),
    "GET /v1/findings": Operation("List findings and leads.", tuple[Finding, ...], FindingQuery),
    "GET /v1/findings/{id}": Operation("One finding, with its history and record.", protocol.FindingRecord),
    "GET /v1/repos": Operation("List repositories.", tuple[Repo, ...], RepoQuery),
    "GET /v1/decisions": Operation("List triage decisions.", tuple[Decided, ...], DecisionQuery),
    "POST /v1/decisions": Operation(
        "Triage several findings.", tuple[Decided, ...], body=protocol.Decisions, status=201
    ),
    "POST /v1/triage": Operation("Triage one finding.", Triage, body=protocol.Decision, status=201),
    "PUT /v1/targets": Operation("Replace a sweep's list of targets.", body=protocol.TargetList, status=204),
    "POST /v1/hosts/{name}/drain": Operation("Have a host finish its runs, and take no more.", protocol.Health),
    "POST /v1/hosts/{name}/undrain": Operation("Have a host take runs again.", protocol.Health),
    "GET /v1/health": Operation("How the daemon stands.", protocol.Health),
    "GET /v1/openapi.json": Operation("This description.", dict[str, Any]),
    "GET /metrics": Operation("The metrics, for Prometheus.", media="text/plain"),
}


@functools.cache
def description() -> dict[str, Any]:
    used = (kind for each in OPERATIONS.values() for kind in (each.answer, each.query, each.body) if kind)
    kinds = list(dict.fromkeys((*used, protocol.Failure, Event)))
    made, components = msgspec.json.schema_components(kinds, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(kinds, made, strict=True))
    paths: dict[str, dict[str, Any]] = {}
    for route, each in OPERATIONS.items():
        method, path = route.split()
        asked = components.pop(each.query.__name__)["properties"] if each.query else {}
        paths.setdefault(path, {})[method.lower()] = _described(path, each, asked, schemas)
    event = {"required": True, "content": {_JSON: {"schema": schemas[Event]}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "vulnhunt", "version": __version__, "summary": "Served on the daemon's Unix socket."},
        "paths": paths,
        "webhooks": {"event": {"post": {"requestBody": event, "responses": {"2XX": {"description": "Delivered."}}}}},
        "components": {"schemas": components},
    }


def _described(path: str, operation: Operation, asked: Mapping[str, Any], schemas: Mapping[Any, Any]) -> dict[str, Any]:
    answer: dict[str, Any] = {"description": "Done."} | ({"headers": _NEXT} if "limit" in asked else {})
    if operation.status != 204:
        # OpenAPI 3.1 cannot describe the lines of a stream, so they go by the name that 3.2 has for them.
        key = "schema" if operation.media == _JSON else "x-itemSchema"
        answer["content"] = {operation.media: {key: schemas[operation.answer]} if operation.answer else {}}
    failure = {"description": "Its code says why not.", "content": {_JSON: {"schema": schemas[protocol.Failure]}}}
    invalid = {
        "description": "It is not valid. The answer is plain text if it is not HTTP, or a line of it is too long.",
        "content": {_JSON: {"schema": schemas[protocol.Failure]}, "text/plain": {}},
    }
    in_path = (
        {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
        for name in re.findall(r"\{(\w+)", path)
    )
    in_query = ({"name": name, "in": "query", "schema": _without_null(schema)} for name, schema in asked.items())
    described = {
        "summary": operation.summary,
        "parameters": [*in_path, *in_query],
        "responses": {str(operation.status): answer, "400": invalid, "4XX": failure, "5XX": failure},
    }
    if operation.body:
        described["requestBody"] = {"required": True, "content": {_JSON: {"schema": schemas[operation.body]}}}
    return described


def _without_null(schema: dict[str, Any]) -> dict[str, Any]:
    """In a query, such a field is left out."""
    return next(dict(each) for each in schema.get("anyOf", [schema]) if each.get("type") != "null")
