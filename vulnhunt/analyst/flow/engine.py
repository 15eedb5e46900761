"""Starts the interpreter at a handler, with its parameters as outside input."""

from __future__ import annotations

import itertools
import re
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.calls import ITS_OBJECT, Calls
from vulnhunt.analyst.flow.candidates import Candidates
from vulnhunt.analyst.flow.effects import Effects
from vulnhunt.analyst.flow.interpreter import Frame, TooLong
from vulnhunt.analyst.flow.library import tainted
from vulnhunt.analyst.flow.members import Members, definition_of
from vulnhunt.analyst.flow.program import Lowered, Module, Program, Scope
from vulnhunt.analyst.flow.stored import UNSEEN, Stored
from vulnhunt.analyst.flow.values import ANY, UNKNOWN, Arguments, Defined, Instance, Value, by_kind, join_all
from vulnhunt.analyst.interface import Place
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.lowering import tree

STEPS_MAX = 100_000  # from one handler
_TYPED_ROUTE = (
    r"<(?:int|float|\w*uuid\w*|slug|any)\b[^:>]*:NAME>|[<{]NAME:(?:int|float|uuid|\\d)|<NAME>(?:\\d|\[[-\w\\]+\])"
)
_SEGMENT = r"(?<!\?P)<(?:str(?:ing)?:)?NAME>|\{NAME\}"


class Engine:
    def __init__(
        self,
        program: Program,
        lowered: Mapping[str, Lowered],
        entry_points: Mapping[str, Sequence[EntryPoint]],
        changed: Lines,
        *,
        for_callers: bool = False,
    ) -> None:
        self.program, self.changed, self.for_callers = program, changed, for_callers
        self.in_middleware = False
        self.stored: Stored | None = None  # once the handlers have run: what reading a record gives
        self.members, self.calls, self.candidates = Members(self), Calls(self), Candidates(self, lowered, entry_points)
        self.steps_left = STEPS_MAX
        self._making: set[Defined] = set()

    def spend(self, steps: int = 1) -> None:
        self.steps_left -= steps
        if self.steps_left < 0:
            raise TooLong

    def frame(self, scope: Scope, effects: Effects) -> Frame:
        """In a module that serves requests, a parameter that is named like the request is the request."""
        frame = Frame(self, scope, effects)
        for name, meaning in frame.library.family.parameters.items() if scope.module.serves else ():
            if scope.variables.get(name) == UNKNOWN:
                scope.variables[name] = frame.library.named(meaning, frame.site(scope.definition.first))
        return frame

    @staticmethod
    def class_of(method: Defined) -> Defined | None:
        home = method.scope
        while home.parent and home.parent.index == home.index:
            home = home.parent
        return Defined(home.parent, home.index) if home.definition.bases is not None and home.parent else None

    def receiver_of(self, frame: Frame, method: Defined) -> Value:
        """An instance of a method's class, made with unknown arguments."""
        if not (of := self.class_of(method)):
            return UNKNOWN
        return self.made(frame, of, UNKNOWN)

    def made(self, frame: Frame, of: Defined, data: Value) -> Value:
        """A constructor may call a method whose object is not known, which must not make another."""
        if of in self._making:
            return Value(referents=(Instance(of),))
        self._making.add(of)
        try:
            return self.calls.construct(frame, of, Arguments((), (("*", data),)), frame.site(definition_of(of).first))
        finally:
            self._making.discard(of)

    def start(self, path: str, index: int, entry: EntryPoint | None, effects: Effects, unknown: str = "") -> Frame:
        """Runs one definition. What it reached is in `effects`, even if it raises `TooLong`.

        With `unknown`, the parameters that are no input are outside names that start with it, or with `UNSEEN` may
        hold anybody's text.
        """
        self.steps_left = STEPS_MAX
        module = self.program.scope(path).module
        self.calls.on_server = bool(entry) or module.serves or module.family == "python"
        defined = self.defined(path, index) if index else None
        scope = Scope(module, index, defined.scope if defined else self.program.scope(path))
        frame = Frame(self, scope, effects)
        if defined and (receiver := definition_of(defined).receiver):
            own = self.receiver_of(frame, defined)
            scope.variables[receiver] = self._prepared(frame, own) if entry else own
        for position, parameter in enumerate(scope.definition.parameters):
            value = scope.variables[parameter.name.lstrip("*")] = _argument(frame, parameter, position, entry)
            if unknown and value == UNKNOWN and parameter.name not in frame.library.family.parameters:
                scope.variables[parameter.name.lstrip("*")] = self._unknown(frame, unknown, parameter.name)
            effects.inputs.update(taint.input for taint in value.taints if taint.input.name)
            for model in frame.evaluate(parameter.annotation).referents if value.taints else ():
                if isinstance(model, Defined):  # the framework makes one of the request's body
                    value = scope.variables[parameter.name.lstrip("*")] = replace(value, referents=(Instance(model),))
                    self.calls.run_hooks(frame, model, value, frame.site(scope.definition.first))
        frame, scope.running = self.frame(scope, effects), True
        given = {each.name: scope.variables[each.name.lstrip("*")] for each in scope.definition.parameters}
        try:
            frame.run(scope.definition.body)
        finally:
            scope.running = False
        if defined and entry:
            self.steps_left = STEPS_MAX
            self._through_wrappers(defined, entry, given, effects)
        return frame

    def _unknown(self, frame: Frame, kind: str, name: str) -> Value:
        if self.stored and kind == UNSEEN:
            return self.stored.of_unknown_origin("this function's arguments", frame.site(frame.scope.definition.first))
        return Value(referents=(kind + name,))

    def _prepared(self, frame: Frame, view: Value) -> Value:
        """A view's object, after the methods that its framework calls before the handler."""
        site = frame.site(frame.scope.definition.first)
        for of, name in itertools.product(by_kind(view)[2], frame.library.family.before_handlers):
            for method in by_kind(self.members.inherited(of.of, name) or UNKNOWN)[1]:
                given = Arguments((frame.library.named("request", site),), (), view)
                view = self.calls.invoke(frame, method, given, site)[1]
        return view

    def _through_wrappers(self, handler: Defined, entry: EntryPoint, given: dict[str, Value], effects: Effects) -> None:
        """Calls what the framework calls in the handler's place, which may add to the handler's arguments."""
        frame = Frame(self, Scope(handler.scope.module, handler.scope.index, handler.scope), effects)
        site, definition = frame.site(definition_of(handler).first), definition_of(handler)
        if entry.framework == "nextjs":
            top = self.program.scope(site.path)
            wrappers = join_all(
                self.members.own(top, f"exports.{each}") or UNKNOWN for each in entry.methods or ["default"]
            )
            arguments = Arguments(tuple(frame.library.named(each, site) for each in _positions(entry)))
        else:
            wrappers = self.calls.decorated(frame, handler, marked=True)
            requests = [value for value in given.values() if "request" in value.referents]
            keywords = tuple((name, value) for name, value in given.items() if value.tainted)
            arguments = Arguments((*[ITS_OBJECT] * bool(definition.receiver), *requests), keywords)
        for wrapper in wrappers.referents:
            if isinstance(wrapper, Defined) and definition_of(wrapper) is not definition:
                self.calls.invoke(frame, wrapper, arguments, site)

    def defined(self, path: str, index: int) -> Defined:
        return Defined(self.program.scope(path, self.program.scope(path).module.definitions[index].parent), index)


def is_handler(definition: tree.Definition, module: Module) -> bool:
    """Whether a framework calls it because of its name and its parameters."""
    head = f"{definition.name}({' '.join(each.name for each in definition.parameters)})"
    return bool(rulebook.pattern(rulebook.family(module.family).handlers).match(head))


def _positions(entry: EntryPoint) -> tuple[str, ...]:
    """What Next.js passes to a page, to a route's method, or to a handler under pages/api."""
    return ("context",) if entry.framework == "nextjs-page" else ("request", "context" if entry.methods else "response")


def _argument(frame: Frame, parameter: tree.Parameter, position: int, entry: EntryPoint | None) -> Value:
    """What a framework passes for one parameter of a handler."""
    family, definition, name = frame.library.family, frame.scope.definition, parameter.name.lstrip("*")
    site = frame.site(definition.first)
    by_name = frame.module.serves and is_handler(definition, frame.module)
    declared = next(
        (meaning for wanted, meaning in family.declarations.items() if re.search(wanted, parameter.declaration)), ""
    )
    if not (entry or by_name) or declared == "trusted":
        return UNKNOWN
    if entry and entry.framework == "nextjs-action":
        return tainted("form", "", Place(site.path, site.line, f"Outside input arrives in the parameter {name}."))
    if entry and entry.framework.startswith("nextjs") and position < len(_positions(entry)):
        return frame.library.named(_positions(entry)[position], site)
    if declared.startswith(("request", "response")):
        return frame.library.named(declared, site)
    if name in family.parameters and (not declared or (entry and entry.framework == "django")):
        return frame.library.named(family.parameters[name], site)
    if frame.module.family == "javascript" and not declared:
        if entry and entry.kind == "http" and position < 2:
            return frame.library.named(("request", "response")[position], site)
        if not entry or position != (entry.framework == "graphql"):
            return UNKNOWN
    routed = [replace(entry, route=route) for route, _ in entry.other_routes] if entry else []
    ways = [_channel(name, declared, parameter, each) for each in (entry, *routed)]
    channel, safe = min(ways, key=lambda way: (not way[0], ANY in way[1], len(way[1])))  # the most open one
    if not channel or (by_name and not entry and name in ("root", "parent", "info", "cls", "_")):
        return UNKNOWN
    place = Place(site.path, site.line, f"Outside input arrives in the parameter {name}.")
    whole = declared in ("json", "file") or name != parameter.name or frame.module.family == "javascript"
    value = tainted(channel, "" if whole else name, place).clearing(safe)
    return replace(value, referents=("request.files[]",)) if channel == "file" else value


def _channel(name: str, declared: str, parameter: tree.Parameter, entry: EntryPoint | None) -> tuple[str, list[str]]:
    """Where a parameter comes from, and what its route or type rules out."""
    if entry is None or entry.kind != "http":
        return ("argument" if declared in ("", "json") else declared), ["nosql"]
    if re.search(_TYPED_ROUTE.replace("NAME", re.escape(name)), entry.route):
        return "path", [ANY]
    if re.search(_SEGMENT.replace("NAME", re.escape(name)), entry.route):
        return "path", ["path"]
    if re.search(rf"[<{{:]{re.escape(name)}[>}}:]", entry.route):
        return "path", []
    if entry.framework in rulebook.family("python").binding_frameworks or "@" in parameter.declaration:
        return declared or "query", [] if re.search(r"(?i)dict|any", parameter.declaration) else ["nosql"]
    # A route with no name for it: either its groups have no names, or a decorator supplies this parameter.
    by_pattern = "(" in entry.route or (not entry.route and entry.framework in ("django", "tornado"))
    return ("path" if by_pattern or parameter.name[0] == "*" else ""), []
