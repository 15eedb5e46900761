"""Calls. A function of the target is run once for each shape of arguments, and its summary serves every later call."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst.flow.interpreter import Frame, written
from vulnhunt.analyst.flow.library import Effects, Site, item
from vulnhunt.analyst.flow.members import definition_of
from vulnhunt.analyst.flow.program import Scope
from vulnhunt.analyst.flow.values import (
    ANY,
    HOLE,
    UNKNOWN,
    Arguments,
    Defined,
    Instance,
    Taint,
    Value,
    join,
    join_all,
    literal,
)
from vulnhunt.analyst.interface import Input, Place
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

DEPTH_MAX = 10
IDLE_DEPTH_MAX = 3  # calls in a row that are given no input are followed only to learn what they return
SHAPES_MAX = 12  # past this many summaries of one function, its arguments' constants are forgotten


class Summary(Struct, frozen=True):
    result: Value
    receiver: Value
    effects: Effects
    cut_at: tuple[int, int] | None  # the depths that it was run at, if a limit on them kept it from following a call


class Calls:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._summaries: dict[tuple[Defined, Arguments], Summary] = {}
        self._shapes: Counter[int] = Counter()
        self._active: list[int] = []
        self._depth = self._idle_depth = self._cuts = 0

    @contextmanager
    def afresh(self) -> Iterator[None]:
        """A lazy name has one value, however deep the call that first needs it."""
        before, self._depth, self._idle_depth = (self._depth, self._idle_depth), 0, 0
        try:
            yield
        finally:
            self._depth, self._idle_depth = before

    def call(self, frame: Frame, node: tree.Call) -> Value:
        members, site = self._engine.members, Site(frame.module.path, node.line, node.last_line)
        owner = node.callee.owner if isinstance(node.callee, tree.Member) else None
        receiver = frame.evaluate(owner) if owner else UNKNOWN
        if isinstance(node.callee, tree.Member):
            callee = members.member(frame, receiver, node.callee.name, site, written(node.callee.owner), called=True)
        else:
            callee = frame.evaluate(node.callee)
        arguments = Arguments(
            tuple([frame.evaluate(each) for each in node.arguments]),
            tuple([(name, frame.evaluate(each)) for name, each in node.keywords]),
            receiver,
        )
        callee, results, changed = members.unwrapped(callee), [], []
        targets = [each for each in callee.referents if isinstance(each, Defined)]
        names = [each for each in callee.referents if isinstance(each, str)] or [written(node.callee)] * (not targets)
        if not targets and owner and names[0][0] == "?" and _carries_input(arguments) and not receiver.taints:
            targets = self._engine.methods_named(names[0].rpartition(".")[2])
        for target in targets:
            result, after = self._call_defined(frame, node, target, callee, arguments, site)
            results.append(result.clearing(frame.library.sanitises("?." + definition_of(target).name)))
            changed.append(after)
        for name in names[:4]:
            result, after = self._call_outside(frame, name, callee, arguments, site)
            results.append(result)
            changed.append(after)
        if owner and any(each is not receiver and each != receiver for each in changed):
            frame.update(owner, join_all(changed))
        return join_all(results)

    def _call_defined(
        self, frame: Frame, node: tree.Call, target: Defined, callee: Value, arguments: Arguments, site: Site
    ) -> tuple[Value, Value]:
        definition, receiver = definition_of(target), arguments.receiver
        if definition.bases is not None:
            return self.construct(frame, target, arguments, site), receiver
        if node.new:
            fresh = replace(callee, referents=())
            return self.invoke(frame, target, replace(arguments, receiver=fresh), site)[1], receiver
        if not definition.receiver:
            return self.invoke(frame, target, replace(arguments, receiver=UNKNOWN), site)[0], receiver
        through_class = any(isinstance(each, Defined) for each in receiver.referents)
        if through_class and frame.module.family == "python" and "classmethod" not in definition.decoration:
            shifted = Arguments(arguments.positional[1:], arguments.keywords, arguments.pick(0))
            result, after = self.invoke(frame, target, shifted, site)
            if node.arguments:
                frame.update(node.arguments[0], after)
            return result, receiver
        if not receiver.fields and all(isinstance(each, str) for each in receiver.referents):
            own = self._engine.receiver_of(frame, target)
            return self.invoke(frame, target, replace(arguments, receiver=own), site)[0], receiver
        return self.invoke(frame, target, arguments, site)

    def construct(self, frame: Frame, of: Defined, arguments: Arguments, site: Site) -> Value:
        members, instance = self._engine.members, Value(referents=(Instance(of),))
        constructor = members.inherited(of, "__init__") or members.inherited(of, "constructor") or UNKNOWN
        for target in constructor.referents:
            if isinstance(target, Defined):
                return self.invoke(frame, target, replace(arguments, receiver=instance), site)[1]
        for base in members.lineage(of):
            if isinstance(base, str):
                frame.library.reach(base, arguments, site, frame.effects)
        spread = [value for name, value in arguments.keywords if name in ("*", "**", "data")]
        taints = join_all(each.flat() for each in (*arguments.positional, *spread)).taints
        return replace(instance, taints=taints).holding(arguments.keywords)

    def _call_outside(
        self, frame: Frame, name: str, callee: Value, arguments: Arguments, site: Site
    ) -> tuple[Value, Value]:
        roles, receiver, first = frame.library.roles(name), arguments.receiver, arguments.pick(0)
        frame.library.reach(name, arguments, site, frame.effects)
        if name == "super":
            return self._super(frame), receiver
        if "reflection" in roles:
            members, wanted = self._engine.members, arguments.pick(1).text
            if HOLE in wanted:
                return members.reflected(frame, first, wanted, site), receiver
            return members.member(frame, first, wanted, site, "?"), receiver
        if "import" in roles:
            return self._engine.program.imported(first.text, frame.module.path), receiver
        if "exit" in roles:
            frame.stop()
        result = frame.library.result(name, callee, arguments, site, frame.effects)
        if called_back := self._call_back(frame, roles, callee, arguments, site):
            result = join_all(called_back) if "mapper" in roles else join_all([result, *called_back])
        if "appender" in roles and arguments.positional:
            exact = receiver.shape == "list" and not receiver.field(ANY)
            receiver = replace(receiver.storing(len(receiver.fields) if exact else ANY, first), shape="list")
        elif "mutator" in roles and arguments.given and receiver.shape:
            receiver = receiver.storing(ANY, item(arguments.given[-1], ANY, frame.effects))
        elif "configurer" in roles:
            receiver = replace(receiver, made_with=f"{arguments.pick('all').shown()} {receiver.made_with}"[:300])
        elif "taker" in roles and receiver.shape == "list" and not receiver.field(ANY):
            kept = [value for key, value in receiver.fields if key != first.constant]
            receiver = receiver.holding(enumerate(kept))
        elif "setter" in roles and arguments.positional and receiver.shape:
            receiver = receiver.storing(first.key, arguments.positional[-1])
        return result, receiver

    def _call_back(
        self, frame: Frame, roles: tuple[str, ...], callee: Value, arguments: Arguments, site: Site
    ) -> list[Value]:
        """Outside code is taken to call the functions that it is given: with what follows them, or its own content."""
        results = []
        for position, given in enumerate(arguments.given):
            for target in given.referents[:4]:
                if not isinstance(target, Defined) or definition_of(target).bases is not None:
                    continue
                if "relay" in roles:
                    listed = tuple(value for _, value in arguments.pick("args").fields)
                    passed = Arguments(listed or arguments.positional[position + 1 :], arguments.keywords)
                else:
                    content = item(arguments.receiver if arguments.receiver.tainted else callee, ANY, frame.effects)
                    passed = Arguments((replace(content, referents=()),))
                if target.scope.running or _carries_input(passed):
                    results.append(self.invoke(frame, target, passed, site)[0].flat())
        return results

    def _super(self, frame: Frame) -> Value:
        scope: Scope | None = frame.scope
        while scope and scope.definition.bases is None:
            scope = scope.parent
        while scope and scope.parent and scope.parent.index == scope.index:
            scope = scope.parent
        if not scope or not scope.parent:
            return UNKNOWN
        bases = self._engine.members.lineage(Defined(scope.parent, scope.index))[1:]
        referents = tuple(Instance(each) if isinstance(each, Defined) else f"{each}()" for each in bases[:1])
        return replace(frame.scope.variables.get(frame.scope.definition.receiver, UNKNOWN), referents=referents)

    def invoke(self, frame: Frame, target: Defined, arguments: Arguments, site: Site) -> tuple[Value, Value]:
        """The result of a call, and its receiver afterwards."""
        definition = definition_of(target)
        idle = not (target.scope.running or _carries_input(arguments))
        too_deep = self._depth >= DEPTH_MAX or (idle and self._idle_depth >= IDLE_DEPTH_MAX)
        if too_deep or id(definition) in self._active:
            self._cuts += too_deep
            return UNKNOWN, arguments.receiver
        if target.scope.running:  # it sees variables that are still changing, so no summary would hold
            direct = self._run(target, arguments, frame.effects, idle)
            return direct.result, direct.receiver
        actual: dict[Taint, int] = {}

        def placeholder(taint: Taint) -> Taint:
            return Taint(
                (id(definition), actual.setdefault(taint, len(actual))), Input(taint.input.channel), taint.whole
            )

        shape = arguments.changing(lambda value: value.changing(placeholder))
        if (target, shape) not in self._summaries and self._shapes[id(definition)] >= SHAPES_MAX:
            shape = shape.changing(_widened)
        summary = self._summaries.get((target, shape))
        if summary is None or (summary.cut_at and (self._idle_depth, self._depth) < summary.cut_at):
            summary = self._summaries[target, shape] = self._run(target, shape, Effects(), idle)
            self._shapes[id(definition)] += 1
        self._cuts += bool(summary.cut_at)
        step = Place(site.path, site.line, f"The input is passed to {definition.name or 'a function'}.")
        fill = _Filler(id(definition), list(actual), step)
        self._engine.spend(len(summary.effects.hits))
        for hit in summary.effects.hits.values():
            frame.effects.add(replace(hit, taint=fill(hit.taint)))
        frame.effects.inputs |= summary.effects.inputs
        unchanged = summary.receiver is shape.receiver or summary.receiver == shape.receiver
        return summary.result.changing(fill), arguments.receiver if unchanged else summary.receiver.changing(fill)

    def _run(self, target: Defined, arguments: Arguments, effects: Effects, idle: bool) -> Summary:
        scope = Scope(target.scope.module, target.index, target.scope)
        scope.variables = _bound(scope.definition, arguments)
        frame = self._engine.frame(scope, effects)
        before, cuts = self._idle_depth, self._cuts
        self._active.append(id(scope.definition))
        self._depth, self._idle_depth, scope.running = self._depth + 1, before + 1 if idle else 0, True
        try:
            frame.run(scope.definition.body)
        finally:
            self._active.pop()
            self._depth, self._idle_depth, scope.running = self._depth - 1, before, False
        for name in frame.outer_writes & target.scope.variables.keys() if target.scope.running else ():
            target.scope.variables[name] = join(target.scope.variables[name], scope.variables.get(name, UNKNOWN))
        receiver = scope.variables.get(scope.definition.receiver, arguments.receiver)
        cut_at = (before, self._depth) if self._cuts > cuts else None
        return Summary(join_all(value for value, _ in frame.returns).loose(), receiver, effects, cut_at)


class _Filler(Struct):
    """Replaces a summary's placeholders with the taints of one call."""

    owner: int
    actual: list[Taint]
    step: Place

    def __call__(self, inner: Taint) -> Taint:
        if not isinstance(inner.origin, tuple) or inner.origin[0] != self.owner or inner.origin[1] >= len(self.actual):
            return inner
        outer = self.actual[inner.origin[1]]
        renamed = inner.input != Input(outer.input.channel)
        return Taint(
            outer.origin,
            inner.input if renamed else outer.input,
            inner.whole,
            (*outer.steps, self.step, *inner.steps)[-30:],
            outer.cleared | inner.cleared,
            outer.assembled or inner.assembled,
            outer.markup or inner.markup,
            outer.source,
        )


def _carries_input(arguments: Arguments) -> bool:
    return any(each.tainted or "request" in each.referents for each in (*arguments.given, arguments.receiver))


def _widened(value: Value) -> Value:
    if value.tainted or value.referents:
        return value.loose().holding((key, each) for key, each in value.fields if each.tainted or each.referents)
    return value if isinstance(value.constant, bool) else UNKNOWN


def _bound(definition: tree.Definition, arguments: Arguments) -> dict[str, Value]:
    variables = {definition.receiver: arguments.receiver} if definition.receiver else {}
    positional, keywords = list(arguments.positional), dict(arguments.keywords)
    spread = [keywords.pop(name) for name in ("*", "**") if name in keywords]
    for parameter in definition.parameters:
        name = parameter.name
        if name.startswith("**"):
            rest = [*keywords.items(), *(field for each in spread for field in each.fields)]
            value = Value(join_all(spread).taints, shape="mapping").holding(rest)
        elif name.startswith("*"):
            value, positional = Value(join_all(spread).taints, shape="list").holding(enumerate(positional)), []
        elif positional:
            value = positional.pop(0)
        elif name in keywords:
            value = keywords.pop(name)
        elif spread:
            value = join_all(item(each, name, Effects()) for each in spread).loose()
        else:
            value = literal(parameter.default.value) if isinstance(parameter.default, tree.Literal) else UNKNOWN
        variables[name.lstrip("*")] = value
    return variables
