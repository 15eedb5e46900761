"""Looks up variables and members through the target's scopes, modules and classes."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow import stored
from vulnhunt.analyst.flow.effects import Effects, Site
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.library import selected
from vulnhunt.analyst.flow.program import Scope, fits, value_of
from vulnhunt.analyst.flow.values import ANY, UNKNOWN, Arguments, Defined, Instance, Referent, Value, by_kind, join_all
from vulnhunt.source.imports import Package
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

_ANCESTORS_MAX = 30
_OUTSIDE_NAMES_MAX = 4
_HAS_FIELDS = re.compile("Form|Serializer|Schema")
_OF_ONE_REQUEST = ("request", "request.state", "context.state", "response.locals", "flask.g", "quart.g")


def definition_of(defined: Defined) -> tree.Definition:
    return defined.scope.module.definitions[defined.index]


def is_request(value: Value) -> bool:
    return any(each in _OF_ONE_REQUEST for each in value.referents)


def _may_be_standard(referent: Referent) -> bool:
    """A module of the target that is named `pickle` must not hide the sinks of the real one."""
    return isinstance(referent, Package) and referent.library in sys.stdlib_module_names


class Members:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._program = engine, engine.program
        self._class_scopes: dict[Defined, Scope] = {}
        self._lineages: dict[Defined, list[Defined | str]] = {}
        self._hooks: dict[Defined, list[tuple[Defined, str]]] = {}
        self._returning: dict[int, bool] = {}  # whether a body has a `return`, by the id of its definition
        self.on_requests: dict[str, Value] = {}  # what middleware has left on the request, by member
        self._searching: set[tuple[Scope, str]] = set()

    def variable(self, frame: Frame, node: tree.Name) -> Value:
        """A name that the running function has not set."""
        scope = frame.scope.parent
        while scope:
            # A method does not see the names of its class, but the class's own body does.
            visible = scope.definition.bases is None or scope.definition is frame.scope.definition
            may_hold = node.name in scope.variables or node.name in scope.pending or scope.module.stars
            if visible and may_hold and (value := self.own(scope, node.name)):
                return value.loose()
            scope = scope.parent
        return frame.library.named(node.name, frame.site(node.line or frame.scope.definition.first))

    def own(self, scope: Scope, name: str) -> Value | None:
        if statements := scope.pending.pop(name, None):
            inner = Scope(scope.module, scope.index, scope)
            try:
                with self._engine.calls.afresh():
                    Frame(self._engine, inner, Effects()).run(tree.Block(tuple(statements)))
            except BaseException:
                scope.pending[name] = statements
                raise
            for bound, value in inner.variables.items():
                if bound == name or scope.pending.get(bound) == statements:
                    scope.variables[bound] = value
                    scope.pending.pop(bound, None)
        if name in scope.variables or scope.parent or not scope.module.stars:
            return scope.variables.get(name)
        return self._starred(scope, name)

    def _starred(self, scope: Scope, name: str) -> Value | None:
        if (scope, name) in self._searching:
            return None
        self._searching.add((scope, name))
        try:
            for star in scope.module.stars:
                self._engine.spend()
                top = self._program.top_level(self._program.imports.find(star, scope.module.path))
                if top and (value := self.own(top, name)):
                    return value
            return None
        finally:
            self._searching.discard((scope, name))

    def exported(self, frame: Frame, package: Package, name: str, site: Site) -> Value | None:
        top, imports = self._program.top_level(package), self._program.imports
        if top and (value := self.own(top, imports.exports + name)):
            return value.loose()
        if inner := imports.submodule(package, name):
            return value_of(inner)
        default = self._default_export(package)
        if default and package not in default.referents:
            return self.member(frame, default, name, site, "?")
        return None

    def _default_export(self, package: Package) -> Value | None:
        top, exports = self._program.top_level(package), self._program.imports.exports
        return self.own(top, f"{exports}default") if top and exports else None

    def member(self, frame: Frame, owner: Value, name: str, site: Site, spelt: str, *, called: bool = False) -> Value:
        if owner.referents:
            self._engine.spend(len(owner.referents))
        is_outside = len(owner.referents) < 2 and not (owner.fields or name in self.on_requests)
        if is_outside and isinstance(start := (*owner.referents, spelt)[0], str):  # the usual case, by a shorter way
            return frame.library.member(owner, start, name, site, frame.effects, called=called)
        if (held := owner.field(name)) and not (called and owner.shape and frame.module.family == "python"):
            return held.loose()
        found = [value for each in owner.referents if (value := self._defined(frame, owner, each, name, site, called))]
        if not (found or called or owner.shape) and owner.tainted_inside and frame.module.family == "python":
            for getter in self._engine.candidates.of(f"?object.{name}")[0]:  # of a record whose class is not known
                if "property" in definition_of(getter).decoration:
                    found.append(self._engine.calls.invoke(frame, getter, Arguments(receiver=owner), site)[0])
        if name in self.on_requests and is_request(owner):
            found.append(self.on_requests[name])
            found += [frame.library.named(f"{start}.{name}", site) for start in self.outside_names(owner, spelt)]
        if not found and not called and any(isinstance(each, Package) for each in owner.referents):
            spelt = "?<module>"
        is_own = called and owner.taints and len(found) == len(owner.referents) and all(map(self._is_a_method, found))
        if not found or (owner.taints and not is_own) or any(map(_may_be_standard, owner.referents)):
            for start in self.outside_names(owner, spelt):
                found.append(frame.library.member(owner, start, name, site, frame.effects, called=called))
        if not called and (anything := owner.field(ANY)) and name != "length":
            found.append(replace(anything, taints=selected(anything.flat(), name, frame.effects)).holding(()))
        return join_all(found)

    def read(self, frame: Frame, owner: Value, name: str, site: Site, spelt: str, of: tree.Node | None = None) -> Value:
        """A member, with what earlier requests stored in it."""
        found, record = [self.member(frame, owner, name, site, spelt)], stored.spelling(of) if of else spelt
        if self._engine.stored:
            found += filter(None, [self._engine.stored.read(frame, owner, record, name, site)])
            if any("page_text" in frame.library.roles(each) for each in by_kind(found[0])[0]):
                found.append(self._engine.stored.of_page(site))
            for method in self.of_a_record(frame, owner, name, record):
                if "property" in definition_of(method).decoration or frame.module.is_page:  # which calls it unasked
                    own = Arguments(receiver=self._engine.receiver_of(frame, method))
                    found.append(self._engine.calls.invoke(frame, method, own, site)[0])
        return join_all(found)

    def of_a_record(self, frame: Frame, owner: Value, name: str, spelt: str) -> list[Defined]:
        """The methods of models that this may be, where the record's class is not known."""
        methods, sure = self._engine.candidates.of(f"?record.{name}")
        if not (methods and sure) or by_kind(owner)[2] or not stored.record_names(frame, owner, spelt):
            return []
        return [each for each in methods if (of := self._engine.class_of(each)) and stored.is_model(frame, of)]

    def _is_a_method(self, value: Value) -> bool:
        """With a body that says what it returns, so that it need not be taken to give back its object."""
        functions = [definition_of(each) for each in value.referents if isinstance(each, Defined)]
        for each in functions:
            if id(each) not in self._returning:
                self._returning[id(each)] = any(isinstance(one, tree.Return) for one in tree.statements(each.body))
            if not (each.receiver and self._returning[id(each)]):
                return False
        return bool(functions)

    def _defined(self, frame: Frame, owner: Value, of: Referent, name: str, site: Site, called: bool) -> Value | None:
        if isinstance(of, str):
            return None
        if isinstance(of, Package):
            return self.exported(frame, of, name, site)
        value = self.inherited(of.of if isinstance(of, Instance) else of, name)
        getters = [each for each in value.referents if isinstance(each, Defined)] if value and not called else []
        if getters and "property" in definition_of(getters[0]).decoration:
            return self._engine.calls.invoke(frame, getters[0], Arguments(receiver=owner), site)[0]
        return value and value.loose()

    def leave_on_request(self, owner: Value, name: str, value: Value) -> None:
        """Only input that was read in this very function: a summary's placeholders mean nothing elsewhere."""
        kept = value.changing(lambda taint: None if isinstance(taint.origin, tuple) else taint).flat()
        kept = replace(kept, referents=tuple(each for each in value.referents if isinstance(each, Instance)))
        if kept != UNKNOWN and is_request(owner):
            self.on_requests[name] = join_all([kept, self.on_requests.get(name, kept)])

    def inherited(self, of: Defined, name: str) -> Value | None:
        for each in self._lineages.get(of) or self.lineage(of):
            if isinstance(each, Defined):
                scope = self._class_scopes.get(each) or self._class_scope(each)
                if (name in scope.variables or name in scope.pending) and (value := self.own(scope, name)):
                    return value
        return None

    def lineage(self, of: Defined) -> list[Defined | str]:
        """A class and its bases, nearest first."""
        if (bases := definition_of(of).bases) is None:
            return []
        if of not in self._lineages:
            self._lineages[of] = [of]  # a class may name itself among its bases
            frame = Frame(self._engine, Scope(of.scope.module, of.scope.index, of.scope), Effects())
            found: list[Defined | str] = [of]
            for base in (each for node in bases for each in self.unwrapped(frame.evaluate(node)).referents):
                found += self.lineage(base) if isinstance(base, Defined) else [base] if isinstance(base, str) else []
            self._lineages[of] = list(dict.fromkeys(found))[:_ANCESTORS_MAX]
        return self._lineages[of]

    def unwrapped(self, value: Value) -> Value:
        """A module that is called or extended stands for its default export."""
        defaults = [self._default_export(each) for each in value.referents if isinstance(each, Package)]
        return join_all(filter(None, defaults)) if any(defaults) else value

    def outside_names(self, value: Value, spelt: str) -> list[str]:
        if len(value.referents) == 1 and isinstance(only := value.referents[0], str):
            return [only]
        names: list[str] = []
        for each in value.referents:
            if isinstance(each, str):
                names.append(each)
            elif isinstance(each, Instance):
                names += [f"{base}()" for base in self.lineage(each.of) if isinstance(base, str) and base != "object"]
            elif isinstance(each, Defined):
                names += [base for base in self.lineage(each) if isinstance(base, str)]
        return list(dict.fromkeys(names))[:_OUTSIDE_NAMES_MAX] or [spelt]

    def reflected(self, frame: Frame, owner: Value, text: str, site: Site) -> Value:
        """`getattr(owner, text)` when the text is partly known: every function or class that it may name."""
        names = {str(key) for key, _ in owner.fields}
        for each in owner.referents:
            if isinstance(each, Package) and (top := self._program.top_level(each)):
                exports = self._program.imports.exports
                names |= {name.removeprefix(exports) for name in (*top.pending, *top.variables)}
                names |= {str(key) for key, _ in (self._default_export(each) or UNKNOWN).fields}
            elif isinstance(each, Instance | Defined):
                lineage = self.lineage(each.of if isinstance(each, Instance) else each)
                for base in (base for base in lineage if isinstance(base, Defined)):
                    scope = self._class_scope(base)
                    names |= {*scope.pending, *scope.variables}
        found = [self.member(frame, owner, name, site, "?", called=True) for name in sorted(names) if fits(name, text)]
        referents: list[Referent] = [each for value in found for each in value.referents if isinstance(each, Defined)]
        if all(isinstance(each, str) for each in owner.referents):
            referents += [f"{start}.{text}" for start in self.outside_names(owner, "?")]
        return replace(owner.flat(), referents=tuple(referents))

    def hooks(self, of: Defined) -> list[tuple[Defined, str]]:
        """The methods of a class that no code of the target need call, each with the field that it is for, if any."""
        if of not in self._hooks:
            lineage = self.lineage(of)
            bases = " ".join(each for each in lineage if isinstance(each, str))
            wanted = [name for base, name in rulebook.family("python").hooks.items() if re.search(base, bases)]
            self._hooks[of] = []
            for base in (base for base in lineage if isinstance(base, Defined)):
                for index, each in enumerate(base.scope.module.definitions):
                    head = f"{each.decoration} {each.name}" if each.parent == base.index and each.bases is None else ""
                    if found := next(filter(None, (re.search(name, head) for name in wanted)), None):
                        field = found[found.lastindex] if found.lastindex else ""
                        self._hooks[of].append((Defined(self._class_scope(base), index), field))
                self._hooks[of] += self._hooks_of_fields(base) if _HAS_FIELDS.search(bases) else ()
        return self._hooks[of]

    def _hooks_of_fields(self, of: Defined) -> Iterator[tuple[Defined, str]]:
        """The validators that its fields name, and the hooks of fields whose class is the target's own."""
        frame = Frame(self._engine, Scope(of.scope.module, of.index, self._class_scope(of)), Effects())
        for statement in tree.flattened(definition_of(of).body):
            match statement:
                case tree.Assign(target=tree.Name(name=field), value=tree.Call() as call):
                    for each in by_kind(frame.evaluate(call.callee))[1]:
                        yield from ((hook, field) for hook, _ in self.hooks(each))
                    for _, listed in frame.evaluate(dict(call.keywords).get("validators", tree.NOTHING)).fields:
                        _, functions, objects = by_kind(listed)
                        for made in objects:
                            functions += by_kind(self.inherited(made.of, "__call__") or UNKNOWN)[1]
                        yield from ((function, field) for function in functions)

    def narrow_fields(self, frame: Frame, of: Defined) -> Iterator[str]:
        """The fields of a form or serialiser that can hold only a number, a choice or a pattern."""
        return (name for name, kind in self._fields(of) if "narrowing" in frame.library.roles(kind))

    def text_fields(self, frame: Frame, of: Defined) -> Iterator[str]:
        return (name for name, kind in self._fields(of) if "narrowing" not in frame.library.roles(kind))

    def _fields(self, of: Defined) -> Iterator[tuple[str, str]]:
        """Each member of a class that a library's function made, with that function."""
        for base in (base for base in self.lineage(of) if isinstance(base, Defined)):
            scope = self._class_scope(base)
            for name in sorted({*scope.pending, *scope.variables}):
                made = by_kind(self.inherited(of, name) or UNKNOWN)[0]
                yield from ((name, each.removesuffix("()")) for each in made if each.endswith("()"))

    def _class_scope(self, of: Defined) -> Scope:
        if of not in self._class_scopes:
            self._class_scopes[of] = Scope(of.scope.module, of.index, of.scope, lazy=True)
        return self._class_scopes[of]
