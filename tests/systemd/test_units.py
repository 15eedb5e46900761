"""The unit files before systemd's own tools, and the daemon before its protocols."""

import functools
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from sandbox.bubblewrap import cgroups
from tests.support.daemons import Installation, target, until
from vulnhunt.cli.targets import read_targets
from vulnhunt.service import config

UNITS = Path(__file__).parents[2] / "systemd"

pytestmark = pytest.mark.needs("systemd-analyze")


def output(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


def test_the_units_verify_without_a_warning(tmp_path):
    for unit in (*UNITS.glob("*.service"), *UNITS.glob("*.socket"), *UNITS.glob("*.timer")):
        (tmp_path / unit.name).write_text(unit.read_text().replace("/opt/vulnhunt/bin/vulnhunt", sys.executable))
    assert len(units := [str(each).replace("@.", "@2.") for each in tmp_path.iterdir()]) == 5
    assert "vulnhunt" not in output("systemd-analyze", "verify", *units)


def test_a_further_daemon_differs_only_in_its_folders_and_its_socket():
    first, further = (
        set(re.findall(r"^\w+=.*", (UNITS / name).read_text().partition("[Service]")[2], re.M))
        for name in ("vulnhunt.service", "vulnhunt@.service")
    )
    assert {line.partition("=")[0] for line in first - further} == {"EnvironmentFile", "StateDirectory", "Also"}
    own = {line.partition("=")[0] for line in further - first if "%i" in line}
    assert own == {"Environment", "RuntimeDirectory", "StateDirectory"}


@pytest.mark.parametrize("name", ["vulnhunt.service", "vulnhunt-sweep.service"])
def test_the_exposure_is_at_most_3(name):
    report = output("systemd-analyze", "security", "--offline=true", UNITS / name)
    assert float(re.search(rf"exposure level for {name}: ([\d.]+)", report)[1]) <= 3.0


def test_the_drop_in_for_docker_brings_it_below_2(tmp_path):
    unit = tmp_path / "vulnhunt.service"
    unit.write_text((UNITS / unit.name).read_text().replace("/opt/vulnhunt/bin/vulnhunt", sys.executable))
    shutil.copy(UNITS / "vulnhunt.socket", tmp_path)
    (tmp_path / "vulnhunt.service.d").mkdir()
    shutil.copy(UNITS / "docker.conf", tmp_path / "vulnhunt.service.d")
    assert "vulnhunt" not in output("systemd-analyze", "verify", unit)
    report = output("systemd-analyze", "security", "--offline=true", unit)
    assert float(re.search(r"exposure level for vulnhunt.service: ([\d.]+)", report)[1]) < 2.0


def test_the_hardening_leaves_what_the_sandbox_needs():
    settings = re.findall(r"^(\w+)=(.*)", (UNITS / "vulnhunt.service").read_text(), re.M)
    hiding = {"PrivateUsers", "PrivatePIDs", "DynamicUser", "RootDirectory", "BindPaths", "TemporaryFileSystem"}
    hiding |= {"ProtectKernelTunables", "ProtectKernelLogs", "ProtectHostname", "ProcSubset", "ProtectControlGroups"}
    assert not (hiding | {"MemoryDenyWriteExecute", "RestrictSUIDSGID"}) & dict(settings).keys()
    assert dict(settings)["Delegate"].split() == list(cgroups.CONTROLLERS)

    @functools.cache
    def calls(group):
        names = re.findall(r"^ +(@?[\w-]+)$", output("systemd-analyze", "syscall-filter", group), re.M)
        return {call for name in names for call in (calls(name) if name.startswith("@") else [name])}

    allowed = set()
    for value in (value for key, value in settings if key == "SystemCallFilter"):
        named = {call for name in value.lstrip("~").split() for call in (calls(name) if "@" in name else [name])}
        allowed = allowed - named if value.startswith("~") else allowed | named
    assert {"memfd_create", "prlimit64", "flock", "getxattr", "pidfd_open", "pidfd_send_signal"} <= allowed
    assert {"unshare", "setns", "mount", "pivot_root", "sethostname", "capset"} <= allowed and "bpf" not in allowed


def test_sysusers_makes_the_accounts_that_the_units_name(tmp_path):
    (tmp_path / "etc").mkdir()
    planned = output("systemd-sysusers", "--dry-run", f"--root={tmp_path}", UNITS / "vulnhunt.sysusers")
    units = "".join(each.read_text() for each in UNITS.glob("vulnhunt*.s[eo]*"))
    named = set(re.findall(r"^(?:Socket)?(User|Group)=(.+)", units, re.M))
    assert len(named) == 3 and all(f"Creating {kind.lower()} '{name}'" in planned for kind, name in named)
    assert "docker" not in planned


def test_the_examples_load_also_with_their_commented_tables(tmp_path, monkeypatch):
    text = re.sub(r"^# (\[\S+\]|\w+ = .*)$", r"\1", (UNITS / "config.toml").read_text(), flags=re.M)
    (tmp_path / "all.toml").write_text(text)
    for file, models in (UNITS / "config.toml", []), (tmp_path / "all.toml", ["main"]):
        monkeypatch.setenv("VULNHUNT_CONFIG", str(file))
        assert list(config.load().models) == models
    assert f"LoadCredential={config.load().models['main'].key_file}:" in (UNITS / "vulnhunt.service").read_text()
    assert len(read_targets(UNITS / "targets.txt")) == 2


def test_activation_readiness_and_the_watchdog(tmp_path):
    with (
        Installation(tmp_path).serving(start=False) as daemon,
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager,
    ):
        manager.bind(str(tmp_path / "notify"))
        manager.settimeout(60)

        def heard():
            return manager.recv(4096).decode().split("\n")

        # The daemon is told of another path, so only the socket that it inherits can answer.
        passed = {**daemon.env, "VULNHUNT_SOCKET": tmp_path / "unused", "NOTIFY_SOCKET": tmp_path / "notify"}
        settings = [f"--setenv={name}={value}" for name, value in passed.items() if name.startswith(("VULN", "NOTIFY"))]
        activate = ["systemd-socket-activate", f"--listen={daemon.socket}", "--setenv=WATCHDOG_USEC=300000", *settings]
        daemon.launch(*activate, env={"SYSTEMD_LOG_LEVEL": "warning"})
        until(daemon.socket.exists)
        assert not daemon.home.exists()
        run_id = daemon.submit(target(tmp_path / "app"), budget=0)
        assert heard() == ["READY=1"] and not (tmp_path / "unused").exists()
        for _ in range(3):
            assert "WATCHDOG=1" in heard()
        daemon.wait(run_id)

        daemon.process.send_signal(signal.SIGTERM)
        until(lambda: "STOPPING=1" in heard())
        assert daemon.process.wait(60) == 0 and daemon.socket.exists()
