"""The values that are sent to each kind of sink, from markers.toml."""

import base64
import functools
import re
from collections.abc import Callable
from importlib.resources import files

import msgspec
from msgspec import Struct

from vulnhunt.formats.records import Level

# Both belong to the harness, inside the sandbox.
OUTSIDE = "/tmp/outside"
PORT = 47113

_ENCODINGS: tuple[tuple[str, Callable[[bytes], bytes]], ...] = (
    (r"urlsafe_b64decode", base64.urlsafe_b64encode),
    (r"(?<!urlsafe_)b64decode|decodebytes|a2b_base64|atob|['\"]base64['\"]", base64.b64encode),
    (r"fromhex|unhexlify|a2b_hex", lambda data: data.hex().encode()),
)


class Marker(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    watcher: str
    benign: tuple[str, ...]
    whole: tuple[str, ...]
    breakouts: tuple[str, ...] = ()
    javascript: tuple[str, ...] = ()  # for Node, instead of both
    needs_victim: bool = False  # somebody else's browser must send it
    impact: Level
    shows: str


@functools.cache
def markers() -> dict[str, Marker]:
    return msgspec.toml.decode(files(__package__).joinpath("markers.toml").read_bytes(), type=dict[str, Marker])


def spelled(values: tuple[str, ...], code: str, *, postgresql: bool = False) -> list[str]:
    """These values in each encoding that `code` undoes, and as they are."""
    plain = [value.replace("@OUTSIDE@", OUTSIDE).replace("@PORT@", str(PORT)) for value in values]
    if postgresql:  # it may use SQLite as well
        plain = list(dict.fromkeys([*(value.replace("sqlite_master", "pg_class") for value in plain), *plain]))
    encoders = [encode for pattern, encode in _ENCODINGS if re.search(pattern, code)]
    return [encode(value.encode()).decode() for encode in encoders for value in plain] + plain
