"""Validation by a declared schema: which inputs it narrows to a number, a choice or a pattern."""

from collections.abc import Container, Iterable, Iterator

from msgspec.structs import replace

from vulnhunt.analyst.flow.library import Effects
from vulnhunt.analyst.flow.values import ANY, UNKNOWN, Arguments, Taint, Value, join_all

Keys = tuple[str, ...]
_OPEN, _OBJECT, _NARROW = "<schema>", "<schema> of an object", "<narrow>"
_ITSELF = "<itself>"  # as a last key: the value, and none of its parts


def built(arguments: Arguments, roles: Container[str], *, narrows: bool) -> Value:
    """What a call of a schema library returns. An object's schema holds its keys', and a list's is its item's."""
    receiver = arguments.receiver if _is_schema(arguments.receiver) else UNKNOWN
    if "combining" in roles:
        listed = [each for given in arguments.positional if given.shape == "list" for _, each in given.fields]
        options = listed or [each for each in (receiver, *arguments.positional) if each is not UNKNOWN]
        return join_all([each if _is_schema(each) else Value(referents=(_OPEN,)) for each in options or [UNKNOWN]])
    narrow = (narrows and not receiver.fields) or is_narrow(receiver)
    given = arguments.pick(0)
    keys = dict(receiver.fields) | dict(given.fields if given.shape != "list" else ())
    kind = _NARROW if narrow else _OBJECT if "structuring" in roles or receiver.referents == (_OBJECT,) else _OPEN
    return Value(referents=(kind,)).holding(each for each in keys.items() if each[0] != ANY)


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


def checked(taint: Taint, effects: Effects) -> Taint | None:
    """What is left of input once the request's schemas are applied."""
    keys = taint.input.channel, taint.input.name, *taint.part, *[_ITSELF] * bool(taint.assembled)
    found = [effects.narrowed[keys[:end]] for end in range(2, len(keys) + 1) if keys[:end] in effects.narrowed]
    may_be_narrow = found or (ANY in taint.part and any(each[:2] == keys[:2] for each in effects.narrowed))
    return None if any(found) else replace(taint, unsure=True) if may_be_narrow else taint
