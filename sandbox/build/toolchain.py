"""From manifests to a stored toolchain: runtimes, then packages, then a trial of the imports. All of it blocks."""

import re
import secrets
import shutil
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from msgspec import Struct
from packaging.utils import canonicalize_name
from packaging.version import Version

from sandbox import host, manifests, toolchains
from sandbox.build import asked, imports, node, pip_settings, requirements, runtimes
from sandbox.build.asked import Asked
from sandbox.build.confined import Confined
from sandbox.build.imports import Tried
from sandbox.build.releases import Releases
from sandbox.build.requirements import Want, Wants
from sandbox.build.uv import Uv
from sandbox.build.versions import Chooser
from sandbox.build.wheels import Installer
from sandbox.interface import SandboxError, Toolchain
from sandbox.mountable import mountable
from sandbox.owners import Ownership
from sandbox.settings import HOST, Settings
from sandbox.toolchains import Runtime

NPM = "npm:"
_OLDEST_PYTHON, _NEWEST_PYTHON = 6, 14  # a target that names a later one gets it
_USUAL_NODE = 22
_YEAR_OF_3_8, _YEARS_LATER_MAX = 2019, 1  # there has been one Python a year since


class BadRequest(Exception):
    """The operator asked for something that cannot be built."""


class Built(Struct, frozen=True, kw_only=True):
    toolchain: Toolchain
    runtimes: tuple[tuple[str, str, str], ...]  # (name, version, why), of those that are not the host's
    imports: tuple[Tried, ...] = ()
    untried: str | None = None  # why the imports could not be tried


def build(
    state: Path,
    settings: Settings,
    target: Path,
    *,
    extra: Sequence[str] = (),
    extra_runtimes: Sequence[str] = (),
    unpack_sources: bool = False,
    aliases: Sequence[Path] = (),
    progress: Callable[[str], object] = lambda _: None,
) -> Built:
    """`extra` are Python requirements, or npm's after "npm:". The folders in `aliases` get the same toolchain."""
    found = manifests.read(target)
    notes = list(found.skipped)
    try:
        python_extra = [requirements.parse(text) for text in extra if not text.startswith(NPM)]
        node_extra = dict(node.parse(text.removeprefix(NPM)) for text in extra if text.startswith(NPM))
    except ValueError as error:
        raise BadRequest(f"{error}: name a package as in 'flask', 'flask==2.3' or 'npm:express@4'") from None
    try:
        named = {name: Asked(version, "--runtime") for name, version in map(runtimes.parse, extra_runtimes)}
    except ValueError as error:
        raise BadRequest(str(error)) from None
    if "python" in named and not _supported(named["python"].version):
        raise BadRequest(f"--runtime takes Python 3.{_OLDEST_PYTHON} or later, not {named['python'].version}")
    python_wants = requirements.gather(found, python_extra, notes)
    node_notes: list[str] = []
    node_wants = node.gather(found, node_extra, node_notes)
    has_python = bool(python_wants.required or asked.exact(found, "python") or any(asked.python_ranges(found)))
    has_python |= "python" in named
    has_node = bool(node_wants.ranges) or any(path.endswith("package.json") for path in found.texts)
    names = [*(canonicalize_name(want.requirement.name) for want in python_wants.required), *node_wants.ranges]
    names += [extra for want in python_wants.required for extra in want.requirement.extras]
    others = asked.services(found, names) | {
        name: each for name, each in named.items() if name not in ("python", "node")
    }
    if not (has_python or has_node or others or named or asked.exact(found, "node")):
        reasons = "".join(f"\n  {note}" for note in (notes + node_notes)[:20])
        raise BadRequest(f"the target names nothing to get; name it with --with NAME or --runtime NAME{reasons}")
    try:
        with ExitStack() as resources:
            ownership = Ownership(state, f"build-{secrets.token_hex(6)}")
            resources.callback(ownership.end)
            steps = _Steps(state, settings, ownership.folder, resources, found, named, notes, progress)
            steps.staged.mkdir()
            steps.attempt("all python packages", steps.python, python_wants, unpack_sources)
            if has_node or "node" in named or asked.exact(found, "node"):
                steps.attempt("node", steps.node_runtime)
            steps.attempt("all node packages", steps.node_packages, node_wants, node_notes)
            for name, each in others.items():
                steps.attempt(name, steps.runtime, name, each)
            if steps.failures and not (steps.packages or steps.runtimes):
                raise SandboxError("\n  ".join(("nothing was built", *steps.failures)))
            toolchains.open_to_all(steps.staged)
            left_out = tuple(sorted({*notes, *steps.failures}))
            digests = {found.digest, *(manifests.read(alias).digest for alias in aliases)}
            toolchain = Toolchain(name="", packages=tuple(steps.packages), left_out=left_out)
            toolchain = toolchains.put(state, steps.staged, toolchain, tuple(steps.runtimes), digests)
            return steps.tried(toolchain, target, has_python, node_wants)
    except OSError as error:
        raise SandboxError(f"cannot write the toolchain in {state}: {error}") from None


@dataclass
class _Steps:
    state: Path
    settings: Settings
    working: Path
    resources: ExitStack
    found: manifests.Manifests
    named: dict[str, Asked]  # by the operator
    notes: list[str]
    progress: Callable[[str], object]
    runtimes: dict[Runtime, str] = field(default_factory=dict)  # with why
    packages: list[tuple[str, str]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    @property
    def staged(self) -> Path:
        return self.working / "toolchain"

    @cached_property
    def confined(self) -> Confined:
        return Confined(self.state, self.settings, self.resources)

    @cached_property
    def index(self) -> tuple[Releases, Uv]:
        pip = pip_settings.read(self.settings.package_index)
        return self.resources.enter_context(closing(Releases(pip))), Uv(pip, self.state / "cache", self.working)

    def attempt(self, what: str, step: Callable[..., object], *arguments: object) -> None:
        """One source that is down does not cost the operator the others."""
        try:
            step(*arguments)
        except SandboxError as error:
            self.failures.append(f"{what}: left out, as {error}")

    def _fetched(self, name: str, version: str) -> Runtime:
        if kept := runtimes.kept(self.state, name, version):
            return kept
        self.progress(f"Installing {name} {version}".strip() + f" from {runtimes.CHANNEL}")
        return runtimes.install(self.state, self.working, self.settings.conda_channel, name, version)

    def runtime(self, name: str, wanted: Asked) -> Runtime:
        try:
            runtime = self._fetched(name, wanted.version)
        except runtimes.NoSuchVersion as error:
            if name in self.named:
                raise BadRequest(str(error)) from None
            if name in ("python", "node") or not wanted.version:
                raise
            runtime = self._fetched(name, "")
            self.notes.append(f"{name}: gave {runtime.version}, not {wanted.version} as {wanted.origin} asks: {error}")
        self.runtimes[runtime] = wanted.origin
        return runtime

    def python(self, wants: Wants, unpack_sources: bool) -> None:
        version, toolchain, mistrust = Version(_version_of(host.python(), "-I", "-S")), HOST, False
        wanted = self.named.get("python") or self._python_asked(wants, version)
        if not runtimes.begins(str(version), wanted.version):
            try:
                runtime = self.runtime("python", wanted)
                version = Version(runtime.version)
                (bare := self.working / "bare").mkdir()
                toolchain = toolchains.put(self.state, bare, Toolchain(name=""), (runtime,), ()).name
            except SandboxError as error:
                mistrust = True
                self.failures.append(f"python: gave {version}, not {wanted.version} for {wanted.origin}: {error}")
        if not wants.required:
            return
        if version < Version("3.12") and self.index[0].of("setuptools"):
            # Such a Python came with it, so projects import `pkg_resources` without asking for it.
            ours = Want(requirements.parse("setuptools<81"), requirements.OURS, requirements.WEAKEST)
            wants = Wants((*wants.required, ours), wants.locked)
        installer = Installer(
            python=version,
            toolchain=toolchain,
            releases=self.index[0],
            uv=self.index[1],
            confined=self.confined,
            cache=self.state / "cache",
            unpack_sources=unpack_sources,
            notes=self.notes,
            progress=self.progress,
        )
        try:
            self.packages += installer.install(wants, self.staged / "python", mistrust=mistrust)
        except SandboxError:
            shutil.rmtree(self.staged / "python", ignore_errors=True)
            raise

    def _python_asked(self, wants: Wants, hosts: Version) -> Asked:
        """One that is named and allowed. Else the allowed one that most pins were made for, nearest to the host's."""
        minors = range(_OLDEST_PYTHON, max(_NEWEST_PYTHON, hosts.minor) + 1)
        allowed, origin = [Version(f"3.{minor}.99") for minor in minors] + [hosts], "its pins"
        ranges = list(asked.python_ranges(self.found))
        for wanted, path in ranges:
            fit = [
                each for each in allowed if each in wanted or (each != hosts and Version(f"3.{each.minor}") in wanted)
            ]
            origin = path if fit and hosts in allowed and hosts not in fit else origin
            allowed = fit or allowed
        for each in asked.exact(self.found, "python"):
            if not _supported(each.version):
                self.notes.append(
                    f"python: {each.origin} asks for {each.version}, and 3.{_OLDEST_PYTHON} is the oldest"
                )
            elif not ranges or any(runtimes.begins(str(one), each.version) for one in allowed):
                return each
        misfits, newest = dict.fromkeys(allowed, 0), _NEWEST_PYTHON
        if wants.required and len({each.minor for each in allowed}) > 1:
            chooser = Chooser(wants, hosts if hosts in allowed else allowed[0], *self.index)
            misfits = chooser.misfits(allowed)
            # A pure-Python package installs on any Python, and fails at import on one that came years after it.
            newest = 8 + max(0, chooser.before.year + _YEARS_LATER_MAX - _YEAR_OF_3_8) if chooser.before else newest
        best = min(
            allowed, key=lambda each: (misfits[each], each.minor > newest, abs(each.minor - hosts.minor), each != hosts)
        )
        return Asked(f"3.{best.minor}", origin)

    def node_runtime(self) -> None:
        program = host.system_program("node") or shutil.which("node")
        hosts = _version_of(program) if program else ""
        majors, path = asked.node_majors(self.found) or ([], "package.json")
        named = [each for each in asked.exact(self.found, "node") if not majors or int(each.version) in majors]
        if not (wanted := self.named.get("node") or next(iter(named), None)):
            # Even versions are the long-lived ones.
            best = min(majors or [_USUAL_NODE], key=lambda major: (major % 2, abs(major - _USUAL_NODE)))
            fits = hosts and (not majors or int(hosts.partition(".")[0]) in majors)
            wanted = Asked("" if fits else str(best), path)
        if not (hosts and runtimes.begins(hosts, wanted.version)):
            try:
                self.runtime("node", wanted)
            except SandboxError as error:
                if not hosts:
                    raise
                self.failures.append(f"node: gave {hosts}, not {wanted.version} for {wanted.origin}: {error}")

    def node_packages(self, wants: node.Wants, notes: list[str]) -> None:
        """`notes` say which versions were given, so they hold only if any were."""
        if not wants.ranges:
            self.notes += notes
            return
        folder, npm = self.staged / "node", shutil.which("npm")
        # This one runs on the host, so the target has no say in its version.
        npm = npm or f"{self.state}/runtimes/{self._fetched('node', str(_USUAL_NODE)).folder}/bin/npm"
        try:
            self.packages += node.install(wants, Path(npm), self.settings.npm_registry, folder, notes, self.progress)
            self.notes += notes
        except SandboxError:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def tried(self, toolchain: Toolchain, target: Path, has_python: bool, node_wants: node.Wants) -> Built:
        listed = tuple((each.name, each.version, why) for each, why in self.runtimes.items())
        modules = [name for name in node_wants.ranges if name in dict(self.packages)]
        tried: list[Tried] = []
        self.progress("Trying the target's imports")
        try:
            (self.working / "trial").mkdir()
            target = mountable(target.resolve(), self.working / "trial" / "target")
            if has_python:
                tried += imports.of_python(self.confined, toolchain.name, target)
            if modules:
                tried += imports.of_node(self.confined, toolchain.name, target, modules)
        except (SandboxError, OSError) as error:
            return Built(toolchain=toolchain, runtimes=listed, untried=str(error))
        return Built(toolchain=toolchain, runtimes=listed, imports=tuple(tried))


def _supported(python: str) -> bool:
    return python in ("", "3") or Version(python) >= Version(f"3.{_OLDEST_PYTHON}")


def _version_of(program: Path | str, *flags: str) -> str:
    """Of one of the host's own programs. Empty if it does not say."""
    with suppress(OSError, subprocess.SubprocessError):
        said = subprocess.run([program, *flags, "--version"], cwd="/", capture_output=True, text=True, timeout=60)
        if found := re.search(r"\d+\.\d+\.\d+", said.stdout):
            return found[0]
    return ""
