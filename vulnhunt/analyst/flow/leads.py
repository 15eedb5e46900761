"""Runs the engine from every handler of a target, and turns what reached a sink into leads."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import cast, get_args

from msgspec import Struct

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.engine import STEPS_MAX, Engine, TooLong, is_handler
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.library import RENDERED, Effects, Hit, Library, library
from vulnhunt.analyst.flow.program import Module, Program
from vulnhunt.analyst.flow.values import ANY, Arguments, Taint
from vulnhunt.analyst.interface import Input, Lead, Place, Sink, SinkKind
from vulnhunt.analyst.templates import Output, Outputs
from vulnhunt.method.target.survey import EntryPoint
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.lowering import tree

_OTHER_INPUTS_MAX = 30
_OVERRUNS_MAX = 3


class Lowered(Struct, frozen=True):
    family: str  # its rule file, which is named after one of the languages that it serves
    module: bytes
    methods: tuple[tuple[str, int], ...]  # (name, index) of each method
    reads_input: bool
    serves: bool


def follow(
    starts: Sequence[str],
    lowered: Mapping[str, Lowered],
    entry_points: Mapping[str, Sequence[EntryPoint]],
    outputs: Sequence[Output],
    location: Location,
) -> tuple[list[Lead], list[tuple[str, str]]]:
    """The leads from the handlers in `starts`, and the files followed only in part. All are of one family."""
    methods: dict[str, list[tuple[str, int]]] = {}
    for path, each in lowered.items():
        for name, index in each.methods:
            methods.setdefault(name, []).append((path, index))
    imports = LANGUAGES[lowered[starts[0]].family].front_end.imports(lowered, location)
    engine = Engine(Program({path: each.module for path, each in lowered.items()}, imports), methods)
    templates = Outputs(outputs)
    leads: list[Lead] = []
    partial: dict[str, str] = {}
    for path in starts:
        module, overruns = engine.program.scope(path).module, 0
        for index, entry, direct in _handlers(module, entry_points.get(path, ())):
            effects = Effects()
            try:
                _returned(engine.start(path, index, entry if direct else None, effects), entry if direct else None)
            except (TooLong, RecursionError):
                line = module.definitions[index].first
                why = f"the flows from line {line} are too deep, or take over {STEPS_MAX:,} steps to follow"
                overruns += 1
                partial.setdefault(path, why)
            for hit in effects.hits.values():
                leads += _leads(hit, library(module.family), entry, module.definitions[index], effects, templates)
            if overruns == _OVERRUNS_MAX:
                partial[path] += f"; after {overruns} such handlers, the rest of the file was left"
                break
    return leads, list(partial.items())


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
                frame.library.reach(name, Arguments((each,)), frame.site(line), frame.effects)


def _leads(
    hit: Hit, rules: Library, entry: EntryPoint | None, start: tree.Definition, effects: Effects, templates: Outputs
) -> Iterator[Lead]:
    taint, call = hit.taint, hit.call.strip("?<>.=")
    fixed_path = taint.source == "request.path" and entry and re.fullmatch(r"/[\w/.-]*", entry.route)
    if fixed_path or not isinstance(taint.origin, Place):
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
        how = "reaches" if cause is at_sink else "is joined to literal text that reaches"
        said = f"{_described(taint.input)} {how} {call}, and no check or escape on the way makes it safe there."
        ends = [(Place(cause.file, cause.line, said), (at_sink,))] if _harmful(taint, sink) else []
    weakness = rulebook.weaknesses()[rule.weakness]
    kind = weakness.kind or rule.weakness
    first = [taint.origin]
    if entry and not entry.range.holds(taint.origin.file, taint.origin.line):
        first.insert(0, Place(entry.range.path, start.first, "The request is handled here."))
    reached = Sink(
        kind=cast(SinkKind, kind), file=at_sink.file, line=at_sink.line, last_line=hit.site.last_line, call=call
    )
    for cause, last in ends if rule.weakness not in taint.cleared else ():
        yield weakness.lead(
            rule.id,
            cause,
            (*first, *dict.fromkeys(taint.steps), *last),
            entry_point=entry,
            sink=reached if kind in get_args(SinkKind) else None,
            input=taint.input,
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
        and not (sink.unless_source and re.search(sink.unless_source, taint.source))
    )
