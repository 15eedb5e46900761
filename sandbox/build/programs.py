"""uv and py-rattler are large and only a build needs them, so it installs them itself if they are missing. Blocks."""

import subprocess
import sys
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory

from packaging.requirements import Requirement

from sandbox.interface import SandboxError

# As in the extra `toolchains`. We read uv's messages and py-rattler's interface still moves, hence the upper bounds.
UV, RATTLER = Requirement("uv>=0.13.15,<0.14"), Requirement("py-rattler>=0.30,<0.31")


def installed(wanted: Requirement, cache: Path) -> metadata.Distribution:
    folder = cache / "programs" / f"{wanted}-{sys.implementation.cache_tag}"
    for found in metadata.distributions(name=wanted.name, path=[*sys.path, str(folder)]):
        if found.version in wanted.specifier:
            return found
    folder.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder.parent) as working:
        staged = Path(working, "new")
        flags = ("--quiet", "--no-input", "--no-deps", "--only-binary=:all:", f"--target={staged}")
        argv = (sys.executable, "-I", "-m", "pip", "install", *flags, str(wanted))
        done = subprocess.run(argv, input="", capture_output=True, text=True, errors="replace")
        if done.returncode:
            why = done.stderr.strip().rpartition("\n")[2][:200]
            raise SandboxError(f"pip could not install {wanted} ({why}): install it beside vulnhunt")
        if not folder.exists():
            staged.rename(folder)
    return next(iter(metadata.distributions(name=wanted.name, path=[str(folder)])))
