"""The requests that might carry a value from a lead's entry point to its sink, likeliest first.

A wrong guess costs one request in the sandbox, so where the lead is silent its source is mined for guesses.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any, TypeAlias

from msgspec import Struct

from vulnhunt.analyst.interface import Input, Lead
from vulnhunt.method.target.survey import EntryPoint

Shape: TypeAlias = dict[str, Any]

VALUE, PATH_VALUE = "@VALUE@", "@PATH@"  # explore.py fills these in
_SHAPES_MAX = 150
_KEYS = {"query": "query", "form": "form", "json": "json", "header": "headers", "cookie": "cookies"}
_FROM_A_BROWSER = ("query", "form", "path", "url")  # what one site can make a visitor send to another
_WITH_BODY = ("form", "json", "body", "file")
_CSRF_TOKEN = "0" * 32  # Django asks only that a client repeat its own cookie

_PARAMETER = re.compile(
    r"\(\?P<(\w+)>(?:[^()]|\([^()]*\))*\)|<(?:[^<>:]+:)?(\w+)>|\{(\w+)(?::(?:[^{}]|\{[^{}]*\})*)?\}|\([^()]*\)"
    r"|(?<=/):(\w+)(?:\([^()]*\))?"
)
_WORD = re.compile(r"""["']([A-Za-z_][\w-]{0,39})=?["']""")
_KEY = re.compile(r"""(?:\.get\w*\(|\w\[)["']([A-Za-z_][\w-]{0,39})["']""")
_REPEAT = re.compile(r"again|confirm|repeat", re.IGNORECASE)  # a field that must equal another
_ATTRIBUTE = re.compile(r"\w\.([a-z]\w{0,39})\b(?![.(\[])")
_ROUTE = re.compile(r"""["'](/[\w./-]{0,100})["']""")
_COMPARED = re.compile(r"""[=!]=\s*["']([\w .-]{1,40})["']""")


class Code(Struct, frozen=True):
    """Source to guess from."""

    steps: str  # the lines of the trace
    handler: str  # the entry point, from the last traced line in it upwards, and then the rest
    around: str  # the functions that the trace passes through
    cause: str  # the function of the root cause


def shapes(lead: Lead, entry: EntryPoint, code: Code, *, needs_victim: bool) -> list[Shape]:
    given = lead.input or Input("argument")
    guesses = _unique(_WORD.findall(code.steps) + _ATTRIBUTE.findall(code.steps) + _WORD.findall(code.handler))[:12]
    names = [given.name] if given.name else guesses
    found: Iterator[Shape]
    if entry.kind == "library":
        found = ({"arguments": {name: VALUE}} for name in names)
    elif entry.kind == "command":
        found = _command_lines(names, code)
    else:
        found = _requests(lead, entry, code, guesses, needs_victim=needs_victim)
    return list({repr(shape): shape for shape in itertools.islice(found, 20 * _SHAPES_MAX)}.values())[:_SHAPES_MAX]


def _command_lines(names: list[str], code: Code) -> Iterator[Shape]:
    options = [f"--{name.lstrip('-').replace('_', '-')}" for name in names]
    verbs = [[], *([word] for word in _unique(_COMPARED.findall(code.handler) + _WORD.findall(code.handler))[:8])]
    for verb, others in itertools.product(verbs, ([], ["1"], ["1", "1"])):
        yield {"argv": [*verb, *others, VALUE]}
        yield {"argv": [*verb, VALUE, *others]}
        yield from ({"argv": [*verb, *others, option, VALUE]} for option in options)
    yield {"argv": [], "stdin": VALUE}


def _requests(lead: Lead, entry: EntryPoint, code: Code, guesses: list[str], *, needs_victim: bool) -> Iterator[Shape]:
    routes = [entry.route, *(route for route, _ in entry.other_routes[:3])]
    if not entry.route:
        routes = _unique([*_ROUTE.findall(code.handler)[:8], "/"])
    carriers = [
        each
        for each in _carriers(lead.input or Input("argument"), guesses)
        if not needs_victim or each.channel in _FROM_A_BROWSER
    ]
    others = [each for each in lead.other_inputs if each.name and each.channel in _KEYS]
    compared = [word for word in _unique(_COMPARED.findall(code.handler + code.around)) if not word.isupper()][:4]
    nearby = _unique(_KEY.findall(code.cause))[:8]
    # What goes beside the value: known inputs, names that may be inputs, and what they all hold.
    company: list[tuple[list[Input], list[str], str]] = [
        ([], [], ""),
        ([], nearby, "1"),
        *((others, [], filler) for filler in ("1", *compared, "admin")),
        (others, guesses, "1"),
        *(([], [name], "1") for name in nearby[:4]),  # some handlers refuse a name that they do not know
    ]
    for (known, names, filler), route, carrier in itertools.product(company, routes, carriers):
        beside = [*known, *(Input(carrier.channel, name) for name in names)]
        for method in _methods(entry, carrier):
            shape = _request(method, route, carrier, beside, filler)
            needs_token = method != "GET" and not needs_victim
            if needs_token and entry.framework == "django":
                shape.setdefault("cookies", {})["csrftoken"] = _CSRF_TOKEN
                shape.setdefault("headers", {})["X-CSRFToken"] = _CSRF_TOKEN
            yield shape
            if needs_token and entry.framework != "django" and filler in ("", "1"):
                yield {**shape, "form_page": shape["path"]}


def _carriers(given: Input, guesses: list[str]) -> list[Input]:
    """Where the value may go. A file's content is the channel `body` with a name."""
    if given.channel in ("argument", "path") and given.name in ("request", "req"):  # its type was not recognised
        given = Input("argument")
    names = [given.name] if given.name else guesses
    match given.channel:
        case "url":
            return [*(Input("query", name) for name in names), Input("url")]
        case "body":
            return [Input("body"), *(Input(channel, name) for name in names for channel in ("form", "json"))]
        case "argument":
            return [Input(channel, name) for name in names for channel in ("query", "path", "json", "form")]
        case "file":
            return [Input(channel, name) for name in names for channel in ("body", "file")]
        case "path":
            return [given]
        case "query" | "form":  # some frameworks have one accessor for both
            other: Any = "form" if given.channel == "query" else "query"
            return [Input(channel, name) for channel in (given.channel, other) for name in names]
    return [Input(given.channel, name) for name in names]


def _methods(entry: EntryPoint, carrier: Input) -> list[str]:
    allowed = [each for each in entry.methods if each.isalpha() and each not in ("HEAD", "OPTIONS")] or ["GET", "POST"]
    return [each for each in allowed if each != "GET" or carrier.channel not in _WITH_BODY][:3]


def _request(method: str, route: str, carrier: Input, others: list[Input], filler: str) -> Shape:
    shape: Shape = {"method": method, "path": path_of(route, carrier)}
    kind = "json" if carrier.channel == "json" else None if carrier == Input("body") or method == "GET" else "form"
    for each in others:
        if each.channel in ("query", kind):  # a made-up cookie or header would more often be refused than missed
            dummy = "dummy@example.com" if "mail" in each.name.lower() else filler
            shape.setdefault(_KEYS[each.channel], {})[each.name] = VALUE if _REPEAT.search(each.name) else dummy
    if carrier.channel in _KEYS:
        name = carrier.name
        if carrier.channel == "header":
            name = name.removeprefix("HTTP_").replace("_", "-")
        shape.setdefault(_KEYS[carrier.channel], {})[name] = VALUE
    elif carrier.channel == "file":
        shape["files"] = {carrier.name: {"name": VALUE, "content": "dummy"}}
    elif carrier.channel == "body" and carrier.name:
        shape["files"] = {carrier.name: {"name": "dummy.txt", "content": VALUE}}
    elif carrier.channel == "body":
        shape["body"] = VALUE
    return shape


def path_of(route: str, carrier: Input | None = None) -> str:
    """A path that the route matches, in any framework's spelling, with the value in the carrier's place."""
    names = [match[1] or match[2] or match[3] or match[4] for match in _PARAMETER.finditer(route)]

    def fill(match: re.Match[str]) -> str:
        if carrier and carrier.channel == "path" and (carrier.name not in names or carrier.name in match.groups()):
            return PATH_VALUE
        return "00000000-0000-4000-8000-000000000001" if "uuid" in match[0] else "1"

    path = "/" + re.sub(r"[\^$\\?*]", "", _PARAMETER.sub(fill, route)).lstrip("/")
    return f"{path.rstrip('/')}/{PATH_VALUE}" if carrier and carrier.channel == "url" else path


def _unique(words: list[str]) -> list[str]:
    return list(dict.fromkeys(words))
