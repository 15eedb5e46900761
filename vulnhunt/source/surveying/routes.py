"""What the frameworks have in common: routers mounted in routers, guards, and one entry point for each handler."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from vulnhunt.method.target.survey import EntryKind, EntryPoint, Range
from vulnhunt.source.surveying.outline import printable
from vulnhunt.source.surveying.terms import Term

HTTP_METHODS = ("get", "post", "put", "patch", "delete", "head", "options")
ASIDE = re.compile(r"(^|/)(examples?|docs?|demos?|samples?|scripts|tools|bench\w*)/")  # no part of a library
_PLACES_MAX = 8
_GUARD = re.compile(
    r"(?i)auth(?!or(?!i[sz]))|log(ged)?_?in|signed_?in|permission|privilege|role|admin|staff|superuser|jwt|token|guard"
    r"|api_?key|protect|secur|restrict|passport|bearer|credential|passes_test|current_?\w{0,12}user|session_required"
    r"|(requires?|ensure|check|verify|has)_?(user|session|access|scope|owner|perm|signature)|^requires$|acl\b|rbac"
)
_NOT_GUARD = re.compile(
    r"(?i)csrf|xsrf|exempt|optional|not_required|allow_?any|limit|initiali[sz]e|header|schema|public"
)


def is_guard(name: str) -> bool:
    """Judged by its name alone: the survey says where to look, and proves nothing."""
    return bool(_GUARD.search(name)) and not _NOT_GUARD.search(name)


def guards_among(terms: Iterable[Term]) -> tuple[str, ...]:
    """Of permissions that are joined by `|`, one that guards nothing lets everyone in."""
    found: list[str] = []
    for term in terms:
        if term.kind == "other" and term.parts:
            sides = [guards_among([part]) for part in term.parts]
            found += [name for side in sides for name in side if term.text == "&" or all(sides)]
        elif is_guard(term.spelling):
            found.append(term.spelling)
    return tuple(found)


def join(prefix: str, route: str) -> str:
    return f"{prefix.rstrip('/')}/{route.lstrip('/')}" if prefix and route else prefix or route


class Place(NamedTuple):
    prefix: str = ""
    guards: tuple[str, ...] = ()


class Mounts:
    """Where each router hangs. `own` gives a router's own prefix and guards, knowing what it was mounted with."""

    def __init__(self, own: Callable[[Term, str | None], Place] = lambda router, prefix: Place(prefix or "")) -> None:
        self._own = own
        self._parents: dict[Term, list[tuple[Term, str | None, tuple[str, ...]]]] = defaultdict(list)
        self._places: dict[Term, list[Place]] = {}

    def add(self, parent: Term, child: Term, prefix: str | None, guards: tuple[str, ...] = ()) -> None:
        self._parents[child].append((parent, prefix, guards))

    def places(self, router: Term, depth: int = 0) -> list[Place]:
        if router not in self._places:
            self._places[router] = [self._own(router, None)]  # what a cycle finds
            found = [
                Place(join(outer.prefix, own.prefix), (*outer.guards, *guards, *own.guards))
                for parent, prefix, guards in (self._parents[router][:_PLACES_MAX] if depth < 20 else ())
                for own in [self._own(router, prefix)]
                for outer in self.places(parent, depth + 1)
            ]
            self._places[router] = list(dict.fromkeys(found))[:_PLACES_MAX] or self._places[router]
        return self._places[router]


class _Way(NamedTuple):
    kind: EntryKind
    framework: str
    route: str
    methods: tuple[str, ...]
    guards: tuple[str, ...]


class Entries:
    def __init__(self) -> None:
        self._declared: dict[Range, set[Range]] = defaultdict(set)
        self._ways: dict[tuple[Range, str], dict[_Way, None]] = defaultdict(dict)

    def add(
        self,
        handler: Term,
        framework: str,
        route: str = "",
        methods: Iterable[str] = (),
        guards: Iterable[str] = (),
        kind: EntryKind = "http",
        at: Term | None = None,
    ) -> None:
        """`handler` is a definition, or for want of one the place where the route is declared."""
        verbs = tuple(dict.fromkeys(printable(method.upper()) for method in methods))
        name = handler.text if handler.kind in ("function", "class") else ""
        name = printable(name or " ".join((handler.scope, *verbs, route)).strip() or "(module)")
        way = _Way(kind, framework, printable(route), verbs, tuple(dict.fromkeys(map(printable, guards))))
        where = Range(handler.path, handler.first, handler.last)
        self._ways[where, name][way] = None
        declared = self._declared[where]
        if at and not where.holds(at.path, at.first):
            declared.add(Range(at.path, at.first, at.last))

    def has(self, handler: Term) -> bool:
        return Range(handler.path, handler.first, handler.last) in self._declared

    def paths(self, kind: EntryKind) -> set[str]:
        return {where.path for (where, _), ways in self._ways.items() if any(way.kind == kind for way in ways)}

    def finish(self) -> tuple[EntryPoint, ...]:
        found, twins = [], Counter[tuple[str, str]]()
        for (where, name), ways in sorted(self._ways.items()):
            main = next((way for way in ways if way.route), next(iter(ways)))
            by_route: dict[str, list[tuple[str, ...]]] = {main.route: []}
            for way in ways:
                if way.route or not main.route:
                    by_route.setdefault(way.route, []).append(way.methods)
            routes = [
                (route, tuple(dict.fromkeys(verb for verbs in lists for verb in verbs)) if all(lists) else ())
                for route, lists in by_route.items()
            ]
            twins[where.path, name] += 1
            found.append(
                EntryPoint(
                    kind=main.kind,
                    framework=main.framework,
                    symbol=name if (count := twins[where.path, name]) == 1 else f"{name}#{count}",
                    range=where,
                    route=main.route,
                    methods=routes[0][1],
                    # A handler is only as guarded as the most open way to it.
                    guards=min((way.guards for way in ways), key=len),
                    other_routes=tuple(routes[1:]),
                    declared=tuple(sorted(self._declared[where])),
                )
            )
        return tuple(found)
