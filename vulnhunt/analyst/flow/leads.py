"""Runs the engine from every handler of a target, and turns what reached a sink into leads."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import cast, get_args

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow import callers, doubts, schemas
from vulnhunt.analyst.flow.engine import STEPS_MAX, Engine, is_handler
from vulnhunt.analyst.flow.interpreter import Frame, TooLong
from vulnhunt.analyst.flow.library import RENDERED, UNFOLLOWED, Effects, Hit, Library, library
from vulnhunt.analyst.flow.program import Lowered, Module, Program
from vulnhunt.analyst.flow.values import ANY, JSON, Arguments, Taint, Value
from vulnhunt.analyst.interface import Doubt, Input, Lead, Place, Sink, SinkKind
from vulnhunt.analyst.templates import Output, Outputs
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint, Range
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.lowering import tree

_OTHER_INPUTS_MAX = 30
_OVERRUNS_MAX = 3
_NO_RECORDS = ("?", "?self", "?cls", "?request")
_STORED = "The input is stored by one request and run later. Check that both places mean the same record."


class Followed(Struct):
    leads: list[Lead] = []
    doubts: list[Doubt] = []
    partial: dict[str, str] = {}  # the files that were followed only in part, and why


def follow(
    starts: Sequence[str],
    lowered: Mapping[str, Lowered],
    entry_points: Mapping[str, Sequence[EntryPoint]],
    outputs: Sequence[Output],
    location: Location,
    changed: Sequence[Range],
    offered: Mapping[str, Sequence[int]],
) -> Followed:
    """What comes of the handlers, dangerous calls and `offered` functions in `starts`. All are of one family."""
    imports = LANGUAGES[lowered[starts[0]].family].front_end.imports(lowered, location)
    modules = {path: each.module for path, each in lowered.items()}
    remote = {path: [each for each in own if each.kind != "library"] for path, own in entry_points.items()}
    follower = _Follower(Engine(Program(modules, imports), lowered, remote, Lines(changed)), Outputs(outputs))
    follower.middleware([(path, index) for path, each in lowered.items() for index in each.middleware])
    for path in (path for path in starts if lowered[path].reads_input or remote.get(path)):
        follower.handlers(path, remote.get(path, ()))
    for path in (path for path in starts if lowered[path].dangerous):
        follower.dangerous_calls(path, lowered[path].dangerous)
    if follower.stored and follower.commands and lowered[starts[0]].family == "python":
        follower.stored_input(Engine(Program(modules, imports), lowered, remote, Lines(changed)))
    # A function that reads the request is followed by itself. A guess shows by which route, and so past which guards.
    leads = follower.found.leads
    unrouted = {(lead.rule, lead.root_cause.file, lead.root_cause.line) for lead in leads if not lead.entry_point}
    leads += [each for each in follower.guessed if (each.rule, each.root_cause.file, each.root_cause.line) in unrouted]
    engine = Engine(Program(modules, imports), lowered, remote, Lines(changed), for_callers=True)
    for path in (path for path in starts if path in offered):
        _follow_callers(engine, path, offered[path], lowered[path], entry_points.get(path, ()), follower.found)
    return follower.found


def _follow_callers(
    engine: Engine, path: str, indexes: Sequence[int], lowered: Lowered, entries: Sequence[EntryPoint], found: Followed
) -> None:
    """A caller's data counts only where it can break out of what the package built around it."""
    rules, overruns = library(lowered.family, True), 0
    caller = callers.Caller(engine, path, lowered, indexes)
    for index in indexes:
        effects, definition = Effects(), engine.program.scope(path).module.definitions[index]
        try:
            caller.call(index, effects)
        except (TooLong, RecursionError):
            overruns += 1
            found.partial.setdefault(path, _too_long(definition, callers.STEPS_MAX))
        entry = next(
            (each for each in entries if each.kind == "library" and each.range.holds(path, definition.first)), None
        )
        for hit in (hit for hit in effects.hits.values() if hit.sink >= 0 and not hit.taint.guessed):
            if hit.taint.input.channel != "argument":
                found.leads += _leads(hit, rules, None, definition, effects, Outputs(()))
            elif rules.sinks[hit.sink][1].caller in ("anywhere", *hit.taint.cleared):
                found.leads += map(Lead.of_a_caller, _leads(hit, rules, entry, definition, effects, Outputs(())))
        if overruns == callers.OVERRUNS_MAX:
            found.partial[path] += f"; after {overruns} such functions, the rest of the file was left"
            break


def _too_long(start: tree.Definition, steps: int) -> str:
    return f"the flows from line {start.first} are too deep, or take over {steps:,} steps to follow"


class _Follower:
    def __init__(self, engine: Engine, templates: Outputs) -> None:
        self._engine, self._templates, self.found = engine, templates, Followed()
        self.guessed: list[Lead] = []
        self.stored: dict[tuple[str, str], Value] = {}  # what handlers put in the fields of records
        self.commands: list[tuple[str, int]] = []  # the definitions that run a command, and that no handler calls
        self._with_input: set[int] = set()  # the ids of the definitions that ran for a handler

    def middleware(self, definitions: Iterable[tuple[str, int]]) -> None:
        """It runs first, so that handlers see what it leaves on the request."""
        self._engine.in_middleware = True
        for path, index in definitions:
            self._run(self._engine, path, index)
        self._engine.in_middleware = False

    def handlers(self, path: str, entries: Sequence[EntryPoint]) -> None:
        engine, found = self._engine, self.found
        module, overruns = engine.program.scope(path).module, 0
        for index, entry, direct in _handlers(module, entries):
            effects, definition, engine.calls.ran = Effects(), module.definitions[index], set()
            try:
                _returned(engine.start(path, index, entry if direct else None, effects), entry if direct else None)
            except (TooLong, RecursionError):
                why = _too_long(definition, STEPS_MAX)
                overruns += 1
                found.partial.setdefault(path, why)
                if engine.calls.on_server:
                    found.doubts.append(doubts.cut_short(Place(path, definition.first, why)))
            if entry or effects.hits or effects.inputs:
                self._with_input |= {id(definition), *engine.calls.ran}
            self._note_writes(effects)
            handled = Place(path, definition.first, "The request is handled here.")
            for hit in schemas.possible(effects):
                leads = list(_leads(hit, library(module.family), entry, definition, effects, self._templates))
                if hit.sink == UNFOLLOWED:
                    found.doubts += doubts.unfollowed(hit, handled)
                elif hit.taint.guessed:
                    found.doubts += doubts.guessed(hit.taint.guessed, leads, handled)
                    self.guessed += leads
                else:
                    found.leads += leads
            if overruns == _OVERRUNS_MAX:
                found.partial[path] += f"; after {overruns} such handlers, the rest of the file was left"
                break

    def dangerous_calls(self, path: str, indexes: Iterable[int]) -> None:
        for index in indexes:
            if id(self._engine.program.scope(path).module.definitions[index]) not in self._with_input:
                effects = self._run(self._engine, path, index)
                self.found.doubts += doubts.without_input(effects)
                if any(weakness == "command" for _, weakness in effects.dangers.values()):
                    self.commands.append((path, index))

    def _note_writes(self, effects: Effects) -> None:
        for key, site, value in (each for each in effects.writes if each[0][0] not in _NO_RECORDS):
            step = Place(site.path, site.line, f"The input is stored in the field {key[1]}.")
            for taint in filter(None, (schemas.checked(each, effects) for each in value.taints)):
                if "command" not in taint.cleared and not (taint.guessed or taint.unsure):
                    self.stored.setdefault(key, Value((replace(taint, assembled=None).through(step),)))

    def stored_input(self, fresh: Engine) -> None:
        """Follows stored fields to commands. A record is known by its variable's name, as `job` in `job.name`."""
        fresh.stored = self.stored
        for path, index in self.commands:
            effects, module = self._run(fresh, path, index), fresh.program.scope(path).module
            rules, start = library(module.family), module.definitions[index]
            for hit in (hit for hit in effects.hits.values() if hit.sink >= 0 and not hit.taint.guessed):
                if rules.sinks[hit.sink][0].weakness == "command":
                    leads = _leads(hit, rules, None, start, effects, self._templates)
                    self.found.leads += (replace(lead, blocker=_STORED) for lead in leads)

    def _run(self, engine: Engine, path: str, index: int) -> Effects:
        effects = Effects()
        try:
            engine.start(path, index, None, effects)
        except (TooLong, RecursionError):
            definition = engine.program.scope(path).module.definitions[index]
            self.found.partial.setdefault(path, _too_long(definition, STEPS_MAX))
        return effects


def _handlers(module: Module, entries: Sequence[EntryPoint]) -> Iterator[tuple[int, EntryPoint | None, bool]]:
    """Each definition to start from, the entry point that holds it, and whether it is that entry point's handler."""
    holding: dict[int, EntryPoint] = {}
    for each in sorted(entries, key=lambda each: (-each.range.lines, not each.guards)):
        holding |= dict.fromkeys(range(each.range.first, each.range.last + 1), each)
    held: dict[int, EntryPoint | None] = {}
    for index, definition in enumerate(module.definitions):
        if definition.bases is not None:
            continue
        entry = holding.get(definition.first) if index else None
        held[index] = entry = entry if entry and definition.last <= entry.range.last else None
        direct = entry is not None and held.get(definition.parent) != entry
        if direct and entry and module.definitions[definition.parent].bases is not None:
            # An entry point may be a whole class, whose other methods the framework does not call.
            direct = entry.range.first > module.definitions[definition.parent].first or _is_verb(definition.name)
        if direct or index in module.reading_input or (module.serves and is_handler(definition, module)):
            yield index, entry, direct


def _is_verb(name: str) -> bool:
    return bool(re.fullmatch(r"(?i)(do_|on_)?(get|post|put|patch|delete|head|options|message)", name))


def _returned(frame: Frame, entry: EntryPoint | None) -> None:
    """Some frameworks send a handler's string as HTML. With no known framework, only a string with tags counts."""
    is_html = "HTML" in frame.scope.definition.decoration
    if entry and entry.framework not in frame.library.family.html_frameworks and not is_html:
        return
    for value, line in frame.returns:
        status = value.field(1) if value.shape == "list" else None
        body = value.field(0) if status else value.field(ANY) or value.field(0) if not entry else None
        for each in (body or value,):
            if not each.shape and not (value.shape and re.search("json|text/plain", value.shown())):
                name = "<return>" if entry and not frame.scope.definition.receiver else "<return from a function>"
                sent = each.holding(field for field in each.fields if field[0] != "headers")
                frame.library.reach(name, Arguments((sent,)), frame.site(line), frame.effects)


def _leads(
    hit: Hit, rules: Library, entry: EntryPoint | None, start: tree.Definition, effects: Effects, templates: Outputs
) -> Iterator[Lead]:
    taint, call = hit.taint, hit.call.strip("?<>.=")
    fixed_path = taint.source == "request.path" and entry and re.fullmatch(r"/[\w/.-]*", entry.route)
    if fixed_path or hit.sink == UNFOLLOWED or not isinstance(taint.origin, Place):
        return
    at_sink = Place(hit.site.path, hit.site.line, f"The input reaches {call}.")
    ends: list[tuple[Place, tuple[Place, ...]]]
    if hit.sink == RENDERED:
        rule: rulebook.Rule = rulebook.family("templates").output[0]
        ends = [(each.place, (at_sink, each.place)) for each in templates.showing(*hit.detail, near=hit.site.path)]
    else:
        rule, sink = rules.sinks[hit.sink]
        assembled = taint.markup if rule.weakness == "xss" else taint.assembled
        cause = assembled if assembled and rulebook.weaknesses()[rule.weakness].assembled else at_sink
        for file, _, line in (each.rpartition(":") for each in hit.detail):
            cause = Place(file, int(line), "")
        how = "reaches" if cause is at_sink or hit.detail else "is joined to literal text that reaches"
        said = f"{_described(taint.input)} {how} {call}, and no check or escape on the way makes it safe there."
        ends = [(Place(cause.file, cause.line, said), (at_sink,))] if _harmful(taint, sink) else []
        if rule.weakness == "redirect" and taint.input.channel == "url" and entry and re.match(r"/\w", entry.route):
            return  # only an address that may start with two slashes can name another host
    weakness = rulebook.weaknesses()[rule.weakness]
    kind = weakness.kind or rule.weakness
    first = [taint.origin]
    if entry and not entry.range.holds(taint.origin.file, taint.origin.line):
        first.insert(0, Place(entry.range.path, start.first, "The request is handled here."))
    reached = Sink(
        kind=cast(SinkKind, kind), file=at_sink.file, line=at_sink.line, last_line=hit.site.last_line, call=call
    )
    for cause, last in ends if taint.cleared.isdisjoint((rule.weakness, weakness.ruled_out_with)) else ():
        yield weakness.lead(
            rule.id,
            cause,
            (*first, *dict.fromkeys(taint.steps), *last),
            entry_point=entry,
            sink=reached if kind in get_args(SinkKind) else None,
            input=taint.input,
            unsure=taint.unsure,
            other_inputs=tuple(sorted(effects.inputs - {taint.input}))[:_OTHER_INPUTS_MAX],
        )


def _described(source: Input) -> str:
    return f"The {source.channel} input {source.name[:80]!r}" if source.name else f"Outside input ({source.channel})"


def _harmful(taint: Taint, sink: rulebook.SinkRule) -> bool:
    return (
        (not sink.channels or taint.input.channel in sink.channels)
        and (not sink.named or bool(rulebook.pattern(sink.named).search(taint.input.name)))
        and (not sink.assembled or taint.assembled is not None)
        and (not sink.markup or taint.markup is not None)
        and (not sink.whole or taint.whole)
        and not (sink.response and JSON in taint.cleared and taint.markup is None)
        and not (sink.unless_source and re.search(sink.unless_source, taint.source))
    )
