"""From a URL to the parameters of a connection. No error here repeats the URL, which may hold the password."""

import re
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from vulnhunt.errors import InputError
from vulnhunt.source.access import read_bytes
from vulnhunt.store.interface import StoreError
from vulnhunt.store.server import Server

_PASSWORD_BYTES_MAX = 4096
# The URL may change these. With them, a network that has gone silent is noticed in about ten seconds.
_DEFAULTS = {
    "connect_timeout": "5",
    "keepalives_idle": "4",
    "keepalives_interval": "2",
    "keepalives_count": "3",
    "tcp_user_timeout": "10000",
}
_MALFORMED = (
    "The database URL is not of the form postgresql://USER@HOST:PORT/NAME?OPTION=VALUE, with options that PostgreSQL "
    "knows. In a password, write @ as %40, / as %2F, ? as %3F, % as %25 and a space as %20."
)


def parameters(server: Server) -> dict[str, Any]:
    """For `psycopg.connect`. The password's file is read each time, so it can be replaced while we run."""
    given = _parsed(server)
    if server.password_file is not None:
        try:
            content = read_bytes(server.password_file, "the database's password file", _PASSWORD_BYTES_MAX, pipe=False)
            given["password"] = content.decode("utf-8-sig").strip("\r\n")
        except InputError as error:
            raise StoreError(str(error)) from None
        except ValueError:
            given["password"] = ""
        if not given["password"] or not given["password"].isprintable():
            raise StoreError(f"{server.password_file} does not hold a password: that is one line of UTF-8 text.")
    return _DEFAULTS | given | {"client_encoding": "UTF8"}


def described(server: Server) -> str:
    given = _parsed(server)
    place = f"{given.get('host') or given.get('hostaddr') or 'this host'}:{given.get('port', '')}".rstrip(":")
    return " ".join(filter(None, (given.get("dbname"), "at", place)))


def _parsed(server: Server) -> dict[str, Any]:
    # With a bare @ or / in it, a part of the password would be taken for the host or the name, and be shown.
    if not re.fullmatch(r"postgres(ql)?://([^@/?]*@)?[^@?]*(\?.*)?", server.url) or not server.url.isprintable():
        raise StoreError(_MALFORMED)
    try:
        given: dict[str, Any] = conninfo_to_dict(server.url)
    except (psycopg.Error, ValueError):
        raise StoreError(_MALFORMED) from None
    if not re.fullmatch(r"[0-9,]*", given.get("port", "")):
        raise StoreError(_MALFORMED)
    return given
