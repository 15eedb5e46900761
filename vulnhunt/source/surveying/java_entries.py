"""Entry points of Java: Spring, JAX-RS and servlets."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from ast_grep_py import SgNode

from vulnhunt.source.imports import Location
from vulnhunt.source.surveying.declarations import Classes, Declarations, body_of, chain_of, shared
from vulnhunt.source.surveying.routes import HTTP_METHODS, Entries, is_guard, join
from vulnhunt.source.surveying.terms import Module, Term

_CLIENTS = {"FeignClient", "RegisterRestClient"}
_LISTENERS = {"KafkaListener", "RabbitListener", "JmsListener", "SqsListener", "MessageMapping"}
_DOCUMENTATION = re.compile(r"^(Api|SecurityRequirement|SecurityScheme)")
_MATCHERS = ("requestMatchers", "antMatchers", "mvcMatchers", "pathMatchers", "anyRequest", "anyExchange")
_DECISIONS = re.compile(r"permitAll|denyAll|anonymous|(fullyA|a)uthenticated|has(Any)?(Role|Authority)|access")


class Java(Declarations):
    bodies = r"\b(" + "|".join(_MATCHERS) + r")\("

    def note(self, node: SgNode, scope: str) -> bool:
        if node.kind() in ("field_declaration", "constant_declaration"):
            for each in node.field_children("declarator"):
                if (value := each.field("value")) and value.kind() in ("string_literal", "binary_expression"):
                    self.module.bind(scope, each.text().partition("=")[0].strip(), self._term(value, scope, 0))
            return True
        return node.kind() == "import_declaration"


class _Rule(NamedTuple):
    """One line of Spring Security's table. The first that matches decides."""

    patterns: tuple[str, ...]
    methods: tuple[str, ...]
    decision: str


def find(modules: dict[str, Module], location: Location, entries: Entries) -> None:
    _Survey(modules, entries).survey()


class _Survey:
    def __init__(self, modules: dict[str, Module], entries: Entries) -> None:
        self._entries, self._classes = entries, Classes(modules)
        self._definitions = [each for module in modules.values() for each in module.definitions]
        self._constants: dict[str, list[tuple[str, Term]]] = {}
        for name, values in (each for module in modules.values() for each in module.values.items()):
            self._constants.setdefault(name.rpartition(".")[2], []).append((name, values[0]))
        self._tables: dict[str, list[list[_Rule]]] = {}
        for each in self._definitions:
            if each.kind == "function" and (rules := list(self._rules(body_of(each)))):
                self._tables.setdefault(each.path, []).append(rules)
        self._heirs: dict[Term, list[Term]] = {}
        for each in self._definitions:
            for base in self._classes.lineage(each)[1:] if each.parts else ():
                self._heirs.setdefault(base, []).append(each)

    def survey(self) -> None:
        owners = {(each.path, each.text): each for each in self._definitions if each.kind == "class"}
        for method in self._definitions:
            if method.kind != "function" or not (owner := owners.get((method.path, method.scope))):
                continue
            if listener := next((each.verb for each in method.decorators if each.verb in _LISTENERS), ""):
                self._entries.add(method, "spring", "", (), _guards(method, owner), "message")
            elif not listener and not _CLIENTS & {each.verb for each in owner.decorators}:
                for framework, routes, verbs in self._mappings(method, owner):
                    self._add(method, owner, framework, routes, verbs)

    def _mappings(self, method: Term, owner: Term) -> Iterator[tuple[str, list[str], list[str]]]:
        for each in method.decorators:
            verb = each.verb.removesuffix("Mapping").lower()
            if each.verb.endswith("Mapping") and verb in (*HTTP_METHODS, "request"):
                named = [item.verb for item in _items(each.keyword("method"))]
                yield "spring", self._routes(method, "", each), named if verb == "request" else [verb]
            elif each.verb.isupper() and verb in HTTP_METHODS and not each.parts[1:]:  # Retrofit's take a route
                yield "jax-rs", self._routes(method, "Path"), [verb]
        verb = method.verb.removeprefix("do").lower()
        bases = self._classes.lineage(owner)[1:] if method.verb.startswith("do") and verb in HTTP_METHODS else ()
        if any(base.verb.endswith("Servlet") for base in bases):
            yield "servlet", [""], [verb]

    def _add(self, method: Term, owner: Term, framework: str, routes: list[str], verbs: list[str]) -> None:
        """A mapping on an interface or a base is served by the classes that inherit it."""
        marker = {"spring": "RequestMapping", "jax-rs": "Path", "servlet": "WebServlet"}[framework]
        heirs = self._heirs.get(owner, [])
        is_served_itself = not heirs or any(each.verb.endswith("Controller") for each in owner.decorators)
        for server in [owner] * is_served_itself + heirs:
            handler = (self._classes.method(server, method.verb) if server is not owner else None) or method
            has_own = any(each.verb == marker for each in server.decorators)
            for prefix in self._routes(server if has_own else owner, marker):
                for route in routes:
                    whole = "/" + join(prefix, route).lstrip("/") if prefix or route or framework != "servlet" else ""
                    guards = (*_guards(handler, method, server, owner), *self._required(handler.path, whole, verbs))
                    self._entries.add(handler, framework, whole, verbs, guards, at=method)

    def _routes(self, definition: Term, marker: str, annotation: Term | None = None) -> list[str]:
        if not (
            annotation := annotation or next((each for each in definition.decorators if each.verb == marker), None)
        ):
            return [""]
        return [self._text(each) for each in _items(annotation.argument(0, "value", "path", "urlPatterns"))] or [""]

    def _text(self, term: Term, depth: int = 0) -> str:
        if term.kind == "name" and depth < 8:
            found = [each for each in self._constants.get(term.verb, ()) if f".{each[0]}".endswith(f".{term.text}")]
            own = [each for each in found if each[1].path == term.path] or found
            return self._text(own[0][1], depth + 1) if own else ""
        if term.kind == "sum" and depth < 8:
            return "".join(self._text(each, depth + 1) for each in term.parts[:2])
        return term.text if term.kind == "text" else ""

    def _rules(self, calls: tuple[Term, ...]) -> Iterator[_Rule]:
        for chain in map(chain_of, calls):
            for call, following in zip(chain, [*chain[1:], chain[-1]], strict=True):
                if call.verb in _MATCHERS and _DECISIONS.fullmatch(following.verb):
                    verbs = tuple(each.verb for each in call.parts[1:] if each.verb.lower() in HTTP_METHODS)
                    # A pattern that cannot be read might open any route, and is known to close none.
                    unread = "/**" if following.verb == "permitAll" else ""
                    patterns = [self._text(each) or unread for each in call.parts[1:] if each.verb not in verbs]
                    yield _Rule(tuple(patterns) or ("/**",), verbs, following.verb)
                for block in call.parts[1:]:
                    yield from self._rules(block.parts if block.kind == "function" else ())

    def _required(self, path: str, route: str, verbs: list[str]) -> list[str]:
        """A repository may hold several applications, so the nearest file's tables count, and the most open of them."""
        near = max(self._tables, key=lambda each: shared(each.split("/"), path.split("/")), default="")
        decisions = [
            next((rule.decision for rule in table if _matches(rule, route, verb.upper())), "permitAll")
            for table in self._tables.get(near, ())
            for verb in verbs or HTTP_METHODS
        ]
        return [] if {"permitAll", "anonymous"} & set(decisions) else decisions[:1]


def _matches(rule: _Rule, route: str, verb: str) -> bool:
    def fits(pattern: list[str], names: list[str]) -> bool:
        for at, part in enumerate(pattern):
            if part == "**":
                return at == len(pattern) - 1 or names[-1].endswith(pattern[-1].rpartition("*")[2])
            before, star, after = re.sub(r"\{.*\}", "*", part).partition("*")
            if at == len(names) or not (
                names[at].startswith(before) and names[at].endswith(after) if star else names[at] == part
            ):
                return False
        return len(pattern) == len(names)

    names = route.strip("/").split("/")
    return (not rule.methods or verb in rule.methods) and any(
        fits(pattern.strip("/").split("/"), names) for pattern in rule.patterns if pattern
    )


def _items(term: Term | None) -> tuple[Term, ...]:
    return () if term is None else term.parts if term.kind == "list" else (term,)


def _guards(*definitions: Term) -> list[str]:
    """Innermost first: one that lets everyone in overrides those around it."""
    found: list[str] = []
    for annotation in (each for definition in definitions for each in definition.decorators):
        if annotation.verb == "PermitAll" or any(each.text.startswith("permitAll") for each in annotation.parts[1:]):
            break
        if is_guard(annotation.verb) and not _DOCUMENTATION.match(annotation.verb):
            found.append(annotation.verb)
    return found
