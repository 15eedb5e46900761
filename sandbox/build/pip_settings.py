"""Where the operator's pip gets packages, read from its files and variables in pip's own order."""

import configparser
import os
import sys
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from msgspec import Struct

from sandbox.interface import SandboxError


class PipSettings(Struct, frozen=True, kw_only=True):
    index: str | None = None  # None for the installer's default
    extra_indexes: tuple[str, ...] = ()
    no_index: bool = False
    find_links: tuple[str, ...] = ()
    trusted_hosts: tuple[str, ...] = ()
    cert: str | None = None
    client_cert: str | None = None
    proxy: str | None = None
    timeout_s: float = 60.0


def read(index: str | None) -> PipSettings:
    """`index` replaces pip's main index."""
    parser = configparser.ConfigParser(interpolation=None, strict=False)
    parser.optionxform = _key  # type: ignore[method-assign, assignment]
    try:
        parser.read(_files())
    except (configparser.Error, UnicodeError) as error:
        # Going on without it could send private names to the public index.
        where = getattr(error, "source", "its configuration")
        raise SandboxError(f"pip's settings cannot be read ({type(error).__name__} in {where})") from None
    sections = [dict(parser[name]) for name in ("global", "install") if name in parser]
    sections.append({_key(name[4:]): value for name, value in os.environ.items() if name.startswith("PIP_")})
    values = {key: value for section in sections for key, value in section.items() if value}
    timeout_s = 60.0
    with suppress(ValueError):
        timeout_s = max(1.0, min(float(values.get("timeout", timeout_s)), 3600.0))
    paths = {key: os.path.abspath(os.path.expanduser(values[key])) for key in ("cert", "client-cert") if key in values}
    for key, path in paths.items():
        if not os.path.isfile(path):
            raise SandboxError(f"pip's setting {key} names {path}, which is not a file")
    links = map(_address, values.get("find-links", "").split())
    main = index or values.get("index-url")
    return PipSettings(
        index=main and _address(main),
        extra_indexes=tuple(map(_address, values.get("extra-index-url", "").split())),
        no_index=not index and values.get("no-index", "").lower() in ("1", "true", "yes", "on", "y", "t"),
        # pip passes over a folder that is missing.
        find_links=tuple(
            link for link in links if not link.startswith("file:") or os.path.exists(unquote(urlsplit(link).path))
        ),
        trusted_hosts=tuple(values.get("trusted-host", "").split()),
        cert=paths.get("cert") or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE"),
        client_cert=paths.get("client-cert"),
        proxy=values.get("proxy"),
        timeout_s=timeout_s,
    )


def _key(name: str) -> str:
    name = name.lower().replace("_", "-").removeprefix("--")
    return {"default-timeout": "timeout", "pypi-url": "index-url"}.get(name, name)


def _address(text: str) -> str:
    return text if "://" in text else Path(text).expanduser().absolute().as_uri()


def _files() -> list[Path]:
    named = os.environ.get("PIP_CONFIG_FILE")
    if named == os.devnull:
        return []
    shared = [Path(each, "pip/pip.conf") for each in (os.environ.get("XDG_CONFIG_DIRS") or "/etc/xdg").split(":")]
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    own = [] if named and os.path.exists(named) else [Path.home() / ".pip/pip.conf", user / "pip/pip.conf"]
    return [*shared, Path("/etc/pip.conf"), *own, Path(sys.prefix, "pip.conf"), *([Path(named)] if named else [])]
