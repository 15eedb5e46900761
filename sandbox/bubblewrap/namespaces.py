"""The two steps that bubblewrap cannot take itself. Each changes namespaces, so it needs a process of its own.

Run as a script, before any target code. It starts with every container, so it imports little.
"""

import ctypes
import fcntl
import os
import resource
import signal
import sys

_NEW_MOUNTS, _NEW_IPC, _NEW_USERS = 0x20000, 0x8000000, 0x10000000
_NO_SUID, _NO_DEVICES, _REMOUNT, _BIND, _RECURSIVE, _FOLLOWER = 0x2, 0x4, 0x20, 0x1000, 0x4000, 0x80000
_OWNING_USERS = 0xB701  # NS_GET_USERNS
_AMBIENT, _CLEAR_ALL = 47, 4  # PR_CAP_AMBIENT, of capabilities
STAGE = "/tmp"


def _call(name: str, *arguments: object) -> None:
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(f"{name}: {os.strerror(ctypes.get_errno())}")


def _mount(source: str, at: str, flags: int, kind: str = "", options: str = "") -> None:
    _call("mount", os.fsencode(source), os.fsencode(at), kind.encode(), ctypes.c_ulong(flags), options.encode())


def launch(uid: str, gid: str, count: str, *rest: str) -> None:
    """Run a program with none of our privileges or ignored signals. Only root gives `count` paths before it."""
    paths, argv = rest[: int(count)], rest[int(count) :]
    if os.geteuid() == 0:
        _stage(paths)
        os.setgroups([])
        os.setgid(int(gid))
        os.setuid(int(uid))
    _call("prctl", *map(ctypes.c_ulong, (_AMBIENT, _CLEAR_ALL, 0, 0, 0)))  # a service may have some, to read targets
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    os.umask(0o022)
    os.execve(argv[0], argv, {})


def _stage(paths: tuple[str, ...]) -> None:
    """Show the paths, however private their folders, at STAGE/0 and so on, to this process and its children."""
    _call("unshare", _NEW_MOUNTS)
    _mount("", "/", _RECURSIVE | _FOLLOWER)
    sources = [os.open(path, os.O_PATH) for path in paths]
    _mount("stage", STAGE, _NO_SUID | _NO_DEVICES, "tmpfs", "mode=755")
    for number, source in enumerate(sources):
        origin, at = f"/proc/self/fd/{source}", f"{STAGE}/{number}"
        (os.mkdir if os.path.isdir(origin) else os.mknod)(at)
        _mount(origin, at, _BIND | _RECURSIVE)


def limit(pid: str, *settings: str) -> None:
    """Set a warden's limits. A setting is NAME:NUMBER for a resource, or PATH:OPTIONS for a tmpfs."""
    mounts, ipc = (os.open(f"/proc/{pid}/ns/{kind}", os.O_RDONLY) for kind in ("mnt", "ipc"))
    sysctls = os.open("/proc/sys/kernel", os.O_PATH)
    # Whoever made a user namespace has every capability in it.
    _call("setns", fcntl.ioctl(mounts, _OWNING_USERS), _NEW_USERS)
    _call("setns", mounts, _NEW_MOUNTS)
    _call("setns", ipc, _NEW_IPC)
    for name, value in (setting.split(":") for setting in settings):
        if name.startswith("/"):
            _mount("", name, _REMOUNT | _NO_SUID | _NO_DEVICES, options=value)
            continue
        kind = getattr(resource, f"RLIMIT_{name.upper()}")
        hard = resource.getrlimit(kind)[1]  # nobody may pass it, and being stricter than asked is safe
        resource.prlimit(int(pid), kind, (int(value) if hard < 0 else min(int(value), hard),) * 2)
    try:
        os.setuid(0)  # the namespace's own root, who is the sandbox's user
        os.write(os.open("shm_rmid_forced", os.O_WRONLY, dir_fd=sysctls), b"1")  # shared memory goes with its command
    except OSError:
        return  # before Linux 5.19 it stays until the container goes, within the memory limit


if __name__ == "__main__":
    try:
        (limit if sys.argv[1] == "limit" else launch)(*sys.argv[2:])
    except OSError as error:
        sys.exit(str(error))
