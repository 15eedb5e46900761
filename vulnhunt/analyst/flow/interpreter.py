"""Runs the tree on values that are only partly known: both sides of a branch, and a loop's body once or twice."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst.flow import guards, stored, strings
from vulnhunt.analyst.flow.effects import Effects, Site
from vulnhunt.analyst.flow.guards import Facts, Guards
from vulnhunt.analyst.flow.library import among_others, item, library
from vulnhunt.analyst.flow.program import Scope
from vulnhunt.analyst.flow.values import (
    ANY,
    REFUSED,
    SPREAD,
    UNKNOWN,
    Arguments,
    Defined,
    Value,
    by_kind,
    cleared,
    join,
    join_all,
    literal,
)
from vulnhunt.analyst.interface import Place
from vulnhunt.source.imports import Package
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

STATE = "<sets> "  # starts the name of the function that sets a variable of a component
_MEDIA_TYPE_KEYS = ("mimetype", "content_type", "content-type")


class TooLong(Exception):
    pass


class State(Struct):
    variables: dict[str, Value]
    facts: Facts


class Frame:
    """One run of one body."""

    def __init__(self, engine: Engine, scope: Scope, effects: Effects) -> None:
        self.engine, self.scope, self.effects = engine, scope, effects
        self.module = scope.module
        self.library = library(scope.module.family, engine.for_callers)
        self.returns: list[tuple[Value, int]] = []
        self.outer_writes: set[str] = set()
        self.changed: set[str] = set()  # the variables whose object it changed in place
        self.proved_by: dict[int, guards.Proved] = {}  # for each call of a function of the target, by its node's id
        self._outcomes: tuple[list[Facts], list[Facts]] = [], []  # what holds at each false return, and each true one
        self._facts: Facts = {}
        self._remembered: guards.Remembered = {}
        self._alive = True
        self._exits: list[State] = []
        self._breaks: list[State] = []
        self._seen: dict[int, Value] | None = None  # while in a condition: the value of each of its nodes

    def run(self, body: tree.Node) -> None:
        """Leaves in the scope the variables as they are at any exit."""
        self.evaluate(body)
        if self._alive:
            self._outcomes[False].append(self._facts)
        self._resume([*self._exits, self._state()])

    def proved(self, given: dict[str, Value]) -> guards.Proved:
        """Once it has run: what it checked of the input in its parameters, which were `given`."""

        def common(ways: list[Facts]) -> Facts:
            if not all(ways):
                return {}
            facts = functools.reduce(guards.either, ways) if ways else {}
            named = [(given[key], listed) for key, listed in facts.items() if isinstance(key, str) and key in given]
            direct = {each.taints[0].identity: listed for each, listed in named if len(each.taints) == 1}
            return guards.both({key: listed for key, listed in facts.items() if not isinstance(key, str)}, direct)

        false, true = self._outcomes
        return guards.Proved((common(false), common(true), common(false + true)), self.effects.consults)

    def evaluate(self, node: tree.Node) -> Value:
        engine = self.engine
        engine.steps_left -= 1  # as `spend` does, without the cost of a call
        if engine.steps_left < 0:
            raise TooLong
        value = _EVALUATORS[type(node)](self, node)
        if self._facts and (value.taints or value.tainted_inside):
            value = self._checked(value, self._facts)
            value = value.clearing([REFUSED]) if REFUSED in self._facts and type(node) is not tree.Name else value
        if self._seen is not None:
            self._seen[id(node)] = value
        return value

    def site(self, line: int) -> Site:
        return Site(self.module.path, line, line)

    def own_object(self) -> Value:
        return self.scope.variables.get(self.scope.definition.receiver, UNKNOWN)

    def is_global(self, name: str) -> bool:
        """Whether a function means a variable of its module by this name, which outlives a request."""
        if not self.scope.index or (name in self.scope.variables and name not in self.outer_writes):
            return False
        top = self.engine.program.scope(self.module.path)
        return name in top.variables or name in top.pending

    def assign(self, target: tree.Node, value: Value, line: int, *, declares: bool = False) -> None:
        match target:
            case tree.Name():
                if not declares and target.name not in self.scope.variables:
                    self.outer_writes.add(target.name)
                self.scope.variables[target.name] = value
            case tree.Collection(items=((_, tree.Name() as state), (_, setter))) if self._is_state(value):
                self.assign(state, replace(value, referents=()), line, declares=declares)
                self.assign(setter, Value(referents=(STATE + state.name,)), line, declares=declares)
            case tree.Collection():
                for label, part in target.items:
                    which = self.evaluate(label).key if label else ANY
                    if target.mapping and isinstance(which, str) and which != ANY:
                        found = self.engine.members.read(self, value, which, self.site(line), "?")
                    else:
                        found = item(value, which, self.effects)
                    self.assign(part, found, line, declares=declares)
            case tree.Member() | tree.Index():
                owner = self.evaluate(target.owner)
                key = target.name if isinstance(target, tree.Member) else self._key(target)
                for name in self.engine.members.outside_names(owner, written(target.owner)) if value.tainted else ():
                    member = f"{name}.{key}=" if isinstance(target, tree.Member) else f"{name}.[]="
                    self.library.reach(
                        member, Arguments((value, literal(key)), (), owner), self.site(line), self.effects
                    )
                if value.tainted and isinstance(key, str) and not self.engine.stored:
                    stored.note_assignment(self, owner, target.owner, key, value, self.site(line))
                if isinstance(target, tree.Member) and self.engine.in_middleware:
                    self.engine.members.leave_on_request(owner, target.name, value)
                if str(key).lower() in _MEDIA_TYPE_KEYS and isinstance(value.constant, str):
                    self.library.retyped(owner, value.constant, self.effects)
                if isinstance(target, tree.Index) and isinstance(target.owner, tree.Index) and key == ANY:
                    keys = tuple(self.evaluate(each or tree.NOTHING) for each in (target.owner.key, target.key))
                    if all(each.taints for each in keys):
                        self.library.reach("<two keys>=", Arguments(keys), self.site(line), self.effects)
                self.update(target.owner, changed := owner.storing(key, value))
                if value.taints and tree.root_name(target) != self.scope.definition.receiver:
                    for each in by_kind(owner)[2] if self.module.family == "python" else ():
                        self.engine.calls.run_hooks(self, each.of, changed, self.site(line))

    def _is_state(self, value: Value) -> bool:
        return any(isinstance(each, str) and "state" in self.library.roles(each) for each in value.referents)

    def set_state(self, name: str, value: Value) -> None:
        """The component runs again, and its variable then has this value."""
        scope: Scope | None = self.scope
        while scope and name not in scope.variables:
            scope = scope.parent
        if scope and scope.running and value.tainted:
            scope.variables[name] = join(scope.variables[name], value)

    def update(self, target: tree.Node, value: Value) -> None:
        """Puts back an object that was changed in place."""
        match target:
            case tree.Name():
                self.changed.add(target.name)
                self.assign(target, value, 0)
            case tree.Member() | tree.Index() if tree.root_name(target):
                key = target.name if isinstance(target, tree.Member) else self._key(target)
                self.update(target.owner, self.evaluate(target.owner).storing(key, value))
            case tree.Call(callee=tree.Name(name="super")):
                receiver = self.scope.definition.receiver
                if current := self.scope.variables.get(receiver):
                    self.scope.variables[receiver] = replace(value, referents=current.referents)

    def forget_paths(self, value: Value) -> None:
        """Input is decoded, so a check that it held no `..` proves nothing of the result."""
        decoded = {taint.identity for taint in value.taints}
        self._facts = {key: listed for key, listed in self._facts.items() if key not in decoded or listed != {"path"}}

    def stop(self) -> None:
        self._alive = False

    def _key(self, node: tree.Index) -> tree.Constant:
        return self.evaluate(node.key).key if node.key else ANY

    def _state(self) -> State | None:
        return State(self.scope.variables.copy(), self._facts) if self._alive else None

    def _resume(self, states: list[State | None]) -> None:
        """Goes on from wherever any of these paths has got to."""
        living = [*filter(None, states)]
        self._alive = bool(living)
        if not living:
            return
        variables, facts = living[0].variables.copy(), living[0].facts
        for state in living[1:]:
            facts = facts and guards.either(facts, state.facts)
            for name, value in state.variables.items() if state.variables != variables else ():
                if (known := variables.setdefault(name, value)) is not value:
                    variables[name] = join(known, value)
        if steps := len(variables) * len(living) // 20:
            self.engine.spend(steps)
        self.scope.variables, self._facts = variables, facts

    @staticmethod
    def _checked(value: Value, facts: Facts) -> Value:
        return value.changing(lambda taint: cleared(taint, facts[taint.identity]) if taint.identity in facts else taint)

    def _learn(self, facts: Facts) -> None:
        if facts:
            for name, value in self.scope.variables.items():
                if value.taints or value.tainted_inside:
                    self.scope.variables[name] = self._checked(value, facts).clearing(facts.get(name, ()))
            self._facts = guards.both(self._facts, facts)

    def _condition(self, test: tree.Node) -> tuple[Value, Guards]:
        outer, seen = self._seen, self._seen if self._seen is not None else {}
        self._seen = seen
        value = self.evaluate(test)
        self._seen = outer
        return value, Guards(self.library, seen, self._remembered, self.proved_by)

    def _literal(self, node: tree.Literal) -> Value:
        return literal(node.value)

    def _name(self, node: tree.Name) -> Value:
        return self.scope.variables.get(node.name) or self.engine.members.variable(self, node)

    def _member(self, node: tree.Member) -> Value:
        owner, site = self.evaluate(node.owner), self.site(node.line)
        if self.engine.stored is not None:
            return self.engine.members.read(self, owner, node.name, site, written(node.owner), node.owner)
        return self.engine.members.member(self, owner, node.name, site, written(node.owner))

    def _index(self, node: tree.Index) -> Value:
        owner, key = self.evaluate(node.owner), self._key(node)
        site, members = self.site(node.line), self.engine.members
        found = self.library.keyed(owner, key, site) or item(owner, key, self.effects)
        if self.engine.stored and isinstance(key, str) and key != ANY:
            found = join(found, self.engine.stored.read(self, owner, stored.spelling(node.owner), key, site) or found)
        found = among_others(owner, found) if key == ANY and node.key else found
        if owner.shape and not (owner.fields or owner.taints):  # it may be a table that other code fills
            return Value(referents=("?[]",))
        is_named = isinstance(node.key, tree.Literal) and self.module.family == "javascript" and not found.tainted
        if (
            node.key is None
            or not isinstance(key, str)
            or not (is_named or any(not isinstance(each, str) for each in owner.referents))
        ):
            return found
        # A module or an object of the target, by one of its members' names.
        if key == ANY and self.engine.for_callers:  # each of them is followed by itself
            return found
        if key == ANY:
            return join(found, members.reflected(self, owner, self.evaluate(node.key).text, site))
        return join(found, members.member(self, owner, key, site, "?", called=True))

    def _call(self, node: tree.Call) -> Value:
        return self.engine.calls.call(self, node)

    def _text(self, node: tree.Text) -> Value:
        return strings.concatenate([self.evaluate(part) for part in node.parts], self.module.path, node.line)

    def _operation(self, node: tree.Operation) -> Value:
        left = self.evaluate(node.left)
        if node.operator not in ("and", "or"):
            return strings.operate(node.operator, left, self.evaluate(node.right), self.module.path, node.line)
        if left.constant is not ...:
            return left if bool(left.constant) == (node.operator == "or") else self.evaluate(node.right)
        right = self.evaluate(node.right)
        self._alive = True
        return join(left if node.operator == "or" else UNKNOWN, right)

    def _not(self, node: tree.Not) -> Value:
        constant = self.evaluate(node.operand).constant
        return UNKNOWN if constant is ... else literal(not constant)

    def _collection(self, node: tree.Collection) -> Value:
        fields: dict[tree.Constant, Value] = {}
        modules: list[Package] = []
        for key, part in node.items:
            which, value = self.evaluate(key).key if key else ANY, self.evaluate(part)
            if key is None and node.mapping:
                fields |= dict(value.fields)
                modules += [each for each in value.referents if isinstance(each, Package)]
                value = Value(value.taints, made_with="" if value.shape else SPREAD)
            elif key is None and value.shape == "list" and not (value.taints or value.field(ANY) or ANY in fields):
                fields |= enumerate((each for _, each in value.fields), len(fields))
                continue
            elif key is None:
                value = item(value, ANY, self.effects)
            elif not node.mapping and isinstance(key, tree.Literal) and ANY not in fields:
                which = len(fields)
            fields[which] = join(fields[which], value) if which in fields else value
        return Value(referents=tuple(modules), shape="mapping" if node.mapping else "list").holding(fields.items())

    def _define(self, node: tree.Define) -> Value:
        return self.engine.calls.decorated(self, Defined(self.scope, node.index))

    def _import(self, node: tree.Import) -> Value:
        return self.engine.program.imported(node.module, self.module.path)

    def _assign(self, node: tree.Assign) -> Value:
        value, proved = self._condition(node.value)
        if isinstance(node.target, tree.Name):
            outcomes = proved.outcomes(node.value)
            self._remembered.pop(node.target.name, None)
            if any(outcomes):
                self._remembered[node.target.name] = outcomes
        if value.taints and self.engine.changed.has(self.module.path, node.line):
            step = Place(self.module.path, node.line, "The input is assigned on a line that the change touches.")
            value = replace(value, taints=tuple(taint.through(step) for taint in value.taints))
        self.assign(node.target, value, node.line, declares=node.declares)
        if isinstance(node.value, tree.Call) and (own := self.proved_by.get(id(node.value))):
            self._learn(own.facts[2])
        return value

    def _block(self, node: tree.Block) -> Value:
        value = UNKNOWN
        for each in node.body:
            if not self._alive:
                break
            if isinstance(each, tree.Call):  # a check whose result is not used must raise
                value, proved = self._condition(each)
                self._learn(proved.of_statement(each))
            else:
                value = self.evaluate(each)
        return value

    def _if(self, node: tree.If) -> Value:
        test, proved = self._condition(node.test)
        before, ends, values = self._state(), [], []
        for holds, branch in ((True, node.then), (False, node.otherwise)):
            if before and (test.constant is ... or bool(test.constant) == holds):
                self._resume([before])
                self._learn(proved.facts(node.test, holds))
                values.append(self.evaluate(branch))
                ends.append(self._state())
        self._resume(ends)
        return join_all(values)

    def _loop(self, node: tree.Loop) -> Value:
        if rewrite := _rewrite(node):
            table, each, assigned = rewrite
            held = self.evaluate(table)
            if not (held.taints or held.field(ANY)):  # else its keys may be input, and the loop leaves them as they are
                self.evaluate(each)
                self.update(table, Value(shape="mapping").storing(ANY, self.evaluate(assigned)))
                return UNKNOWN
        for name in tree.bound_names(node.body) & self.scope.variables.keys():
            self.scope.variables[name] = self.scope.variables[name].loose()
        outer, self._breaks, before = self._breaks, [], self._state()
        value = self.evaluate(node.body)
        self._resume([before, self._state(), *self._breaks])
        now = self.scope.variables
        if before and any(now[name].taints and not old.tainted for name, old in before.variables.items()):
            value = self.evaluate(node.body)  # one round left input for the next
            self._resume([before, self._state(), *self._breaks])
        self._breaks = outer
        return value

    def _try(self, node: tree.Try) -> Value:
        partway = []
        for statement in tree.flattened(node.body):
            partway.append(self._state())
            self.evaluate(tree.Block((statement,)))
        ends = [self._state()]
        self._resume(partway)
        raised = self._state()
        for handler in node.handlers:
            self._resume([raised])
            self.evaluate(handler)
            ends.append(self._state())
        self._resume(ends)
        return UNKNOWN

    def _return(self, node: tree.Return) -> Value:
        value, proved = self._condition(node.value)
        for decorator in self.scope.definition.decorators if value.tainted else ():
            name = f"<return>@{tree.last_name(decorator)}"
            self.library.reach(name, Arguments((value,)), self.site(node.line), self.effects)
        if state := self._state():
            for holds in (False, True) if value.constant is ... else (bool(value.constant),):
                self._outcomes[holds].append(guards.both(self._facts, proved.facts(node.value, holds)))
            self.returns.append((Value(shape="list").storing(ANY, value) if node.yields else value, node.line))
            if not node.yields:
                self._exits.append(state)
                self.stop()
        return UNKNOWN

    def _jump(self, node: tree.Jump) -> Value:
        if not node.raises and (state := self._state()):
            self._breaks.append(state)
        self.stop()
        return UNKNOWN


_EVALUATORS: dict[type, Callable[[Frame, Any], Value]] = {
    kind: getattr(Frame, f"_{kind.__name__.lower()}") for kind in tree.Node.__args__
}


def _rewrite(loop: tree.Loop) -> tuple[tree.Name, tree.Node, tree.Node] | None:
    """For a loop that only replaces every value of a mapping: the mapping, the loop's binding, and the new value."""
    match tree.flattened(loop.body):
        case [
            tree.Assign(
                target=tree.Collection(items=((_, tree.Name() as key), _)),
                value=tree.Index(owner=tree.Call(callee=tree.Member(owner=tree.Name() as table, name="items"))),
            ) as each,
            tree.Assign(target=tree.Index(owner=tree.Name() as changed, key=tree.Name() as at), value=assigned),
        ] if (table.name, key.name) == (changed.name, at.name):
            return table, each, assigned
    return None


def written(node: tree.Node) -> str:
    """A name for something of which only the spelling is known."""
    return "?" + tree.last_name(node)
