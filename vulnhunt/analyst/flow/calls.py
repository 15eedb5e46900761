"""Calls. A function of the target is run once for each shape of arguments, and its summary serves every later call."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst.flow import schemas, stored
from vulnhunt.analyst.flow.arguments import (
    BOUND,
    anonymous,
    bound,
    carries_input,
    gives_closure,
    passed_on,
    spread,
    widened,
)
from vulnhunt.analyst.flow.effects import Effects, Site
from vulnhunt.analyst.flow.guards import Proved, trusted
from vulnhunt.analyst.flow.interpreter import Frame, written
from vulnhunt.analyst.flow.library import PART_KEYS_MAX, item
from vulnhunt.analyst.flow.members import definition_of
from vulnhunt.analyst.flow.outside import Outside, unfollowed
from vulnhunt.analyst.flow.program import Scope
from vulnhunt.analyst.flow.values import (
    DOTS,
    PARSED,
    UNKNOWN,
    Arguments,
    Defined,
    Instance,
    Taint,
    Value,
    by_kind,
    functions_in,
    join,
    join_all,
)
from vulnhunt.analyst.interface import PASSED_TO, Channel, Input, Place
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

DEPTH_MAX = 24
BROWSER_DEPTH_MAX = 10
IDLE_DEPTH_MAX = 3  # calls in a row that are given no input are followed only to learn what they return
SHAPES_MAX = 12  # past this many summaries of one function, its arguments' constants are forgotten, and later more
ITS_OBJECT = Value(referents=("<self>",))
_MARKS = frozenset({DOTS, PARSED})  # what a placeholder keeps of the input that it stands for


class Summary(Struct, frozen=True):
    result: Value
    receiver: Value
    effects: Effects
    cut_at: tuple[int, int]  # the idle depth and the depth that it ran at, each 0 unless its limit stopped a call
    changed: tuple[tuple[int, Value], ...]  # the arguments that it changed in place, by position
    closes: bool  # it returns a function that sees its variables
    proved: Proved


class Calls:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._outside = engine, Outside(engine)
        self._summaries: dict[tuple[Defined, Arguments], Summary] = {}
        self._shapes: Counter[int] = Counter()
        self._active: list[int] = []
        self._depth = self._idle_depth = self._idle_cuts = self._depth_cuts = 0
        self.on_server = True  # the handler that is being followed serves requests
        self.ran: set[tuple[str, int]] = set()  # the definitions that were called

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
            holder, is_super = receiver, isinstance(owner, tree.Call) and tree.last_name(owner.callee) == "super"
            if is_super and (bases := self._outside.past_mixins(frame, node.callee.name)):
                holder, receiver = replace(receiver, referents=bases), frame.own_object()
            callee = members.member(frame, holder, node.callee.name, site, written(node.callee.owner), called=True)
        else:
            callee = frame.evaluate(node.callee)
        arguments = spread(
            [frame.evaluate(each) for each in node.arguments] if node.arguments else [],
            [(name, frame.evaluate(each)) for name, each in node.keywords] if node.keywords else [],
            node.spread_at,
            receiver,
        )
        if owner and receiver.referents and (passed := passed_on(frame, tree.last_name(node.callee), arguments)):
            callee, arguments, owner = receiver, passed, None
        if callee.fields and (earlier := callee.field(BOUND)):
            given = tuple(value for key, value in earlier.fields if isinstance(key, int))
            named = tuple((key, value) for key, value in earlier.fields if isinstance(key, str))
            arguments = Arguments(given + arguments.positional, named + arguments.keywords)
        if frame.module.family != "python":
            callee = members.unwrapped(callee)
        results: list[Value] = []
        changed: list[Value] = []
        names, targets, instances = by_kind(callee)
        for instance in instances:
            method = members.inherited(instance.of, "__call__") or UNKNOWN
            targets += [each for each in method.referents if isinstance(each, Defined)]
            arguments, owner = replace(arguments, receiver=callee), None
        if isinstance(owner, tree.Member) and owner.name == "objects" and "create" in tree.last_name(node.callee):
            for model in frame.evaluate(owner.owner).referents if carries_input(arguments) else ():
                if isinstance(model, Defined):
                    self.run_hooks(frame, model, Value(referents=(Instance(model),)).holding(arguments.keywords), site)
        if not (names or targets):
            names = [written(node.callee)]
        if not targets and carries_input(arguments):
            targets, guessed = self._outside.guess(frame, node, names, arguments, site)
            results += guessed
            if not (targets or self._engine.stored):
                stored.note_call(frame, node, names[0], arguments, site)
        if not targets and owner and self._engine.stored:
            targets = members.of_a_record(frame, receiver, tree.last_name(node.callee), stored.spelling(owner))
            if not targets and "getter" in frame.library.roles(names[0]):
                read = self._engine.stored.read(frame, receiver, stored.spelling(owner), arguments.pick(0).text, site)
                results += filter(None, [read])
            if "page_text" in frame.library.roles(names[0] + "()") and len(arguments.positional) <= (
                not names[0].endswith((".text", ".val"))
            ):  # with more, it sets
                results.append(self._engine.stored.of_page(site))
        for target in targets:
            result, after = self.call_defined(frame, node, target, callee, arguments, site)
            proved = frame.proved_by.get(id(node))
            promised = frame.library.sanitises("?." + definition_of(target).name)
            results.append(result.clearing(trusted(promised, not proved or proved.consults)) if promised else result)
            changed.append(after)
        if len(targets) > 1:  # what one of them checks, another may not
            frame.proved_by.pop(id(node), None)
        for name in names[:4]:
            result, after = self._outside.call(frame, name, callee, arguments, site)
            results.append(result)
            changed.append(after)
            if node.arguments and "merger" in frame.library.roles(name):
                frame.update(node.arguments[0], result)
        if owner and changed.count(receiver) < len(changed):
            frame.update(owner, join_all(changed))
        return join_all(results)

    def own_decorators(self, frame: Frame, definition: tree.Definition) -> list[tuple[tree.Node, list[Defined]]]:
        """Those that the target defines, each with what it names."""
        found = []
        for node in definition.decorators:
            named = frame.evaluate(node.callee if isinstance(node, tree.Call) else node).referents
            if functions := [each for each in named if isinstance(each, Defined)]:
                found.append((node, functions))
        return found

    def decorated(self, frame: Frame, function: Defined, *, marked: bool = False) -> Value:
        """A function, and beside it what each of the target's own decorators makes of it.

        `marked` says that a method's wrappers will be given `ITS_OBJECT` first.
        """
        definition, plain = definition_of(function), Value(referents=(function,))
        if not definition.decorators or definition.bases is not None or frame.module.family != "python":
            return plain
        # A wrapper passes a method its object as an argument, which a call here does not.
        is_unmarked = definition.receiver and not marked
        given, found = Arguments((Value(referents=("<method>",)) if is_unmarked else plain,)), [plain]
        for node, _ in self.own_decorators(frame, definition):
            for each in frame.evaluate(node).referents:
                if isinstance(each, Defined) and definition_of(each).bases is None:
                    found.append(self.invoke(frame, each, given, frame.site(definition.first))[0])
        return Value(referents=tuple(each for each in join_all(found).referents if isinstance(each, Defined)))

    def call_defined(
        self, frame: Frame, node: tree.Call, target: Defined, callee: Value, arguments: Arguments, site: Site
    ) -> tuple[Value, Value]:
        definition, receiver = definition_of(target), arguments.receiver
        if definition.bases is not None:
            return self.construct(frame, target, arguments, site), receiver
        if node.new:
            fresh = replace(callee, referents=())
            return self.invoke(frame, target, replace(arguments, receiver=fresh), site)[1], receiver
        if not definition.receiver:
            if (
                target.scope.definition.bases is None
                and any(isinstance(each, Defined) and definition_of(each).receiver for each in callee.referents[:1])
                and frame.module.family == "python"
                and target.scope.index
            ):  # a method's wrapper
                arguments = replace(arguments, positional=(receiver, *arguments.positional))
            return self.invoke(frame, target, replace(arguments, receiver=UNKNOWN), site, node)[0], receiver
        if arguments.pick(0).referents == ITS_OBJECT.referents:
            arguments = replace(arguments, positional=arguments.positional[1:])
        through_class = any(isinstance(each, Defined) for each in receiver.referents)
        if through_class and frame.module.family == "python" and "classmethod" not in definition.decoration:
            shifted = Arguments(arguments.positional[1:], arguments.keywords, arguments.pick(0))
            result, after = self.invoke(frame, target, shifted, site)
            if node.arguments:
                frame.update(node.arguments[0], after)
            return result, receiver
        if not receiver.fields and all(isinstance(each, str) for each in receiver.referents):
            own = replace(self._engine.receiver_of(frame, target), taints=receiver.taints)
            return self.invoke(frame, target, replace(arguments, receiver=own), site, node)[0], receiver
        return self.invoke(frame, target, arguments, site, node)

    def construct(self, frame: Frame, of: Defined, arguments: Arguments, site: Site) -> Value:
        made = self._made(frame, of, arguments, site)
        if arguments.tainted and not self._engine.stored:
            stored.note_made(frame, of, arguments, site)
        if made.tainted and frame.module.family == "python":
            self.run_hooks(frame, of, made, site)
        return made

    def run_hooks(self, frame: Frame, of: Defined, instance: Value, site: Site) -> None:
        """Calls the methods that the language or a library calls on an object that holds input: its validators, say."""
        for hook, field in self._engine.members.hooks(of):
            content = Value(instance.all_taints())
            given = (instance.field(field) or item(content, field, frame.effects)) if field else content
            data = (UNKNOWN, given) if definition_of(hook).name == "update" else (given,)
            self.invoke(frame, hook, Arguments(data, (), instance), site)

    def _made(self, frame: Frame, of: Defined, arguments: Arguments, site: Site) -> Value:
        members, instance = self._engine.members, Value(referents=(Instance(of),))
        if any(taint.whole for each in arguments.given for taint in each.taints):
            narrow = (((name,), True) for name in members.narrow_fields(frame, of))
            schemas.validate(arguments.pick("all"), narrow, frame.effects)
        constructor = members.inherited(of, "__init__") or members.inherited(of, "constructor") or UNKNOWN
        for target in constructor.referents:
            if isinstance(target, Defined):
                made = self.invoke(frame, target, replace(arguments, receiver=instance), site)[1]
                # A form's own constructor hands the submitted data to the library's.
                is_form = any(
                    isinstance(base, str) and "form" in frame.library.roles(base) for base in members.lineage(of)
                )
                return replace(made, taints=arguments.pick("all").all_taints()) if is_form else made
        for base in members.lineage(of):
            if isinstance(base, str):
                frame.library.reach(base, arguments, site, frame.effects)
        starred = [value for name, value in arguments.keywords if name in ("*", "**", "data")]
        taints = join_all(each.flat() for each in (*arguments.positional, *starred)).taints
        # A record's fields are not known by position, so each may be any of those arguments.
        return replace(instance, taints=taints).holding(arguments.keywords)

    def invoke(
        self, frame: Frame, target: Defined, arguments: Arguments, site: Site, node: tree.Call | None = None
    ) -> tuple[Value, Value]:
        """The result of a call, and its receiver afterwards. What it changes of `node`'s arguments is put back."""
        definition = definition_of(target)
        self.ran.add((target.scope.module.path, target.index))
        relays = self.on_server and gives_closure(arguments)
        idle = not (target.scope.running or relays or carries_input(arguments))
        depth_max = DEPTH_MAX if self.on_server else BROWSER_DEPTH_MAX
        too_deep, too_idle = self._depth >= depth_max, idle and self._idle_depth >= IDLE_DEPTH_MAX
        if too_deep or too_idle or self._active.count(id(definition)) > relays:
            self._depth_cuts += too_deep
            self._idle_cuts += too_idle
            if self._depth >= DEPTH_MAX:
                unfollowed(frame, arguments, site, f"a call that is more than {DEPTH_MAX} calls deep")
            return UNKNOWN, arguments.receiver
        if target.scope.running:  # it sees variables that are still changing, so no summary would hold
            direct = self._run(target, arguments, frame.effects, idle)
            _put_back(frame, node, direct.changed)
            frame.proved_by[id(node)] = direct.proved
            return direct.result, direct.receiver
        actual: dict[Taint, int] = {}

        def placeholder(taint: Taint) -> Taint:
            position = actual.setdefault(taint, len(actual))
            return _placeholder(id(definition), position, taint.input.channel, taint.whole, taint.cleared & _MARKS)

        shape = arguments if idle else arguments.changing(lambda value: value.changing(placeholder))
        summary = self._summaries.get((target, shape))
        if summary is None and self._shapes[id(definition)] >= SHAPES_MAX:
            shape = shape.changing(widened if self._shapes[id(definition)] < 2 * SHAPES_MAX else anonymous)
            summary = self._summaries.get((target, shape))
        if summary is None or self._idle_depth + 1 < summary.cut_at[0] or self._depth + 1 < summary.cut_at[1]:
            summary = self._summaries[target, shape] = self._run(target, shape, Effects(), idle)
            self._shapes[id(definition)] += 1
        self._idle_cuts += summary.cut_at[0]
        self._depth_cuts += summary.cut_at[1]
        if summary.closes and actual and self.on_server:  # the function that it returns would see placeholders
            direct = self._run(target, arguments, frame.effects, idle)
            return direct.result, direct.receiver
        step = Place(site.path, site.line, f"{PASSED_TO}{definition.name or 'a function'}.")
        fill = _Filler(id(definition), list(actual), step)
        self._engine.spend(len(summary.effects.hits))
        for hit in summary.effects.hits.values():
            frame.effects.add(replace(hit, taint=fill(hit.taint)))
        for write in summary.effects.writes.values():
            frame.effects.store(replace(write, taint=fill(write.taint)))
        frame.effects.inputs |= summary.effects.inputs
        frame.proved_by[id(node)] = fill.proved(summary.proved)
        frame.effects.consults |= summary.effects.consults
        frame.effects.narrowed |= summary.effects.narrowed
        frame.effects.declared |= summary.effects.declared
        if summary.changed:
            _put_back(frame, node, [(position, value.changing(fill)) for position, value in summary.changed])
        unchanged = summary.receiver is shape.receiver or summary.receiver == shape.receiver
        return summary.result.changing(fill), arguments.receiver if unchanged else summary.receiver.changing(fill)

    def _run(self, target: Defined, arguments: Arguments, effects: Effects, idle: bool) -> Summary:
        scope = Scope(target.scope.module, target.index, target.scope)
        given = bound(scope.definition, arguments)
        scope.variables = dict(given)
        frame = self._engine.frame(scope, effects)
        before, idle_cuts, depth_cuts = self._idle_depth, self._idle_cuts, self._depth_cuts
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
        cut_at = (
            (before + 1) * (idle and self._idle_cuts > idle_cuts),
            (self._depth + 1) * (self._depth_cuts > depth_cuts),
        )
        changed = tuple(
            (position, scope.variables[each.name])
            for position, each in enumerate(scope.definition.parameters)
            if each.name in frame.changed and scope.variables[each.name].tainted_inside
        )
        result = join_all(value for value, _ in frame.returns).loose()
        closes = any(each.scope is scope for each in functions_in(result))
        return Summary(result, receiver, effects, cut_at, changed, closes, frame.proved(given))


@functools.lru_cache(10_000)
def _placeholder(owner: int, position: int, channel: Channel, whole: bool, marks: frozenset[str]) -> Taint:
    return Taint((owner, position), Input(channel), whole, cleared=marks)


class _Filler(Struct):
    """Replaces a summary's placeholders with the taints of one call."""

    owner: int
    actual: list[Taint]
    step: Place

    def proved(self, inner: Proved) -> Proved:
        if not any(inner.facts):
            return inner
        names: dict[object, object] = {
            ((self.owner, position), Input(taint.input.channel)): taint.identity
            for position, taint in enumerate(self.actual)
        }
        false, true, returned = ({names.get(key, key): listed for key, listed in each.items()} for each in inner.facts)
        return Proved((false, true, returned), inner.consults)

    def __call__(self, inner: Taint) -> Taint:
        if not isinstance(inner.origin, tuple) or inner.origin[0] != self.owner or inner.origin[1] >= len(self.actual):
            return inner
        outer = self.actual[inner.origin[1]]
        renamed = inner.input.name or inner.input.channel != outer.input.channel
        return Taint(
            outer.origin,
            inner.input if renamed else outer.input,
            inner.whole,
            (*outer.steps, self.step, *inner.steps)[-30:],
            outer.cleared | inner.cleared,
            outer.assembled or inner.assembled,
            outer.markup or inner.markup,
            outer.source,
            outer.guessed or inner.guessed,
            outer.part if outer.assembled else (*outer.part, *inner.part)[:PART_KEYS_MAX],
            outer.unsure or inner.unsure,
            outer.stored,
        )


def _put_back(frame: Frame, node: tree.Call | None, changed: Iterable[tuple[int, Value]]) -> None:
    for position, value in changed:
        if node and position < len(node.arguments) and tree.root_name(node.arguments[position]):
            frame.update(node.arguments[position], join(frame.evaluate(node.arguments[position]), value))
