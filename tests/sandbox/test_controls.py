"""Each control, switched off on purpose, makes the check fail and name it."""

from pathlib import Path

import anyio
import pytest

from sandbox import container, controls, host, promotion
from sandbox.docker import engine, request
from sandbox.docker.container import DockerContainer
from sandbox.interface import Check, Promoted, SandboxError
from tests.support.sandboxing import containers, running_broker, write_tree

pytestmark = [pytest.mark.docker, pytest.mark.anyio]


def asking(change):
    """Change what Docker is asked for."""

    def switch(monkeypatch):
        def changed(*arguments):
            asked = request.container_request(*arguments)
            change(asked["HostConfig"], asked)
            return asked

        monkeypatch.setattr(engine, "container_request", changed)

    return switch


def without(*names):
    return asking(lambda config, _: [config.pop(name) for name in names])


def without_ulimit(name):
    return asking(lambda config, _: config.update(Ulimits=[each for each in config["Ulimits"] if each["Name"] != name]))


def scratch_with(option):
    return asking(lambda config, _: config["Tmpfs"].update({"/scratch": f"{config['Tmpfs']['/scratch']},{option}"}))


def networked(config, asked):
    # The check only lists the interfaces: it sends nothing.
    config["NetworkMode"], asked["NetworkDisabled"] = "host", False


def writable_target(config, _):
    next(mount for mount in config["Mounts"] if mount["Target"] == "/target")["ReadOnly"] = False


def unnoticed(switch):
    """Past the comparison with Docker's record, which would refuse the container before the check could."""

    def both(monkeypatch):
        switch(monkeypatch)
        monkeypatch.setattr(engine, "differences", lambda *_: [])

    return both


def commands_in_group(gid):
    def switch(monkeypatch):
        warden, image = host.users()[0], host.image()
        monkeypatch.setattr(host, "image", lambda: image)
        monkeypatch.setattr(host, "users", lambda: (warden, (warden[0], warden[1] if gid is None else gid)))

    return switch


def patched(owner, name, value):
    return lambda monkeypatch: monkeypatch.setattr(owner, name, value)


def no_clock(monkeypatch):
    collect = DockerContainer._collect
    monkeypatch.setattr(DockerContainer, "_collect", lambda box, stream, output, _: collect(box, stream, output, 60))


def no_killing(monkeypatch):
    """As where a security module denies the signal."""
    monkeypatch.setattr(container, "_WRAPPER", container._WRAPPER.replace("kill -9 -1", "true"))
    monkeypatch.setattr(request, "_WARDEN", request._WARDEN.replace("kill -9 -1", "true"))


def core_limit(size):
    def change(config, _):
        next(each for each in config["Ulimits"] if each["Name"] == "core").update(Soft=size, Hard=size)

    return asking(change)


def engine_says(monkeypatch, **info):
    greet = engine._greet

    async def greeted(*arguments):
        events, real = await greet(*arguments)
        return events, real | info

    monkeypatch.setattr(engine, "_greet", greeted)


SWITCHES = {
    "network": asking(networked),
    "environment": patched(container, "_EMPTY_ENVIRONMENT", ("/usr/bin/env",)),
    "read-only target": unnoticed(asking(writable_target)),
    "read-only root": without("ReadonlyRootfs"),
    "not root": commands_in_group(0),
    "capabilities": without("CapDrop"),
    "no new privileges": without("SecurityOpt"),
    "system call filter": asking(lambda config, _: config["SecurityOpt"].append("seccomp=unconfined")),
    "process isolation": commands_in_group(None),
    "core dumps": core_limit(2),
    "file size": without_ulimit("fsize"),
    "disk space": scratch_with("size=8m"),
    "file count": scratch_with("nr_inodes=1000"),
    "open files": without_ulimit("nofile"),
    "promotion": patched(promotion, "promote", lambda _, __, path, ___: Promoted(path, "", 0)),
    "memory": without("Memory", "MemorySwap"),
    "processes": without("PidsLimit"),
    "no survivors": no_killing,
    "output": patched(container, "FLOOD_FACTOR", 10_000),
    "wall clock": no_clock,
    "cpu": without("NanoCpus"),
}


async def test_every_control_holds_and_has_a_switch_here(shared_state, tmp_path):
    async with running_broker(shared_state, tmp_path, owner="controls") as box:
        controls = await box.ask(Check())
    assert {control.name: control.enforced for control in controls} == dict.fromkeys(SWITCHES, True)


@pytest.mark.parametrize("name", SWITCHES)
async def test_a_control_that_is_off_is_named(shared_state, tmp_path, monkeypatch, name):
    SWITCHES[name](monkeypatch)
    async with running_broker(shared_state, tmp_path, owner="controls") as box:
        controls = await box.ask(Check())
    assert [control.name for control in controls if not control.enforced] == [name]


async def test_nothing_runs_until_the_check_passes(shared_state, tmp_path, monkeypatch):
    SWITCHES["memory"](monkeypatch)
    async with running_broker(shared_state, tmp_path, owner="controls") as box:
        with pytest.raises(SandboxError, match="not enforced: memory"):
            await box.sh("true")
        assert box.broker.counts.started == 0


async def test_a_container_whose_record_differs_is_refused_and_removed(tmp_path, monkeypatch):
    tmp_path.chmod(0o755)
    async with running_broker(tmp_path / "state", tmp_path) as box:
        await box.ask(Check())
        create = engine.Docker._query_json

        def forgetful(client, path, *arguments, data=None, **options):
            data = data.replace(b'"PidsLimit": 256', b'"PidsLimit": 999') if path == "containers/create" else data
            return create(client, path, *arguments, data=data, **options)

        monkeypatch.setattr(engine.Docker, "_query_json", forgetful)
        with pytest.raises(SandboxError, match="PidsLimit is 999, not 256"):
            await box.sh("true")
        assert containers(box.state) == []
        assert box.broker.counts.failed == 1


async def test_where_killing_stops_working_a_timeout_still_ends_the_command(tmp_path, monkeypatch):
    engine_says(monkeypatch, SecurityOptions=["name=apparmor", "name=seccomp,profile=default"])
    async with running_broker(tmp_path / "state", write_tree(tmp_path / "target", {})) as box:
        await box.ask(Check())
        no_killing(monkeypatch)
        with anyio.fail_after(container.PATIENCE_S - 1), pytest.raises(SandboxError, match="cannot be killed"):
            await box.sh("sleep 600", timeout_s=0.2)
        assert containers(box.state) == []
        assert "AppArmor" in (await box.ask(Check()))[-1].evidence
        with pytest.raises(SandboxError, match="not enforced: no survivors"):
            await box.sh("true")


async def test_only_a_core_limit_of_one_stops_a_hosts_handler(shared_state, tmp_path, monkeypatch):
    (pattern := tmp_path / "core_pattern").write_text("|/usr/lib/handler %P")
    monkeypatch.setattr(controls, "_CORE_PATTERN", pattern)
    assert [controls._crashes({"core": [size]}).enforced for size in ("0", "1", "unlimited")] == [False, True, False]
    async with running_broker(shared_state, write_tree(tmp_path / "target", {}), owner="controls") as box:
        assert (await box.sh("grep core /proc/self/limits")).stdout.split()[4:6] == [b"1", b"1"]


def unreadable_target(config, _):
    for file in Path(next(mount for mount in config["Mounts"] if mount["Target"] == "/target")["Source"]).iterdir():
        file.chmod(0)


@pytest.mark.parametrize(
    ("info", "fault", "named"),
    [
        ({"DockerRootDir": "/var/snap/docker/common/var-lib-docker"}, patched(request, "_WARDEN", "exit 1"), "Snap"),
        ({"SecurityOptions": ["name=selinux"]}, asking(unreadable_target), "cannot read the target.*SELinux"),
    ],
)
async def test_advice_names_what_is_known_to_be_in_the_way(shared_state, tmp_path, monkeypatch, info, fault, named):
    engine_says(monkeypatch, **info)
    fault(monkeypatch)
    async with running_broker(shared_state, tmp_path, owner="controls") as box:
        with pytest.raises(SandboxError, match=named):
            await box.ask(Check())
