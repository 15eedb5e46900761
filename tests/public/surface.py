"""What users write against, as sets of lines. `python -m tests.public.surface` prints them for released.json."""

import inspect
import sys
import tempfile
from pathlib import Path

import msgspec
import orjson
import typer
from prometheus_client.parser import text_string_to_metric_families

import actors
import vulnhunt
from bench.model_server import ModelServer
from tests.support.daemons import Gate, Installation, model_table, target
from vulnhunt.cli import app
from vulnhunt.cli.console import Exit
from vulnhunt.service.config import Config


def commands(command=None, path="vulnhunt"):
    command = command or typer.main.get_command(app._build(""))
    yield path
    for each in command.params:
        yield from (f"{path} {name}" for name in each.opts if each.param_type_name == "option")
    for name, inner in getattr(command, "commands", {}).items():
        yield from commands(inner, f"{path} {name}")


def exit_codes():
    return (f"{each.name} {each.value}" for each in Exit)


def configuration(kind=None, path=""):
    match kind or msgspec.inspect.type_info(Config):
        case msgspec.inspect.StructType(fields=fields):
            for field in fields:
                yield path + field.encode_name
                yield from configuration(field.type, f"{path}{field.encode_name}.")
        case msgspec.inspect.DictType(value_type=inner):
            yield from configuration(inner, f"{path}NAME.")
        case msgspec.inspect.UnionType(types=types):
            for each in types:
                yield from configuration(each, path)


def python():
    for package in (vulnhunt, actors):
        for name in package.__all__:
            yield from _members(getattr(package, name), f"{package.__name__}.{name}")


def _members(value, path):
    yield path
    if inspect.isfunction(value):
        for place, each in enumerate(inspect.signature(value).parameters.values()):
            where = "by name" if each.kind == each.KEYWORD_ONLY else f"at {place}"
            yield f"{path}({each.name} {where})"
            if each.default is not each.empty:
                yield f"{path}({each.name} is optional)"
    elif inspect.isclass(value):
        ours = [
            each for each in value.__mro__ if each.__module__.partition(".")[0] in ("vulnhunt", "actors", "sandbox")
        ]
        if issubclass(value, Exception):
            public = [each for each in ours[1:] if each.__name__ in (*vulnhunt.__all__, *actors.__all__)]
            yield from (f"{path} is a {each.__name__}" for each in public)
        for name in {name for each in ours for name in vars(each) if name == "__init__" or name[0] != "_"}:
            yield from _members(getattr(value, name), f"{path}.{name}")


def served(folder):
    """The routes that a daemon answers, and its metrics once a model has been used."""
    with ModelServer(Gate()) as server, Installation(folder, model_table(server)).serving() as daemon:
        run_id = daemon.submit(target(folder / "app"), model="m")
        daemon.wait(run_id)

        def answers(route):
            method, path = route.split()
            code, body = daemon.request(method, path.replace("{id}", run_id).replace("{path}", "REPORT.md"))
            # A POST with no body is invalid, which is not the same as unknown.
            return code == 200 or body["error"]["code"] == "invalid"

        routes = list(filter(answers, ROUTES))
        families = text_string_to_metric_families(daemon.get("/metrics").decode())
    metrics = [
        f"{family.name} {family.type} {','.join(sorted({label for each in family.samples for label in each.labels}))}"
        for family in families
    ]
    return routes, [each.strip() for each in metrics]


ROUTES = [
    *("GET /v1/audits", "POST /v1/audits", "GET /v1/audits/{id}", "GET /v1/audits/{id}/events"),
    *("POST /v1/audits/{id}/cancel", "GET /v1/audits/{id}/files", "GET /v1/audits/{id}/files/{path}"),
    *("POST /v1/triage", "GET /v1/health", "GET /metrics"),
]


def surface(folder):
    routes, metrics = served(folder)
    found = {
        "commands": commands(),
        "exit codes": exit_codes(),
        "configuration": configuration(),
        "python": python(),
        "routes": routes,
        "metrics": metrics,
    }
    return {kind: sorted(set(lines)) for kind, lines in found.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.stdout.buffer.write(orjson.dumps(surface(Path(scratch)), option=orjson.OPT_INDENT_2) + b"\n")
