"""What uv does not tell: a package's releases, their dates, the Pythons that they fit, and their source archives."""

import hashlib
import re
import ssl
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.tags import Tag
from packaging.utils import parse_wheel_filename
from packaging.version import Version
from unearth import Link, PackageFinder, TargetPython
from unearth.auth import MultiDomainBasicAuth
from unearth.fetchers import PyPIClient

from sandbox.build.pip_settings import PipSettings
from sandbox.interface import SandboxError

T = TypeVar("T")

FILE_BYTES_MAX = 300 << 20
ADVICE = "try again, or set package_index under [sandbox]"


class Unavailable(Exception):
    """One package cannot be had. The build goes on without it."""


class Release(Struct, frozen=True):
    version: Version
    files: tuple[Link, ...]

    @property
    def uploaded(self) -> datetime | None:
        """Not every index says."""
        return min((file.upload_time for file in self.files if file.upload_time), default=None)

    @property
    def sound(self) -> bool:
        return not (self.version.is_prerelease or self.files[0].is_yanked)

    def wheels(self, python: Version) -> list[Link]:
        return [file for file in self.files if _tags(file.filename) & _supported(python) and _admits(file, python)]

    def source(self, python: Version) -> Link | None:
        return next((file for file in self.files if not file.is_wheel and _admits(file, python)), None)


class Releases:
    """As uv does, this takes a name from the first index that has it, and asks the main index last."""

    def __init__(self, pip: PipSettings) -> None:
        places = [*pip.extra_indexes, *filter(None, [pip.index]), *pip.find_links]
        plain = [urlsplit(place).netloc.rpartition("@")[2] for place in places if place.startswith("http:")]
        try:
            tls = ssl.create_default_context(cafile=pip.cert)
            if pip.client_cert:
                tls.load_cert_chain(pip.client_cert)
        except OSError as error:
            raise SandboxError(f"pip's certificates cannot be loaded ({error})") from None
        trusted = [*pip.trusted_hosts, *plain]
        self._session = PyPIClient(
            trusted_hosts=trusted, verify=tls, proxy=pip.proxy, timeout=pip.timeout_s, follow_redirects=True
        )
        self._session.auth = MultiDomainBasicAuth(prompting=False, index_urls=places)
        self._session.event_hooks["response"] = [_refuse_trouble]

        def finder(**where: Any) -> PackageFinder:
            return PackageFinder(self._session, ignore_compatibility=True, **where)  # type: ignore[arg-type]

        indexes = () if pip.no_index else (*pip.extra_indexes, pip.index)
        self._indexes = [finder(index_urls=[index] if index else []) for index in indexes]
        self._folders = [finder(find_links=pip.find_links)] if pip.find_links else []
        self._known: dict[str, list[Release]] = {}

    def close(self) -> None:
        self._session.close()

    def look_up(self, names: Iterable[str]) -> None:
        """Ask for many at once, so that `of` need not wait."""
        threads = ThreadPoolExecutor(8)
        try:
            list(threads.map(self.of, names))
        finally:
            threads.shutdown(cancel_futures=True)

    def of(self, name: str, wanted: SpecifierSet | None = None) -> list[Release]:
        """Oldest first."""

        def listed(finders: list[PackageFinder]) -> list[Any]:
            return next(filter(None, (list(each.find_all_packages(name, allow_yanked=True)) for each in finders)), [])

        if name not in self._known:
            files: dict[Version, list[Link]] = {}
            for package in _retried(lambda: listed(self._indexes) + listed(self._folders)):
                files.setdefault(Version(str(package.version)), []).append(package.link)
            self._known[name] = [Release(version, tuple(links)) for version, links in sorted(files.items())]
        return [each for each in self._known[name] if not wanted or wanted.contains(each.version, prereleases=True)]

    def download(self, link: Link, path: Path) -> str:
        """Returns the file's SHA-256."""

        def once() -> str:
            digest = hashlib.sha256()
            with self._session.get_stream(link.normalized) as response, path.open("wb") as file:
                if response.status_code != 200:
                    raise Unavailable(f"its download was answered with status {response.status_code}")
                for chunk in response.iter_bytes():
                    digest.update(chunk)
                    file.write(chunk)
                    if file.tell() > FILE_BYTES_MAX:
                        raise Unavailable(f"it is over {FILE_BYTES_MAX >> 20} MiB")
            return digest.hexdigest()

        found, promised = _retried(once), (link.hash_option or {}).get("sha256")
        if promised and found not in promised:
            raise Unavailable("it does not have the hash that the index gives")
        return found


def without_secrets(text: str) -> str:
    return re.sub(r"//[^/@\s]*@", "//", text)


@cache
def _tags(filename: str) -> frozenset[Tag]:
    with suppress(ValueError):
        return parse_wheel_filename(filename)[3]
    return frozenset()


@cache
def _supported(python: Version) -> frozenset[Tag]:
    abi = f"cp{python.major}{python.minor}{'m' * (python.minor < 8)}"
    return frozenset(TargetPython(python.release[:2], abis=[abi], impl="cp").supported_tags())


def _admits(file: Link, python: Version) -> bool:
    with suppress(InvalidSpecifier):
        return python in SpecifierSet(file.requires_python or "")
    return True


def _refuse_trouble(response: Any) -> None:
    """The finder would take these for "no such package", and a bad minute for a toolchain with nothing in it."""
    if response.status_code in (401, 407, 429) or response.status_code >= 500:
        raise ConnectionError(f"it answered with status {response.status_code}")


def _retried(request: Callable[[], T]) -> T:
    for attempts_left in (2, 1, 0):
        try:
            return request()
        except Unavailable:
            raise
        except Exception as error:  # the finder lets its HTTP client's errors through as they are
            if not attempts_left:
                why = without_secrets(str(error)) or type(error).__name__
                raise SandboxError(f"the package index cannot be used ({why}): {ADVICE}") from None
    raise AssertionError
