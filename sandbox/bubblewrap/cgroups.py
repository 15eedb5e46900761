"""The control groups that limit a container's memory, processes and CPU, made below our own. All of it blocks."""

import errno
import os
import re
import secrets
import shlex
import subprocess
import time
from contextlib import ExitStack, suppress
from pathlib import Path

from sandbox.interface import Limits, SandboxError
from sandbox.owners import lock

CONTROLLERS = ("cpu", "memory", "pids")
_SELF, _SYSTEMD = Path("/proc/self"), Path("/run/systemd/system")
_LEAF = "vulnhunt.self"  # under cgroup v2, a group that has limited children may hold no process
_NAME = re.compile(r"vulnhunt\.[0-9a-f]{16}")
_PERIOD_US = 100_000
_REFUSED = "the limits on memory, processes and CPU cannot be enforced"


def parents() -> dict[str, Path]:
    """For each controller, the group in which we can make others. Raises `SandboxError` with what would mend it."""
    own = _own()
    if not set(CONTROLLERS) <= own.keys():
        if "" not in own or own.keys() & set(CONTROLLERS):
            raise SandboxError(f"{_REFUSED}: mount the cgroup controllers {', '.join(CONTROLLERS)}, or use Docker")
        return dict.fromkeys(CONTROLLERS, _unified(own[""]))
    given = {name: own[name] / f"vulnhunt.user-{os.geteuid()}" for name in CONTROLLERS}
    found = {name: own[name] if os.access(own[name], os.W_OK) else given[name] for name in CONTROLLERS}
    if missing := [str(folder) for folder in found.values() if not os.access(folder, os.W_OK)]:
        command = f"sudo install -d -o {os.geteuid()} {shlex.join(dict.fromkeys(missing))}"
        raise SandboxError(f"{_REFUSED} without control groups of your own. Make them with `{command}`")
    return found


def _own() -> dict[str, Path]:
    """Our group for each controller of cgroup v1, and for "" under v2."""
    paths: dict[str, Path] = {}
    for row in (_SELF / "cgroup").read_text().splitlines():
        _, names, path = row.split(":", 2)
        paths |= dict.fromkeys(names.split(","), Path(path))
    own = {}
    for row in (_SELF / "mountinfo").read_text(errors="replace").splitlines():
        mount, _, system = row.partition(" - ")
        (root, at), (kind, *_, options) = mount.split()[3:5], system.split()
        for name in {"cgroup": options.split(","), "cgroup2": [""]}.get(kind, ()):
            if name in paths and paths[name].is_relative_to(root):
                own[name] = at / paths[name].relative_to(root)
    return own


def _unified(own: Path) -> Path:
    if own.name == _LEAF:
        own = own.parent
    # systemd's groups are its own unless it delegates them. A service stays where its manager can stop it.
    elif _SYSTEMD.exists() and not _delegated(own):
        if own.suffix == ".scope" and (scope := _new_scope()):
            own = scope
        elif os.geteuid() == 0:
            raise _undelegated(own)
    try:
        if lacking := sorted(set(CONTROLLERS) - set((own / "cgroup.controllers").read_text().split())):
            raise _undelegated(own, lacking if os.access(own, os.W_OK) else [])
        _enable(own)
    except OSError:
        raise _undelegated(own) from None
    return own


def _delegated(group: Path) -> bool:
    for mark in ("user.delegate", "trusted.delegate"):
        with suppress(OSError):
            return os.getxattr(group, mark) == b"1"
    return False


def _new_scope() -> Path | None:
    """Have systemd move this process into a group that it delegates, as `systemd-run --scope` would have."""
    name = f"vulnhunt-{secrets.token_hex(8)}.scope"
    call = (
        f"busctl {'--user' if os.geteuid() else '--system'} call org.freedesktop.systemd1 /org/freedesktop/systemd1 "
        f"org.freedesktop.systemd1.Manager StartTransientUnit ssa(sv)a(sa(sv)) {name} fail "
        f"3 PIDs au 1 {os.getpid()} Delegate b true CollectMode s inactive-or-failed 0"
    )
    with suppress(OSError, subprocess.SubprocessError):
        subprocess.run(call.split(), stdin=subprocess.DEVNULL, capture_output=True, check=True, timeout=20)
        for _ in range(500):
            if (own := _own()[""]).name == name:
                return own
            time.sleep(0.02)
    return None


def _enable(own: Path) -> None:
    for tries_left in range(10, -1, -1):  # a process may fork while it is being moved
        try:
            (own / "cgroup.subtree_control").write_text(" ".join(f"+{name}" for name in CONTROLLERS))
            return
        except OSError as error:
            if error.errno != errno.EBUSY or not tries_left:
                raise
        (own / _LEAF).mkdir(exist_ok=True)
        for pid in (own / "cgroup.procs").read_text().split():
            with suppress(ProcessLookupError):
                (own / _LEAF / "cgroup.procs").write_text(pid)


def _undelegated(own: Path, lacking: list[str] | None = None) -> SandboxError:
    if not _SYSTEMD.exists():
        advice = f"Start vulnhunt in a group that it may write to and that has {', '.join(CONTROLLERS)}, or use Docker"
    elif lacking and "/user@" in str(own):
        advice = (
            "Run `sudo systemctl edit user@.service`, add `Delegate=cpu memory pids` under `[Service]`, "
            "and log in again"
        )
    else:
        # --uid decides who runs the command, and User= who owns its group.
        user = f" -p User={os.geteuid()} --uid={os.geteuid()} --gid={os.getegid()}" if os.geteuid() else ""
        advice = (
            f"Put `sudo -E systemd-run --scope -p Delegate=yes{user}` before the command, "
            "or `Delegate=yes` in its service's unit"
        )
    fault = f"lacks {', '.join(lacking)}" if lacking else "is not delegated to vulnhunt"
    return SandboxError(f"{_REFUSED}, because the control group {own} {fault}. {advice}")


def _values(limits: Limits, unified: bool) -> dict[str, dict[str, object]]:
    quota_us = max(round(limits.cpus * _PERIOD_US), 1000)
    if unified:
        cpu: dict[str, object] = {"max": f"{quota_us} {_PERIOD_US}"}
        memory: dict[str, object] = {"max": limits.memory_bytes, "swap.max": 0}
    else:
        cpu = {"cfs_period_us": _PERIOD_US, "cfs_quota_us": quota_us}
        memory = {"limit_in_bytes": limits.memory_bytes, "memsw.limit_in_bytes": limits.memory_bytes, "swappiness": 0}
    return {"cpu": cpu, "memory": memory, "pids": {"max": limits.processes}}


def confine(pid: int, limits: Limits, above: dict[str, Path], resources: ExitStack) -> list[str]:
    """Move a process into new groups, and name them. Closing `resources` removes them once it has ended."""
    groups = {parent: _make(parent, resources) for parent in dict.fromkeys(above.values())}
    for controller, values in _values(limits, (above["memory"] / "cgroup.controllers").exists()).items():
        for key, value in values.items():
            file = groups[above[controller]] / f"{controller}.{key}"
            if "sw" not in key or file.exists():  # a kernel may keep no account of swap
                file.write_text(str(value))
    for group in groups.values():
        (group / "cgroup.procs").write_text(str(pid))
    return list(map(str, groups.values()))


def _make(parent: Path, resources: ExitStack) -> Path:
    while True:  # another's sweep may come between making and locking
        (group := parent / f"vulnhunt.{secrets.token_hex(8)}").mkdir()
        if (held := lock(group)) is not None:
            resources.callback(os.close, held)
            resources.callback(_remove, group)
            return group


def _remove(group: Path) -> None:
    with suppress(OSError):  # one that still holds a process is left to the next sweep
        group.rmdir()


def sweep(above: dict[str, Path]) -> None:
    """Remove the empty groups that killed processes left. A live one holds a lock on each of its own."""
    for parent in set(above.values()):
        for group in parent.iterdir():
            with suppress(OSError):
                if _NAME.fullmatch(group.name) and (held := lock(group)) is not None:
                    _remove(group)
                    os.close(held)
