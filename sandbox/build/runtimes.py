"""Runtimes and services from conda-forge. Each has a folder of its own, which toolchains share. All of it blocks."""

import json
import os
import re
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from hashlib import sha256
from pathlib import Path
from typing import Any

import yaml
from packaging.version import Version

from sandbox import toolchains
from sandbox.build import programs
from sandbox.build.releases import without_secrets
from sandbox.interface import SandboxError
from sandbox.toolchains import Runtime

CHANNEL = "conda-forge"
# By our name: the channel's package, and the programs that it must bring.
KNOWN = {
    "python": ("python", ("python3",)),
    "node": ("nodejs", ("node",)),
    "postgresql": ("postgresql", ("postgres", "initdb", "pg_ctl", "psql")),
    "redis": ("redis-server", ("redis-server",)),
    "go": ("go-nocgo", ("go",)),
    "java": ("openjdk", ("java",)),
    "php": ("php", ("php",)),
    "ruby": ("ruby", ("ruby",)),
}
_OTHER_NAMES = {"nodejs": "node", "postgres": "postgresql", "golang": "go"}
_INSTALL_S = 1800
# The sandbox has no /dev/shm, and ends a System V segment as soon as nobody has it attached.
_POSTGRESQL = "\ndynamic_shared_memory_type = mmap\n"


class NoSuchVersion(SandboxError):
    """The channel answered, and does not have it."""


def parse(text: str) -> tuple[str, str]:
    """From NAME or NAME=VERSION."""
    found = re.fullmatch(r"([a-z]+)(?:(?:==?|[@:])(\d{1,3}(?:\.\d{1,3}){0,2}))?", text.strip().lower(), re.ASCII)
    if not found or (name := _OTHER_NAMES.get(found[1], found[1])) not in KNOWN:
        raise ValueError(f"{text[:100]!r} is not a runtime: name one of {', '.join(KNOWN)}, as in 'go' or 'python=3.9'")
    return name, found[2] or ""


def begins(version: str, wanted: str) -> bool:
    return not wanted or f"{version}.".startswith(f"{wanted}.")


def kept(state: Path, name: str, wanted: str) -> Runtime | None:
    """The newest of those that earlier builds installed."""
    found = []
    for folder in (state / "runtimes").glob(f"{name}-*"):
        with suppress(ValueError):
            if begins(version := folder.name.split("-")[1], wanted):
                found.append((Version(version), _runtime(name, version, folder)))
    return max(found, key=lambda pair: pair[0])[1] if found else None


def install(state: Path, working: Path, channel: str | None, name: str, wanted: str) -> Runtime:
    """The newest version that begins with `wanted`. Its link scripts are not run, and nor is anything else of it."""
    package, commands = KNOWN[name]
    address, config, env = _settings(channel)
    shutil.rmtree(prefix := working / f"runtime-{name}", ignore_errors=True)
    request = {
        "rattler": str(programs.installed(programs.RATTLER, state / "cache").locate_file("")),
        "config": config,
        "channel": address,
        "spec": f"{package} {wanted}.*" if wanted else package,
        "cache": str(state / "cache" / "conda"),
        "prefix": str(prefix),
        "mounted_at": f"{toolchains.RUNTIMES}/{name}",
    }
    if name == "python":  # neither PyPy nor the build with no global lock, for which few wheels are made
        request["spec"] = rf"python {wanted or 3}.* ^.*_cpython$|^.*_cp3\d+$"
    argv = (sys.executable, "-I", str(Path(__file__).with_name("conda.py")))
    try:
        done = subprocess.run(
            argv, input=json.dumps(request), env=env, capture_output=True, text=True, timeout=_INSTALL_S, umask=0o022
        )
    except subprocess.TimeoutExpired:
        raise SandboxError(f"{CHANNEL} did not deliver it within {_INSTALL_S} s") from None
    if done.returncode:
        why = re.sub(r"/t/[^/]+/", "/", without_secrets(" ".join(done.stderr.split())))[:300]
        if why.startswith("SolverError"):
            raise NoSuchVersion(f"{CHANNEL} has no {name} {wanted}".strip() + " for this machine")
        raise SandboxError(f"{CHANNEL} cannot be used ({why}): try again, or set conda_channel under [sandbox]")
    version, packages = json.loads(done.stdout)
    if missing := [command for command in commands if not os.path.lexists(prefix / "bin" / command)]:
        raise SandboxError(f"the package {package} of {CHANNEL} has no {missing[0]}")
    _fit_to_the_sandbox(prefix)
    toolchains.open_to_all(prefix)
    version = re.sub(r"[^\w.]", ".", version)
    folder = state / "runtimes" / f"{name}-{version}-{sha256(' '.join(packages).encode()).hexdigest()[:12]}"
    folder.parent.mkdir(exist_ok=True)
    try:
        prefix.rename(folder)
    except OSError:
        if not folder.exists():
            raise
    return _runtime(name, version, folder)


def _fit_to_the_sandbox(prefix: Path) -> None:
    for sample in prefix.glob("share/**/postgresql.conf.sample"):
        text = sample.read_text()
        sample.unlink()  # it is a hard link into the cache
        sample.write_text(text + _POSTGRESQL)
    # Bytecode records its source's time, which packaging may change. On a read-only mount, every command would then
    # compile the standard library again.
    for compiled in prefix.glob("lib/python3*/**/__pycache__/*.pyc"):
        with suppress(OSError, struct.error), compiled.open("rb") as file:
            _, hashed, time, size = struct.unpack("<4I", file.read(16))
            source = compiled.parent.with_name(compiled.name.partition(".")[0] + ".py")
            if not hashed and source.lstat().st_size == size:
                os.utime(source, (time, time), follow_symlinks=False)


def _runtime(name: str, version: str, folder: Path) -> Runtime:
    return Runtime(name, version, folder.name, KNOWN[name][1])


def _settings(channel: str | None) -> tuple[str, str, dict[str, str]]:
    """From the operator's conda and mamba: the channel, py-rattler's configuration, and its variables."""
    env, home = dict(os.environ), Path.home()
    user = Path(env.get("XDG_CONFIG_HOME") or home / ".config")
    roots = [Path(env[name]) for name in ("CONDA_ROOT", "MAMBA_ROOT_PREFIX") if env.get(name)]
    folders = (Path("/etc/conda"), Path("/var/lib/conda"), *roots, user / "conda", home / ".conda")
    paths = [folder / name for folder in folders for name in (".condarc", "condarc")]
    paths += [home / ".condarc", home / ".mambarc", *(Path(env[n]) for n in ("CONDARC", "MAMBARC") if env.get(n))]
    values: dict[str, Any] = {}
    for path in filter(os.path.isfile, paths):
        try:
            values |= yaml.safe_load(os.path.expandvars(path.read_text())) or {}
        except (yaml.YAMLError, ValueError, TypeError, OSError) as error:
            raise SandboxError(f"{path} cannot be read ({type(error).__name__})") from None
    for key in ("channel_alias", "ssl_verify", "channels"):
        if value := env.get(f"CONDA_{key.upper()}") or env.get(f"MAMBA_{key.upper()}"):
            values[key] = value.split(",") if key == "channels" else value
    try:
        listed = [each for each in values.get("channels") or () if each.rstrip("/").endswith(f"/{CHANNEL}")]
        listed += (values.get("mirrored_channels") or {}).get(CHANNEL, [])
        for base in ((values.get("custom_channels") or {}).get(CHANNEL), values.get("channel_alias")):
            listed += [f"{base.rstrip('/')}/{CHANNEL}"] if base else []
        env |= {f"{scheme}_proxy".upper(): str(at) for scheme, at in (values.get("proxy_servers") or {}).items()}
    except (AttributeError, TypeError):
        raise SandboxError("conda's settings of channels or proxies are not in conda's own form") from None
    verify = str(values.get("ssl_verify", True))
    if os.path.exists(path := Path(verify).expanduser()):
        env["SSL_CERT_DIR" if path.is_dir() else "SSL_CERT_FILE"] = str(path)
    elif bundle := env.get("REQUESTS_CA_BUNDLE") or env.get("CURL_CA_BUNDLE"):
        env["SSL_CERT_FILE"] = bundle
    config = 'tls-root-certs = "system"\n' + "tls-no-verify = true\n" * (verify.lower() in ("false", "no", "off", "0"))
    return channel or next(iter(listed), CHANNEL), config, env
