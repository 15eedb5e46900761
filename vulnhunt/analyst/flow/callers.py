"""Starts the interpreter at what a published package offers, with its callers' data as the input."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.effects import Effects
from vulnhunt.analyst.flow.engine import Engine
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.library import tainted
from vulnhunt.analyst.flow.nearness import CallsByName
from vulnhunt.analyst.flow.program import Lowered, Scope
from vulnhunt.analyst.flow.values import UNKNOWN, Arguments, Defined, Value
from vulnhunt.analyst.interface import Place

STEPS_MAX = 30_000  # from one function
OVERRUNS_MAX = 10  # in one file
_NO_TEXT = re.compile(
    r"^[\w?]*:\s*(?:Optional\[)?(?:int|float|bool|number|boolean|Literal)\b|=\s*(?:\d|[Tt]rue|[Ff]alse)"
)


def starts(lowered: Mapping[str, Lowered], published: Collection[str], serves: bool) -> dict[str, list[int]]:
    """The public functions that are near a sink, by file.

    An application's functions are public only in name. There, those count that none of its own code calls: something
    else must, such as a framework that the survey does not know. Its scripts are for its own developers.
    """
    graph, found = CallsByName(lowered), defaultdict(list)
    for path, index in graph.near_sinks(published):
        is_inner = serves and (not index or graph.is_called(path, index))
        if path in published and index in lowered[path].public and not is_inner:
            found[path].append(index)
    return dict(found)


class Caller:
    """Calls the functions of one file."""

    def __init__(self, engine: Engine, path: str, lowered: Lowered, indexes: Collection[int]) -> None:
        self._engine, self._top = engine, engine.program.scope(path)
        self._methods = [  # those that an object may hold, where no class says so
            (name, Value(referents=(engine.defined(path, index),)))
            for name, index, is_method in lowered.functions
            if is_method and index in indexes
        ]
        for scope in (engine.program.scope(path, index) for index in indexes):
            for name in _open_parameters(scope):  # for the functions that it makes, which are called later
                data = _given(scope, name, f"the parameter {name}").clearing(["path"])
                scope.variables[name] = replace(data, referents=(name,))
        self._made: dict[Defined, Value] = {}

    def call(self, index: int, effects: Effects) -> None:
        """What it reached is in `effects`, even if it raises `TooLong`."""
        engine, module = self._engine, self._top.module
        defined = engine.defined(module.path, index) if index else None
        scope = Scope(module, index, defined.scope if defined else self._top)
        engine.steps_left = STEPS_MAX
        engine.calls.on_server = False
        if defined and scope.definition.receiver:
            scope.variables[scope.definition.receiver] = self._receiver(scope, defined)
        scope.variables |= {each.name.lstrip("*"): UNKNOWN for each in scope.definition.parameters}
        scope.variables |= {name: _given(scope, name, f"the parameter {name}") for name in _open_parameters(scope)}
        frame, scope.running = engine.frame(scope, effects), True
        try:
            frame.run(scope.definition.body)
        finally:
            scope.running = False
        for value, line in (each for each in frame.returns if not each[0].shape):
            frame.library.reach("<return to a caller>", Arguments((value,)), frame.site(line), effects)

    def _receiver(self, scope: Scope, method: Defined) -> Value:
        """The caller made it. The folders that it names are the caller's own choice."""
        data = _given(scope, "", "the object that it is called on").clearing(["path"])
        if not (of := self._engine.class_of(method)):
            return data.holding(self._methods)
        if of not in self._made:
            given = _given(method.scope, "", "the arguments that make an object").clearing(["path"])
            self._made[of] = self._engine.made(Frame(self._engine, scope, Effects()), of, given)
        # It gets fields from elsewhere than its constructor. In Python most of those are constants of its class.
        harmless = rulebook.weaknesses().keys() - {"code", "deserialisation"} if scope.module.family == "python" else ()
        return replace(self._made[of], taints=data.clearing(harmless).taints)


def _open_parameters(scope: Scope) -> list[str]:
    """Those that can be text, and are not the request or its like."""
    known = rulebook.family(scope.module.family).parameters if scope.module.serves else ()
    names = (each.name.lstrip("*") for each in scope.definition.parameters if not _NO_TEXT.search(each.declaration))
    is_script = scope.module.family == "javascript" and scope.definition.receiver
    return [name for name in names if name not in known] + ["arguments"] * bool(is_script)


def _given(scope: Scope, name: str, where: str) -> Value:
    return tainted(
        "argument", name, Place(scope.module.path, scope.definition.first, f"A caller's data arrives in {where}.")
    )
