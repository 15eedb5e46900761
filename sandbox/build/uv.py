"""Running uv so that it runs nothing else. All of it blocks.

uv runs a `setup.py` in spite of `--no-build` if a requirements file holds `-e` or `--no-binary`. So it gets only
files that we wrote from parsed requirements, in a folder of our own, with none of its own settings. The only
interpreter that it starts is ours: the sandbox's is described to it by version.
"""

import os
import re
import subprocess
import sys
import tomllib
from collections.abc import Iterable, Mapping
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory

from msgspec import Struct
from packaging.version import Version

from sandbox.build import programs
from sandbox.build.pip_settings import PipSettings
from sandbox.build.releases import ADVICE, without_secrets
from sandbox.interface import SandboxError

_UV_S = 1800
_TROUBLE = re.compile(r"error sending request|Request failed after|status server error|\((401|407|429) |No space left")


class Refusal(Exception):
    """uv's own words for why these packages cannot be had."""


class Chosen(Struct, frozen=True):
    version: Version
    hashes: tuple[str, ...]
    size: int


class Uv:
    """`built` is a folder of wheels that count as the index's."""

    def __init__(self, pip: PipSettings, cache: Path, working: Path) -> None:
        home = Path(str(programs.installed(programs.UV, cache).locate_file("")))
        # Where pip puts programs with --target, and in an environment.
        places = [folder / "bin" / "uv" for folder in (home, *home.parents[:3])]
        self._program = next((place for place in places if place.is_file()), places[0])
        self._working, self.built = working, working / "built"
        self.built.mkdir()
        self._flags = ["--no-index"] * pip.no_index
        # Addresses may hold passwords, which a command line would show to every user.
        settings = {
            "UV_CACHE_DIR": str(cache / "uv"),
            "UV_DEFAULT_INDEX": None if pip.no_index else pip.index,
            "UV_INDEX": None if pip.no_index else " ".join(pip.extra_indexes),
            "UV_FIND_LINKS": ",".join(link.replace(",", "%2C") for link in (self.built.as_uri(), *pip.find_links)),
            "UV_INSECURE_HOST": " ".join(pip.trusted_hosts),
            "UV_HTTP_TIMEOUT": str(round(pip.timeout_s)),
            "SSL_CERT_FILE": pip.cert,
            "SSL_CLIENT_CERT": pip.client_cert,
            **dict.fromkeys(("HTTP_PROXY", "HTTPS_PROXY"), pip.proxy),
        }
        self._env = {name: value for name, value in os.environ.items() if not name.startswith("UV_")}
        self._env |= {name: value for name, value in settings.items() if value}

    def resolve(
        self,
        python: Version,
        lists: Mapping[str, Iterable[str]],
        before: datetime | None,
        exceptions: Mapping[str, datetime | None],
    ) -> dict[str, Chosen]:
        """`lists` holds requirements, constraints, overrides and excludes. No file uploaded after `before` is used,
        except that the packages in `exceptions` have their own date, or none."""
        flags = ["--format=pylock.toml"]
        if before:
            flags.append(f"--exclude-newer={before.isoformat()}")
            flags += [
                f"--exclude-newer-package={name}={at.isoformat() if at else 'false'}" for name, at in exceptions.items()
            ]
        chosen = {}
        for package in tomllib.loads(self._run("compile", python, lists, flags)).get("packages", ()):
            wheels = package.get("wheels", ())
            hashes = [wheel.get("hashes", {}).get("sha256") for wheel in wheels]
            size = min((wheel.get("size", 0) for wheel in wheels), default=0)
            chosen[package["name"]] = Chosen(Version(package["version"]), tuple(hashes) if all(hashes) else (), size)
        return chosen

    def install(self, python: Version, chosen: Mapping[str, Chosen], folder: Path) -> None:
        """Files are hard links into the cache, so toolchains share them."""
        lines = [
            " ".join((f"{name}=={each.version}", *(f"--hash=sha256:{one}" for one in each.hashes if one.isalnum())))
            for name, each in chosen.items()
        ]
        self._run("install", python, {"requirements": lines}, ["--no-deps", f"--target={folder}"])

    def _run(self, verb: str, python: Version, lists: Mapping[str, Iterable[str]], flags: list[str]) -> str:
        argv = [str(self._program), "pip", verb, *flags, *self._flags, f"--python-version={python}"]
        argv += ["--no-build", "--no-config", "--no-python-downloads", f"--python={sys.executable}"]
        argv += ["--system-certs", "--quiet", "--color=never"]
        with TemporaryDirectory(dir=self._working) as folder:
            for kind, lines in lists.items():
                Path(folder, f"{kind}.txt").write_text("\n".join(lines))
                argv.append(f"{kind}.txt" if (verb, kind) == ("compile", "requirements") else f"--{kind}={kind}.txt")
            try:
                done = subprocess.run(argv, cwd=folder, env=self._env, input=b"", capture_output=True, timeout=_UV_S)
            except (subprocess.TimeoutExpired, OSError) as error:
                raise SandboxError(f"uv did not start, or finish within {_UV_S} s ({type(error).__name__})") from None
        if done.returncode:
            complaint = without_secrets(" ".join(done.stderr.decode(errors="replace").split()))
            if _TROUBLE.search(complaint):
                raise SandboxError(f"the package index cannot be used ({complaint[:300]}): {ADVICE}")
            raise Refusal(complaint)
        return done.stdout.decode()
