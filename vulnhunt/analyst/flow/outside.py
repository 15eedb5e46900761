"""Calls of what is not known to be a function of the target."""

from __future__ import annotations

from typing import TYPE_CHECKING

from msgspec.structs import replace

from vulnhunt.analyst.admitted import after_match
from vulnhunt.analyst.flow import schemas, strings
from vulnhunt.analyst.flow.arguments import BOUND, accepts, carries_input, gives_closure, relayed, widened
from vulnhunt.analyst.flow.candidates import BUILT_IN
from vulnhunt.analyst.flow.effects import UNFOLLOWED, Effects, Hit, Site
from vulnhunt.analyst.flow.interpreter import STATE, Frame
from vulnhunt.analyst.flow.library import item, pattern_in, tainted
from vulnhunt.analyst.flow.members import definition_of
from vulnhunt.analyst.flow.program import MISSING, Scope
from vulnhunt.analyst.flow.values import (
    ANY,
    HOLE,
    UNKNOWN,
    Arguments,
    Defined,
    Instance,
    Referent,
    Value,
    functions_in,
    join_all,
)
from vulnhunt.analyst.interface import Place
from vulnhunt.source.imports import Package
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.engine import Engine

_RESOLVE = "<resolve>"
_PARTS_MAX = 4
GUESSES_MAX = 2  # within this many guessed calls, a further guess tries only the functions that make a dangerous call


class Outside:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._resolved: list[Value] = []
        self._guesses = 0  # how many of the calls that are running were guessed

    def call(self, frame: Frame, name: str, callee: Value, arguments: Arguments, site: Site) -> tuple[Value, Value]:
        roles, receiver, first = frame.library.roles(name), arguments.receiver, arguments.pick(0)
        frame.library.reach(name.removesuffix("().__init__"), arguments, site, frame.effects)
        if first.taints and not roles and frame.library.is_unknown(name):
            frame.library.reach("<unknown function>", arguments, site, frame.effects)
        if name.startswith(STATE):
            frame.set_state(name.removeprefix(STATE), first)
        if name == "super":
            return self._super(frame), receiver
        if "reflection" in roles:
            members, wanted = self._engine.members, arguments.pick(1).text
            if HOLE in wanted:
                return members.reflected(frame, first, wanted, site), receiver
            return members.member(frame, first, wanted, site, "?"), receiver
        if "import" in roles:
            return self._engine.program.imported(first.text, frame.module.path), receiver
        if "globals" in roles:
            return Value(referents=(Package((frame.module.path,)),)), receiver
        if "getter" in roles and any(isinstance(each, Package) for each in receiver.referents):
            return self._engine.members.reflected(frame, receiver, first.text, site), receiver
        if "binder" in roles and (arguments.positional or receiver.referents):
            function, rest = receiver if name.endswith(".bind") else first, enumerate(arguments.positional[1:])
            return function.storing(BOUND, UNKNOWN.holding([*rest, *arguments.keywords])), receiver
        if "validator" in roles:
            data = schemas.parse(receiver, first, frame.effects)
            return data.holding([("data", data)]) if "safe" in name.rpartition(".")[2] else data, receiver
        if "schema" in roles and not receiver.tainted:
            narrows = "narrowing" in roles or ("refiner" in roles and self._admits_little(frame, first, site))
            if name.endswith((".regex", ".pattern", ".matches")) and (pattern := pattern_in(first)):
                narrows = after_match(pattern) == frozenset()
            return schemas.built(name, arguments, roles, narrows=narrows), receiver
        if "factory" in roles and (classes := [each for each in receiver.referents if isinstance(each, Defined)]):
            return self._engine.calls.construct(frame, classes[0], Arguments((first,)), site), receiver
        if "promise" in roles and gives_closure(arguments):
            return self._promised(frame, first, site), receiver
        if name == _RESOLVE:
            self._resolved.append(first)
        if "decoder" in roles:
            frame.forget_paths(first)
        if "exit" in roles:
            frame.stop()
        result = frame.library.result(name, callee, arguments, site, frame.effects)
        if called_back := self._call_back(frame, roles, callee, arguments, site):
            result = join_all(called_back) if "mapper" in roles else join_all([result, *called_back])
            if "remover" in roles and not first.tainted:
                result = result.clearing(strings.removes(first.made_with or first.text, name))
        if not (receiver.tainted or receiver.shape or "mapper" in roles):  # it may return a wrapper of its function
            wrapped = [
                each for each in first.referents if isinstance(each, Defined) and definition_of(each).bases is None
            ]
            result = replace(result, referents=(*result.referents, *wrapped)) if wrapped else result
        if "appender" in roles and arguments.positional:
            for each in arguments.given:
                exact = receiver.shape == "list" and not receiver.field(ANY)
                receiver = replace(receiver.storing(len(receiver.fields) if exact else ANY, each), shape="list")
        elif "mutator" in roles and arguments.given and receiver.shape:
            longer = strings.lengthened(receiver, first) if name.endswith(".extend") else None
            receiver = longer or receiver.storing(ANY, item(arguments.given[-1], ANY, frame.effects))
        elif "configurer" in roles:
            receiver = replace(receiver, made_with=f"{arguments.pick('all').shown()} {receiver.made_with}"[:300])
        elif "taker" in roles and receiver.shape == "list" and not receiver.field(ANY):
            kept = [value for key, value in receiver.fields if key != first.constant]
            receiver = receiver.holding(enumerate(kept))
        elif "setter" in roles and arguments.positional and receiver.shape:
            receiver = receiver.storing(first.key, arguments.positional[-1])
        return result, receiver

    def _promised(self, frame: Frame, executor: Value, site: Site) -> Value:
        """What `new Promise(resolve => ...)` gives to `resolve`."""
        outer, self._resolved = self._resolved, []
        try:
            for target in (each for each in executor.referents if isinstance(each, Defined)):
                self._engine.calls.invoke(frame, target, Arguments((Value(referents=(_RESOLVE,)),)), site)
            return join_all(self._resolved).loose()
        finally:
            self._resolved = outer

    def _admits_little(self, frame: Frame, predicate: Value, site: Site) -> bool:
        """Whether text for which a function returns true can do none of the gravest harm."""
        probe = tainted("argument", "", Place(site.path, site.line, ""))
        inner = Frame(self._engine, frame.scope, Effects())
        for target in (each for each in predicate.referents[:1] if isinstance(each, Defined)):
            self._engine.calls.invoke(inner, target, Arguments((probe,)), site)
        proved = inner.proved_by.get(id(None))
        return bool(proved and proved.facts[True].get(probe.taints[0].identity, frozenset()) & {ANY, "sql"})

    def _call_back(
        self, frame: Frame, roles: tuple[str, ...], callee: Value, arguments: Arguments, site: Site
    ) -> list[Value]:
        """Outside code is taken to call the functions that it is given: with what follows them, or its own content."""
        results = []
        for position, given in enumerate(arguments.given):
            for target in given.referents[:4]:
                if isinstance(target, str) and "relay" in roles and not given.tainted:
                    frame.library.reach(target, relayed(arguments, position), site, frame.effects)
                if isinstance(target, str) and not (given.tainted or {"mapper", "iterator"}.isdisjoint(roles)):
                    items = join_all(item(each, ANY, frame.effects) for each in (arguments.receiver, *arguments.given))
                    frame.library.reach(target, Arguments((items.flat(),)), site, frame.effects)
                if not isinstance(target, Defined) or definition_of(target).bases is not None:
                    continue
                if "relay" in roles:
                    passed = relayed(arguments, position)
                elif "listener" in roles and arguments.pick(0).constant == "entry":
                    place = Place(site.path, site.line, "An entry of an archive is read.")
                    passed = Arguments((tainted("filename", "", place),))
                elif "window" in roles and arguments.pick(0).constant == "message":
                    stored = self._engine.stored
                    sent = (
                        stored.of_unknown_origin("this message", site)
                        if stored
                        else frame.library.named("<message>", site)
                    )
                    passed = Arguments((UNKNOWN.holding([("data", sent)]),))
                elif "visitor" in roles:  # each of its parameters is a part of the text
                    passed = Arguments((join_all((arguments.receiver, *arguments.given)).flat(),) * _PARTS_MAX)
                elif "continuation" in roles:
                    passed = Arguments((arguments.receiver,))
                else:
                    holders = (arguments.receiver, callee, *(arguments.given if "iterator" in roles else ()))
                    content = item(next((each for each in holders if each.tainted), callee), ANY, frame.effects)
                    start = (arguments.pick(1),) if "reducer" in roles else ()
                    if any(each.name.startswith("err") for each in definition_of(target).parameters[:1]):
                        start = (UNKNOWN,)
                    passed = Arguments((*start, replace(content, referents=())))
                if target.scope.running or carries_input(passed):
                    result = self._engine.calls.invoke(frame, target, passed, site)[0]
                    results.append(result if "continuation" in roles or "reducer" in roles else result.flat())
            # Among a library's options are functions for it to call, such as one that gives a tooltip's text.
            options = functions_in(replace(given, referents=())) if given.shape == "mapping" else ()
            for option in (each for each in options if each.scope.running):
                made = self._engine.calls.invoke(frame, option, Arguments(), site)[0]
                frame.library.reach("<return to a library>", Arguments((made,)), site, frame.effects)
        return results

    def _notify(self, frame: Frame, event: str, arguments: Arguments, site: Site) -> None:
        for listener in self._engine.candidates.listening(event) if event else ():
            own = self._engine.receiver_of(frame, listener)
            self._engine.calls.invoke(frame, listener, replace(arguments, receiver=own), site)

    def _super(self, frame: Frame) -> Value:
        if (bases := self._bases(frame)) is None:
            return UNKNOWN
        referents = tuple(Instance(each) if isinstance(each, Defined) else f"{each}()" for each in bases[:1])
        return replace(frame.own_object(), referents=referents)

    def past_mixins(self, frame: Frame, name: str) -> tuple[Referent, ...]:
        """Where `super().name()` finds its method, if surely not through the first base class."""
        members, bases = self._engine.members, self._bases(frame)
        if not bases or isinstance(bases[0], str) or members.inherited(bases[0], name):
            return ()
        outside = [each for each in bases if isinstance(each, str) and each != "object"]
        for position, base in enumerate(bases):
            if isinstance(base, Defined) and members.inherited(base, name):
                return () if outside and bases.index(outside[0]) < position else (Instance(base),)
        if any(each.startswith(("?", MISSING)) or each in members.lineage(bases[0]) for each in outside):
            return ()
        return tuple(f"{each}()" for each in outside)

    def _bases(self, frame: Frame) -> list[Defined | str] | None:
        """Of the class whose method is running."""
        scope: Scope | None = frame.scope
        while scope and scope.definition.bases is None:
            scope = scope.parent
        while scope and scope.parent and scope.parent.index == scope.index:
            scope = scope.parent
        if not scope or not scope.parent:
            return None
        return self._engine.members.lineage(Defined(scope.parent, scope.index))[1:]

    def guess(
        self, frame: Frame, node: tree.Call, names: list[str], arguments: Arguments, site: Site
    ) -> tuple[list[Defined], list[Value]]:
        """For a call that names nothing of the target: the functions that it is taken to run, and what others return.

        Those others are run with their input marked as guessed, so that a sink which it reaches gives only a doubt.
        """
        roles = frame.library.roles(names[0])
        if "emitter" in roles and isinstance(node.callee, tree.Member):  # a signal is known by its variable
            self._notify(frame, tree.last_name(node.callee.owner), arguments, site)
        if "dispatcher" in roles:
            self._notify(frame, arguments.pick(0).text, relayed(arguments, 0), site)
        if not self._engine.calls.on_server:  # in a browser, input can do nothing grave enough for a doubt
            candidates, sure = self._engine.candidates.of(names[0]) if names[0][0] == "?" else ([], False)
            is_text = arguments.receiver.taints and not self._engine.for_callers  # a caller may give an object
            return candidates if sure and not is_text else [], []
        last = names[0].rpartition(".")[2]
        if names[0].startswith(MISSING) and "()" not in names[0] and last not in BUILT_IN:
            unfollowed(frame, arguments, site, "a function of a module that is missing, or was not analysed")
        candidates, sure = self._engine.candidates.of(names[0])
        if sure or not candidates:
            return candidates, []
        if self._engine.stored:  # two guesses are too many for a lead, or a doubt
            return [], []
        place = Place(site.path, site.line, "The input is passed to a function that is chosen as the program runs.")
        marked = arguments.changing(
            lambda value: widened(value).changing(lambda taint: replace(taint, guessed=taint.guessed or place))
        )
        effects, results = Effects(), []
        inner = Frame(self._engine, Scope(frame.module, frame.scope.index, frame.scope), effects)
        if self._guesses >= GUESSES_MAX:
            candidates = [each for each in candidates if self._engine.candidates.is_dangerous(each)]
        calls, bare = self._engine.calls, replace(node, arguments=())
        self._guesses += 1
        try:
            for target in (each for each in candidates if accepts(definition_of(each), arguments)):
                results.append(calls.call_defined(inner, bare, target, UNKNOWN, marked, site)[0])
        finally:
            self._guesses -= 1
        for hit in effects.hits.values():
            frame.effects.add(replace(hit, taint=replace(hit.taint, guessed=hit.taint.guessed or place)))
        return [], [each.flat().changing(lambda taint: taint if taint.guessed else None) for each in results]


def unfollowed(frame: Frame, arguments: Arguments, site: Site, what: str) -> None:
    taints = arguments.pick("all").all_taints() + arguments.receiver.all_taints()
    if not taints and carries_input(arguments):
        taints = tainted("argument", "", Place(site.path, site.line, "The request is passed on.")).taints
    for taint in taints:
        frame.effects.add(Hit(UNFOLLOWED, site, "", taint, (what,)))
