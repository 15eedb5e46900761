"""What the rules say of code outside the target: its sources, sinks, sanitisers and carriers."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.backtracking import growth
from vulnhunt.analyst.flow import strings
from vulnhunt.analyst.flow.effects import RENDERED, Effects, Hit, Site
from vulnhunt.analyst.flow.values import (
    ANY,
    HOLE,
    IN_FOLDER,
    IN_TEXT,
    UNKNOWN,
    Arguments,
    Taint,
    Value,
    join,
    join_all,
    literal,
    merged,
)
from vulnhunt.analyst.interface import Channel, Input, Place
from vulnhunt.analyst.rulebook import FlowRule, Names, SinkRule

NAME_CHARS_MAX = 160
PART_KEYS_MAX = 2
_NAMES_KEPT = 20_000
_NESTING = ("json", "query")
_PATTERN, _WRITTEN = "source", "<written>"  # the fields of a regular expression: its text, and its file and line
_CARRIED_BY_ANY = frozenset({"sql", "command", "code"})
_OF_A_MODULE = re.compile(r"(?!request\.|response\.|context\.)[\w@-]+(?:\.[\w-]+)+")
_ONLY_SHOWS = re.compile(r"(?i)log|debug|print|warn|error|exception|write|explain|trace|pars|format|hash|cache")
_GIVES_NO_TEXT = re.compile(
    r"(?i)uuid|date|time|moment|dayjs|hash|hmac|crypt|math|number|decimal|ipaddr|objectid|random|log|sql|orm\b|\.db\.|prisma"
    r"|response|error|exception|\.(?:get|find|filter|create|fetch|exists|is)\w*$"
)


def tainted(channel: str, name: str, place: Place, source: str = "") -> Value:
    """Fresh input. An upload is no path, but the name that it came with is."""
    safe = frozenset({"path"} if channel == "file" else ())
    read = Input(cast(Channel, "file" if channel == "filename" else channel), name)
    return Value((Taint(place, read, whole=not name and channel != "filename", cleared=safe, source=source),))


def selected(value: Value, key: object, effects: Effects) -> tuple[Taint, ...]:
    """The taints of one part of a value. Taking a key from a whole channel names the input."""
    if not value.taints or not isinstance(key, str) or key == ANY:
        return value.taints
    found = []
    for taint in value.taints:
        if taint.whole:
            found.append(replace(taint, input=Input(taint.input.channel, key), whole=False))
            effects.inputs.add(found[-1].input)
        else:
            is_nested = taint.input.channel in _NESTING and len(taint.part) < PART_KEYS_MAX and not taint.assembled
            found.append(replace(taint, part=(*taint.part, key)) if is_nested else taint)
    return tuple(found)


def item(value: Value, key: object, effects: Effects) -> Value:
    """`value[key]`."""
    if isinstance(value.constant, str) and isinstance(key, int) and 0 <= key < len(value.constant):
        return literal(value.constant[key])
    found = [each for name, each in value.fields if name in (key, ANY) or key == ANY]
    if not found and value.shape == "list":
        found = [each for _, each in value.fields]
    if value.taints or not found or value.referents:
        names = tuple(f"{each}[]" for each in value.referents if isinstance(each, str) and len(each) < NAME_CHARS_MAX)
        found.append(Value(selected(value, key, effects), names))
    result = join_all(found)
    return result if key != ANY and value.shape else result.loose()


def among_others(held: Value, found: Value | None = None) -> Value:
    """What a computed key finds in a mapping of several values may not be the input."""
    is_mixed = held.shape == "mapping" and len(held.fields) > 2
    return (found or held).changing(lambda taint: replace(taint, unsure=True)) if is_mixed else found or held


def pattern_in(value: Value) -> str:
    """The text of a regular expression, compiled or not, if all of it is known."""
    text = (value.field(_PATTERN) or value).text
    return "" if HOLE in text else text


class Library:
    def __init__(self, family: rulebook.Family, for_callers: bool) -> None:
        self.family, self._for_callers = family, for_callers
        self._caller_sources = Names(family.caller_sources.items() if for_callers else ()).find
        self.sinks: list[tuple[FlowRule, SinkRule]] = [(rule, sink) for rule in family.flow for sink in rule.sinks]
        self._sinks = Names((index, sink.calls) for index, (_, sink) in enumerate(self.sinks)).find
        self._aliases = Names(family.aliases.items()).find
        self._sources = Names(family.sources.items()).find
        self.sanitises, self.guards = _weaknesses_by_name(family.sanitisers), _weaknesses_by_name(family.guards)
        self.roles = Names(family.roles.items()).find
        self._resolved = functools.lru_cache(_NAMES_KEPT)(self._resolve)

    def _resolve(self, name: str) -> tuple[str, Value | None]:
        """The name that the rules know it by, and its value unless it is a source."""
        if len(name) > NAME_CHARS_MAX:
            name = "?" + name[-NAME_CHARS_MAX // 2 :]
        if aliases := self._aliases(name):
            name = aliases[0]
        return name, None if self._sources(name) or self._caller_sources(name) else Value(referents=(name,))

    def named(self, name: str, site: Site) -> Value:
        """The outside thing with this dotted name, which may be a source."""
        name, plain = self._resolved(name)
        if plain:
            return plain
        if channels := self._sources(name):
            place = Place(site.path, site.line, f"Outside input is read from {name.lstrip('?')}.")
            safe = self.sanitises(name + "()" * (channels[0] == "filename"))  # unlike a path's, its `name` is not bare
            return replace(tainted(channels[0], "", place, name), referents=(name,)).clearing(safe)
        place = Place(site.path, site.line, f"Somebody else's data is read from {name.lstrip('?')}.")
        safe = frozenset(rulebook.weaknesses().keys() - self._caller_sources(name)[0].split())
        return replace(tainted("argument", "", place, name), referents=(name,)).clearing(safe)

    def keyed(self, owner: Value, key: object, site: Site) -> Value | None:
        """A source that is one key of a mapping in which others are trusted, as in WSGI's `environ`."""
        member = "[]" if key == ANY else f".{key}"
        names = [each + member for each in owner.referents[:4] if isinstance(each, str) and isinstance(key, str)]
        return next((self.named(name, site) for name in names if self._sources(name)), None)

    def member(self, owner: Value, start: str, name: str, site: Site, effects: Effects, *, called: bool) -> Value:
        if aliases := self._aliases(start):  # a module may stand in for another
            start = aliases[0]
        found = self.named(f"{start}.{name}", site)
        if found.taints or not owner.taints:
            return found
        roles = self.roles(f"{start}.{name}")
        is_part = "part" in roles or ("address" in roles and any(each.input.channel == "url" for each in owner.taints))
        taints = owner.taints if called or is_part else selected(owner, name, effects)
        result = replace(found, taints=taints)
        if called:
            return result
        return (_as_query(result) if "query" in roles else result).clearing(self.sanitises(f"{start}.{name}"))

    def reach(self, name: str, arguments: Arguments, site: Site, effects: Effects) -> None:
        """Records the input that a call, or an assignment named `owner.member=`, gives to sinks."""
        for index in self._sinks(name):
            rule, sink = self.sinks[index]
            values = [arguments.pick(which) for which in sink.arguments]
            if self._for_callers and not sink.caller:
                continue
            if sink.pattern is not None:
                for taint in (
                    values[0].taints if values[0].taints and self._is_slow(arguments.pick(sink.pattern)) else ()
                ):
                    written = (arguments.pick(sink.pattern).field(_WRITTEN) or UNKNOWN).made_with
                    effects.add(Hit(index, site, name, taint, (written,) if written else ()))
                continue
            if sink.part is not None:
                values = [value.field(sink.part) or UNKNOWN for value in values]
            if sink.leading:
                values = [each for value in values for each in _may_be_options(value, sink.valued)]
            if sink.whole:  # under a fixed key it is one value, whatever it was read by
                values = [join(Value(value.taints), value.field(ANY) or UNKNOWN) for value in values]
            values = [value for value in values if not (sink.text and value.shape)]
            taints = merged(*(value.all_taints() for value in values))
            dangerous = rule.weakness in rulebook.GRAVEST and any(_is_unknown_text(each, rule) for each in values)
            if (taints or dangerous) and all(_shows(arguments, sink.when)) and not any(_shows(arguments, sink.unless)):
                if dangerous:
                    effects.dangers[site] = name, rule.weakness
                for taint in taints:
                    effects.add(Hit(index, site, name, taint))
        if "renderer" in self.roles(name):
            template = next((each.text for each in arguments.given if len(each.text) > 1 and not each.tainted), "")
            context = [*arguments.keywords, *(field for each in arguments.given for field in each.fields)]
            for variable, value in context if template else ():
                known = [str(key) for key, _ in value.fields]
                for member, taint in _by_member(value):
                    effects.add(Hit(RENDERED, site, name, taint, (template, str(variable), member, *known)))

    def is_unknown(self, name: str) -> bool:
        return not (self._sinks(name) or self.sanitises(name) or _ONLY_SHOWS.search(name))

    def weakness_of(self, hit: Hit) -> str:
        return hit.output.weakness if hit.output else self.sinks[hit.sink][0].weakness if hit.sink >= 0 else ""

    def _is_slow(self, pattern: Value) -> bool:
        """Quadratic time counts only in a script's library: it halts the whole process, on text of any length."""
        is_script = "javascript" in self.family.languages
        source = pattern.field(_PATTERN) or (UNKNOWN if is_script else pattern)
        slow = growth(source.constant if isinstance(source.constant, str) else source.text)
        return slow == "exponential" or bool(slow and is_script and self._for_callers)

    def retyped(self, response: Value, media_type: str, effects: Effects, since: int = 0) -> None:
        """A response that was just made, at the line `since` or later, is given another type, so it is no page."""
        makers = {each.partition("()")[0] for each in response.referents if isinstance(each, str)}
        made = {key: hit for key, hit in effects.hits.items() if hit.sink >= 0 and hit.call in makers}
        latest = max((hit.site.line for hit in made.values()), default=0)
        for key, hit in made.items() if not re.search("html|xml", media_type) else ():
            if hit.site.line == latest >= since and self.sinks[hit.sink][0].weakness == "xss":
                del effects.hits[key]

    def result(self, name: str, callee: Value, arguments: Arguments, site: Site, effects: Effects) -> Value:
        """What an outside function returns. Input passes through a method of its own, and through listed carriers."""
        roles, receiver = self.roles(name), arguments.receiver
        if not (roles or callee.taints or arguments.tainted):  # the usual case, by a shorter way
            found = self.named(f"{name}()", site)
            found = Value(found.taints, found.referents, made_with=_made_with(arguments))
            return found.clearing(self.sanitises(name)) if found.taints else found
        first = arguments.pick(0)
        if "getter" in roles and (keyed := self.keyed(receiver, first.key, site)):
            return keyed
        if "getter" in roles or (callee.taints and not receiver.taints):
            # Either `source.get(key)`, or a source that is itself called, as in `get_argument(key)`.
            found = item(callee if callee.taints and not receiver.taints else receiver, first.key, effects)
            value = join(found, arguments.pick(1).flat()).loose()
        elif "format" in roles:
            value = strings.formatted(receiver, arguments, site.path, site.line)
        elif "printf" in roles:
            value = strings.formatted(first, Arguments(arguments.positional[1:]), site.path, site.line, percent=True)
        elif "join" in roles and receiver.shape == "list" and name.endswith("concat"):
            value = receiver.storing(ANY, join_all(each for given in arguments.given for each in _elements(given)))
        elif "join" in roles:
            value = strings.concatenate(self._joined(name, arguments), site.path, site.line).loose()
        elif "keys" in roles and first.shape == "mapping":  # those that the program wrote are no input
            computed = (first.field(ANY) or UNKNOWN).flat().changing(lambda taint: replace(taint, unsure=True))
            value = Value(merged(first.taints, computed.taints))
        elif "continuation" in roles:
            value = receiver
        elif "identity" in roles:
            value = join_all(arguments.positional or (receiver,)).loose()
            value = value.holding((dict(value.fields) | dict(arguments.keywords)).items())
            value = replace(value, shape=value.shape or ("list" if "container" in roles else ""))
        else:
            carried = [each for each in arguments.given if each.tainted] if "carrier" in roles else []
            if first.taints and not (carried or roles or self.guards(name.rpartition(".")[2])) and self._converts(name):
                carried = [first.flat().clearing(rulebook.weaknesses().keys() - _CARRIED_BY_ANY)]
            carried = [among_others(each) for each in carried] if "entries" in roles else carried
            own = receiver.all_taints() if receiver.shape else receiver.taints
            taints = merged(own, *(each.all_taints() for each in carried))
            text = next((each.text for each in (receiver, *carried) if each.tainted), HOLE)
            value = Value(taints, text=text, made_with=_made_with(arguments))
        replaces_unknown = "remover" in roles and value.taints and not (first.made_with or pattern_in(first))
        if replaces_unknown or (not roles and any(each.tainted for each in arguments.given)):
            effects.consults = True
        if "splitter" in roles and value.taints:
            value = strings.split(value, name.rpartition(".")[2], arguments)
        if "unmarker" in roles:
            self.retyped(receiver, "text/plain", effects, site.line)
        if "decoder" in roles:  # it brings back whatever an earlier check or encoding kept out
            value = value.changing(lambda taint: replace(taint, cleared=taint.cleared & {IN_FOLDER, IN_TEXT}))
        if "remover" in roles and not first.tainted:
            value = value.clearing(strings.removes(first.made_with or first.text, name))
        if "query" in roles:
            value = _as_query(value)
        outside = self.named(f"{name}()", site)
        value = replace(
            value, taints=value.taints or outside.taints, referents=(*value.referents[:20], *outside.referents)
        )
        if "compiler" in roles and not first.tainted:
            value = value.holding([(_PATTERN, first), (_WRITTEN, Value(made_with=f"{site.path}:{site.line}"))])
        return value.clearing(self.sanitises(name))

    def _joined(self, name: str, arguments: Arguments) -> list[Value]:
        """The pieces of `separator.join(items)`, `items.join(separator)`, `text.concat(more)` or `path.join(parts)`."""
        receiver, listed = arguments.receiver, [each for given in arguments.given for each in _elements(given)]
        is_own = receiver.tainted or receiver.shape == "list"
        if is_own and name.endswith(".join") and "javascript" in self.family.languages:
            return [piece for each in _items(receiver) for piece in (each, *listed)]
        if name.endswith(".concat"):
            return [receiver, *listed]
        separator = receiver if receiver.text != HOLE and name.endswith(".join") else literal("/")
        listed = _items(arguments.pick(0)) if separator is receiver else listed
        return [receiver] * is_own + [piece for each in listed for piece in (separator, each)][not is_own :]

    def _converts(self, name: str) -> bool:
        """Whether it is a library's own function, which may give back its first argument in another form."""
        return bool(_OF_A_MODULE.fullmatch(name)) and not _GIVES_NO_TEXT.search(name) and not self._sinks(name)


def _by_member(value: Value, member: str = "") -> Iterator[tuple[str, Taint]]:
    """The input in a value, with the name of the outermost field that holds it, if there is one."""
    yield from ((member, each) for each in value.taints)
    for key, inner in value.fields if value.tainted_inside else ():
        yield from _by_member(inner, member or (key if isinstance(key, str) and key != ANY else ""))


def _is_unknown_text(value: Value, rule: FlowRule) -> bool:
    """A statement that is wholly unknown is most often an object that a query builder made."""
    is_given = value is not UNKNOWN and not value.shape and HOLE in value.text
    return is_given and (rule.weakness != "sql" or bool(value.text.strip(HOLE)))


def _as_query(value: Value) -> Value:
    """The parameters of an address, which unlike the address itself are decoded and may name any host."""
    return value.changing(
        lambda taint: (
            replace(taint, input=Input("query"), whole=True, cleared=frozenset())
            if taint.input.channel == "url"
            else taint
        )
    )


def _may_be_options(listed: Value, valued: str) -> Iterator[Value]:
    """A command's arguments up to `--` that start with unknown text. An option takes only one of them as its value."""
    words = itertools.takewhile(lambda each: each[1].text != "--", listed.fields)
    for (_, before), (position, word) in itertools.pairwise([(0, UNKNOWN), *words]):
        if word.text[:1] == HOLE and (position == ANY or not rulebook.pattern(valued).fullmatch(before.text)):
            yield word


def _items(listed: Value) -> list[Value]:
    """What is joined by a separator. A list that is input as a whole has more than one item."""
    return _elements(listed) * (2 if listed.taints else 1)


def _elements(value: Value) -> list[Value]:
    if value.shape != "list" or value.taints:
        return [value]
    return [each for _, each in value.fields]


def _made_with(arguments: Arguments) -> str:
    words = []
    for each in arguments.positional:
        if not (each.taints or each.tainted_inside) and each.size < 10 and (shown := each.shown()):
            words.append(shown)
    for name, each in arguments.keywords:
        if each.text != HOLE:
            words.append(f"{name}={each.text}")
    return " ".join([*words, arguments.receiver.made_with]).strip()[:300]


def _weaknesses_by_name(table: Mapping[str, Sequence[str]]) -> Callable[[str], frozenset[str]]:
    find = Names(table.items()).find
    return functools.lru_cache(_NAMES_KEPT)(lambda name: frozenset(" ".join(find(name)).split()))


def _shows(arguments: Arguments, conditions: dict[str, str]) -> list[bool]:
    return [
        bool(rulebook.pattern(wanted).search(arguments.pick(int(which) if which.isdigit() else which).shown()))
        for which, wanted in conditions.items()
    ]


@functools.cache
def library(family: str, for_callers: bool = False) -> Library:
    return Library(rulebook.family(family), for_callers)
