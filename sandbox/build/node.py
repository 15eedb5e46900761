"""A target's Node dependencies, through the operator's npm.

npm never sees the target: it gets a package.json of our own, with names and versions only. It is asked to resolve
before it installs, because it would run the scripts of a package that comes from git even with scripts off.
"""

import json
import os
import posixpath
import re
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from msgspec import Struct

from sandbox.build.requirements import MALFORMED
from sandbox.interface import SandboxError
from sandbox.manifests import Manifests

_NAME = r"(?:@[A-Za-z0-9][\w.-]*/)?[A-Za-z0-9][\w.-]*"
_RANGE = r"(?!.*\.(?:tgz|tar|gz)$)(?!\.)[\w.*^~<>=| +-]{0,200}"
_FROM_REGISTRY = re.compile(rf"{_RANGE}|npm:{_NAME}(?:@{_RANGE})?", re.ASCII | re.IGNORECASE)
_YARN_ENTRY = re.compile(rf'^"?({_NAME})@.*:\n\s+version:? "?([\w.+-]+)', re.MULTILINE)
_UNREACHABLE = re.compile(r"code (ECONN\w+|ENOTFOUND|EAI_AGAIN|ETIMEDOUT|E5\d\d|E401|E429|\w*CERT\w*|ENOSPC)")
_FLAGS = (
    *(
        "--ignore-scripts",
        "--git=/bin/false",
        "--script-shell=/bin/false",
        "--legacy-peer-deps",
        "--engine-strict=false",
    ),
    *("--no-audit", "--no-fund", "--no-update-notifier", "--package-lock", "--lockfile-version=3"),
    *("--fetch-retries=1", "--fetch-retry-mintimeout=500", "--fetch-timeout=60000"),
)
_NPM_S, PACKAGES_MAX = 900, 1000


class Wants(Struct, frozen=True):
    ranges: dict[str, str]
    locked: dict[str, str]  # direct dependencies, and others of which the locks hold a single version


def parse(text: str) -> tuple[str, str]:
    if not (match := re.fullmatch(rf"({_NAME})(?:@({_RANGE}))?", text, re.ASCII | re.IGNORECASE)):
        raise ValueError(f"{text[:100]!r} is not an npm package")
    return match[1], match[2] or "*"


def gather(manifests: Manifests, extra: dict[str, str], notes: list[str]) -> Wants:
    asked = [(name, wanted, "--with") for name, wanted in extra.items()]
    own: set[str] = set()
    versions: dict[str, list[tuple[bool, str]]] = {}  # name: (is at the top of the tree, version)
    for path, text in manifests.texts.items():
        try:
            if (kind := posixpath.basename(path)) == "package.json":
                document = json.loads(text)
                own.add(str(document.get("name")))
                for field in ("dependencies", "optionalDependencies", "peerDependencies"):
                    asked += [(name, str(wanted), path) for name, wanted in (document.get(field) or {}).items()]
            elif kind in ("package-lock.json", "npm-shrinkwrap.json", "yarn.lock"):
                for name, top, version in _yarn_lock(text) if kind == "yarn.lock" else _npm_lock(json.loads(text)):
                    if re.fullmatch(_NAME, name, re.ASCII) and re.fullmatch(r"\d+\.\d+\.\d+(-[\w.-]+)?", version):
                        versions.setdefault(name, []).append((top, version))
        except MALFORMED as error:
            notes.append(f"{path}: not understood, so not used ({type(error).__name__}: {str(error)[:100]})")
    ranges: dict[str, str] = {}
    for name, wanted, origin in asked:
        if not re.fullmatch(_NAME, name, re.ASCII) or not _FROM_REGISTRY.fullmatch(wanted):
            notes.append(f"{name[:100]}: left out, as {origin} takes it from a path or an address")
        elif name in own and origin != "--with" and posixpath.dirname(origin):
            notes.append(f"{name}: left out, as it is a package of the target itself")
        elif len(ranges) == PACKAGES_MAX:
            notes.append(f"{name}: left out, past the limit on packages")
        elif ranges.setdefault(name, wanted) != wanted:
            notes.append(f"{name}: gave {ranges[name]}, not {wanted} as {origin} asks: an earlier one comes first")
    locked = {
        name: max(found, key=lambda each: each[0])[1]
        for name, found in versions.items()
        if len({version for _, version in found}) == 1 or (name in ranges and any(top for top, _ in found))
        if name not in extra and not ranges.get(name, "").startswith("npm:")
    }
    return Wants(ranges, locked)


def _yarn_lock(text: str) -> Iterator[tuple[str, bool, str]]:
    return ((name, False, version) for name, version in _YARN_ENTRY.findall(text))


def _npm_lock(lock: dict[str, Any], top: bool = True) -> Iterator[tuple[str, bool, str]]:
    if "packages" in lock:
        for path, entry in lock["packages"].items():
            if "node_modules/" in path and "name" not in entry:
                yield path.rpartition("node_modules/")[2], path.count("node_modules/") == 1, entry.get("version", "")
    else:
        for name, entry in lock.get("dependencies", {}).items():
            yield name, top, entry.get("version", "")
            yield from _npm_lock(entry, top=False)


def install(
    wants: Wants, program: Path, registry: str | None, folder: Path, notes: list[str], progress: Callable[[str], object]
) -> list[tuple[str, str]]:
    """Fill `folder`/node_modules, and return what is at its top. `program` is npm."""
    folder.mkdir()
    npm = _Npm(program, folder, registry)
    progress(f"Installing {len(wants.ranges)} Node packages and what they need")
    pinned = {name: wants.locked.get(name, wanted) for name, wanted in wants.ranges.items()}
    indirect = {name: version for name, version in wants.locked.items() if name not in pinned}
    if npm.resolve(pinned, indirect) or npm.run("ci"):
        progress("That failed: finding the packages that can be had")
        if indirect:
            notes.append("the Node lock file could not be followed: indirect dependencies have their newest versions")
        _salvage(npm, {}, pinned, wants.ranges, notes)
    installed = []
    for path, entry in sorted(npm.lock().items()):
        name = path.rpartition("node_modules/")[2]
        if path and (folder / path).is_dir():
            if entry.get("hasInstallScript"):
                notes.append(f"{name}: its install script was not run, so a compiled part may be missing")
            if path == f"node_modules/{name}":
                installed.append((name, str(entry.get("version"))))
    return installed


def _salvage(
    npm: "_Npm", good: dict[str, str], tried: dict[str, str], ranges: dict[str, str], notes: list[str]
) -> None:
    """Install as many of `tried` as can be had, found by halving."""

    def add(some: dict[str, str]) -> None:
        if not (failure := npm.resolve(some, {}) or npm.run("ci")):
            good.update(some)
        elif len(some) > 1:
            pairs = list(some.items())
            add(dict(pairs[: len(pairs) // 2]))
            add(dict(pairs[len(pairs) // 2 :]))
        else:
            ((name, wanted),) = some.items()
            for looser in dict.fromkeys((ranges[name], f"^{wanted.lstrip('^~=v')}", "*")):
                if failure == "ETARGET" and looser != wanted and not (npm.resolve({name: looser}, {}) or npm.run("ci")):
                    good[name] = npm.lock()[f"node_modules/{name}"]["version"]
                    notes.append(f"{name}: gave {good[name]}, not {wanted}: the registry cannot supply that")
                    return
            notes.append(f"{name}: left out, as npm could not get it ({failure})")

    add(tried)
    if failure := npm.resolve(good, {}) or npm.run("ci"):
        raise SandboxError(f"npm could not install packages together that it installed apart ({failure})")


class _Npm:
    """`run` and `resolve` return the cause of a failure, or None."""

    def __init__(self, program: Path, folder: Path, registry: str | None) -> None:
        self._program, self._folder = program, folder
        self._env = os.environ | {"PATH": f"{program.parent}:{os.environ.get('PATH', os.defpath)}"}  # for its Node
        # With --prefix, npm would look for its global settings under that folder.
        asked = subprocess.run(
            [program, "config", "get", "globalconfig"], cwd="/", env=self._env, input=b"", capture_output=True
        )
        optional = {"registry": registry, "globalconfig": asked.stdout.decode(errors="replace").strip()}
        self._flags = (*_FLAGS, f"--prefix={folder}", *(f"--{key}={value}" for key, value in optional.items() if value))

    def run(self, *arguments: str) -> str | None:
        argv = [str(self._program), *arguments, *self._flags]
        try:
            done = subprocess.run(argv, cwd=self._folder, env=self._env, input=b"", capture_output=True, timeout=_NPM_S)
        except subprocess.TimeoutExpired:
            raise SandboxError(f"npm did not finish within {_NPM_S} s") from None
        complaint = done.stderr.decode(errors="replace")
        if done.returncode and (trouble := _UNREACHABLE.search(complaint)):
            raise SandboxError(f"npm cannot work ({trouble[1]}): try again, or set npm_registry under [sandbox]")
        code = re.search(r"code (\S+)", complaint)
        return (code[1] if code else f"exit status {done.returncode}") if done.returncode else None

    def resolve(self, dependencies: dict[str, str], overrides: dict[str, str]) -> str | None:
        (self._folder / "package-lock.json").unlink(missing_ok=True)
        shutil.rmtree(self._folder / "node_modules", ignore_errors=True)
        project = {"name": "toolchain", "private": True, "dependencies": dependencies, "overrides": overrides}
        (self._folder / "package.json").write_text(json.dumps(project))
        if failure := self.run("install", "--package-lock-only"):
            return failure
        for entry in self.lock().values():
            needed = entry.get("dependencies", {}) | entry.get("optionalDependencies", {})
            foreign = entry.get("link") or not entry.get("resolved", "http").startswith("http")
            if foreign or not all(_FROM_REGISTRY.fullmatch(wanted) for wanted in needed.values()):
                return "it needs a package from outside the registry"
        return None

    def lock(self) -> dict[str, Any]:
        return dict(json.loads((self._folder / "package-lock.json").read_bytes()).get("packages", {}))
