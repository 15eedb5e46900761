"""Turns what reached a sink into leads."""

import re
from collections.abc import Iterator
from typing import cast, get_args

from vulnhunt.analyst import rulebook
from vulnhunt.analyst.flow.effects import RENDERED, UNFOLLOWED, Effects, Hit
from vulnhunt.analyst.flow.library import Library
from vulnhunt.analyst.flow.values import ANYONE, JSON, Taint
from vulnhunt.analyst.interface import Lead, Place, Sink, SinkKind
from vulnhunt.method.target.survey import EntryPoint

_OTHER_INPUTS_MAX = 30


def leads_of(hit: Hit, rules: Library, entry: EntryPoint | None, start: int, effects: Effects) -> Iterator[Lead]:
    """`start` is the first line of the entry point's handler."""
    taint, call = hit.taint, hit.called
    fixed_path = taint.source == "request.path" and entry and re.fullmatch(r"/[\w/.-]*", entry.route)
    if fixed_path or hit.sink in (UNFOLLOWED, RENDERED) or not isinstance(taint.origin, Place):
        return
    at_sink = Place(hit.site.path, hit.site.line, f"The input reaches {call}.")
    if hit.output:
        rule = next(each for each in rulebook.family("templates").output if each.weakness == hit.output.weakness)
        cause = last = hit.output.place
        if rule.weakness == "script_address" and taint.input.channel in ("header", "url"):
            return
    else:
        rule, sink = rules.sinks[hit.sink]
        assembled = taint.markup if rule.weakness == "xss" else taint.assembled
        cause = assembled if assembled and rulebook.weaknesses()[rule.weakness].assembled else at_sink
        for file, _, line in (each.rpartition(":") for each in hit.detail):
            cause = Place(file, int(line), "")
        how = "reaches" if cause is at_sink or hit.detail else "is joined to literal text that reaches"
        said = f"{_described(taint)} {how} {call}, and no check or escape on the way makes it safe there."
        cause, last = Place(cause.file, cause.line, said), at_sink
        if not _harmful(taint, sink):
            return
        if rule.weakness == "redirect" and taint.input.channel == "url" and entry and re.match(r"/\w", entry.route):
            return  # only an address that may start with two slashes can name another host
    weakness = rulebook.weaknesses()[rule.weakness]
    kind = weakness.kind or rule.weakness
    first = [taint.origin]
    if entry and not entry.range.holds(taint.origin.file, taint.origin.line):
        first.insert(0, Place(entry.range.path, start, "The request is handled here."))
    reached = Sink(
        kind=cast(SinkKind, kind), file=at_sink.file, line=at_sink.line, last_line=hit.site.last_line, call=call
    )
    if taint.cleared.isdisjoint((rule.weakness, weakness.ruled_out_with)):
        yield weakness.lead(
            rule.id,
            cause,
            (*dict.fromkeys((*first, *taint.steps)), last),
            entry_point=entry,
            sink=reached if kind in get_args(SinkKind) else None,
            input=taint.input,
            unsure=taint.unsure,
            other_inputs=tuple(sorted(effects.inputs - {taint.input}))[:_OTHER_INPUTS_MAX],
        )


def _described(taint: Taint) -> str:
    if taint.stored == ANYONE:
        return "Text that someone outside may have written"
    source = taint.input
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
