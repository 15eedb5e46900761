"""Commands per second on bubblewrap, on Docker and with one `docker run --rm` each; and 64 sandboxes held at once.

`python -m bench.sandbox` prints ratios from one run, and exits 1 if a target is missed. It needs both engines, and
the docker command.
"""

import argparse
import os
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

HOLDERS, ROUNDS = 64, 3
OVER_DOCKER_RUN_MIN, OVER_DOCKER_MIN = 4.0, 5.0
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
# Prints its own name, and nothing else unless a control has failed.
LOOK = "cat /scratch/mine*; tail -n+2 /proc/net/route; touch /target/x /x && echo wrote"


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
    def __init__(self, engine: str, broker: Address[BrokerMessage], state: Path, target: Path) -> None:
        self.engine, self.broker, self.state, self.target = engine, broker, state, target

    def lease(self, number: int) -> Lease:
        return Lease(id=str(number), group=str(number % 4), target=str(self.target), toolchain="host")

    async def run(self, number: int, *argv: str, timeout_s: float | None = None) -> Execution:
        return await self.broker.ask(Execute(lease=self.lease(number), argv=argv, timeout_s=timeout_s), timeout_s=900)

    async def true(self, number: int) -> None:
        if (ran := await self.run(number, "/bin/true")).exit_status != 0:
            raise RuntimeError(f"a command failed: {ran}")

    async def containers(self) -> int:
        if self.engine == "bubblewrap":
            listed = await anyio.run_process(["ps", "-o", "comm=", "--ppid", str(os.getpid())])
            return listed.stdout.split().count(b"bwrap")
        label = f"label={STATE_LABEL}={state_label(self.state)}"
        return len((await anyio.run_process(["docker", "ps", "-aq", "--filter", label])).stdout.split())

    async def crowd(self) -> bool:
        held: Counter[bool] = Counter()

        async def breach(number: int) -> None:
            look = await self.run(number, "sh", "-c", LOOK)
            held[look.stdout.split() == [str(number).encode()]] += 1
            for script, ending in BREACHES:
                ran = await self.run(number, "sh", "-c", script, timeout_s=0.2 if ending == "timeout" else None)
                held[ran.ending == ending] += 1

        took_s = await together(HOLDERS, 1, lambda n: self.run(n, "sh", "-c", f"echo {n} >/scratch/mine{n}"))
        await together(HOLDERS, 1, breach)
        live = await self.containers()
        await together(HOLDERS, 1, lambda number: self.broker.ask(Release(self.lease(number)), timeout_s=900))
        left = await self.containers()
        print(
            f"{self.engine}: {live} sandboxes held at once (ready in {took_s:.1f} s): {held[True]} of {held.total()} "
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


async def speed(docker: Bench, bubblewrap: Bench, workers: int, each: int) -> bool:
    baseline = docker_run(docker.state, docker.target)
    # (what runs one command, how many times as many it is given)
    ways = ((lambda _: anyio.run_process(baseline), 1), (docker.true, 4), (bubblewrap.true, 40))
    for bench in (docker, bubblewrap):
        await together(workers, 1, bench.true)
    seconds = [0.0] * len(ways)
    for _ in range(ROUNDS):  # by turns, so that a change in load falls on all
        for index, (work, times) in enumerate(ways):
            seconds[index] += await together(workers, times * each, work) / times
    plain, on_docker, on_bubblewrap = (ROUNDS * workers * each / taken for taken in seconds)
    print(
        f"{workers} at a time, commands/s: docker run --rm {plain:.1f}; "
        f"Docker {on_docker:.1f} ({on_docker / plain:.1f}x that, target {OVER_DOCKER_RUN_MIN:g}x); "
        f"bubblewrap {on_bubblewrap:.1f} ({on_bubblewrap / on_docker:.1f}x Docker, target {OVER_DOCKER_MIN:g}x)"
    )
    return on_docker >= OVER_DOCKER_RUN_MIN * plain and on_bubblewrap >= OVER_DOCKER_MIN * on_docker


async def measure(base: Path, crowd: bool) -> bool:
    (target := base / "target").mkdir()
    target.chmod(0o777)
    async with Supervisor() as supervisor:
        benches = []
        for engine in ("docker", "bubblewrap"):
            broker = Broker(base / engine, Settings(engine=engine, limits=LIMITS), owner="bench")
            benches.append(Bench(engine, supervisor.spawn(engine, broker, capacity=256), base / engine, target))
            await benches[-1].broker.ask(Prepare(target=str(target)), timeout_s=900)
        met = [await speed(*benches, 1, 6), await speed(*benches, 8, 1)]
        return all(met + [await bench.crowd() for bench in benches if crowd])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--speed-only", action="store_true", help="leave out the 64 holders")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as base:
        sys.exit(0 if anyio.run(measure, Path(base), not options.speed_only) else 1)


if __name__ == "__main__":
    main()
