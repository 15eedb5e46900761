"""Validation by a declared schema: which inputs it narrows to a number, a choice or a pattern."""

from collections.abc import Iterable, Iterator

from vulnhunt.analyst.flow.library import Effects
from vulnhunt.analyst.flow.values import ANY, Arguments, Value
from vulnhunt.analyst.interface import Input

_OPEN, _NARROW = "<schema>", "<narrow>"


def built(arguments: Arguments, *, narrows: bool, widens: bool) -> Value:
    """What a call of a schema library returns. An object's schema holds those of its keys."""
    receiver = arguments.receiver if {_OPEN, _NARROW} & set(arguments.receiver.referents) else Value()
    narrow = (narrows and not receiver.fields) or (is_narrow(receiver) and not widens)
    given = arguments.pick(0)
    keys = dict(receiver.fields) | dict(given.fields if given.shape != "list" else ())
    return Value(referents=(_NARROW if narrow else _OPEN,)).holding(each for each in keys.items() if each[0] != ANY)


def is_narrow(schema: Value) -> bool:
    return _NARROW in schema.referents and _OPEN not in schema.referents


def narrow_keys(schema: Value) -> Iterator[str]:
    return (str(key) for key, each in schema.fields if is_narrow(each))


def validate(given: Value, keys: Iterable[str], effects: Effects) -> None:
    """It holds for the whole request, since a handler is taken to refuse one that fails its schema."""
    channels = {taint.input.channel for taint in given.all_taints() if taint.whole}
    effects.narrowed.update(Input(channel, key) for key in (keys if channels else ()) for channel in channels)
