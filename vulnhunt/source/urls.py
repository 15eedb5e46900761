"""Which targets are git URLs, and what of one may be stored or shown."""

import re
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from vulnhunt.errors import InputError

_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*(://|::)")
# Git takes any colon before the first slash for a host. We also ask for a user or a dot, so `v1:old` stays a folder.
_SCP = re.compile(r"(?:(?P<user>[^/]*)@|(?=[^/:]*\.))(?P<host>\[[^/\]]+\]|[^/:@.][^/:@]*):(?P<path>.+)", re.DOTALL)
_HOST = re.compile(r"[a-z0-9_][a-z0-9._-]*|[0-9a-f:.]+")
_DEFAULT_PORTS = {"https": 443, "http": 80, "ssh": 22, "git": 9418}


class GitUrl(NamedTuple):
    scheme: str
    user: str
    password: str
    host: str
    port: int | None
    path: str
    plain: str  # with no credentials

    @property
    def normalised(self) -> str:
        """The same for every spelling of one repository's address."""
        path = re.sub("/+", "/", self.path).strip("/").removesuffix(".git").rstrip("/")
        port = "" if self.port in (None, _DEFAULT_PORTS.get(self.scheme)) else f":{self.port}"
        return f"{self.host}{port}/{path}"


def is_git_url(target: str) -> bool:
    """Whether it is spelt as an address and not as a folder. `parse_git_url` may still refuse it."""
    return bool(_SCHEME.match(target) or _SCP.fullmatch(target))


def parse_git_url(target: str) -> GitUrl:
    """Errors never quote the URL, which may hold a password."""
    if len(target) > 4096 or not target.isprintable() or "\\" in target:
        raise InputError("The git URL is too long, or holds a backslash or a control character.")
    if not _SCHEME.match(target) and (scp := _SCP.fullmatch(target)):
        user = (scp["user"] or "").partition(":")[0]
        plain = f"{user + '@' if user else ''}{scp['host']}:{scp['path']}"
        url = GitUrl("ssh", user, "", scp["host"].strip("[]").lower(), None, scp["path"], plain)
    else:
        url = _with_scheme(target)
    if url.scheme == "file":
        if url.host not in ("", "localhost"):
            raise InputError("A file URL names no host. Write it as file:///path/to/repository.")
        return url._replace(host="")
    if not _HOST.fullmatch(url.host) or not url.path.strip("/"):
        raise InputError("The git URL needs a host and a path, as in https://example.org/team/app.git.")
    if url.scheme == "ssh" and (not re.fullmatch(r"(\w[\w.+-]*)?", url.user) or url.path.lstrip("/")[0] == "-"):
        raise InputError("The git URL's user or path is not one that ssh can be given safely.")
    return url


def _with_scheme(target: str) -> GitUrl:
    try:
        parts = urlsplit(target)
        port = parts.port
    except ValueError:
        raise InputError("The git URL's host or port is malformed.") from None
    if parts.scheme not in (*_DEFAULT_PORTS, "file") or not target.lower().startswith(f"{parts.scheme}://"):
        raise InputError("That kind of git URL is not supported. Use https://, ssh://, user@host:path or file://.")
    user, password = unquote(parts.username or ""), unquote(parts.password or "")
    shown_user = f"{user}@" if user and parts.scheme == "ssh" else ""
    plain = f"{parts.scheme}://{shown_user}{parts.netloc.rpartition('@')[2]}{parts.path}"
    return GitUrl(parts.scheme, user, password, parts.hostname or "", port, unquote(parts.path), plain)


def git_host(target: str) -> str:
    """The host that a git URL would contact, in lower case; "" for a file URL. Raises `InputError` on a bad URL."""
    return parse_git_url(target).host


def without_credentials(target: str) -> str:
    """A target as it may be stored and shown."""
    if not is_git_url(target):
        return target
    try:
        return parse_git_url(target).plain
    except InputError:
        return "(a malformed git URL)"
