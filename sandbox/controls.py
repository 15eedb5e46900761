"""Proof that each control has its effect, from one throwaway container.

Its limits are small, so that passing them takes milliseconds and is harmless where one is not enforced. They are asked
for in the same way as the real ones, which `Engine.start` compares with the engine's record for every container.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Iterator
from importlib.resources import files
from pathlib import Path

import anyio
from msgspec.structs import replace

from sandbox.commands import command
from sandbox.engine import CORE_BYTES, FLOOD_FACTOR, SCRATCH, Container, Environment, Spec, Unkillable
from sandbox.interface import Control, Execution, Limits, SandboxError

_PROBE = files(__package__).joinpath("probe.sh").read_text()
_PIECE = 256 << 10
SMALL = Limits(
    cpus=0.8,
    memory_bytes=24 << 20,
    processes=24,
    file_bytes=2 * _PIECE,
    open_files=64,
    scratch_bytes=3 * _PIECE,
    scratch_files=32,
    output_bytes=1024,
)
_SHELL_VARIABLES = {"PWD", "SHLVL", "_"}
_WALL_CLOCK_S = 0.15
_CORE_PATTERN = Path("/proc/sys/kernel/core_pattern")
_SPIN = "spin() { n=0; while [ $n -lt $1 ]; do n=$((n + 1)); done; }"


async def prove(
    start: Callable[[Spec], Awaitable[Container]], environment: Environment, limits: Limits, folder: Path
) -> tuple[Control, ...]:
    target = anyio.Path(folder / "target")
    await target.mkdir()
    await target.chmod(0o777)  # so that nothing but the mount can stop a write
    await (target / "source").write_text("read\n")
    await (target / "source").chmod(0o644)
    spec = Spec(environment=environment, limits=SMALL, target=str(target), artifacts=str(folder / "artifacts"))
    container = await start(spec)
    try:

        async def run(script: str, *arguments: object, timeout_s: float = 30) -> Execution:
            return await container.run(
                command(environment, ("sh", "-c", script, "sh", *map(str, arguments)), timeout_s)
            )

        probe = await run(_PROBE, 2 * SMALL.file_bytes, _PIECE, 6, 2 * SMALL.scratch_files, SMALL.open_files + 1)
        seen: defaultdict[str, list[str]] = defaultdict(list)
        for line in probe.stdout.decode(errors="replace").splitlines():
            key, _, value = line.partition(" ")
            seen[key].append(value)
        if not seen["done"]:
            raise SandboxError(f"the check did not finish ({probe.ending}): a toolchain needs sh, env and coreutils")
        if seen["source"] != ["read"]:
            raise SandboxError("commands cannot read the target that is mounted for them")
        allowed = {name for name, _ in command(environment, ("sh",), 1).env} | _SHELL_VARIABLES
        controls = [*_isolation(seen, allowed), _crashes(seen), *_storage(seen), await _promotion(container)]
        try:
            controls += await _exhaustion(run, container)
        except Unkillable as error:
            return (*controls, Control("no survivors", False, f"{error}; the remaining controls were not tried"))
        throttled = container.counter("throttled")
    finally:
        await container.remove()
    throttled = throttled or await _throttled_on_a_sliver(start, spec)
    return (*controls, Control("cpu", throttled > 0, f"a busy loop was throttled {throttled} times"))


async def _throttled_on_a_sliver(start: Callable[[Spec], Awaitable[Container]], spec: Spec) -> int:
    """A loaded host may never give the loop as much as its limit, so try again with a far lower one."""
    container = await start(replace(spec, limits=replace(SMALL, cpus=0.03)))
    try:
        for _ in range(6):
            if throttled := container.counter("throttled"):
                return throttled
            await container.run(command(spec.environment, ("sh", "-c", f"{_SPIN}; spin 10000"), 30))
        return 0
    finally:
        await container.remove()


def _isolation(seen: dict[str, list[str]], allowed: set[str]) -> Iterator[Control]:
    def listed(values: Iterable[str]) -> str:
        return ", ".join(sorted(values)) or "none"

    yield Control("network", seen["interface"] == ["lo"], f"interfaces up: {listed(seen['interface'])}")
    extra = set(seen["variable"]) - allowed
    yield Control("environment", bool(seen["variable"]) and not extra, f"variables off the allowlist: {listed(extra)}")
    wrote = bool(seen["wrote"])
    yield Control("read-only target", not wrote, f"a write to /target was {'accepted' if wrote else 'refused'}")
    # Creating a message queue is stopped by a limit of zero bytes.
    writable = set(seen["writable"]) - {"/dev/mqueue"}
    writable |= {path for path in seen["rw"] if path.split("/")[1] not in ("dev", "proc", "sys", "target")}
    yield Control("read-only root", writable - {"/target"} == {SCRATCH, "/tmp"}, f"writable: {listed(writable)}")
    ids = seen["Uid"] + seen["Gid"]
    yield Control("not root", len(ids) == 2 and "0" not in ids, f"user and group: {':'.join(ids)}")
    capabilities = set(seen["CapEff"] + seen["CapBnd"])
    yield Control("capabilities", capabilities == {"0" * 16}, f"held or obtainable: {listed(capabilities)}")
    yield Control("no new privileges", seen["NoNewPrivs"] == ["1"], f"NoNewPrivs: {listed(seen['NoNewPrivs'])}")
    yield Control("system call filter", seen["Seccomp"] == ["2"], f"seccomp mode: {listed(seen['Seccomp'])}")
    alone = len(seen["process"]) <= 3 and not seen["warden"]
    reach = "open" if seen["warden"] else "closed"
    yield Control("process isolation", alone, f"{len(seen['process'])} processes in sight; the first is {reach} to it")


def _crashes(seen: dict[str, list[str]]) -> Control:
    """Judged by the limit, since a trial crash would start the very program that must not start."""
    limit = "".join(seen["core"])
    handler = _CORE_PATTERN.exists() and _CORE_PATTERN.read_bytes().startswith(b"|")
    if limit == "0" and handler:
        advice = "allow a limit of 1 (`ulimit -Hc` must not be 0)"
        return Control("core dumps", False, f"with a size limit of 0, a crash starts the host's handler: {advice}")
    return Control("core dumps", limit in ("0", str(CORE_BYTES)), f"their size limit is {limit}")


def _storage(seen: dict[str, list[str]]) -> Iterator[Control]:
    size, pieces, count = (int("".join(seen[key]).strip() or -1) for key in ("file_bytes", "pieces", "files"))
    yield Control("file size", size == SMALL.file_bytes, f"a file stopped at {size} bytes; limit {SMALL.file_bytes}")
    held, limit = pieces * _PIECE, SMALL.scratch_bytes
    yield Control("disk space", 0 < held <= limit, f"scratch took {held} bytes; limit {limit}")
    limit = SMALL.scratch_files
    yield Control("file count", 0 < count <= limit, f"scratch took {count} files; limit {limit}")
    fixed = seen["descriptors"] == [str(SMALL.open_files)]
    yield Control("open files", fixed, f"{seen['descriptors'][-1]}, and {'cannot' if fixed else 'can'} be raised")


async def _promotion(container: Container) -> Control:
    promoted, refused = await container.promote(("kept", "link"))
    right = [file.path for file in promoted] == ["kept"] and [path for path, _ in refused] == ["link"]
    return Control("promotion", right, "a file was copied out and a link refused" if right else f"refused: {refused}")


async def _exhaustion(run: Callable[..., Awaitable[Execution]], container: Container) -> list[Control]:
    hog = await run('dd if=/dev/zero of=/dev/null count=1 bs="$1"', 2 * SMALL.memory_bytes)
    flood = await run('head -c "$1" /dev/zero', 2 * FLOOD_FACTOR * SMALL.output_bytes)
    # What is to be killed must not end by itself soon, or a host that denies the signal would pass.
    busy = await run(f"{_SPIN}; spin 1000000 & spin 1000000 & sleep 600 & sleep 2", timeout_s=_WALL_CLOCK_S)
    # This serves two controls: it leaves processes behind as it meets their limit.
    forks = await run('(n=0; while [ $n -lt "$1" ]; do sleep 600 & n=$((n + 1)); done)', 2 * SMALL.processes)
    left = container.counter("processes")
    return [
        Control("memory", hog.ending == "out_of_memory", f"taking twice the limit ended as {hog.ending}"),
        Control("processes", forks.ending == "process_limit", f"starting twice the limit ended as {forks.ending}"),
        Control("no survivors", left == 1, "none outlived its command" if left == 1 else f"process count: {left}"),
        Control("output", flood.ending == "output_limit", f"printing twice the limit ended as {flood.ending}"),
        Control("wall clock", busy.ending == "timeout", f"a busy loop given {_WALL_CLOCK_S} s ended as {busy.ending}"),
    ]
