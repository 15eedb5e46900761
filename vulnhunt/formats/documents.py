"""The bytes of a JSON file: how they are read and written, and the limits that the two formats put on them."""

import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

import msgspec
import orjson

from vulnhunt.formats.shapes import ITEMS_MAX

FILE_BYTES_MAX = 5 << 20
DEPTH_MAX = 64

_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_NOT_STRUCTURE = bytes(set(range(256)) - set(b"[]{},"))
_OPEN, _CLOSE = b"[\n", b"\n]\n"


class MalformedError(Exception):
    """Not JSON. The message reads on from a file's name, and never quotes the file."""


class Limits(msgspec.Struct, frozen=True):
    root_items: int
    members: int | None = None
    values: int | None = None


FINDINGS_LIMITS = Limits(root_items=ITEMS_MAX)
LEDGER_LIMITS = Limits(root_items=10_000, members=1000, values=500_000)


def parse(content: bytes) -> Any:
    """Decode strict JSON in UTF-8. The standard library does it, as the faster decoders refuse lone surrogates."""
    try:
        return json.loads(content.decode(), parse_constant=_refuse_constant, parse_int=_integer)
    except UnicodeDecodeError as error:
        raise MalformedError(f"is not UTF-8 (at byte {error.start:,})") from None
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at line {error.lineno}, column {error.colno}"
        raise MalformedError(f"is not valid JSON: {cause}" if content.strip() else "is empty") from None
    except RecursionError:
        raise MalformedError(f"is nested more than {DEPTH_MAX} deep") from None


def limit_errors(content: bytes, limits: Limits) -> tuple[str, ...]:
    """The first limit that this valid JSON passes. Counted on the text, so that overwritten keys count too."""
    if len(content) > FILE_BYTES_MAX:
        return (f"$: has {len(content):,} bytes, and the limit is {FILE_BYTES_MAX:,}",)
    bare = _STRING.sub(b"s", content).translate(None, b" \t\r\n")
    values = 1 + sum(map(bare.count, (b",", b"[", b"{"))) - bare.count(b"[]") - bare.count(b"{}")
    if limits.values and values > limits.values:
        return (f"$: has {values:,} values, and the limit is {limits.values:,}",)
    sizes: list[int] = []
    for mark in bare.translate(None, _NOT_STRUCTURE).decode():
        if mark == ",":
            sizes[-1] += 1
        elif mark in "[{":
            sizes.append(1)
            if len(sizes) > DEPTH_MAX:
                return (f"$: is nested more than {DEPTH_MAX} deep",)
        else:
            size = sizes.pop()
            most = limits.members if mark == "}" else ITEMS_MAX if sizes else limits.root_items
            if most and size > most:
                what = f"an object has {size:,} members" if mark == "}" else f"an array has {size:,} items"
                return (f"$: {what}, and the limit is {most:,}",)
    return ()


def encode(document: object) -> bytes:
    """Indented JSON for builtins or structs."""
    plain = msgspec.to_builtins(document)
    try:
        return orjson.dumps(plain, option=orjson.OPT_INDENT_2 | orjson.OPT_APPEND_NEWLINE)
    except orjson.JSONEncodeError:  # a lone surrogate, as in a file name that is not UTF-8, has only an escaped form
        return json.dumps(plain, indent=2).encode() + b"\n"


def size_errors(item: object) -> tuple[str, ...]:
    """Why no file could hold this one record or unit."""
    size = len(encode([item]))
    return (f": takes {size:,} bytes, and a file may have {FILE_BYTES_MAX:,}",) if size > FILE_BYTES_MAX else ()


def split(items: Iterable[object], limits: Limits) -> tuple[bytes, ...]:
    """The items as JSON arrays within the limits, in order; always at least one.

    An indented value takes over 10 bytes, so a part that is small enough also has few enough values.
    """
    parts: list[list[bytes]] = [[]]
    size = 0
    for item in items:
        text = encode([item])[len(_OPEN) : -len(_CLOSE)]
        full = len(parts[-1]) == limits.root_items or size + len(text) + len(_OPEN + _CLOSE) > FILE_BYTES_MAX
        if parts[-1] and full:
            parts.append([])
            size = 0
        parts[-1].append(text)
        size += len(text) + len(b",\n")
    return tuple(_OPEN + b",\n".join(part) + _CLOSE if part else b"[]\n" for part in parts)


def _integer(digits: str) -> int | float:
    return int(digits) if len(digits) < 20 else float(digits)


def _refuse_constant(name: str) -> NoReturn:
    raise MalformedError(f"is not valid JSON: it holds {name}")
