"""The toolchains that `sandbox build` made, and which target each is for. All of it blocks.

A toolchain's folder never changes, since running containers have it mounted and receipts name it. A new build of the
same target makes a new one, and moves the pointer from the hash of its manifests.
"""

import os
import re
import stat
from collections.abc import Iterable
from hashlib import sha256
from pathlib import Path

import msgspec
from msgspec.structs import replace

from sandbox import host, manifests
from sandbox.engine import Environment
from sandbox.interface import SandboxError, Toolchain

NAME = re.compile(r"built-[0-9a-f]{12}")
PYTHON_PREFIX, RUNTIMES = "/opt/packages", "/opt/runtimes"
# What a runtime's own activation script would set, and what keeps it from trying the network.
_VARIABLES = {
    "go": {"GOTOOLCHAIN": "local", "GOPROXY": "off", "CGO_ENABLED": "0"},
    "java": {"JAVA_HOME": f"{RUNTIMES}/java/lib/jvm"},
}


class Runtime(msgspec.Struct, frozen=True):
    """A language's runtime or a service, mounted at RUNTIMES/name."""

    name: str
    version: str
    folder: str  # in the state's `runtimes`
    commands: tuple[str, ...]


class _Record(msgspec.Struct, frozen=True):
    toolchain: Toolchain
    interpreter: str  # the host's, if the wheels are for that: they fit no other
    runtimes: tuple[Runtime, ...] = ()
    # A package takes up optional ones that it finds, and the host's seldom go with the toolchain's versions.
    hides_host_packages: bool = False


def put(
    state: Path, staged: Path, toolchain: Toolchain, runtimes: tuple[Runtime, ...], digests: Iterable[str]
) -> Toolchain:
    """Name the toolchain in `staged` by its content, and make it the one for targets with these manifests."""
    interpreter = "" if any(each.name == "python" for each in runtimes) else host.python().name
    record = _Record(
        toolchain, interpreter, runtimes, hides_host_packages=not interpreter or (staged / "python").exists()
    )
    name = f"built-{sha256(msgspec.json.encode(record)).hexdigest()[:12]}"
    tools = tuple((command, each.version) for each in runtimes for command in each.commands)
    toolchain = replace(toolchain, name=name, tools=tools)
    (staged / "toolchain.json").write_bytes(msgspec.json.encode(replace(record, toolchain=toolchain)))
    for folder in ("toolchains", "targets"):
        (state / folder).mkdir(exist_ok=True)
    try:
        staged.rename(state / "toolchains" / name)
    except OSError:
        if not (state / "toolchains" / name / "toolchain.json").exists():
            raise
    for digest in digests:
        (pointer := staged.with_name("pointer")).write_text(name)
        pointer.replace(state / "targets" / digest)
    return toolchain


def name_for(state: Path, target: str | None) -> str | None:
    """What was built for the target's manifests, if it can still be used."""
    if target is None or not (state / "targets").exists():
        return None
    try:
        name = (state / "targets" / manifests.read(Path(target)).digest).read_text()
        _record(state, name)
    except (FileNotFoundError, SandboxError):
        return None
    return name


def environment(state: Path, name: str, base: Environment) -> Environment:
    """The host's environment with the runtimes and packages added."""
    folder, env = state / "toolchains" / name, dict(base.env)
    # As the user site, packages come after the standard library. Node finds /node_modules from
    # every folder, for `import` as well as `require`.
    env |= {"PYTHONUSERBASE": PYTHON_PREFIX, "PATH": f"{env['PATH']}:{PYTHON_PREFIX}/bin:/node_modules/.bin"}
    places = ((folder / "python", PYTHON_PREFIX), (folder / "node" / "node_modules", "/node_modules"))
    mounts = tuple((str(path), at) for path, at in places if os.path.isdir(path))
    record = _record(state, name)
    # Python comes first, in case another runtime brings one of its own.
    for runtime in sorted(record.runtimes, key=lambda each: each.name == "python"):
        mounts += ((str(state / "runtimes" / runtime.folder), f"{RUNTIMES}/{runtime.name}"),)
        env |= {"PATH": f"{RUNTIMES}/{runtime.name}/bin:{env['PATH']}", **_VARIABLES.get(runtime.name, {})}
    built = record.toolchain
    names = dict(built.packages)
    beneath = tuple(package for package in base.toolchain.packages if package[0] not in names)
    if record.hides_host_packages:
        base, beneath = replace(base, hidden=base.hidden + _package_folders(base)), ()
    tools = tuple(sorted((dict(base.toolchain.tools) | dict(built.tools)).items()))
    toolchain = replace(built, tools=tools, packages=built.packages + beneath)
    return replace(base, toolchain=toolchain, mounts=base.mounts + mounts, env=tuple(env.items()))


def _package_folders(base: Environment) -> tuple[str, ...]:
    """Where the host's Python keeps its packages, as the sandbox sees them."""
    patterns = {"/usr": ("lib*", "local/lib*"), "/opt/python/lib": (".",)}
    return tuple(
        f"{at}/{found.relative_to(path)}"
        for path, at in base.mounts
        for below in patterns.get(at, ())
        for found in sorted(Path(path).glob(f"{below}/python3*/*-packages"))
        if found.is_dir() and found.resolve() == Path(path).resolve() / found.relative_to(path)
    )


def open_to_all(folder: Path) -> None:
    """The sandbox's user is not us, whatever our umask."""
    for parent, _, files in os.walk(folder):
        os.chmod(parent, 0o755)
        for name in files:
            mode = os.lstat(path := os.path.join(parent, name)).st_mode
            if stat.S_ISREG(mode):
                os.chmod(path, 0o755 if mode & 0o100 else 0o644)


def _record(state: Path, name: str) -> _Record:
    try:
        record = msgspec.json.decode((state / "toolchains" / name / "toolchain.json").read_bytes(), type=_Record)
    except (OSError, msgspec.DecodeError):
        raise SandboxError(f"the toolchain {name} is not here: run `vulnhunt sandbox build TARGET`") from None
    if not all((state / "runtimes" / each.folder).is_dir() for each in record.runtimes):
        raise SandboxError(f"a runtime of {name} was deleted: run `vulnhunt sandbox build TARGET` again")
    if record.interpreter and record.interpreter != host.python().name:
        raise SandboxError(f"{name} was built for {record.interpreter}: run `vulnhunt sandbox build TARGET` again")
    return record
