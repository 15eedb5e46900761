"""Commands per second against one `docker run --rm` each, and 64 sandboxes held at once.

`python -m bench.sandbox` prints ratios from one run, and exits 1 if a target is missed. It needs the docker command.
"""

import argparse
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Awaitable, Callable
from pathlib import Path

import anyio

from actors import Address, Supervisor
from sandbox import host
from sandbox.broker import Broker
from sandbox.docker.engine import STATE_LABEL, state_label
from sandbox.docker.request import container_request
from sandbox.engine import Spec
from sandbox.interface import BrokerMessage, Execute, Execution, Lease, Limits, Prepare, Release
from sandbox.settings import Settings

RATIO_MIN, HOLDERS, ROUNDS = 4.0, 64, 3
# Small enough that 64 holders can each pass every one of them in reasonable time.
LIMITS = Limits(
    cpus=0.5, memory_bytes=64 << 20, processes=32, file_bytes=2 << 20, scratch_bytes=4 << 20, scratch_files=100
)
BREACHES = (
    ("dd if=/dev/zero of=/dev/null count=1 bs=128M", "out_of_memory"),
    ("for n in $(seq 64); do sleep 5 & done", "process_limit"),
    ("head -c 3M /dev/zero >/scratch/big", "disk_limit"),
    ("rm /scratch/big; for n in 1 2 3 4 5; do head -c 1M /dev/zero >/scratch/$n; done", "disk_limit"),
    ("rm /scratch/?; for n in $(seq 200); do true >/scratch/$n; done", "disk_limit"),
    ("head -c 9M /dev/zero", "output_limit"),
    ("while :; do :; done", "timeout"),
)
# Prints its own name, then "lo", and nothing else unless a control has failed.
LOOK = (
    "cat /scratch/mine*; grep -l '[13579bdf]$' /sys/class/net/*/flags | cut -d/ -f5; touch /target/x /x && echo wrote"
)


def docker_run(state: Path, target: Path) -> list[str]:
    """The command line that asks for what the broker asks for."""
    request = container_request(Spec(environment=host.environment(state), limits=LIMITS, target=str(target)), (), {})
    config = request["HostConfig"]
    return [
        *("docker", "run", "--rm", "--network=none", "--ipc=none", "--read-only", "--cap-drop=ALL"),
        *("--security-opt=no-new-privileges", "--log-driver=none", f"--user={request['User']}"),
        *(f"--cpus={LIMITS.cpus}", f"--pids-limit={LIMITS.processes}", f"--label={STATE_LABEL}={state_label(state)}"),
        *(f"--memory={LIMITS.memory_bytes}", f"--memory-swap={LIMITS.memory_bytes}"),
        *(f"--ulimit={each['Name']}={each['Hard']}" for each in config["Ulimits"]),
        *(f"--tmpfs={path}:{options}" for path, options in config["Tmpfs"].items()),
        *(f"--volume={each['Source']}:{each['Target']}:ro" for each in config["Mounts"]),
        *(request["Image"], "/bin/true"),
    ]


class Bench:
    def __init__(self, broker: Address[BrokerMessage], state: Path, target: Path) -> None:
        self.broker, self.state, self.target = broker, state, target

    def lease(self, number: int) -> Lease:
        return Lease(id=str(number), group=str(number % 4), target=str(self.target), toolchain="host")

    async def run(self, number: int, *argv: str, timeout_s: float | None = None) -> Execution:
        return await self.broker.ask(Execute(lease=self.lease(number), argv=argv, timeout_s=timeout_s), timeout_s=900)

    async def containers(self) -> int:
        label = f"label={STATE_LABEL}={state_label(self.state)}"
        return len((await anyio.run_process(["docker", "ps", "-aq", "--filter", label])).stdout.split())

    async def speed(self, workers: int, each: int) -> bool:
        baseline = docker_run(self.state, self.target)

        async def ours(number: int) -> None:
            if (ran := await self.run(number, "/bin/true")).exit_status != 0:
                raise RuntimeError(f"a command failed: {ran}")

        await together(workers, 1, ours)
        ours_s = theirs_s = 0.0
        for _ in range(ROUNDS):  # by turns, so that a change in load falls on both
            ours_s += await together(workers, 4 * each, ours) / 4
            theirs_s += await together(workers, each, lambda _: anyio.run_process(baseline))
        count, ratio = ROUNDS * workers * each, theirs_s / ours_s
        print(
            f"{workers} at a time: {count / ours_s:.1f} commands/s against {count / theirs_s:.1f} "
            f"for docker run --rm: {ratio:.1f}x (target {RATIO_MIN:g}x)"
        )
        return ratio >= RATIO_MIN

    async def crowd(self) -> bool:
        held: Counter[bool] = Counter()

        async def breach(number: int) -> None:
            look = await self.run(number, "sh", "-c", LOOK)
            held[look.stdout.split() == [str(number).encode(), b"lo"]] += 1
            for script, ending in BREACHES:
                ran = await self.run(number, "sh", "-c", script, timeout_s=0.2 if ending == "timeout" else None)
                held[ran.ending == ending] += 1

        took_s = await together(HOLDERS, 1, lambda n: self.run(n, "sh", "-c", f"echo {n} >/scratch/mine{n}"))
        await together(HOLDERS, 1, breach)
        live = await self.containers()
        await together(HOLDERS, 1, lambda number: self.broker.ask(Release(self.lease(number)), timeout_s=900))
        left = await self.containers()
        print(
            f"{live} sandboxes held at once (ready in {took_s:.1f} s): {held[True]} of {held.total()} "
            f"attempts on a control ended as they should; {left} containers left"
        )
        return (live, held[False], left) == (HOLDERS, 0, 0)


async def together(workers: int, each: int, work: Callable[[int], Awaitable[object]]) -> float:
    async def worker(number: int) -> None:
        for _ in range(each):
            await work(number)

    started = time.perf_counter()
    async with anyio.create_task_group() as group:
        for number in range(workers):
            group.start_soon(worker, number)
    return time.perf_counter() - started


async def measure(base: Path, crowd: bool) -> bool:
    state, target = base / "state", base / "target"
    target.mkdir()
    target.chmod(0o777)
    async with Supervisor() as supervisor:
        broker = supervisor.spawn("broker", Broker(state, Settings(limits=LIMITS), owner="bench"), capacity=256)
        await broker.ask(Prepare(target=str(target)), timeout_s=900)
        bench = Bench(broker, state, target)
        return all([await bench.speed(1, 6), await bench.speed(8, 1), not crowd or await bench.crowd()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed-only", action="store_true", help="leave out the 64 holders")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        sys.exit(0 if anyio.run(measure, Path(base), not options.speed_only) else 1)


if __name__ == "__main__":
    main()
