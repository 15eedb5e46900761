"""The work on one file, which runs in a worker: its checks, and its tree as the flow engine takes it."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst import offers, rulebook, templates
from vulnhunt.analyst.finders import FINDERS
from vulnhunt.analyst.flow.program import Lowered, Module
from vulnhunt.analyst.interface import Lead, Place
from vulnhunt.analyst.listeners import listeners_in
from vulnhunt.analyst.outputs import Output, line_finder, outputs_in
from vulnhunt.analyst.rulebook import CheckRule, RouteRule, pattern
from vulnhunt.method.target.survey import EntryPoint, TargetFile
from vulnhunt.source.lowering import tree
from vulnhunt.source.parsing import Parsed
from vulnhunt.source.text import read_lines, read_text

PURPOSES = ("code", "template", "config")
_GUARDED_SHARE_MIN = 0.6
_STORING = re.compile(r"_?(?:regist|add|set|append|push|update|assign|on|connect|subscribe|define|handle)")


class Examined(Struct, frozen=True, kw_only=True):
    leads: tuple[Lead, ...] = ()
    outputs: tuple[Output, ...] = ()
    includes: tuple[str, ...] = ()  # the templates that it includes or extends
    lowered: Lowered | None = None
    fault: str = ""


def examine(parsed: Parsed) -> Examined | None:
    file, text = parsed.file, parsed.text
    if file.purpose not in PURPOSES or not (name := rulebook.family_of(file.language)):
        return None
    if name != "templates":
        return _examine_code(parsed, name)
    # A template's own tags may leave its scripts unparsable, so that is no fault of the file's.
    script = templates.scripts(text)
    inside = _examine_code(Parsed(replace(file, language="javascript"), script), "javascript") if script else Examined()
    outputs = tuple(outputs_in(file.path, text))
    return replace(inside, outputs=outputs, includes=templates.included(text), fault="")


def _examine_code(parsed: Parsed, name: str) -> Examined:
    folded, fault = parsed.text.lower(), ""
    checks = [rule for rule in rulebook.family(name).check if any(word in folded for word in rule.words)]
    if line := parsed.outline.error_line:
        fault = f"line {line} does not parse, so code near it may be missed"
    elif parsed.lowered.too_deep_line:
        fault = f"line {parsed.lowered.too_deep_line} is nested too deeply, so code near it is missed"
    leads = tuple(lead for rule in checks for lead in _check(rule, parsed))
    return Examined(leads=leads, lowered=_packed(parsed, name), fault=fault)


def controls_in(path: str, root: Path, controls: Sequence[str]) -> list[str]:
    text = read_text(root / path)
    return [each for each in controls if pattern(each).search(text)]


def _packed(parsed: Parsed, name: str) -> Lowered:
    family, lowered = rulebook.family(name), parsed.lowered
    reading = frozenset(index for index, words in enumerate(lowered.words) if not words.isdisjoint(family.input_words))
    # An effect's function may leave what it reads in the state of its component.
    reading |= {at for index in reading if "useState" in lowered.words[at := lowered.definitions[index].parent]} - {-1}
    serves = bool(pattern(family.serves).search(parsed.text))
    definitions, handed_on = tuple(lowered.definitions), tuple(_handed_on(lowered.definitions[0], lowered.calls))
    listeners = tuple(listeners_in(parsed.file.path, definitions, lowered.calls))
    module = Module(parsed.file.path, name, definitions, tuple(lowered.stars), serves, reading, handed_on, listeners)
    names, public = offers.names(lowered), offers.public(lowered, name)
    outermost = offers.outermost(lowered, public)
    marking = (
        {*words, *map(tree.last_name, each.decorators)} for words, each in zip(lowered.words, definitions, strict=True)
    )
    return Lowered(
        name,
        msgspec.msgpack.encode(module),
        tuple(
            (names[index], index, bool(each.receiver) or definitions[each.parent].bases is not None)
            for index, each in enumerate(definitions)
            if names[index] and each.bases is None
        ),
        tuple(index for index, words in enumerate(lowered.words) if not words.isdisjoint(family.danger_words)),
        tuple({outermost[index] for index in offers.near_sinks(lowered, family)}),
        tuple({outermost[at] for at, words in enumerate(marking) if not words.isdisjoint(family.markup_words)}),
        tuple({(tree.last_name(call.callee), outermost[index]) for index, call in lowered.calls}),
        public,
        tuple(
            index
            for index, each in enumerate(definitions)
            if serves and (index in reading or each.decoration) and _sets_request(each)
        ),
        frozenset(event for event, _, _ in listeners),
        bool(handed_on) or any(each.decorators and each.parent == 0 for each in definitions),
        serves or bool(reading),
        serves,
    )


def _sets_request(definition: tree.Definition) -> bool:
    given = {each.name for each in definition.parameters} & {"request", "req", "ctx", "res", "response"}
    if is_hook := bool(re.search(r"\.before_(?:app_)?request\b", definition.decoration)):
        given = {"g", "request"}
    targets = (each.target for each in tree.statements(definition.body) if isinstance(each, tree.Assign))
    is_handed_on = any("next" in each.name for each in definition.parameters) or bool(definition.receiver)
    return (is_hook or is_handed_on) and any(
        isinstance(each, tree.Member) and tree.root_name(each) in given for each in targets
    )


def _handed_on(top: tree.Definition, calls: Sequence[tuple[int, tree.Call]]) -> Iterator[tree.Node]:
    """What `register("name", function)` and `table["name"] = function` store, wherever they stand."""
    stored = [
        node.value
        for node in tree.statements(top.body)
        if isinstance(node, tree.Assign) and isinstance(node.target, tree.Index)
    ]
    for index, call in calls:
        if _STORING.match(tree.last_name(call.callee)) and (index == 0 or "regist" in tree.last_name(call.callee)):
            stored += [*call.arguments, *(value for _, value in call.keywords)]
    for node in stored:
        held = [value for _, value in node.items] if isinstance(node, tree.Collection) else [node]
        yield from (each for each in held if isinstance(each, tree.Name | tree.Member | tree.Define))


def _check(rule: CheckRule, parsed: Parsed) -> Iterator[Lead]:
    path, text, weakness = parsed.file.path, parsed.text, rulebook.weaknesses()[rule.weakness]
    if not all(pattern(each).search(text) for each in rule.needs) or (rule.lacks and pattern(rule.lacks).search(text)):
        return
    if rule.unless_path and pattern(rule.unless_path).search(path):
        return
    if rule.finder:
        for cause, *others in FINDERS[rule.finder](parsed):
            places = [Place(path, line, rule.says) for line in (*sorted(others), cause)]
            yield weakness.lead(rule.id, places[-1], tuple(places))
        return
    if rule.match:
        lines = [node.range().start.line + 1 for node in parsed.syntax.find_all({"rule": _spelt_out(rule.match)})]
    else:
        line_at = line_finder(text)
        lines = [line_at(found.start()) for found in pattern(rule.needs[0]).finditer(text)]
    places = [Place(path, line, rule.says) for line in lines]
    written = text.split("\n") if places and rule.note_if else []
    for place in places[:1] if weakness.once else places:
        is_note = bool(written and pattern(rule.note_if).search(written[place.line - 1]))
        yield weakness.lead(rule.id, place, tuple(places) if weakness.once else (), harmless_alone=is_note)


def _spelt_out(rule: Any) -> Any:
    if isinstance(rule, dict):
        return {key: rulebook.spelt_out(value) if key == "regex" else _spelt_out(value) for key, value in rule.items()}
    return [_spelt_out(each) for each in rule] if isinstance(rule, list) else rule


def check_routes(job: tuple[TargetFile, Sequence[EntryPoint]], root: Path) -> list[Lead]:
    """Rules on a handler's own text, which is preceded by a line with its methods, route and name."""
    file, entries = job[0], [each for each in job[1] if each.kind == "http"]
    family, lines, leads = rulebook.family(rulebook.family_of(file.language)), read_lines(root / file.path), []
    guarded = Counter(bool(each.guards) for each in entries)
    mostly_guarded = guarded[True] >= 2 and guarded[True] >= _GUARDED_SHARE_MIN * len(entries)
    for entry in entries:
        own = lines[entry.range.first - 1 : entry.range.last]
        handler = "\n".join([f"ROUTE {','.join(entry.methods)} {entry.route} {entry.symbol}", *own])
        for rule in family.route:
            if _applies(rule, entry, handler, mostly_guarded):
                place = Place(entry.range.path, entry.range.first, rule.says)
                leads.append(rulebook.weaknesses()[rule.weakness].lead(rule.id, place, entry_point=entry))
    return leads


def _applies(rule: RouteRule, entry: EntryPoint, handler: str, mostly_guarded: bool) -> bool:
    return (
        (mostly_guarded or not rule.siblings_guarded)
        and rule.guarded in (None, bool(entry.guards))
        and (not rule.frameworks or entry.framework in rule.frameworks)
        and all(pattern(each).search(handler) for each in rule.has)
        and not (rule.lacks and pattern(rule.lacks).search("\n".join([handler, *entry.guards])))
    )
