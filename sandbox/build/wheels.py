"""Installing Python packages for the sandbox's interpreter. Those with no wheel are built in the sandbox. Blocks."""

import io
import json
import os
import re
import shutil
import sys
import tarfile
import tomllib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile, ZipFile

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from sandbox import toolchains
from sandbox.build import sources
from sandbox.build.confined import Confined
from sandbox.build.releases import Release, Releases, Unavailable
from sandbox.build.requirements import MALFORMED, Want, Wants, parse
from sandbox.build.uv import Chosen, Refusal, Uv
from sandbox.build.versions import Chooser
from sandbox.interface import SandboxError

TOTAL_BYTES_MAX, BUILDS_MAX, _NESTED_MAX = 4 << 30, 100, 3
# The setuptools of this day still has what old builds use, and earlier ones fail on Python 3.9 and later.
_OLDEST_TOOLS = datetime(2020, 3, 1, tzinfo=UTC)
_LEGACY = {"requires": ["setuptools>=40.8", "wheel"], "build-backend": "setuptools.build_meta:__legacy__"}


@dataclass(kw_only=True)
class Installer:
    python: Version
    toolchain: str  # holds that Python and no packages
    releases: Releases
    uv: Uv
    confined: Confined
    cache: Path
    unpack_sources: bool
    notes: list[str]
    progress: Callable[[str], object]
    _building: list[str] = field(default_factory=list)
    _builds: int = 0

    def install(self, wants: Wants, prefix: Path, *, mistrust: bool) -> list[tuple[str, str]]:
        """Lay `prefix` out as a user site, and return what is in it."""
        self.progress("Choosing Python packages")
        chosen = Chooser(wants, self.python, self.releases, self.uv, self._build, mistrust=mistrust).choose(self.notes)
        if not chosen:
            return []
        site = prefix / "lib" / f"python{self.python.major}.{self.python.minor}" / "site-packages"
        self.progress(f"Installing {len(chosen)} Python packages")
        installed = self._unpack(chosen, site)
        if (site / "bin").is_dir():
            (site / "bin").rename(prefix / "bin")
        if sum(path.lstat().st_size for path in prefix.rglob("*")) > TOTAL_BYTES_MAX:
            raise SandboxError(f"they unpack to more than {TOTAL_BYTES_MAX >> 30} GiB")
        if installed:
            self._compile(site, f"{toolchains.PYTHON_PREFIX}/{site.relative_to(prefix)}")
        return [(name, str(chosen[name].version)) for name in sorted(installed)]

    def _unpack(self, chosen: dict[str, Chosen], site: Path) -> list[str]:
        try:
            self.uv.install(self.python, chosen, site)
        except Refusal as refusal:
            shutil.rmtree(site, ignore_errors=True)
            words = re.findall(r"(?:`|: )([A-Za-z0-9][\w.-]*?)(?:==|-\d| @)", str(refusal))
            if not (blamed := next((name for word in words if (name := _plain(word)) in chosen), None)):
                raise SandboxError(f"uv failed ({str(refusal)[:300]})") from None
            why = str(refusal).rpartition("cause: ")[2][:100]
            self.notes.append(f"{blamed}: left out, as its wheel cannot be unpacked ({why})")
            rest = {name: each for name, each in chosen.items() if name != blamed}
            return self._unpack(rest, site) if rest else []
        # uv writes scripts for our interpreter. It uses the second form for a path that is long or has spaces.
        ours = re.compile(rb"#!%s.*\n|#!/bin/sh\n'''exec' .*\n' '''\n" % re.escape(os.fsencode(sys.executable)))
        for script in site.glob("bin/*"):
            if script.is_file() and not script.is_symlink() and (line := ours.match(content := script.read_bytes())):
                script.unlink()
                script.write_bytes(b"#!/usr/bin/env python3\n" + content[line.end() :])
                script.chmod(0o755)
        toolchains.open_to_all(site)
        return list(chosen)

    def _compile(self, site: Path, mounted_at: str) -> None:
        """The mount is read-only, so without bytecode every command would compile all that it imports."""
        self.progress("Compiling to bytecode")
        with suppress(SandboxError, BadZipFile):
            made = self.confined.python(self.toolchain, site, "make_bytecode.py", mounted_at)
            with ZipFile(io.BytesIO(made)) as packed:
                packed.extractall(site, [name for name in packed.namelist() if not os.path.lexists(site / name)])

    def _build(self, name: str, release: Release) -> None:
        if name in self._building or len(self._building) == _NESTED_MAX or self._builds == BUILDS_MAX:
            raise Unavailable(f"at most {BUILDS_MAX} packages are built, {_NESTED_MAX} deep and in no circle")
        link = release.source(self.python)
        assert link is not None
        self._builds += 1
        with TemporaryDirectory(dir=self.uv.built.parent) as working:
            archive = Path(working, "source.zip" if link.filename.endswith(".zip") else "source.tar")
            kept = self.cache / "wheels" / f"{self.releases.download(link, archive)}-{self.toolchain}-{self.python}"
            if not kept.exists():
                self.progress(f"Building {name} {release.version} in the sandbox")
                self._building.append(name)
                try:
                    self.confined.prepare(self.toolchain)
                    filename, content = self._first_that_builds(archive, release)
                    if not _is_wheel_of(filename, name, release.version):
                        raise Unavailable("it made a wheel of another name or version")
                except (Unavailable, SandboxError) as error:
                    return self._repack(name, release, archive, str(error))
                finally:
                    self._building.pop()
                (made := Path(working, "made")).mkdir()
                (made / filename).write_bytes(content)
                kept.parent.mkdir(parents=True, exist_ok=True)
                with suppress(OSError):  # another build was first
                    made.rename(kept)
            for wheel in kept.iterdir():
                shutil.copyfile(wheel, self.uv.built / wheel.name)
        return None

    def _repack(self, name: str, release: Release, archive: Path, failure: str) -> None:
        if self.unpack_sources:
            with suppress(ValueError):
                sources.repack(archive, self.uv.built / f"{name.replace('-', '_')}-{release.version}-py3-none-any.whl")
                self.notes.append(f"{name}: {release.version} was unpacked, not built ({failure})")
                return
        raise Unavailable(failure)

    def _first_that_builds(self, archive: Path, release: Release) -> tuple[str, bytes]:
        """With today's build tools, else with those of a year after the release: either may be too far from it."""
        try:
            return self._make_wheel(archive, None)
        except SandboxError:
            if (then := release.uploaded) and then + timedelta(days=365) < datetime.now(then.tzinfo):
                with suppress(SandboxError):
                    return self._make_wheel(archive, max(then + timedelta(days=365), _OLDEST_TOOLS))
            raise

    def _make_wheel(self, archive: Path, before: datetime | None) -> tuple[str, bytes]:
        def run(needs: list[str], ask: str) -> bytes:
            if needs:
                wants = Wants(tuple(Want(parse(text), "its build", 0) for text in needs), ())
                chooser = Chooser(wants, self.python, self.releases, self.uv, self._build, before=before)
                shutil.rmtree(archive.with_name("needs"), ignore_errors=True)
                self._unpack(chooser.choose([]), archive.with_name("needs"))
            toolchains.open_to_all(archive.parent)
            backend = (system["build-backend"], json.dumps(system.get("backend-path", [])))
            arguments = (f"/target/{archive.name}", *backend, ask)
            return self.confined.python(self.toolchain, archive.parent, "make_wheel.py", *arguments)

        try:
            system = _LEGACY | tomllib.loads(_pyproject(archive)).get("build-system", {})
            needs = list(system["requires"])
            try:
                made = run(needs, "")
            except SandboxError:
                # Few builds need more than they list, so the backend is asked only now.
                if not (more := [text for text in json.loads(run([], "ask")) if text not in needs]):
                    raise
                made = run(needs + more, "")
            filename, _, content = made.partition(b"\n")
            return filename.decode(), content
        except (*MALFORMED, tarfile.TarError, BadZipFile, EOFError) as error:
            raise Unavailable(f"its build requirements cannot be used ({str(error)[:100]})") from None


def _plain(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


def _is_wheel_of(filename: str, name: str, version: Version) -> bool:
    with suppress(ValueError):
        return bool(re.fullmatch(r"[\w.+!-]{1,200}", filename)) and parse_wheel_filename(filename)[:2] == (
            name,
            version,
        )
    return False


def _pyproject(archive: Path) -> str:
    """Empty if the source archive has none."""
    wanted = re.compile(r"(\./)?[^/]+/pyproject\.toml")
    if archive.suffix == ".zip":
        with ZipFile(archive) as packed:
            names = filter(wanted.fullmatch, packed.namelist())
            return next((packed.open(name).read(1 << 20).decode() for name in names), "")
    with tarfile.open(archive) as tar:
        for member in tar:
            if member.offset > TOTAL_BYTES_MAX:
                raise ValueError("the archive is too large")
            if member.isreg() and wanted.fullmatch(member.name) and (file := tar.extractfile(member)):
                return file.read(1 << 20).decode()
    return ""
