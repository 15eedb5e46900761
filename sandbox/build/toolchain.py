"""From manifests to a stored toolchain. All of it blocks."""

import os
import secrets
import shutil
import stat
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from sandbox import manifests, toolchains
from sandbox.build import node, requirements, wheels
from sandbox.interface import SandboxError, Toolchain
from sandbox.owners import Ownership
from sandbox.settings import Settings

NPM = "npm:"


class BadRequest(Exception):
    """The operator asked for something that cannot be built."""


def build(
    state: Path,
    settings: Settings,
    target: Path,
    *,
    extra: Sequence[str] = (),
    unpack_sources: bool = False,
    aliases: Sequence[Path] = (),
    progress: Callable[[str], object] = lambda _: None,
) -> Toolchain:
    """`extra` are Python requirements, or npm's after "npm:". The folders in `aliases` get the same toolchain."""
    found = manifests.read(target)
    notes = list(found.skipped)
    try:
        python_extra = [requirements.parse(text) for text in extra if not text.startswith(NPM)]
        node_extra = dict(node.parse(text.removeprefix(NPM)) for text in extra if text.startswith(NPM))
    except ValueError as error:
        raise BadRequest(f"{error}: name a package as in 'flask', 'flask==2.3' or 'npm:express@4'") from None
    python_wants = requirements.gather(found, python_extra, notes)
    node_wants = node.gather(found, node_extra, notes)
    if not python_wants.required and not node_wants.ranges:
        reasons = "".join(f"\n  {note}" for note in notes[:20])
        raise BadRequest(f"no manifest names a Python or Node package to get; name some with --with NAME{reasons}")
    try:
        ownership = Ownership(state, f"build-{secrets.token_hex(6)}")
        try:
            (staged := ownership.folder / "toolchain").mkdir()
            installers = {
                "python": partial(wheels.install, python_wants, settings.package_index, unpack_sources),
                "node": partial(node.install, node_wants, settings.npm_registry),
            }
            packages, failures = [], []
            for kind, install in installers.items():
                try:
                    packages += install(staged / kind, notes, progress)
                except SandboxError as error:
                    shutil.rmtree(staged / kind, ignore_errors=True)
                    failures.append(f"all {kind} packages: left out, as {error}")
            if failures and not packages:
                raise SandboxError("\n  ".join(("nothing was built", *failures)))
            notes += failures
            _open_to_all(staged)
            toolchain = Toolchain(name="", packages=tuple(packages), left_out=tuple(sorted(set(notes))))
            digests = {found.digest, *(manifests.read(alias).digest for alias in aliases)}
            return toolchains.put(state, staged, toolchain, digests)
        finally:
            ownership.end()
    except OSError as error:
        raise SandboxError(f"cannot write the toolchain in {state}: {error}") from None


def _open_to_all(folder: Path) -> None:
    """The sandbox's user is not us, whatever our umask."""
    for parent, _, files in os.walk(folder):
        os.chmod(parent, 0o755)
        for name in files:
            mode = os.lstat(path := os.path.join(parent, name)).st_mode
            if stat.S_ISREG(mode):
                os.chmod(path, 0o755 if mode & 0o100 else 0o644)
