"""Validation by a declared schema: which inputs it narrows to a number, a choice or a pattern."""

from collections.abc import Container, Iterable, Iterator, Mapping

from msgspec.structs import replace

from vulnhunt.analyst.flow.effects import Effects, Hit
from vulnhunt.analyst.flow.values import ANY, PARSED, REFUSED, UNKNOWN, Arguments, Taint, Value, cleared, join_all

Keys = tuple[str, ...]
_OPEN, _OBJECT, _NARROW = "<schema>", "<schema> of an object", "<narrow>"
_CLOSED = "<closed>"  # an object's schema that drops the keys which it does not declare
_ITSELF = "<itself>"  # as a last key: the value, and none of its parts


def built(name: str, arguments: Arguments, roles: Container[str], *, narrows: bool) -> Value:
    """What a call of a schema library returns. An object's schema holds its keys', and a list's is its item's."""
    receiver = arguments.receiver if _is_schema(arguments.receiver) else UNKNOWN
    if "combining" in roles:
        listed = [each for given in arguments.positional if given.shape == "list" for _, each in given.fields]
        options = listed or [each for each in (receiver, *arguments.positional) if each is not UNKNOWN]
        either = join_all([each if _is_schema(each) else Value(referents=(_OPEN,)) for each in options or [UNKNOWN]])
        return replace(either, made_with="")
    narrow = (narrows and not receiver.fields) or is_narrow(receiver)
    given = arguments.pick(0)
    keys = dict(receiver.fields) | dict(given.fields if given.shape != "list" else ())
    kind = _NARROW if narrow else _OBJECT if "structuring" in roles or receiver.referents == (_OBJECT,) else _OPEN
    is_known = given.shape == "mapping" and given.field(ANY) in (None, UNKNOWN)
    if "structuring" in roles:
        closed = name.startswith("zod") and is_known
    else:
        closed = receiver.made_with == _CLOSED and "opening" not in roles and (is_known or "extending" not in roles)
    made = Value(referents=(kind,), made_with=_CLOSED * closed)
    return made.holding(each for each in keys.items() if each[0] != ANY)


def _is_schema(value: Value) -> bool:
    return not {_OPEN, _OBJECT, _NARROW}.isdisjoint(value.referents)


def is_narrow(schema: Value) -> bool:
    return schema.referents == (_NARROW,)


def narrow_keys(schema: Value, above: Keys = ()) -> Iterator[tuple[Keys, bool]]:
    """Each with whether it is narrow in every form that the schema allows."""
    for key, each in schema.fields:
        if set(each.referents) == {_NARROW, _OBJECT}:  # code that joins it to text is for the form that is no object
            yield (*above, str(key), _ITSELF), True
        elif _NARROW in each.referents:
            yield (*above, str(key)), is_narrow(each)
        if not is_narrow(each):
            yield from narrow_keys(each, (*above, str(key)))


def validate(given: Value, keys: Iterable[tuple[Keys, bool]], effects: Effects) -> None:
    """It holds for the whole request, since a handler is taken to refuse one that fails its schema."""
    channels = {taint.input.channel for taint in given.all_taints() if taint.whole}
    effects.narrowed.update(((channel, *key), sure) for key, sure in (keys if channels else ()) for channel in channels)


def parse(schema: Value, given: Value, effects: Effects) -> Value:
    validate(given, narrow_keys(schema), effects)
    effects.declared.update(str(key) for key, _ in schema.fields)
    data = UNKNOWN if is_narrow(schema) else given.flat()
    is_closed = schema.made_with == _CLOSED
    return data.changing(lambda taint: cleared(taint, frozenset([PARSED] * (is_closed and taint.whole))))


def possible(effects: Effects) -> Iterator[Hit]:
    """The hits that the request's schemas leave.

    A key that a schema dropped reaches nothing. Nor does the same key of the request as it came, by the same way: that
    is the branch in which parsing failed.
    """

    def way(hit: Hit) -> object:
        return hit.sink, hit.site, hit.taint.input

    undeclared = (hit for hit in effects.hits.values() if hit.taint.input.name not in {"", *effects.declared})
    dropped = {way(hit) for hit in undeclared if PARSED in hit.taint.cleared} if effects.declared else ()
    for hit in effects.hits.values():
        if way(hit) not in dropped and (taint := checked(hit.taint, effects.narrowed)):
            yield replace(hit, taint=taint)


def checked(taint: Taint, narrowed: Mapping[Keys, bool]) -> Taint | None:
    """What is left of input once the request's schemas are applied."""
    if REFUSED in taint.cleared:
        return taint
    keys = taint.input.channel, taint.input.name, *taint.part, *[_ITSELF] * bool(taint.assembled)
    found = [narrowed[keys[:end]] for end in range(2, len(keys) + 1) if keys[:end] in narrowed]
    may_be_narrow = found or (ANY in taint.part and any(each[:2] == keys[:2] for each in narrowed))
    return None if any(found) else replace(taint, unsure=True) if may_be_narrow else taint
