"""Nothing leaks, whatever ends first: the asker, the start, the engine or the whole process."""

import asyncio
import io
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from pathlib import Path

import anyio
import pytest

from sandbox import controls, host
from sandbox.bubblewrap import cgroups
from sandbox.docker import engine
from sandbox.interface import Check, File, Prepare, Release, SandboxError, Write
from tests.support.sandboxing import ENGINE, containers, docker, held, processes, running_broker, write_tree

pytestmark = pytest.mark.anyio


@pytest.fixture
def state(tmp_path, shared_state):
    with suppress(FileNotFoundError):
        shutil.copytree(shared_state / "inventories", tmp_path / "state" / "inventories")
    return tmp_path / "state"


@pytest.fixture
def target(tmp_path):
    return write_tree(tmp_path / "target", {"a.txt": "a"})


async def until(condition):
    with anyio.fail_after(60):
        while not condition():
            await anyio.sleep(0.05)


def never_started(state, owner):
    """What an owner leaves if it dies between creating a container and starting it."""
    labels = {engine.STATE_LABEL: engine.state_label(state), engine.OWNER_LABEL: owner}
    asked = {"Image": host.image()[0], "Cmd": ["true"], "Labels": labels, "NetworkDisabled": True}
    return json.loads(docker("POST", "/containers/create", json.dumps(asked)))["Id"]


@pytest.mark.slow
async def test_cancelled_and_failed_starts_leave_nothing(state, target, on):
    async with running_broker(state, target, on=on) as box:
        await box.ask(Prepare(target=str(target)))
        descriptors = len(os.listdir("/proc/self/fd"))
        for patience_s in (0.002, 0.02, 0.06, 0.12, 0.3):
            with anyio.move_on_after(patience_s):
                await box.sh("sleep 60")
            await box.ask(Release(box.lease()))
            assert held(state, on) == []
        with pytest.raises(SandboxError, match="not the absolute path of a folder"):
            await box.sh("true", box.lease(target=str(target / "absent")))
        assert (held(state, on), os.listdir(state / "owners" / "test"), box.broker.counts.live) == ([], [], 0)
        assert len(os.listdir("/proc/self/fd")) <= descriptors + 2  # idle connections come and go
        await box.sh("true", box.lease("never released"))
    assert (held(state, on), os.listdir(state / "owners")) == ([], [])


async def test_a_container_killed_from_outside_is_reported_and_replaced(state, target, on):
    async with running_broker(state, target, on=on) as box:
        await box.sh("true")
        os.kill(*processes(state), signal.SIGKILL)
        await until(lambda: not held(state, on))
        with pytest.raises(SandboxError, match="scratch is lost"):
            await box.ask(Write(box.lease(), File("a", "b")))
        assert (await box.sh("true")).exit_status == 0


HOLDER = """
import anyio, pathlib, sys
from tests.support.sandboxing import running_broker
async def main():
    async with running_broker(pathlib.Path(sys.argv[1]), sys.argv[2], owner="doomed", on=sys.argv[3]) as box:
        await box.sh("true")
        await box.sh("true", box.lease("idle"))
        print(flush=True)
        await box.sh("setsid sleep 500 & sleep 500")
anyio.run(main)
"""


@pytest.mark.slow
async def test_nothing_survives_kill_9_and_nothing_was_root(state, target, on):
    argv = [sys.executable, "-c", HOLDER, state, target, on]
    with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as doomed:
        try:
            assert await anyio.to_thread.run_sync(doomed.stdout.readline) == b"\n"
            await until(
                lambda: sum(Path(f"/proc/{pid}/comm").read_text() == "sleep\n" for pid in processes(state)) == 2
            )
            users = {Path(f"/proc/{pid}/status").read_text().split("Uid:")[1].split()[0] for pid in processes(state)}
            groups = re.findall(r"vulnhunt\.[0-9a-f]{16}", Path(f"/proc/{min(processes(state))}/cgroup").read_text())
        finally:
            doomed.kill()
    await until(lambda: not processes(state))
    assert (users, bool(groups)) == ({str(host.users()[0][0])}, on == "bubblewrap")

    async def swept():
        async with running_broker(state, target, on=on) as box:
            with pytest.raises(SandboxError, match="no toolchain"):
                await box.ask(Prepare(target=str(target), toolchain="absent:1"))
        return not any((parent / name).exists() for name in groups for parent in cgroups.parents().values())

    with anyio.fail_after(60):
        while not await swept():  # a process leaves /proc a moment before it leaves its group
            await anyio.sleep(0.05)
    assert (held(state, on), os.listdir(state / "owners")) == ([], [])


@pytest.mark.docker
async def test_after_kill_9_only_the_dead_owners_containers_go(state, target, tmp_path):
    (elsewhere := tmp_path / "another-state").mkdir()
    async with running_broker(state, target, owner="alive") as box:
        await box.ask(Write(box.lease(), File("note", "kept")))
        argv = [sys.executable, "-c", HOLDER, state, target, "docker"]
        with subprocess.Popen(argv, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]) as doomed:
            assert await anyio.to_thread.run_sync(doomed.stdout.readline) == b"\n"
            assert len(containers(state)) == 3
            doomed.kill()
        await until(lambda: len(containers(state)) == 1)
        never_started(state, "doomed")
        foreign = never_started(elsewhere, "doomed")
        try:
            for owner, error in (("alive", "another live process"), ("next", "no toolchain")):
                async with running_broker(state, target, owner=owner) as second:
                    with pytest.raises(SandboxError, match=error):
                        await second.ask(Prepare(target=str(target), toolchain="absent:1"))
            assert [each["Labels"][engine.OWNER_LABEL] for each in containers(state)] == ["alive"]
            assert (os.listdir(state / "owners"), len(containers(elsewhere))) == (["alive"], 1)
        finally:
            docker("DELETE", f"/containers/{foreign}")
        assert (await box.sh("cat /scratch/note")).stdout == b"kept"


@asynccontextmanager
async def proxy(path):
    """The engine, behind a socket of our own. Leaving the block drops every connection, as a restart does."""

    writers = []

    async def pump(reader, writer):
        with suppress(OSError), closing(writer):
            while chunk := await reader.read(1 << 16):
                writer.write(chunk)

    async def relay(near_reader, near_writer):
        far_reader, far_writer = await asyncio.open_unix_connection(ENGINE)
        writers.extend((near_writer, far_writer))
        await asyncio.gather(pump(near_reader, far_writer), pump(far_reader, near_writer))

    with closing(await asyncio.start_unix_server(relay, path)):
        yield
        for writer in writers:
            writer.close()


@pytest.mark.docker
async def test_after_an_engine_restart_the_controls_are_proved_again(state, target, home, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{(path := home.with_name('e'))}")
    proofs, prove = [], controls.prove
    monkeypatch.setattr(controls, "prove", lambda *arguments: proofs.append(1) or prove(*arguments))

    async def interrupted():
        with pytest.raises(SandboxError, match="scratch is lost"):
            await box.sh("sleep 50", box.lease("busy"))

    async with running_broker(state, target) as box:
        async with anyio.create_task_group() as agents, proxy(path):
            await box.ask(Write(box.lease(), File("note", "x")))
            await box.sh("true", box.lease("busy"))
            agents.start_soon(interrupted)
            await anyio.sleep(0.3)
        with pytest.raises(SandboxError, match="no Docker engine answers"):
            await box.sh("true")
        async with proxy(path):
            with pytest.raises(SandboxError, match=r"engine restarted\. Its scratch is lost"):
                await box.sh("true")
            assert (await box.sh("ls /scratch")).stdout == b""
            assert (len(proofs), len(containers(state)), box.address.restarts) == (2, 1, 0)
            await box.ask(Release(box.lease()))
    assert containers(state) == []


@pytest.mark.docker
async def test_an_engine_whose_scratch_is_out_of_reach_is_refused(state, target, monkeypatch):
    procfs = engine._procfs
    # On such an engine, a container's process number names some other process here.
    monkeypatch.setattr(engine, "_procfs", lambda _, container_id: procfs(os.getpid(), container_id))
    async with running_broker(state, target) as box:
        with pytest.raises(SandboxError, match="promotion cannot be enforced"):
            await box.ask(Check())
        assert containers(state) == []


@pytest.fixture
def image():
    """A shell and a few utilities, with a variable and a volume that must not get through."""
    programs = [shutil.which(name) for name in ["sh", "env", "head", "wc", "rm", "ln", "dd", "sleep", "cat", "true"]]
    libraries = {word for word in subprocess.check_output(["ldd", *programs], text=True).split() if word[0] == "/"}
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w", dereference=True) as tar:
        for program in programs:
            tar.add(program, f"bin/{os.path.basename(program)}")
        tar.add(shutil.which("env"), "usr/bin/env")
        for library in libraries - {f"{program}:" for program in programs}:
            tar.add(library)
    name = f"vulnhunt-test-{secrets.token_hex(4)}"
    changes = "changes=ENV%20TOKEN=secret&changes=VOLUME%20/data"
    docker("POST", f"/images/create?fromSrc=-&repo={name}&{changes}", buffer.getvalue())
    yield name
    docker("DELETE", f"/images/{name}?force=1")


@pytest.mark.docker
async def test_an_image_on_the_engine_is_a_toolchain_under_the_same_controls(state, target, image):
    async with running_broker(state, target) as box:
        toolchain = await box.ask(Prepare(target=str(target), toolchain=image))
        ran = await box.sh("cat a.txt; echo :$TOKEN:; true >/data/x && echo wrote", box.lease(toolchain=image))
    assert (toolchain.name, toolchain.tools, ran.stdout) == (image, (), b"a::\n")


@pytest.mark.slow
async def test_python_is_offered_where_it_lives_outside_usr(state, target, monkeypatch, on):
    system = host.system_program
    monkeypatch.setattr(host, "system_program", lambda name: None if name == "python3" else system(name))
    async with running_broker(state, target, on=on) as box:
        ran = await box.sh("python3 -c 'import sqlite3, sys; print(sys.executable, sys.version)'")
    assert ran.stdout.decode() == f"/opt/python/bin/python3 {sys.version}\n"


UNPRIVILEGED = """
import anyio, ctypes, os, pathlib, shutil, signal, sys
import anyio._backends._asyncio, concurrent.futures.thread, encodings.idna
import sandbox.docker.engine, sandbox.bubblewrap.engine
from sandbox import bubblewrap
from sandbox.interface import File, Write
from tests.support.sandboxing import ENGINE, running_broker
base, on = pathlib.Path(sys.argv[1]), sys.argv[2]
if os.geteuid() == 0:
    # After the imports, as the interpreter and this code may live where only root can read.
    bubblewrap.namespaces.__file__ = shutil.copy(bubblewrap.namespaces.__file__, base)
    program = bubblewrap.filter.compiled()
    bubblewrap.filter.compiled = lambda: program
    sys.base_prefix, sys.executable = "/usr", "/usr/bin/python3"
    os.chown(base, 61234, 61234)
    libc = ctypes.CDLL(None)
    libc.prctl(8, 1)  # keep capabilities for now
    os.setgroups([os.stat(ENGINE).st_gid] if on == "docker" else []); os.setgid(61234); os.setuid(61234)
    # Dumpable again, as after a login. Of the capabilities, one that is of no use here stays, as a service's may.
    assert not libc.capset((ctypes.c_int * 2)(0x20080522, 0), (ctypes.c_int * 6)(*[1 << 10] * 3))
    assert not libc.prctl(4, 1) and not libc.prctl(47, 2, 10, 0, 0)
signal.signal(signal.SIGQUIT, signal.SIG_IGN)
(base / "target").mkdir()
os.umask(0o077)
async def main():
    async with running_broker(base / "state", base / "target", on=on) as box:
        lease = box.lease(artifacts=str(base / "artifacts"))
        await box.ask(Write(lease, File("in", "proof")))
        ran = await box.sh("cd /scratch; umask 77; mkdir d; cp in d/out; id -u", lease, keep=("d/out",))
        assert (await box.sh("umask; sh -c 'kill -QUIT $$'; echo $?", lease)).stdout.split() == [b"0022", b"131"]
        print(int(ran.stdout) == os.getuid() != 0, (base / "artifacts/d/out").read_text())
anyio.run(main)
"""


@pytest.mark.slow
def test_an_unprivileged_user_gets_the_same(on):
    with tempfile.TemporaryDirectory(dir="/tmp") as base, ExitStack() as given:

        def attempt():
            argv = [sys.executable, "-c", UNPRIVILEGED, base, on]
            return subprocess.run(argv, capture_output=True, text=True, cwd=Path(__file__).parents[2])

        if on == "bubblewrap" and os.geteuid() == 0:
            if not (advice := re.search(r"`sudo (install -d -o 61234 (.*))`", attempt().stderr)):
                pytest.skip("under cgroup v2, run this test as a plain user")
            subprocess.run(shlex.split(advice[1]), check=True)
            for folder in shlex.split(advice[2]):
                given.callback(os.rmdir, folder)
            os.rmdir(f"{base}/target")
        done = attempt()
    assert done.stdout == "True proof\n", done.stderr
