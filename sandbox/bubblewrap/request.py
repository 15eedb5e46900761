"""What bubblewrap is asked for."""

import io
import os
import sys
import tarfile
from collections.abc import Callable, Iterator
from pathlib import Path

from sandbox import host
from sandbox.bubblewrap import namespaces
from sandbox.engine import SCRATCH, TARGET, TMP_BYTES, TMP_FILES, Spec, ulimits
from sandbox.interface import Limits

_ISOLATION = (
    *("--unshare-user", "--unshare-pid", "--unshare-net", "--unshare-ipc", "--unshare-uts", "--unshare-cgroup-try"),
    *("--die-with-parent", "--as-pid-1", "--new-session", "--clearenv", "--hostname", "sandbox", "--chdir", "/"),
)
_MASKED = ("/proc/keys", "/proc/key-users", "/proc/timer_list", "/proc/sched_debug")

# The container's first process. For each line on its socket, it runs that, kills every other process and answers with
# the status. It ends with its socket or with us, and the kernel then ends the rest.
_WARDEN = """
[ $$ = 1 ] || exit
exec 3>&2 2>/dev/null
trap '' INT
newline='
'
run() { (trap - INT; exec "$@" </dev/null 2>&3 3>&-); }
echo 0 >&0
while IFS= read -r line; do eval "$line"; status=$?; kill -9 -1; echo $status >&0; done
"""
# Commands have the warden's ids. They cannot trace it, or open its socket, because it runs a file that it cannot read.
_WARDEN_SHELL, _WARDEN_MODE = "/opt/warden/sh", "0111"


def line(argv: list[str]) -> bytes:
    """Has the warden run `argv`."""
    words = (word.replace("'", "'\\''").replace("\n", "'\"$newline\"'") for word in argv)
    return ("run '" + "' '".join(words) + "'\n").encode()


def command_line(
    program: str, spec: Spec, mounts: list[tuple[str, str]], options: list[str], carry: Callable[[bytes], str]
) -> list[str]:
    """`carry` gives the number of an inherited descriptor that holds some bytes. This blocks."""
    mounts = [*spec.environment.mounts, (spec.target, TARGET), *mounts]
    staged = [] if os.geteuid() else [path for path, _ in mounts]
    launcher = _script("launch", *host.users()[0], len(staged), *staged)
    if staged:
        mounts = [(f"{namespaces.STAGE}/{number}", at) for number, (_, at) in enumerate(mounts)]
    uid, gid = host.users()[1]
    return [
        *(*launcher, program, *_ISOLATION, *options, "--uid", str(uid), "--gid", str(gid)),
        *_root(carry),
        *_mounts(mounts, spec.environment.hidden),
        *(_WARDEN_SHELL, "-c", _WARDEN),
    ]


def limiting(pid: int, limits: Limits) -> list[str]:
    """The command that limits a warden that has started. bubblewrap has no option for a file count."""
    return _script(
        *("limit", pid, *(f"{name}:{value}" for name, value in ulimits(limits).items())),
        f"{SCRATCH}:size={limits.scratch_bytes},nr_inodes={limits.scratch_files}",
        f"/tmp:size={TMP_BYTES},nr_inodes={TMP_FILES}",
    )


def _script(*arguments: object) -> list[str]:
    return [sys.executable, "-I", "-S", namespaces.__file__, *map(str, arguments)]


def _root(carry: Callable[[bytes], str]) -> Iterator[str]:
    """What Docker has as the host toolchain's image, and the warden's shell."""
    with tarfile.open(fileobj=io.BytesIO(host.image()[1])) as image:
        for entry in image:
            if entry.issym():
                yield from ("--symlink", entry.linkname, f"/{entry.name}")
            elif file := image.extractfile(entry):
                yield from ("--perms", f"{entry.mode:04o}", "--file", carry(file.read()), f"/{entry.name}")
            else:
                yield from ("--dir", f"/{entry.name}")
    yield from ("--dir", os.path.dirname(_WARDEN_SHELL))
    yield from ("--perms", _WARDEN_MODE, "--file", carry(Path("/bin/sh").read_bytes()), _WARDEN_SHELL)


def _mounts(mounts: list[tuple[str, str]], hidden: tuple[str, ...]) -> Iterator[str]:
    steps: list[tuple[str, ...]] = [("--proc", "/proc"), ("--dev", "/dev")]
    steps += [("--perms", "1777", "--tmpfs", at) for at in (SCRATCH, "/tmp")]
    steps += [("--ro-bind", "/dev/null", at) for at in _MASKED if os.path.exists(at)]
    steps += [("--ro-bind", path, at) for path, at in mounts]
    steps += [("--tmpfs", at) for at in hidden]
    for step in sorted(steps, key=lambda step: step[-1].count("/")):  # so that none covers one below it
        yield from step
    for at in (*hidden, "/dev", "/"):
        yield from ("--remount-ro", at)
