"""The work on one file, which runs in a worker: its checks, and its lowering for the flow engine."""

import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from ast_grep_py import SgNode, SgRoot
from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst import rulebook, templates
from vulnhunt.analyst.flow.leads import Lowered
from vulnhunt.analyst.interface import Lead, Place
from vulnhunt.analyst.rulebook import CheckRule, Family, RouteRule, pattern
from vulnhunt.method.target.survey import EntryPoint, TargetFile
from vulnhunt.source.lowering import tree
from vulnhunt.source.lowering.javascript import JavaScript
from vulnhunt.source.lowering.python import Python
from vulnhunt.source.text import read_text

_LOWERINGS = {"python": Python, "javascript": JavaScript}
_RECURSION_MAX = 3000
_GUARDED_SHARE_MIN = 0.6


class Examined(Struct, frozen=True, kw_only=True):
    leads: tuple[Lead, ...] = ()
    outputs: tuple[templates.Output, ...] = ()
    lowered: Lowered | None = None
    fault: str = ""


def examine(job: tuple[TargetFile, Sequence[EntryPoint]], root: Path) -> Examined:
    file, entries = job
    text, name = read_text(root / file.path), rulebook.family_of(file.language)
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _RECURSION_MAX))
    if name in _LOWERINGS:
        return _examine_code(file.path, name, file.language, text, entries)
    # A template's own tags may leave its scripts unparsable, so that is no fault of the file's.
    script = templates.scripts(text)
    inside = _examine_code(file.path, "javascript", "javascript", script, ()) if script else Examined()
    return replace(inside, outputs=tuple(templates.unescaped_outputs(file.path, text)), fault="")


def _examine_code(path: str, name: str, language: str, text: str, entries: Sequence[EntryPoint]) -> Examined:
    family, parsed, folded = rulebook.family(name), SgRoot(text, language).root(), text.lower()
    checks = [rule for rule in family.check if any(word in folded for word in rule.words)]
    error = parsed.find(kind="ERROR")
    return Examined(
        leads=(
            *(lead for rule in checks for lead in _check(rule, path, text, parsed)),
            *_routes(family, text, [each for each in entries if each.kind == "http"]),
        ),
        lowered=_lower(path, name, text, parsed),
        fault=f"line {error.range().start.line + 1} does not parse, so code near it may be missed" if error else "",
    )


def controls_in(path: str, root: Path, controls: Sequence[str]) -> list[str]:
    text = read_text(root / path)
    return [each for each in controls if pattern(each).search(text)]


def _lower(path: str, name: str, text: str, parsed: SgNode) -> Lowered:
    family = rulebook.family(name)
    lowering = _LOWERINGS[name](family.input_words)
    definitions = lowering.module(parsed)
    module = tree.Module(path, name, definitions, tuple(lowering.stars), bool(pattern(family.serves).search(text)))
    methods = tuple((each.name, index) for index, each in enumerate(definitions) if each.receiver and each.name)
    return Lowered(
        msgspec.msgpack.encode(module),
        methods,
        module.serves or any(each.reads_input for each in definitions),
        module.serves,
    )


def _check(rule: CheckRule, path: str, text: str, parsed: SgNode) -> Iterator[Lead]:
    if not all(pattern(each).search(text) for each in rule.needs) or (rule.lacks and pattern(rule.lacks).search(text)):
        return
    if rule.unless_path and pattern(rule.unless_path).search(path):
        return
    if rule.match:
        lines = [node.range().start.line + 1 for node in parsed.find_all({"rule": _spelt_out(rule.match)})]
    else:
        line_at = templates.line_finder(text)
        lines = [line_at(found.start()) for found in pattern(rule.needs[0]).finditer(text)]
    weakness, places = rulebook.weaknesses()[rule.weakness], [Place(path, line, rule.says) for line in lines]
    for place in places[:1] if weakness.once else places:
        yield weakness.lead(rule.id, place, tuple(places) if weakness.once else ())


def _spelt_out(rule: Any) -> Any:
    if isinstance(rule, dict):
        return {key: rulebook.spelt_out(value) if key == "regex" else _spelt_out(value) for key, value in rule.items()}
    return [_spelt_out(each) for each in rule] if isinstance(rule, list) else rule


def _routes(family: Family, text: str, entries: Sequence[EntryPoint]) -> Iterator[Lead]:
    """Rules on a handler's own text, which is preceded by a line with its methods, route and name."""
    lines = text.split("\n") if entries else []
    guarded = Counter(bool(each.guards) for each in entries)
    mostly_guarded = guarded[True] >= 2 and guarded[True] >= _GUARDED_SHARE_MIN * len(entries)
    for entry in entries:
        own = lines[entry.range.first - 1 : entry.range.last]
        handler = "\n".join([f"ROUTE {','.join(entry.methods)} {entry.route} {entry.symbol}", *own])
        for rule in family.route:
            if _applies(rule, entry, handler, mostly_guarded):
                place = Place(entry.range.path, entry.range.first, rule.says)
                yield rulebook.weaknesses()[rule.weakness].lead(rule.id, place, entry_point=entry)


def _applies(rule: RouteRule, entry: EntryPoint, handler: str, mostly_guarded: bool) -> bool:
    return (
        (mostly_guarded or not rule.siblings_guarded)
        and rule.guarded in (None, bool(entry.guards))
        and (not rule.frameworks or entry.framework in rule.frameworks)
        and all(pattern(each).search(handler) for each in rule.has)
        and not (rule.lacks and pattern(rule.lacks).search("\n".join([handler, *entry.guards])))
    )
