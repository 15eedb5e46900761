"""The host's toolchain: an image of empty folders, and the host's programs mounted into it read-only."""

import ctypes
import io
import os
import shutil
import sys
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

from sandbox.engine import Environment
from sandbox.interface import Toolchain
from sandbox.settings import HOST

_SYSTEM_PATH = "/usr/local/bin:/usr/bin:/bin"
_TOP_FOLDERS = ("bin", "sbin", "lib", "lib32", "lib64")
_SHARED = ("/usr", "/etc/alternatives", "/etc/ld.so.cache")
# Where package managers and locally built services keep their settings, tokens included.
_PRIVATE = ("/usr/etc", "/usr/local/etc", "/usr/local/var", "/usr/local/src", "/usr/src")
_NOBODY = 65534


def users() -> tuple[tuple[int, int], tuple[int, int]]:
    """(uid, gid) of a container's first process, and of its commands.

    The first process is ourselves, unless we are root, which is what lets us open its scratch. Commands share its
    uid, so that it can kill them and we can read their files, but not its gid, so that they cannot trace it. Under
    bubblewrap, all have the first pair on the host and see the second.
    """
    uid, gid = (os.geteuid(), os.getegid()) if os.geteuid() else (_NOBODY, _NOBODY - 1)
    return (uid, gid), (uid, _NOBODY - 1 if gid == _NOBODY else _NOBODY)


@contextmanager
def sandbox_user() -> Iterator[None]:
    """Make files as commands do, in this thread alone. Root could make none in a user namespace that lacks root."""
    if os.geteuid():
        yield
        return
    libc, (uid, gid) = ctypes.CDLL(None), users()[0]
    old_gid, old_uid = libc.setfsgid(gid), libc.setfsuid(uid)
    try:
        yield
    finally:
        libc.setfsuid(old_uid)
        libc.setfsgid(old_gid)


def system_program(name: str) -> Path | None:
    """The program, if mounting /usr brings it along."""
    found = shutil.which(name, path=_SYSTEM_PATH)
    real = Path(found).resolve() if found else None
    return real if real and real.parts[1] in ("usr", *_TOP_FOLDERS) else None


def python() -> Path:
    """Where the host keeps the interpreter that is `python3` in the sandbox."""
    return system_program("python3") or Path(sys.executable).resolve()


def image() -> tuple[str, bytes]:
    """The image's name, which changes with its content, and its tar file."""
    uid, gid = users()[1]
    files = {
        "etc/passwd": f"root:x:0:0::/:/bin/false\nsandbox:x:{uid}:{gid}::/scratch:/bin/sh\n",
        "etc/group": f"root:x:0:\nsandbox:x:{gid}:\n",
        "etc/nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
        "opt/bin/python": '#!/bin/sh\nexec python3 "$@"\n',
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:

        def add(name: str, kind: bytes, mode: int = 0o755, content: bytes = b"", link: str = "") -> None:
            entry = tarfile.TarInfo(name)
            entry.type, entry.mode, entry.size, entry.linkname = kind, mode, len(content), link
            tar.addfile(entry, io.BytesIO(content))

        for name in ("usr", "etc", "etc/alternatives", "opt", "opt/bin", "target", "scratch", "tmp"):
            add(name, tarfile.DIRTYPE, 0o1777 if name in ("scratch", "tmp") else 0o755)
        for name in _TOP_FOLDERS:
            if os.path.islink(f"/{name}"):
                add(name, tarfile.SYMTYPE, link=os.readlink(f"/{name}"))
        for name, text in files.items():
            add(name, tarfile.REGTYPE, content=text.encode())
    return f"vulnhunt-host:{sha256(buffer.getvalue()).hexdigest()[:12]}", buffer.getvalue()


def environment(state: Path) -> Environment:
    """The host's environment, with no inventory yet."""
    real_top = [f"/{name}" for name in _TOP_FOLDERS if not os.path.islink(f"/{name}")]
    java = sorted(map(str, Path("/etc").glob("java-*-openjdk")))
    mounts = [(path, path) for path in (*_SHARED, *real_top, *java) if os.path.exists(path)]
    env = {"PATH": f"/opt/python/bin:/opt/bin:{_SYSTEM_PATH}:/usr/local/go/bin"}
    # Only the programs and their libraries: the rest of a prefix such as ~/.local is nobody's business.
    if system_program("python3") is None:
        mounts += [(str(python()), "/opt/python/bin/python3"), (f"{sys.base_prefix}/lib", "/opt/python/lib")]
        env["LD_LIBRARY_PATH"] = "/opt/python/lib"
    if system_program("node") is None and (node := shutil.which("node")):
        mounts.append((os.path.realpath(node), "/opt/bin/node"))
    hidden = [path for path in _PRIVATE if os.path.isdir(path) and not os.path.islink(path)]
    if state.is_relative_to("/usr") and not any(state.is_relative_to(path) for path in hidden):
        hidden.append(str(state.parent if len(state.parts) > 4 else state))
    return Environment(
        toolchain=Toolchain(name=HOST),
        image=image()[0],
        mounts=tuple(mounts),
        hidden=tuple(hidden),
        env=tuple(env.items()),
    )


def stamp() -> str:
    """Changes when programs or Python packages are installed on the host."""
    folders = [Path(folder) for folder in _SYSTEM_PATH.split(":")]
    for prefix in ("/usr", "/usr/local", sys.base_prefix):
        folders += sorted(Path(prefix).glob("lib*/python3*/*-packages"))
    return repr([(str(folder), folder.stat().st_mtime_ns) for folder in folders if folder.exists()])
