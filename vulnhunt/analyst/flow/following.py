"""Runs the engine from every handler of a target, and then again with what the handlers stored."""

import gc
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst.flow import callers, doubts, pages, schemas, stored
from vulnhunt.analyst.flow.effects import RENDERED, UNFOLLOWED, Effects, Hit
from vulnhunt.analyst.flow.engine import STEPS_MAX, Engine, is_handler
from vulnhunt.analyst.flow.interpreter import Frame, TooLong
from vulnhunt.analyst.flow.leads import leads_of
from vulnhunt.analyst.flow.library import library
from vulnhunt.analyst.flow.nearness import CallsByName
from vulnhunt.analyst.flow.program import Lowered, Module, Program
from vulnhunt.analyst.flow.values import ANY, ANYONE, Arguments, literal
from vulnhunt.analyst.interface import Doubt, Lead, Place
from vulnhunt.analyst.templates import EVERY_PAGE, Pages
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import EntryPoint, Range
from vulnhunt.source.imports import Location
from vulnhunt.source.languages import LANGUAGES

_OVERRUNS_MAX = 3
_START_LINES_MAX = 500
_FOR_BROWSERS = re.compile(r"(?:^|/)(?:static|public|assets)/")
_STORED = "The input is stored by one request and used later. Check that both places mean the same record."
_UNTRACED = "No request was traced to this text. Check who can write it."


class Followed(Struct):
    stored: stored.Stored
    leads: list[Lead] = []
    doubts: list[Doubt] = []
    partial: dict[str, str] = {}  # the files that were followed only in part, and why


def follow(
    starts: Sequence[str],
    lowered: Mapping[str, Lowered],
    entry_points: Mapping[str, Sequence[EntryPoint]],
    templates: Pages,
    location: Location,
    changed: Sequence[Range],
    offered: Mapping[str, Sequence[int]],
    kept: stored.Stored,
) -> Followed:
    """What comes of the handlers, dangerous calls and `offered` functions in `starts`. All are of one family.

    `kept` is what other files are known to store.
    """
    family = lowered[starts[0]].family
    imports = LANGUAGES[family].front_end.imports(lowered, location)
    modules = {path: each.module for path, each in lowered.items()}
    remote = {path: [each for each in own if each.kind != "library"] for path, own in entry_points.items()}
    served = [path for path in starts if lowered[path].reads_input or remote.get(path)]

    def engine(*, for_callers: bool = False) -> Engine:
        return Engine(Program(modules, imports), lowered, remote, Lines(changed), for_callers=for_callers)

    follower = _Follower(engine(), family, templates, found := Followed(kept))
    follower.middleware([(path, index) for path, each in lowered.items() for index in each.middleware])
    for path in served:
        follower.handlers(path, remote.get(path, ()))
    for path in starts:
        follower.dangerous_calls(path, lowered[path].dangerous)
    # A function that reads the request is followed by itself. A guess shows by which route, and so past which guards.
    unrouted = {_defect(each) for each in found.leads if not each.entry_point}
    found.leads += [each for each in follower.guessed if _defect(each) in unrouted]
    if kept.may_give:
        follower.with_stored(engine())
        for path in (path for path in served if remote.get(path) or not _FOR_BROWSERS.search(path)):
            follower.handlers(path, remote.get(path, ()))
        serves = any(remote.get(path) for path in lowered)
        own = [path for path in starts if kept.is_edited(path) or (serves and not _FOR_BROWSERS.search(path))]
        calls = CallsByName(lowered)
        for path, index in calls.near_sinks(own, markup=True):
            follower.reader(path, index)
            if family == "javascript" and kept.is_edited(path) and not lowered[path].serves:
                follower.component(path, index, is_called=calls.is_called(path, index))
    follower.templates()
    for_callers = engine(for_callers=True)
    for path in (path for path in starts if path in offered):
        _follow_callers(for_callers, path, offered[path], lowered[path], entry_points.get(path, ()), found)
    return found


def _follow_callers(
    engine: Engine, path: str, indexes: Sequence[int], lowered: Lowered, entries: Sequence[EntryPoint], found: Followed
) -> None:
    """A caller's data counts only where it can break out of what the package built around it."""
    rules, overruns = library(lowered.family, True), 0
    caller = callers.Caller(engine, path, lowered, indexes)
    for index in indexes:
        effects, definition = Effects(), engine.program.scope(path).module.definitions[index]
        if any(each.kind == "http" and each.range.holds(path, definition.first) for each in entries):
            continue  # its framework calls it
        try:
            caller.call(index, effects)
        except (TooLong, RecursionError):
            overruns += 1
            found.partial.setdefault(path, _too_long(definition.first, callers.STEPS_MAX))
        entry = next(
            (each for each in entries if each.kind == "library" and each.range.holds(path, definition.first)), None
        )
        for hit in (hit for hit in effects.hits.values() if hit.sink >= 0 and not hit.taint.guessed):
            if hit.taint.input.channel != "argument":
                found.leads += leads_of(hit, rules, None, definition.first, effects)
            elif rules.sinks[hit.sink][1].caller in ("anywhere", *hit.taint.cleared):
                found.leads += map(Lead.of_a_caller, leads_of(hit, rules, entry, definition.first, effects))
        if overruns == callers.OVERRUNS_MAX:
            found.partial[path] += f"; after {overruns} such functions, the rest of the file was left"
            break


def _defect(lead: Lead) -> tuple[str, str, int]:
    return lead.rule, lead.root_cause.file, lead.root_cause.line


def _too_long(line: int, steps: int) -> str:
    return f"the flows from line {line} are too deep, or take over {steps:,} steps to follow"


class _Follower:
    def __init__(self, engine: Engine, family: str, templates: Pages, found: Followed) -> None:
        self._engine, self._family, self._templates, self._found = engine, family, templates, found
        self.guessed: list[Lead] = []
        self._causes: dict[tuple[str, str, int], Place] = {}  # of the leads that need no stored input
        self._with_input: set[tuple[str, int]] = set()  # the definitions that ran for a handler

    def with_stored(self, fresh: Engine) -> None:
        """From now on, stored fields are read, and only their flows are new."""
        fresh.stored, self._engine = self._found.stored, fresh
        gc.collect()  # the first engine is all cycles, and as large as this one will be
        self._causes = {_defect(each): each.root_cause for each in self._found.leads}

    def middleware(self, definitions: Iterable[tuple[str, int]]) -> None:
        """It runs first, so that handlers see what it leaves on the request."""
        self._engine.in_middleware = True
        for path, index in definitions:
            self._run(path, index)
        self._engine.in_middleware = False

    def handlers(self, path: str, entries: Sequence[EntryPoint]) -> None:
        engine, found = self._engine, self._found
        module, overruns = engine.program.scope(path).module, 0
        for index, entry, direct in _handlers(module, entries):
            effects, line, engine.calls.ran = Effects(), module.definitions[index].first, set()
            try:
                _returned(engine.start(path, index, entry if direct else None, effects), entry if direct else None)
                self._render(effects)
            except (TooLong, RecursionError):
                why = _too_long(line, STEPS_MAX)
                overruns += 1
                found.partial.setdefault(path, why)
                if engine.calls.on_server:
                    found.doubts.append(doubts.cut_short(Place(path, line, why)))
            if engine.stored:
                self._of_stored(effects)
            else:
                if entry or effects.hits or effects.inputs:
                    self._with_input |= {(path, index), *engine.calls.ran}
                self._of_request(effects, entry, Place(path, line, "The request is handled here."))
            if overruns == _OVERRUNS_MAX:
                left = f"; after {overruns} such handlers, the rest of the file was left"
                found.partial[path] = found.partial[path].removesuffix(left) + left
                break

    def dangerous_calls(self, path: str, indexes: Iterable[int]) -> None:
        for index in (index for index in indexes if (path, index) not in self._with_input):
            self._found.doubts += doubts.without_input(self._run(path, index))

    def reader(self, path: str, index: int) -> None:
        """Code that may use stored input: a worker or a command, or a function too far from a handler's input."""
        definitions = self._engine.program.scope(path).module.definitions
        # A long script is too much for one start, so the functions in it are started by themselves.
        is_long = definitions[index].last - definitions[index].first > _START_LINES_MAX
        inner = [at for at, each in enumerate(definitions) if each.parent == index] if is_long else []
        for each in inner:
            self.reader(path, each)
        if not inner and definitions[index].bases is None:
            self._of_stored(self._run(path, index, stored.GIVEN if (path, index) in self._with_input else ""))

    def component(self, path: str, index: int, *, is_called: bool) -> None:
        """A browser's code is given what a server sent, by more ways than can be followed."""
        definition = self._engine.program.scope(path).module.definitions[index]
        is_short = definition.last - definition.first <= _START_LINES_MAX
        if is_short and definition.parameters and (definition.name[:1].isupper() or not is_called):
            self._of_stored(self._run(path, index, stored.UNSEEN))

    def templates(self) -> None:
        for output in self._templates.outputs:
            with self._bounded(output.place.file, output.place.line) as effects:
                self._engine.steps_left, self._engine.calls.on_server = STEPS_MAX, False
                pages.read(self._engine, self._family, output, effects)
            self._of_stored(effects)
            for hit in (hit for hit in effects.hits.values() if not (hit.taint.stored or hit.taint.guessed)):
                self._found.leads += self._leads(hit, None, 0, effects)

    def _of_request(self, effects: Effects, entry: EntryPoint | None, handled: Place) -> None:
        self._found.stored.add(effects, handled if entry else None)
        for hit in schemas.possible(effects):
            leads = self._leads(hit, entry, handled.line, effects)
            if hit.sink == UNFOLLOWED:
                self._found.doubts += doubts.unfollowed(hit, handled)
            elif hit.taint.guessed:
                self._found.doubts += doubts.guessed(hit.taint.guessed, leads, handled)
                self.guessed += leads
            else:
                self._found.leads += leads

    def _of_stored(self, effects: Effects) -> None:
        for hit in (hit for hit in effects.hits.values() if hit.taint.stored and not hit.taint.guessed):
            if hit.output and not hit.output.in_page:  # the text of a message
                continue
            if self._found.stored.counts(hit, library(self._family).weakness_of(hit)):
                leads = map(self._rooted, self._leads(hit, None, 0, Effects()))
                blocker = _UNTRACED if hit.taint.stored == ANYONE else _STORED
                self._found.leads += (replace(lead, blocker=blocker, stored=True) for lead in leads)

    def _rooted(self, lead: Lead) -> Lead:
        """A guess that passes through the root cause of a request's lead is another way to that defect."""
        causes = (self._causes.get((lead.rule, each.file, each.line)) for each in lead.trace[:-1] if lead.unsure)
        return replace(lead, root_cause=next(filter(None, causes), lead.root_cause))

    def _leads(self, hit: Hit, entry: EntryPoint | None, line: int, effects: Effects) -> list[Lead]:
        return list(leads_of(hit, library(self._family), entry, line, effects))

    def _render(self, effects: Effects) -> None:
        for hit in [hit for hit in effects.hits.values() if hit.sink == RENDERED]:
            pages.rendered(self._engine, self._family, hit, self._templates, effects)

    def _run(self, path: str, index: int, given: str = "") -> Effects:
        with self._bounded(path, self._engine.program.scope(path).module.definitions[index].first) as effects:
            self._engine.start(path, index, None, effects, given)
            self._render(effects)
        return effects

    @contextmanager
    def _bounded(self, path: str, line: int) -> Iterator[Effects]:
        try:
            yield Effects()
        except (TooLong, RecursionError):
            self._found.partial.setdefault(path, _too_long(line, STEPS_MAX))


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
    if frame.module.path.endswith("context_processors.py") or "context_processor" in frame.scope.definition.decoration:
        for value, line in frame.returns:  # every template is given these
            frame.library.reach("<context>", Arguments((literal(EVERY_PAGE), value)), frame.site(line), frame.effects)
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
