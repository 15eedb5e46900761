"""The operator's package index: which wheels it has for the sandbox's interpreter, and their content."""

import configparser
import hashlib
import json
import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit
from zipfile import BadZipFile, ZipFile

from msgspec import Struct
from packaging.metadata import parse_email
from packaging.specifiers import SpecifierSet
from packaging.version import Version
from unearth import Link, PackageFinder, TargetPython
from unearth.fetchers import PyPIClient

from sandbox import host
from sandbox.build import sources
from sandbox.interface import SandboxError

T = TypeVar("T")

WHEEL_BYTES_MAX, UNPACKED_BYTES_MAX, TOTAL_BYTES_MAX = 300 << 20, 2 << 30, 4 << 30
_ASK_VERSION = "import json, sys; print(json.dumps([sys.version_info[:3], sys.abiflags]))"


class Unavailable(Exception):
    """One package cannot be had. The build goes on without it."""


class Release(Struct, frozen=True):
    version: Version
    link: Link
    uploaded: datetime | None  # of its first file; not every index says
    yanked: bool


class Index:
    """Safe to use from several threads. Nothing is asked for twice."""

    def __init__(self, address: str | None, downloads: Path, *, unpack_sources: bool) -> None:
        answer = subprocess.run([host.python(), "-I", "-S", "-c", _ASK_VERSION], capture_output=True, check=True)
        version, flags = json.loads(answer.stdout)
        self.python: tuple[int, ...] = tuple(version)
        address = address or _pip_index()
        plain = [urlsplit(address).netloc.rpartition("@")[2]] if address and address.startswith("http:") else []
        self._session = PyPIClient(trusted_hosts=plain, timeout=60, follow_redirects=True)
        self._session.event_hooks["response"] = [_refuse_trouble]
        self._finder = PackageFinder(
            self._session,  # type: ignore[arg-type]
            index_urls=[address] if address else [],
            target_python=TargetPython(self.python, abis=[f"cp{version[0]}{version[1]}{flags}"], impl="cp"),
            only_binary=[] if unpack_sources else [":all:"],
            prefer_binary=[":all:"],
        )
        self._downloads, self._unpacked_bytes, self._lock = downloads, 0, threading.Lock()
        self._releases: dict[str, list[Release]] = {}
        self._sources: dict[str, list[Release]] = {}
        self._fetched: dict[str, tuple[Path, list[str]] | Unavailable] = {}

    def close(self) -> None:
        self._session.close()

    def releases(self, name: str) -> list[Release]:
        """Oldest first, each with its best wheel."""
        if name not in self._releases:
            links: dict[Version, list[Link]] = {}
            for package in _retried(lambda: list(self._finder.find_all_packages(name, allow_yanked=True))):
                links.setdefault(Version(str(package.version)), []).append(package.link)
            found = [_release(version, fit) for version, fit in sorted(links.items())]
            self._sources[name] = [release for release in found if not release.link.is_wheel]
            self._releases[name] = [release for release in found if release.link.is_wheel]
        return self._releases[name]

    def offer_source(self, name: str, wanted: SpecifierSet) -> None:
        """If no wheel is as wanted, count among the releases a source archive that is, and that needs no building."""
        if any(wanted.contains(release.version, prereleases=True) for release in self.releases(name)):
            return
        for release in [each for each in self._sources[name] if each.version in wanted][-1:]:
            self._sources[name].remove(release)
            wheel = self._downloads / f"{name.replace('-', '_')}-{release.version}-py3-none-any.whl"
            with suppress(Unavailable, ValueError):
                _retried(partial(self._download, release.link, archive := wheel.with_suffix(".tar")))
                sources.repack(archive, wheel)
                self._fetched[Path(release.link.filename).name] = wheel, self._declared(wheel)
                self._releases[name] = sorted([*self._releases[name], release], key=lambda each: each.version)

    def fetch(self, release: Release) -> tuple[Path, list[str]]:
        """The wheel's file, and the requirements that it declares."""
        if (name := Path(release.link.filename).name) not in self._fetched:
            try:
                _retried(lambda: self._download(release.link, self._downloads / name))
                self._fetched[name] = self._downloads / name, self._declared(self._downloads / name)
            except Unavailable as reason:
                self._fetched[name] = reason
        if isinstance(fetched := self._fetched[name], Unavailable):
            raise fetched
        return fetched

    def _download(self, link: Link, path: Path) -> None:
        digest = hashlib.sha256()
        with self._session.get_stream(link.normalized) as response, path.open("wb") as file:
            if response.status_code != 200:
                raise Unavailable(f"its download was answered with status {response.status_code}")
            for chunk in response.iter_bytes():
                digest.update(chunk)
                file.write(chunk)
                if file.tell() > WHEEL_BYTES_MAX:
                    raise Unavailable(f"its wheel is over {WHEEL_BYTES_MAX >> 20} MiB")
        promised = (link.hash_option or {}).get("sha256")
        if promised and digest.hexdigest() not in promised:
            raise Unavailable("its wheel does not have the hash that the index gives")

    def _declared(self, path: Path) -> list[str]:
        try:
            with ZipFile(path) as wheel:
                size = sum(entry.file_size for entry in wheel.infolist())
                with self._lock:
                    if size > min(UNPACKED_BYTES_MAX, TOTAL_BYTES_MAX - self._unpacked_bytes):
                        raise Unavailable(f"it unpacks to {size >> 20} MiB, for which a toolchain has no room")
                    self._unpacked_bytes += size
                (name,) = (n for n in wheel.namelist() if n.count("/") == 1 and n.endswith(".dist-info/METADATA"))
                with wheel.open(name) as metadata:
                    return parse_email(metadata.read(1 << 20))[0].get("requires_dist", [])
        except (BadZipFile, ValueError):
            raise Unavailable("its wheel is damaged") from None


def _release(version: Version, links: list[Link]) -> Release:
    """`links` are best first, and a source archive is last."""
    uploaded = min((link.upload_time for link in links if link.upload_time), default=None)
    return Release(version, links[0], uploaded, links[0].is_yanked)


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
                raise SandboxError(
                    f"the package index cannot be used ({str(error) or type(error).__name__}): "
                    "try again, or set package_index under [sandbox]"
                ) from None
    raise AssertionError


def _pip_index() -> str | None:
    parser = configparser.ConfigParser(interpolation=None)
    user = Path(os.environ.get("XDG_CONFIG_HOME") or Path.home() / ".config")
    with suppress(configparser.Error, UnicodeError):
        named = os.environ.get("PIP_CONFIG_FILE", "")
        parser.read(["/etc/pip.conf", Path.home() / ".pip/pip.conf", user / "pip/pip.conf", named])
    return os.environ.get("PIP_INDEX_URL") or parser.get("global", "index-url", fallback=None)
