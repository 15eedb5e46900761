"""Who may ask the daemon for what. What they may read is left to the file system: see `source.access`."""

import functools
import grp
import os
import pwd
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from sandbox.settings import HOST
from vulnhunt.errors import InputError, suggestion
from vulnhunt.formats.run import BUILTIN
from vulnhunt.models.specs import describe
from vulnhunt.service.config import Config, People
from vulnhunt.service.orders import Order
from vulnhunt.service.protocol import Forbidden
from vulnhunt.source.access import Reader
from vulnhunt.source.identity import folder_name
from vulnhunt.source.urls import GitUrl, is_git_url, parse_git_url
from vulnhunt.store.home import Home
from vulnhunt.store.interface import FileReader

_NAME_S = 60  # for which a name is remembered, since a directory service may be slow
LOCAL_ADVICE = "With --local the audit runs in your own process instead."


class Caller(Struct, frozen=True):
    reader: Reader
    operator: bool


def group_id(name: str | int, key: str) -> int:
    try:
        return int(name) if str(name).isdecimal() else grp.getgrnam(str(name)).gr_gid
    except (KeyError, ValueError):
        known = (each.gr_name for each in grp.getgrall())
        raise InputError(
            f"In the configuration, {key}: there is no group {name!r}.{suggestion(str(name), known)}"
        ) from None


def _user_id(name: str, key: str) -> int:
    try:
        return int(name) if name.isdecimal() else pwd.getpwnam(name).pw_uid
    except (KeyError, ValueError):
        hint = suggestion(name, (each.pw_name for each in pwd.getpwall())) or ' A group is written "@NAME".'
        raise InputError(f"In the configuration, {key}: there is no user {name!r}.{hint}") from None


class _Ids:
    def __init__(self, people: People, key: str) -> None:
        names = list(map(str, people))
        self.uids = {_user_id(name, key) for name in names if not name.startswith("@")}
        self.gids = {group_id(name[1:], key) for name in names if name.startswith("@")}

    def include(self, reader: Reader) -> bool:
        return reader.uid in self.uids or not self.gids.isdisjoint(reader.gids)


def user_of(uid: int, home: Home | None) -> str:
    """Whose runs are this uid's. Another host may give the number to someone else, so there it goes by name."""
    return str(uid) if home is None or home.server is None else _login(uid, time.monotonic() // _NAME_S)


@functools.lru_cache(maxsize=1024)
def _login(uid: int, period: float) -> str:
    with suppress(KeyError):
        if not (name := pwd.getpwuid(uid).pw_name).isdecimal():  # or it would pass for a uid
            return name
    return f"{uid}@{socket.gethostname()}"


def user_name(user: str) -> str:
    """It may block."""
    if not user.isdecimal():
        return user
    try:
        return pwd.getpwuid(int(user)).pw_name
    except KeyError:
        return f"uid {user}"


def folder_of(repo: str, user: str, reader: Reader | None, config: Config, files: FileReader) -> str:
    """Where the caller's runs of a repository go. Anyone can claim any identity, so sharing takes a list. May block."""
    reader = reader or Reader(os.geteuid(), (os.getegid(), *os.getgroups()))
    shared_by = config.targets[repo].shared_by if repo in config.targets else ()
    return files.kept_as(folder_name(repo, "" if _Ids(shared_by, "shared_by").include(reader) else user))


class Rules:
    """Names are looked up once, here. Raises `InputError` for one that is unknown."""

    def __init__(self, config: Config) -> None:
        self._access = access = config.access
        self._users = _Ids(access.users, "access.users")
        self._operators = _Ids(access.operators, "access.operators")
        self._operators.uids.add(os.geteuid())
        sharing = ((repo, each.shared_by) for repo, each in config.targets.items() if each.shared_by)
        self._sharers = {repo: _Ids(people, f"targets.{repo}.shared_by") for repo, people in sharing}
        self._hosts = None if access.git_hosts is None else [_host_rule(each) for each in access.git_hosts]
        self._toolchains = {None, HOST, config.sandbox.toolchain, *access.toolchains}
        self._models = {BUILTIN, config.default_model, config.verifier_model or BUILTIN, *config.models}
        self._models_by_id = {describe(model) for model in config.models.values()}

    @property
    def serves_others(self) -> bool:
        return bool(self._access.users or self._access.operators)

    def serves(self, reader: Reader) -> bool:
        return self._operators.include(reader) or self._users.include(reader)

    def shared_with(self, caller: Caller) -> list[str]:
        """The identities of repositories."""
        return [repo for repo, people in self._sharers.items() if people.include(caller.reader)]

    def caller(self, reader: Reader) -> Caller:
        if not self.serves(reader):
            raise Forbidden(
                f"This daemon does not serve uid {reader.uid}. Ask its operator for a place in `access.users`. "
                + LOCAL_ADVICE
            )
        return Caller(reader, self._operators.include(reader))

    def check(self, orders: Iterable[Order], caller: Caller) -> None:
        """It may block."""
        for order in orders:
            self._check(order, caller)

    def _check(self, order: Order, caller: Caller) -> None:
        self.check_target(order.target, caller)
        for path in (*order.leads, *order.prior):
            _require_absolute(path)
        for spec in (order.model, order.verifier_model):
            if spec is not None and spec not in self._models and spec not in self._models_by_id:
                raise Forbidden(
                    f"The daemon has no model {spec[:200]!r}.{suggestion(spec, self._models)} "
                    f"It offers {', '.join(sorted(self._models))}. {LOCAL_ADVICE}"
                )
        # An image on the engine may hold what its owner never meant this caller to read.
        if not caller.operator and order.toolchain not in self._toolchains:
            raise Forbidden(f"The toolchain {order.toolchain!r} is not in `access.toolchains`. {LOCAL_ADVICE}")

    def check_target(self, target: str, caller: Caller) -> None:
        url = parse_git_url(target) if is_git_url(target) else None
        if url and url.scheme != "file":
            self._check_host(url, caller)
            return
        _require_absolute(path := url.path if url else target)
        if (roots := self._access.roots) is not None:
            real = Path(os.path.realpath(path))
            if not any(real.is_relative_to(os.path.realpath(root)) for root in roots):
                listed = ", ".join(map(str, roots)) or "none"
                raise Forbidden(f"{path!r} is outside the daemon's target roots ({listed}). {LOCAL_ADVICE}")

    def _check_host(self, url: GitUrl, caller: Caller) -> None:
        if self._hosts is None and caller.reader.uid == os.geteuid():
            return
        # The server would resolve these, and so leave the part of the host that is allowed.
        plain = "%" not in url.path and "\\" not in url.path and not any(map(_is_dots, url.path.split("/")))
        if not plain or not any(f"{url.normalised}/".startswith(rule) for rule in self._hosts or ()):
            listed = ", ".join(self._access.git_hosts or ()) or "none"
            raise Forbidden(f"{url.plain} is not on the daemon's git hosts ({listed}). {LOCAL_ADVICE}")


def _is_dots(segment: str) -> bool:
    return segment.partition(";")[0] in (".", "..")


def _host_rule(entry: str) -> str:
    host, _, path = entry.strip().strip("/").partition("/")
    if not host or "://" in entry or set("@* ").intersection(host) or "*" in path:
        raise InputError(
            f"In the configuration, access.git_hosts: {entry!r} is not HOST, HOST:PORT or HOST/OWNER, "
            'such as "git.example.org/platform".'
        )
    return f"{host.lower()}/{path.removesuffix('.git')}".rstrip("/") + "/"


def _require_absolute(path: str) -> None:
    if not os.path.isabs(path) or "\0" in path:
        raise InputError(f"{path[:200]!r} is not an absolute path, and the daemon has another working folder.")
