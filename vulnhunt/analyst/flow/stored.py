"""Input that one request stores and other code reads: in a record's field, a session or a cache.

Nothing is known of the database, so a record is known by how it is spelt, as `job` in `job.name`.
"""

from __future__ import annotations

import functools
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow import schemas
from vulnhunt.analyst.flow.effects import Effects, Hit, Site, Write
from vulnhunt.analyst.flow.library import item, selected
from vulnhunt.analyst.flow.values import (
    ANY,
    ANYONE,
    HOLE,
    SPREAD,
    UNKNOWN,
    Arguments,
    Defined,
    Instance,
    Taint,
    Value,
    by_kind,
    join_all,
)
from vulnhunt.analyst.interface import Input, Place
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Range
from vulnhunt.source.lowering import tree

if TYPE_CHECKING:
    from vulnhunt.analyst.flow.interpreter import Frame

# What stored input is followed to. A path or an address that a user stores is most often meant to be used.
_SURE = rulebook.GRAVEST | {"nosql_code", "argument", "format_string", "xss"}
WEAKNESSES = _SURE | {"path", "script_address"}
_READ = "The stored field "
GIVEN = "?<given>."  # starts the name of a parameter whose true values are seen where the function is called
UNSEEN = "<unseen>"  # stands for the arguments that a component, or a function which nothing calls, may be given
MESSAGES = "messages"  # the record and the field of what is shown once, on the next page
WAYS_MAX = 3  # into one field
_HOLDERS = frozenset({"data", "defaults", "create", "update", "values", "$set", "mapping", "**"})
_ON_THE_WAY = re.compile(r"objects|query|filter\w*|where|all|exclude|client|db|select\w*|using|update|insert|into")
_STATEMENT = re.compile(r"(?is)\s*(?:insert|replace|update)\s+(?:into\s+)?\W?(\w+)\W?(?:\s*\(([^()]*)\)|\s+set\s(.*))")
_FOUND = re.compile(r"(\w+)\.find\w*\(\)(?:\[\])?$")
_QUALIFIED = re.compile(r"^\??(?:new|old|db|the|this|current|existing|updated|saved|selected|other)(?:_|(?=[A-Z]))")
_NO_TEXT = re.compile(
    r"(?:id|pk|uuid|count|length|created|updated|(?:is|has|n|num)_\w+|\w+(?:_id|Id|_at|At|_count|Count|_date|Date))"
)
_NO_RECORD = re.compile(  # as `_plain` spells them
    r"arg|opt|option|param\w*|kwarg|conf\w*|cfg|setting|env\w*|e|ex|exc|err|error|event|target|el|element|file|f"
    r"|path|url|location|window|document|style|request|req|response|re|header|meta|ctx|context|current|app|module"
)
_OF_THE_RUNTIME = sys.stdlib_module_names | {"fs", "path", "process", "child_process", "document", "window", "open"}


class _Way(Struct, frozen=True):
    record: str
    taint: Taint
    narrowed: dict[tuple[str, ...], bool]  # by the schemas of the request that stored it


@functools.lru_cache(10_000)
def _plain(name: str) -> str:
    """So that `string_value` is `stringValue`, and `Users` is `user`."""
    return name.lstrip("?").replace("_", "").lower().removesuffix("s")


class Stored:
    """All that the handlers store. With the lines that a diff `edited`, it also guesses."""

    def __init__(self, edited: Sequence[Range]) -> None:
        self._edited, self._lines = bool(edited), Lines(edited)
        self._ways: dict[str, list[_Way]] = defaultdict(list)
        self._records: dict[str, frozenset[str]] = defaultdict(frozenset)  # each with its narrow fields

    @property
    def may_give(self) -> bool:
        return bool(self._records) or self._edited

    def is_edited(self, path: str) -> bool:
        return bool(self._lines.count(path))

    def add(self, effects: Effects, handled: Place | None) -> None:
        for write in effects.writes.values():
            taint, record = write.taint, _plain(write.record)
            if taint.guessed or not isinstance(taint.origin, Place) or taint.cleared >= WEAKNESSES:
                continue
            where = f"the field {write.field.replace(HOLE, '…')}" if write.field != ANY else "a record"
            taint = taint.through(Place(write.site.path, write.site.line, f"The input is stored in {where}."))
            if handled:
                taint = replace(taint, origin=handled, steps=(taint.origin, *taint.steps))
            for field in sorted(effects.declared) if write.field == ANY and effects.declared else [write.field]:
                named = selected(Value((taint,)), field if write.field == ANY else ANY, Effects())[0]
                if left := schemas.checked(named, effects.narrowed):
                    self._records[record or ANY] |= write.narrow
                    self._keep(_plain(field), _Way(record, left, effects.narrowed))

    def _keep(self, field: str, way: _Way) -> None:
        """A way that a diff brought comes first, or it would pass for known."""

        def rank(each: _Way) -> tuple[bool, bool, int]:
            is_new = any(self._lines.has(step.file, step.line) for step in each.taint.steps)
            return not is_new, each.taint.unsure, len(each.taint.cleared & WEAKNESSES)

        others = [each for each in self._ways[field] if each.record != way.record]
        own = sorted([*(each for each in self._ways[field] if each.record == way.record), way], key=rank)
        best = {each.taint.cleared & WEAKNESSES: each for each in reversed(own)}
        self._ways[field] = [*others, *sorted(best.values(), key=rank)[:WAYS_MAX]]

    def read(self, frame: Frame, owner: Value, spelt: str, field: str, site: Site) -> Value | None:
        """Input that was stored under the names of this record and field. What is only guessed is `unsure`."""
        ways, wholes = self._ways.get(_plain(field), []), self._ways.get(ANY, []) if self._edited else []
        if not (ways or wholes) or not (names := record_names(frame, owner, spelt)):
            return None
        taints = [each.taint for each in ways if each.record and each.record in names]
        if not taints and self._edited and not (_NO_TEXT.fullmatch(field) or owner.field(field)):
            taints = [replace(each, unsure=True) for each in self._guessed(frame, owner, names, field)[:WAYS_MAX]]
        step = Place(site.path, site.line, f"{_READ}{field.replace(HOLE, '…')} is read.")
        fresh = (replace(each, assembled=None, markup=None, part=(), whole=False) for each in taints)
        return Value(tuple(replace(each, stored=(names[0], field)).through(step) for each in fresh)) if taints else None

    def _guessed(self, frame: Frame, owner: Value, names: list[str], field: str) -> list[Taint]:
        """The record took whatever fields a request sent; or its name says nothing, and another has this field."""
        if wholes := [each for each in self._ways.get(ANY, ()) if each.record and each.record in names]:
            named = ((selected(Value((each.taint,)), field, Effects())[0], each.narrowed) for each in wholes)
            is_computed = frame.engine.members.of_a_record(frame, UNKNOWN, field, names[0])
            is_narrow = any(field in self._records[each.record] for each in wholes)
            return [] if is_computed or is_narrow else [*filter(None, (schemas.checked(*each) for each in named))]
        is_else = _NO_RECORD.fullmatch(names[0]) and not frame.module.is_page
        if is_else or not self._records.keys().isdisjoint(names) or _is_given(owner):
            return []
        return [each.taint for each in self._ways.get(_plain(field), ())]

    def of_page(self, site: Site) -> Value:
        """What a script reads from its page: the server escaped it, and the browser has undone that."""
        return self._anyone_s(site, "What the page shows is read back as text.", {"xss", "code"})

    def of_unknown_origin(self, name: str, site: Site) -> Value:
        """What a template or a component shows, and no code is seen to fill: a query may have computed it."""
        said = f"Nothing shows who can write {name}."
        return UNKNOWN if _NO_TEXT.fullmatch(name) else self._anyone_s(site, said, {"xss"})

    def _anyone_s(self, site: Site, said: str, possible: set[str]) -> Value:
        place = Place(site.path, site.line, said)
        taint = Taint(place, Input("body"), steps=(place,), cleared=WEAKNESSES - possible, unsure=True, stored=ANYONE)
        return Value((taint,)) if self._edited else UNKNOWN

    def counts(self, hit: Hit, weakness: str) -> bool:
        """A guess counts only where a diff edits a line from the reading to the sink."""
        if weakness in _SURE and not (hit.taint.unsure or (hit.output and hit.output.escaped)):
            return True
        steps = hit.taint.steps
        first = max((at for at, step in enumerate(steps) if step.description.startswith(_READ)), default=0)
        lines = [(step.file, step.line) for step in (*steps[first:], *([hit.output.place] if hit.output else ()))]
        lines += ((hit.site.path, line) for line in range(hit.site.line, hit.site.last_line + 1))
        is_wanted = weakness in WEAKNESSES and not (weakness == "path" and hit.taint.unsure)
        return is_wanted and any(self._lines.has(*each) for each in lines)


def _is_given(owner: Value) -> bool:
    return any(isinstance(each, str) and each.startswith(GIVEN) for each in owner.referents)


def record_names(frame: Frame, owner: Value, spelt: str) -> list[str]:
    """Nothing if the value is known to be something else than what a database or a server gave."""
    is_a_copy = (owner.field(ANY) or UNKNOWN).made_with == SPREAD and not (owner.field(ANY) or UNKNOWN).taints
    if (owner.shape and not is_a_copy) or owner.taints or HOLE not in owner.text:
        return []
    names, defined, instances = by_kind(owner)
    if models := [each.of for each in instances if is_model(frame, each.of)]:
        lineage = frame.engine.members.lineage(models[0])
        return [_plain(each.scope.module.definitions[each.index].name) for each in lineage if isinstance(each, Defined)]
    if defined or len(names) < len(owner.referents) or not all(map(_may_be_a_record, names)):
        return []
    found = (each for name in names if (each := _FOUND.search(name)))
    return [_plain(each) for each in (_QUALIFIED.sub("", spelt), *(each[1] for each in found))]


@functools.lru_cache(10_000)
def _may_be_a_record(name: str) -> bool:
    is_made = name[0] == "?" or "()" in name or "[]" in name or re.search(r"^request\.|session$|user$|cache$", name)
    return bool(is_made) and re.split(r"[.(\[]", name)[0] not in _OF_THE_RUNTIME and not name.startswith("<")


def is_model(frame: Frame, of: Defined) -> bool:
    bases = frame.engine.members.lineage(of)
    return any(isinstance(each, str) and "model" in frame.library.roles(each) for each in bases)


def spelling(node: tree.Node) -> str:
    """The name that a record goes by. An item of a list goes by the list's."""
    while isinstance(node, tree.Index | tree.Call):
        node = node.owner if isinstance(node, tree.Index) else node.callee
    return tree.last_name(node)


def note_assignment(frame: Frame, owner: Value, target: tree.Node, field: str, value: Value, site: Site) -> None:
    bare = replace(owner, taints=()) if any(isinstance(each, Instance) for each in owner.referents) else owner
    if (names := record_names(frame, bare, spelling(target))) and names[0] and not _NO_RECORD.fullmatch(names[0]):
        narrow = (name for each in by_kind(owner)[2] for name in frame.engine.members.narrow_fields(frame, each.of))
        _note(frame.effects, names[0], [(field, value)], site, frozenset(narrow))


def note_made(frame: Frame, of: Defined, arguments: Arguments, site: Site) -> None:
    if not is_model(frame, of):
        return
    fields = list(_fields(arguments))
    whole = join_all(value for key, value in fields if key == ANY).changing(lambda each: replace(each, unsure=True))
    declared = (name for name in frame.engine.members.text_fields(frame, of) if not _NO_TEXT.fullmatch(name))
    fields += ((name, item(whole, name, Effects())) for name in (declared if whole.taints else ()))
    _note(
        frame.effects,
        of.scope.module.definitions[of.index].name,
        fields,
        site,
        frozenset(frame.engine.members.narrow_fields(frame, of)),
    )


def note_call(frame: Frame, node: tree.Call, name: str, arguments: Arguments, site: Site) -> None:
    """What a call of a library stores."""
    roles, effects, first = frame.library.roles(name), frame.effects, arguments.pick(0)
    if "assigner" in roles and node.arguments:
        key = arguments.pick(1).key
        note_assignment(frame, first, node.arguments[0], str(key), arguments.pick(2), site)
    if "flasher" in roles:
        _note(effects, MESSAGES, [(MESSAGES, each) for each in arguments.positional[:2]], site)
    if not isinstance(node.callee, tree.Member):
        return
    is_shared = isinstance(node.callee.owner, tree.Name) and frame.is_global(node.callee.owner.name)
    if is_shared and not {"appender", "mutator", "setter"}.isdisjoint(roles):
        _note(effects, spelling(node.callee.owner), _fields(arguments), site)
    if arguments.receiver.shape:
        return
    if "keeper" in roles and first.text != HOLE:
        _note(effects, spelling(node.callee.owner), [(first.text, each) for each in arguments.given[1:]], site)
    if "writer" in roles:
        _note(effects, _record(node.callee.owner), _fields(arguments), site)
    if "saver" in roles:
        record, fields = _declared(frame, arguments.receiver)
        content = [Value(arguments.receiver.taints), *(arguments.positional[:1] if record else ())]
        values = [(key, Value(selected(each.flat(), key, Effects()))) for each in content for key in fields or [ANY]]
        _note(effects, record or spelling(node.callee.owner), values, site)
    if len(arguments.positional) > 1 and "runner" in roles and (found := _STATEMENT.match(first.text)):
        columns = re.findall(r"\w+", found[2]) if found[2] else re.findall(r"(\w+)\W?\s*=\s*[?%$:]", found[3] or "")
        given = arguments.pick(1)
        values = [(key, given.field(key) or given.field(at) or UNKNOWN) for at, key in enumerate(columns)]
        _note(effects, found[1], values if not given.field(ANY) else [(key, given) for key in columns], site)


def _record(node: tree.Node) -> str:
    """`Job` in `Job.objects.filter(...)` and `db.insert(Job)`, and `job` in `prisma.job`."""
    while _ON_THE_WAY.fullmatch(spelling(node)) and isinstance(node, tree.Call | tree.Member):
        if isinstance(node, tree.Call) and node.arguments and spelling(node) in ("query", "update", "insert"):
            return spelling(node.arguments[0])
        node = node.callee if isinstance(node, tree.Call) else node.owner
    return spelling(node).removesuffix("_set")


def _declared(frame: Frame, form: Value) -> tuple[str, list[str]]:
    """The model that a form or a schema saves, and the fields that it takes if it lists them."""
    members = frame.engine.members
    for meta in (one for each in by_kind(form)[2] for one in by_kind(members.inherited(each.of, "Meta") or UNKNOWN)[1]):
        for model in by_kind(members.inherited(meta, "model") or UNKNOWN)[1]:
            listed = (members.inherited(meta, "fields") or UNKNOWN).fields
            return model.scope.module.definitions[model.index].name, [each.text for _, each in listed]
    return "", []


def _fields(arguments: Arguments) -> Iterator[tuple[str, Value]]:
    pending = [*(("**", each) for each in arguments.positional), *arguments.keywords]
    while pending:
        key, value = pending.pop()
        if key in _HOLDERS and (value.shape or key == "**" or any(each.whole for each in value.taints)):
            yield ANY, Value(tuple(each for each in value.taints if each.whole))
            pending += (("**" if value.shape == "list" else str(inner), each) for inner, each in value.fields)
        elif key == ANY:
            yield ANY, Value(tuple(each for each in value.all_taints() if each.whole))
        elif key != "where":
            yield key, value


def _note(
    effects: Effects, record: str, fields: Iterable[tuple[str, Value]], site: Site, narrow: frozenset[str] = frozenset()
) -> None:
    for field, value in fields:
        for taint in value.all_taints() if value.shape else value.taints:  # another record is stored by itself
            effects.store(Write(record, field, site, taint, narrow))
