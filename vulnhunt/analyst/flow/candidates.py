"""What a call may run when its callee is not known."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING

from vulnhunt.analyst.flow.effects import Effects
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.members import definition_of
from vulnhunt.analyst.flow.program import Lowered, Scope, fits
from vulnhunt.analyst.flow.values import HOLE, Defined, by_kind
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

NAMESAKES_MAX = 2  # with more, a flow through one of them is a doubt and no lead
# Methods of the languages' own types: a call of that name on an unknown object is not taken for the target's.
BUILT_IN = frozenset(
    {name for kind in (str, dict, list, set) for name in dir(kind)}
    | {"push", "filter", "map", "match", "call", "apply", "set", "has", "includes", "concat", "slice", "then", "trim"}
    | {"forEach", "some", "every", "reduce", "toString", "test", "constructor", "log"}
)
_COMMON = frozenset(
    {"read", "write", "open", "close", "send", "run", "save", "load", "parse", "render", "execute", "query", "delete"}
    | {"create", "post", "put", "search", "emit"}
)
_TAKEN_FROM_A_TABLE = re.compile(r"(?:\[\]|\.(?:get|pop)\(\)|^\?)$")
_OF_A_LIBRARY = re.compile(r"(?:\.[A-Z]\w*\(\)|\b(?:cursor|connect|connection|conn)(?:\(\))?)\.\w+$")
_OF_AN_OBJECT = re.compile(r"^\?|^request\.|(?:\(\)|\[\]).*\.")


class Candidates:
    def __init__(
        self, engine: Engine, lowered: Mapping[str, Lowered], entry_points: Mapping[str, Sequence[EntryPoint]]
    ) -> None:
        self._engine, self._lowered, self._entry_points = engine, lowered, entry_points
        self._named: dict[str, list[tuple[str, int, bool]]] = defaultdict(list)
        self._found: dict[str, tuple[list[Defined], bool]] = {}
        self._listening: dict[str, list[Defined]] = {}
        for path, each in lowered.items():
            for name, index, is_method in each.functions:
                self._named[name].append((path, index, is_method))

    def of(self, name: str) -> tuple[list[Defined], bool]:
        """The functions that an outside name may stand for, and whether they are few enough to count as known."""
        if _TAKEN_FROM_A_TABLE.search(name):
            return self._registered, False
        if name not in self._found:
            self._found[name] = self._find(name)
        return self._found[name]

    def _find(self, name: str) -> tuple[list[Defined], bool]:
        last = name.rpartition(".")[2]
        if not _OF_AN_OBJECT.search(name) or last in BUILT_IN or _OF_A_LIBRARY.search(name):
            return [], False
        if last == HOLE:
            found = [(path, index) for path, each in self._lowered.items() for index in each.dangerous if index]
            return self._unrouted([self._engine.defined(*each) for each in found]), False
        fitting = [each for each in self._named if fits(each, last)] if HOLE in last else [last]
        named = [one for each in fitting for one in self._named.get(each, ())]
        # A plain function is a member only of its module, and a module is unknown only if its name is computed.
        named = [each for each in named if each[2] or name.startswith("?<module>")]
        functions = self._unrouted([self._engine.defined(path, index) for path, index, _ in named])
        return functions, len(functions) <= NAMESAKES_MAX and last not in _COMMON and HOLE not in last

    def listening(self, event: str) -> list[Defined]:
        if event not in self._listening:
            self._listening[event] = []
            for path in (path for path, each in self._lowered.items() if event in each.events):
                for name, index, node in self._engine.program.scope(path).module.listeners:
                    home = self._engine.program.scope(path, index)
                    frame = Frame(self._engine, Scope(home.module, index, home), Effects())
                    self._listening[event] += self._unrouted(by_kind(frame.evaluate(node))[1]) if name == event else []
        return self._listening[event]

    def in_page(self, path: str, name: str) -> list[Defined]:
        """The functions of this name in a template's own script, such as a component's computed values."""
        return [self._engine.defined(path, index) for home, index, _ in self._named.get(name, ()) if home == path]

    def is_dangerous(self, function: Defined) -> bool:
        return function.index in self._lowered[function.scope.module.path].dangerous

    @cached_property
    def _registered(self) -> list[Defined]:
        """The functions that may be in a table that is filled as the program starts."""
        found: list[Defined] = []
        for path in (path for path, each in self._lowered.items() if each.registers):
            top = self._engine.program.scope(path)
            frame = Frame(self._engine, Scope(top.module, 0, top), Effects())
            with self._engine.calls.afresh():
                values = [frame.evaluate(node) for node in top.module.handed_on]
                for index, definition in enumerate(top.module.definitions):
                    decorators = self._engine.calls.own_decorators(frame, definition) if definition.parent == 0 else []
                    if any(_keeps_its_function(each) for _, functions in decorators for each in functions):
                        found.append(self._engine.defined(path, index))
            found += [each for value in values for each in value.referents if isinstance(each, Defined)]
        return self._unrouted(list(dict.fromkeys(found)))

    def _unrouted(self, functions: list[Defined]) -> list[Defined]:
        """Handlers are called by their framework, and are followed from there."""

        def is_routed(function: Defined) -> bool:
            definition, entries = definition_of(function), self._entry_points.get(function.scope.module.path, ())
            return any(each.range.last == definition.last and each.range.first <= definition.first for each in entries)

        return [each for each in functions if not is_routed(each)]


def _keeps_its_function(decorator: Defined) -> bool:
    """Whether it, or the function that it makes, stores a parameter under a key or adds it to something."""
    definitions = decorator.scope.module.definitions
    for each in (definition_of(decorator), *(each for each in definitions if each.parent == decorator.index)):
        given = {parameter.name for parameter in each.parameters[:1]}
        for statement in tree.statements(each.body):
            match statement:
                case tree.Assign(target=tree.Index(), value=value):
                    stored: tuple[tree.Node, ...] = (value,)
                case tree.Call(callee=tree.Member()):
                    stored = statement.arguments
                case _:
                    continue
            held = [
                one for node in stored for _, one in (node.items if isinstance(node, tree.Collection) else [(0, node)])
            ]
            if any(isinstance(one, tree.Name) and one.name in given for one in held):
                return True
    return False
