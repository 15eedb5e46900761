"""The real broker on a virtual clock, with an engine whose commands only take time."""

import subprocess
import sys

import anyio
import pytest
from trio.testing import MockClock

from actors import Crashed
from sandbox.engine import Environment, Host
from sandbox.interface import Control, Execution, Release, Replay, Reproduction, SandboxError, Toolchain, Trial
from sandbox.settings import Settings
from tests.support.sandboxing import running_broker

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "trio", {"clock": MockClock(autojump_threshold=0)}


class Engine:
    def __init__(self, cpus=2, memory_bytes=8 << 30):
        self.host = Host(epoch=1, cpus=cpus, memory_bytes=memory_bytes)
        self.live, self.order, self.running, self.peak, self.proofs = set(), [], 0, 0, 0

    async def connect(self):
        return self.host

    async def environment(self, name, target=None):
        return Environment(toolchain=Toolchain(name="host"), image="image")

    async def prove(self, environment):
        self.proofs += 1
        await anyio.sleep(1)
        return (Control("all", True, ""),)

    async def start(self, spec):
        await anyio.sleep(0.1)
        self.live.add(container := Container(self))
        return container

    async def close(self):
        self.live.clear()


class Container:
    def __init__(self, engine):
        self.engine = engine

    async def write(self, files):
        pass

    async def run(self, command):
        engine, script = self.engine, command.argv[-1]
        if script == "crash":
            raise RuntimeError("a bug")
        engine.order.append(script)
        engine.running += 1
        engine.peak = max(engine.peak, engine.running)
        try:
            await anyio.sleep(1)
        finally:
            engine.running -= 1
        return Execution(ending="exited", exit_status=0, stdout=b"", stderr=b"")

    async def remove(self):
        self.engine.live.discard(self)


@pytest.mark.parametrize(("cpus", "memory_gib", "at_once"), [(2, 64, 4), (16, 4, 3), (1, 1, 1)])
async def test_64_holders_replay_without_deadlock_within_cpu_and_memory(tmp_path, cpus, memory_gib, at_once):
    engine = Engine(cpus, memory_gib << 30)
    wanted = Reproduction(command="replay", benign_input="", hostile_input="", ran_text="a", failure_text="b")
    tried = (Trial(name="t", input=""),) * 2

    async def ask(message):
        await box.address.ask(message, timeout_s=1000)

    async with running_broker(tmp_path, tmp_path, engine=engine) as box:
        leases = [box.lease(str(number)) for number in range(64)]
        async with anyio.create_task_group() as agents:
            for lease in leases:
                agents.start_soon(box.sh, "work", lease)
        assert len(engine.live) == box.broker.counts.live == 64
        async with anyio.create_task_group() as agents:
            for lease in leases:
                agents.start_soon(ask, Replay(lease=lease, snapshot="", reproduction=wanted, trials=tried))
        assert (engine.peak, engine.proofs, len(engine.live), engine.order.count("replay")) == (at_once, 1, 64, 128)


async def test_urgent_leases_go_first_and_groups_take_turns(tmp_path):
    engine = Engine()
    async with running_broker(tmp_path, tmp_path, Settings(commands_max=1), engine=engine) as box:
        leases = [
            box.lease(name, group=name[0], urgent=name[0] == "v") for name in ["a0", "a1", "a2", "a3", "b1", "b2", "v1"]
        ]
        for lease in leases:
            await box.sh("start", lease)
        engine.order.clear()
        async with anyio.create_task_group() as agents:
            for lease in leases:
                agents.start_soon(box.sh, lease.id, lease)
                await anyio.sleep(0.01)
            assert box.broker.counts.waiting == 6
    assert engine.order == ["a0", "v1", "a1", "b1", "a2", "b2", "a3"]


async def test_a_seat_passes_on_at_release_past_a_waiter_that_gave_up(tmp_path):
    engine = Engine()
    async with running_broker(tmp_path, tmp_path, Settings(containers_max=1), engine=engine) as box:
        await box.sh("first", box.lease("a"))
        with anyio.move_on_after(30):
            await box.sh("never", box.lease("b"))
        async with anyio.create_task_group() as agents:
            agents.start_soon(box.sh, "second", box.lease("c"))
            await anyio.sleep(30)
            await box.address.tell(Release(box.lease("a")))
        assert (engine.order, len(engine.live), box.broker.counts.waiting) == (["first", "second"], 1, 0)


@pytest.mark.parametrize("after_s", [0.5, 1.05, 1.5], ids=["proving", "starting", "running"])
async def test_a_release_ends_the_leases_work_at_any_stage(tmp_path, after_s):
    engine = Engine()

    async def work():
        with pytest.raises(SandboxError, match="released"):
            await box.sh("work")

    async with running_broker(tmp_path, tmp_path, engine=engine) as box, anyio.create_task_group() as agents:
        agents.start_soon(work)
        agents.start_soon(work)
        await anyio.sleep(after_s)
        await box.ask(Release(box.lease()))
        await anyio.sleep(10)
        assert (engine.live, box.broker.counts.live, box.broker.counts.running) == (set(), 0, 0)


async def test_after_a_restart_of_the_broker_a_lease_is_told_once_and_starts_afresh(tmp_path):
    engine = Engine()
    async with running_broker(tmp_path, tmp_path, engine=engine) as box:
        await box.sh("work")
        with pytest.raises(Crashed):
            await box.sh("crash", box.lease("b"))
        with pytest.raises(SandboxError, match=r"broker restarted\. Its scratch is lost"):
            await box.sh("work")
        assert (await box.sh("work")).exit_status == 0
        assert (engine.proofs, len(engine.live)) == (2, 1)


def test_an_idle_broker_loads_no_docker_client(tmp_path):
    script = (
        "import anyio, pathlib, sys; from actors import Supervisor; from sandbox.broker import Broker\n"
        "async def main():\n"
        "    async with Supervisor() as supervisor:\n"
        "        supervisor.spawn('b', Broker(pathlib.Path(sys.argv[1]), owner='o'), capacity=1)\n"
        "        await anyio.sleep(0.01)\n"
        "anyio.run(main); print({'aiodocker', 'aiohttp'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "state"]) == b"set()\n"
    assert not (tmp_path / "state").exists()
