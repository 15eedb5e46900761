"""What only bubblewrap has: its own switch for each control, its filter, and what it needs of a host."""

import errno
import os
import socket

import pytest

from sandbox import choice, container, docker, host, promotion
from sandbox.bubblewrap import advice, cgroups, engine, request
from sandbox.bubblewrap.container import BubblewrapContainer
from sandbox.interface import Check, Execute, Promoted, SandboxError
from sandbox.procfs import Procfs
from sandbox.settings import Settings
from tests.support.sandboxing import processes, running_broker, write_tree

pytestmark = pytest.mark.anyio


def patched(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def changing(owner, name, change):
    real = getattr(owner, name)
    return patched(owner, name, lambda *arguments: change(real(*arguments)))


def asking(*words, instead=()):
    """Replace some words of bubblewrap's command line. None stands for any word."""

    def change(argv):
        at = next(at for at in range(len(argv)) if all(word in (None, argv[at + n]) for n, word in enumerate(words)))
        put = [argv[at + n] if word is None else word for n, word in enumerate(instead)]
        return [*argv[:at], *put, *argv[at + len(words) :]]

    return changing(request, "command_line", change)


def without_ulimit(name):
    return changing(request, "limiting", lambda argv: [word for word in argv if not word.startswith(f"{name}:")])


def scratch_with(option):
    return changing(request, "limiting", lambda argv: [*argv, f"/scratch:{option}"])


def without_cgroup(controller):
    return changing(cgroups, "_values", lambda values: values | {controller: {}})


def no_clock(monkeypatch):
    collect = BubblewrapContainer._collect
    monkeypatch.setattr(BubblewrapContainer, "_collect", lambda box, output, _: collect(box, output, 60))


def no_killing(monkeypatch):
    monkeypatch.setattr(container, "_WRAPPER", container._WRAPPER.replace("kill -9 -1", "true"))
    monkeypatch.setattr(request, "_WARDEN", request._WARDEN.replace("kill -9 -1", "true"))

    def denied(_):
        raise PermissionError

    monkeypatch.setattr(Procfs, "kill_others", denied)


def root_group(monkeypatch):
    first = host.users()[0]
    monkeypatch.setattr(host, "users", lambda: (first, (first[0], 0)))


# bubblewrap itself always forbids new privileges, so that control has no switch.
SWITCHES = {
    "network": asking("--unshare-net"),  # the check only lists the interfaces: it sends nothing
    "environment": patched(container, "_EMPTY_ENVIRONMENT", ("/usr/bin/env", "EXTRA=1")),
    "read-only target": asking("--ro-bind", None, "/target", instead=("--bind", None, None)),
    "read-only root": asking("--remount-ro", "/"),
    "not root": root_group,
    "capabilities": asking("--clearenv", instead=("--clearenv", "--cap-add", "CAP_CHOWN")),
    "system call filter": asking("--seccomp", None),
    "process isolation": patched(request, "_WARDEN_MODE", "0555"),
    "core dumps": changing(request, "limiting", lambda argv: [word.replace("core:1", "core:2") for word in argv]),
    "file size": without_ulimit("fsize"),
    "disk space": scratch_with("size=8m"),
    "file count": scratch_with("nr_inodes=1000"),
    "open files": without_ulimit("nofile"),
    "promotion": patched(promotion, "promote", lambda _, __, path, ___: Promoted(path, "", 0)),
    "memory": without_cgroup("memory"),
    "processes": without_cgroup("pids"),
    "no survivors": no_killing,
    "output": patched(container, "FLOOD_FACTOR", 10_000),
    "wall clock": no_clock,
    "cpu": without_cgroup("cpu"),
}


@pytest.fixture
def sandbox(shared_state, tmp_path):
    return running_broker(shared_state, write_tree(tmp_path / "target", {}), owner="bubblewrap", on="bubblewrap")


@pytest.mark.bubblewrap
@pytest.mark.parametrize("name", SWITCHES)
async def test_a_control_that_is_off_is_named(sandbox, monkeypatch, name):
    SWITCHES[name](monkeypatch)
    async with sandbox as box:
        controls = await box.ask(Check())
    assert [control.name for control in controls if not control.enforced] == [name]
    assert processes(box.state) == {}


@pytest.mark.bubblewrap
async def test_every_control_holds_and_the_filter_is_a_list_of_what_is_allowed(sandbox):
    script = (
        "import ctypes, resource, socket\n"
        "libc = ctypes.CDLL(None, use_errno=True)\n"
        # io_uring_setup and clone3 have the same numbers on every machine.
        "for call, first in ((libc.syscall, 425), (libc.syscall, 435), (libc.socket, socket.AF_PACKET)):\n"
        "    print(call(first, 0, 0), ctypes.get_errno())\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (50, 50))\n"
        "print(resource.getrlimit(resource.RLIMIT_CORE), resource.getrlimit(resource.RLIMIT_NOFILE))"
    )
    async with sandbox as box:
        controls = await box.ask(Check())
        ran = await box.ask(Execute(lease=box.lease(), argv=("python3", "-c", script)))
    assert {each.name: each.enforced for each in controls} == dict.fromkeys((*SWITCHES, "no new privileges"), True)
    assert ran.stdout.decode().splitlines() == [*[f"-1 {errno.ENOSYS}"] * 3, "(1, 1) (50, 50)"]


@pytest.mark.bubblewrap
async def test_a_warden_that_is_root_on_the_host_is_refused(sandbox, monkeypatch):
    assert engine._is_root(os.getpid()) == (os.geteuid() == 0)
    monkeypatch.setattr(engine, "_is_root", lambda _: True)
    async with sandbox as box:
        with pytest.raises(SandboxError, match="would be root"):
            await box.sh("true")
        assert processes(box.state) == {}


@pytest.mark.bubblewrap
@pytest.mark.parametrize(
    ("said", "setting", "value", "mend"),
    [
        ("setting up uid map: Permission denied", "kernel/apparmor_restrict_unprivileged_userns", 1, "apparmor_parser"),
        ("Creating new namespace failed", "user/max_user_namespaces", 0, "sysctl -w user.max_user_namespaces"),
        ("No permissions to create new namespace", "kernel/unprivileged_userns_clone", 0, "userns_clone=1"),
        ("Cannot mount proc: Operation not permitted", "user/max_user_namespaces", 9, "Most containers"),
        ("Unknown option --perms", "user/max_user_namespaces", 9, "0.5 or later"),
    ],
)
async def test_a_host_that_refuses_is_given_the_command_that_mends_it(
    sandbox, tmp_path, monkeypatch, said, setting, value, mend
):
    monkeypatch.setattr(advice, "_SYSCTLS", write_tree(tmp_path / "sys", {setting: f"{value}\n"}))
    monkeypatch.setattr(request, "command_line", lambda *_: ["/bin/sh", "-c", f"echo bwrap: {said} >&2"])
    async with sandbox as box:
        with pytest.raises(SandboxError, match=f"{said}.*{mend}"):
            await box.ask(Check())


@pytest.mark.parametrize(
    ("setting", "named", "answers", "installed", "chosen"),
    [
        ("auto", False, True, True, "docker"),
        ("auto", False, False, True, "bubblewrap"),
        ("auto", False, False, False, None),
        ("auto", True, False, True, "docker"),
        ("docker", False, False, True, "docker"),
        ("bubblewrap", True, True, True, "bubblewrap"),
    ],
)
def test_the_choice_of_an_engine(home, monkeypatch, setting, named, answers, installed, chosen):
    monkeypatch.setattr(docker, "SOCKET", str(home.with_name("d")))
    monkeypatch.setattr(choice.shutil, "which", lambda _: installed)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{docker.SOCKET}" * named)
    with socket.socket(socket.AF_UNIX) as listener:
        if answers:
            listener.bind(docker.SOCKET)
            listener.listen()
        if chosen:
            assert choice.chosen(Settings(engine=setting)) == chosen
        else:
            with pytest.raises(SandboxError, match=r"no Docker engine answers.*apt install bubblewrap"):
                choice.chosen(Settings(engine=setting))


@pytest.fixture
def unified(tmp_path, monkeypatch):
    """Folders in the shape of a systemd host with cgroup v2, for a process that is in the group at `path`."""

    def enter(path, controllers="cpu memory pids"):
        mounts = f"30 1 0:26 / {tmp_path}/cgroup rw - cgroup2 cgroup2 rw\n"
        write_tree(tmp_path / "self", {"cgroup": f"0::/{path}\n", "mountinfo": mounts})
        return write_tree(tmp_path / "cgroup" / path, {"cgroup.controllers": controllers})

    monkeypatch.setattr(cgroups, "_SELF", tmp_path / "self")
    monkeypatch.setattr(cgroups, "_SYSTEMD", tmp_path)
    monkeypatch.setattr(cgroups.subprocess, "run", lambda argv, **_: enter(f"user@1.service/{argv[8]}"))
    return enter


def test_a_login_asks_systemd_for_a_group_of_its_own(unified):
    login = unified("session-1.scope")
    (parent,) = set(cgroups.parents().values())
    assert (parent.parent.name, (parent / "cgroup.subtree_control").read_text()) == (
        "user@1.service",
        "+cpu +memory +pids",
    )
    assert os.listdir(login) == ["cgroup.controllers"]
    unified(f"user@1.service/{parent.name}/{cgroups._LEAF}")
    assert cgroups.parents()["memory"] == parent


@pytest.mark.parametrize(
    ("path", "uid", "controllers", "mend"),
    [
        ("system.slice/ci.service", 0, "cpu memory pids", "systemd-run --scope -p Delegate=yes"),
        ("system.slice/ci.service", 1, "memory", "Delegate=yes -p User=1 --uid=1"),
        ("user.slice/user@1.service/a.service", 1, "memory pids", "lacks cpu.*systemctl edit user@.service"),
    ],
)
def test_a_group_that_cannot_be_used_is_refused_with_what_mends_it(unified, monkeypatch, path, uid, controllers, mend):
    group = unified(path, controllers)
    monkeypatch.setattr(os, "geteuid", lambda: uid)
    with pytest.raises(SandboxError, match=mend):
        cgroups.parents()
    assert os.listdir(group) == ["cgroup.controllers"]
