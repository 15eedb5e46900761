"""Reading the files that people type: the configuration, a project file, a list of targets."""

import codecs
import math
import re
import tomllib
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import inspect

from vulnhunt.errors import InputError, suggestion
from vulnhunt.source.access import read_bytes

T = TypeVar("T")


def read_text(file: Path, what: str, bytes_max: int) -> str:
    return decode(read_bytes(file, what, bytes_max), f"{what} {file}")


def decode(content: bytes, name: str) -> str:
    """From whichever Unicode encoding its author's editor chose."""
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if wide else "utf-8-sig").replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise InputError(f"Line {line} of {name} is not UTF-8. Save the file as UTF-8.") from None


def from_toml(
    text: str, name: str, kind: type[T], version_max: int, hook: Callable[[type, str], object] | None = None
) -> T:
    try:
        document = _parse(text)
        if isinstance(version := document.get("format_version"), int) and version > version_max:
            raise ValueError(f"its format_version {version} needs a newer vulnhunt")
        _check_keys(document, inspect.type_info(kind), "")
        return msgspec.convert(document, kind, dec_hook=hook)
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"In {name}: {error}") from None


def _parse(text: str) -> dict[str, object]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        # The line is not quoted, since someone may have put a key in it.
        place = re.search(r"at line (\d+)", str(error))
        line = text.split("\n")[int(place[1]) - 1].partition("#")[0] if place else ""
        if odd := next((each for each in line if each == "`" or not each.isascii()), None):
            name = unicodedata.name(odd, f"U+{ord(odd):04X}").lower()
            raise ValueError(f"{error}. That line holds a {name}, as text pasted from a document may.") from None
        raise


def _check_keys(value: object, expected: inspect.Type, where: str) -> None:
    """msgspec refuses unknown keys too, but cannot name the nearest known one."""
    match value, expected:
        case float(), _ if not math.isfinite(value):
            raise ValueError(f"{where.rstrip('.')} must be a finite number")
        case str(), inspect.IntType() | inspect.FloatType() if not where.startswith(("access.", "targets.")):
            raise ValueError(f"{where.rstrip('.')} must be a number, with no quotes or unit")
        case dict() | str(), inspect.VarTupleType(item_type=inspect.StructType()):
            raise ValueError(f"each entry of {where.rstrip('.')} must start with a line [[{where.rstrip('.')}]]")
        case list(), inspect.VarTupleType(item_type=inspect.StructType() as inner):
            for each in value:
                _check_keys(each, inner, where)
        case str(), inspect.VarTupleType():
            raise ValueError(f'{where.rstrip(".")} must be a list, as in ["..."]')
        case list() | str(), inspect.DictType():
            raise ValueError(f'{where.rstrip(".")} must be a table: a line [{where.rstrip(".")}], then "name" = "text"')
        case dict(), inspect.StrType():
            raise ValueError(f"{where.rstrip('.')} must be text. Put quotes around a name that holds a dot")
        case str(), inspect.UnionType(types=types) if any(value in getattr(each, "values", ()) for each in types):
            pass
        case _, inspect.UnionType(types=types):
            for each in types:
                _check_keys(value, each, where)
        case dict(), inspect.DictType(value_type=inner):
            for key, each in value.items():
                _check_keys(each, inner, f"{where}{key}.")
        case dict(), inspect.StructType(fields=fields):
            known = {field.encode_name: field.type for field in fields}
            for key, each in value.items():
                if key not in known:
                    raise ValueError(f"unknown key {where + key!r}.{suggestion(key, known)}")
                _check_keys(each, known[key], f"{where}{key}.")
