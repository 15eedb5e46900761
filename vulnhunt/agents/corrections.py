"""An agent's own changes to its discarded submission. The outcome is checked like any other submission."""

import re
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from vulnhunt.agents.interface import ToolError
from vulnhunt.formats.records import Closed

_STEP = re.compile(r"[^.\[\]$]+")
_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class Change(Closed, frozen=True):
    path: Annotated[str, Meta(max_length=200, description="Like a[0].b")]
    json: Annotated[str, Meta(description="The new value as JSON; null removes it.")]


class Correct(Closed, frozen=True):
    changes: Annotated[tuple[Change, ...], Meta(min_length=1, max_length=200)]


def corrected(submitted: str, correction: Correct) -> str:
    """Makes every change, in order, or raises `ToolError`."""
    try:
        document = msgspec.json.decode(submitted)
    except _UNREADABLE:
        raise ToolError("There is no earlier submission in JSON to correct. Call `submit`.") from None
    for change in correction.changes:
        try:
            value = msgspec.json.decode(change.json)
        except _UNREADABLE:
            raise ToolError(f"Nothing was changed: the value for {change.path!r} is not JSON. Quote a text.") from None
        try:
            *steps, last = _STEP.findall(change.path)
            holder = document
            for step in steps:
                holder = holder[_key(holder, step)]
            _put(holder, _key(holder, last), value)
        except (LookupError, ValueError):
            tops = ", ".join(list(document)[:10])[:200] if isinstance(document, dict) else "nothing"
            how = f"A path starts with one of: {tops}. Lists start at 0."
            raise ToolError(f"Nothing was changed: your submission has no {change.path!r}. {how}") from None
    try:
        return msgspec.json.encode(document).decode()
    except RecursionError:
        raise ToolError("Nothing was changed: the values are nested too deeply.") from None


def _key(holder: object, step: str) -> str | int:
    if isinstance(holder, dict):
        return step
    if isinstance(holder, list) and step.isdecimal():
        return int(step)
    raise LookupError(step)


def _put(holder: Any, key: str | int, value: object) -> None:
    if value is None:
        del holder[key]
    elif key == len(holder):
        holder.append(value)
    else:
        holder[key] = value
