"""Follows input through what a template shows: the fields that it reads, and the filters that it applies."""

from collections.abc import Iterator

from msgspec.structs import replace

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.effects import SHOWN, Effects, Hit
from vulnhunt.analyst.flow.engine import Engine
from vulnhunt.analyst.flow.interpreter import Frame
from vulnhunt.analyst.flow.program import Module, Scope
from vulnhunt.analyst.flow.stored import MESSAGES
from vulnhunt.analyst.flow.values import UNKNOWN, Arguments, Value, join_all
from vulnhunt.analyst.interface import Place
from vulnhunt.analyst.outputs import ITEMS, Output
from vulnhunt.analyst.templates import Pages
from vulnhunt.source.lowering import tree

_REQUESTS = {"request": "request", "req": "request", "$route": "?this.$route"}
_COMPONENTS = (".vue", ".svelte")
_FLASHED = ("messages", "get_flashed_messages")


def rendered(engine: Engine, family: str, hit: Hit, pages: Pages, effects: Effects) -> None:
    """Input that a handler gives to a template as one of its variables."""
    template, variable, member, *known = hit.detail
    for output in pages.showing(template, variable, near=hit.site.path):
        if member and not _may_show(output, variable, member, known):
            continue
        inner = Effects()
        step = Place(hit.site.path, hit.site.line, f"The input reaches {hit.called}.")
        _show(_frame(engine, family, output, inner), output, Value((hit.taint.through(step),)))
        for each in inner.hits.values():
            effects.add(replace(each, site=hit.site, call=hit.call) if each.sink == SHOWN else each)


def _may_show(output: Output, variable: str, member: str, known: list[str]) -> bool:
    """A member that is not known may be computed from this one, but that is too far to guess for escaped text."""
    if member in ITEMS and output.variable != variable:
        return True
    chains = [names for root, *names in output.reads if root == variable]
    return any(not names or member in names or not (output.escaped or names[0] in known) for names in chains)


def read(engine: Engine, family: str, output: Output, effects: Effects) -> None:
    """What a template reads for itself: the request, and the fields of records."""
    frame = _frame(engine, family, output, effects)
    _show(frame, output, join_all(_values(frame, output)))


def _frame(engine: Engine, family: str, output: Output, effects: Effects) -> Frame:
    top = tree.Definition("", -1, 1, 1, 0, tree.NOTHING)
    return Frame(engine, Scope(Module(output.place.file, family, (top,), is_page=True), 0, None), effects)


def _values(frame: Frame, output: Output) -> Iterator[Value]:
    site, stored, members = frame.site(output.place.line), frame.engine.stored, frame.engine.members
    for root, *names in output.reads:
        value, spelt = frame.library.named(_REQUESTS[root], site) if root in _REQUESTS else UNKNOWN, root
        if stored and root in _FLASHED:
            yield stored.read(frame, UNKNOWN, MESSAGES, MESSAGES, site) or UNKNOWN
            continue
        is_seen = not (names or site.path.endswith(_COMPONENTS))  # a plain variable comes from a handler
        for function in frame.engine.candidates.in_page(site.path, root):
            value, is_seen = frame.engine.calls.invoke(frame, function, Arguments(), site)[0], True
        for name in names:
            is_seen = root in _REQUESTS or bool(stored and members.of_a_record(frame, value, name, spelt))
            value, spelt = members.read(frame, value, name, site, f"?{spelt}"), name
        is_bare = not (output.trusted and output.weakness)  # it is written unescaped, or given to a filter
        if stored and is_bare and not (value.tainted or is_seen):
            value = stored.of_unknown_origin(spelt, site)
        yield value


def _show(frame: Frame, output: Output, value: Value) -> None:
    site, candidates = frame.site(output.place.line), frame.engine.candidates
    for name in output.filters:
        if not value.tainted:
            return
        if own := candidates.listening(f"|{name}") or candidates.in_page(site.path, name):
            given = Arguments((value,) * len(output.reads))
            value = join_all(frame.engine.calls.invoke(frame, each, given, site)[0] for each in own)
        elif rulebook.pattern(rulebook.family("templates").harmless_filters).fullmatch(name):
            return
    for taint in value.all_taints() if output.weakness else ():
        frame.effects.add(Hit(SHOWN, site, "a template", taint, output=output))
