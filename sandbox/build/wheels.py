"""Unpacking the chosen wheels for the sandbox's interpreter."""

import shutil
import subprocess
import warnings
import zlib
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import BadZipFile

import installer
from installer.destinations import SchemeDictionaryDestination
from installer.exceptions import InstallerError
from installer.sources import WheelFile

from sandbox import host
from sandbox.build.index import Index
from sandbox.build.requirements import MALFORMED, Wants
from sandbox.build.resolution import Resolver


def install(
    wants: Wants,
    address: str | None,
    unpack_sources: bool,
    prefix: Path,
    notes: list[str],
    progress: Callable[[str], object],
) -> list[tuple[str, str]]:
    """Lay `prefix` out as a user site, and return what is in it."""
    if not wants.required:
        return []
    installed = []
    with TemporaryDirectory(dir=prefix.parent) as downloads:
        index = Index(address, Path(downloads), unpack_sources=unpack_sources)
        try:
            progress("Choosing and downloading Python wheels")
            chosen = Resolver(index).resolve(wants)
        finally:
            index.close()
        site = prefix / "lib" / "python{}.{}".format(*index.python) / "site-packages"
        progress(f"Unpacking {sum(bool(choice.wheel) for choice in chosen.values())} wheels")
        for name, choice in sorted(chosen.items()):
            notes += choice.notes
            if choice.wheel is None:
                continue
            try:
                # Unpacked apart first, so that a wheel that fails half way leaves nothing.
                apart = Path(downloads, name)
                _unpack(choice.wheel, apart, site.relative_to(prefix))
                shutil.copytree(apart, prefix, copy_function=shutil.move, dirs_exist_ok=True)
                installed.append((name, str(choice.version)))
            except (*MALFORMED, InstallerError, BadZipFile, zlib.error, AssertionError, shutil.Error) as error:
                notes.append(f"{name}: left out, as its wheel cannot be unpacked ({str(error)[:100]})")
    if site.exists():
        # The mount is read-only, so without this every command would compile all that it imports. Compiling runs none
        # of it, and -I -S keep it off the compiler's own path.
        progress("Compiling to bytecode")
        subprocess.run([host.python(), "-I", "-S", "-m", "compileall", "-qq", "-j0", site], capture_output=True)
    return installed


def _unpack(wheel: Path, prefix: Path, site: Path) -> None:
    places = {"purelib": str(site), "platlib": str(site), "scripts": "bin", "headers": "include", "data": "."}
    destination = SchemeDictionaryDestination(
        {scheme: str(prefix / place) for scheme, place in places.items()},
        interpreter="/usr/bin/python3" if host.system_program("python3") else "/opt/python/bin/python3",
        script_kind="posix",
        overwrite_existing=True,
    )
    with warnings.catch_warnings(action="ignore"), WheelFile.open(wheel) as source:
        installer.install(source, destination, {})
