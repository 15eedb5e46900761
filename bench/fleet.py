"""A fleet of audits through the real daemon and the scripted model: `python -m bench.fleet`.

It runs a tenth of the targets, then all of them, each time on a new daemon, and exits with 1 if a target is missed.
With `--against CHECKOUT` it runs them all on that checkout's daemon and then on this one's, which must be no slower.
For a quick look: `--audits 20 --delay 0.2 --concurrency 8`. The method is in docs/figures.md.
"""

import argparse
import os
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import anyio
import orjson

from bench import fleet_targets
from bench.fleet_gauges import Prober, cpu_s, family, peak_mb
from vulnhunt import Client, Order
from vulnhunt.reports.checking import check
from vulnhunt.store.rows import Status

TURNS = 4
INVOCATIONS_MIN = 12
_VALIDATED = 25
_IDLE_S = 8.0
_PATIENCE_S = 1800.0
_CONFIG = """\
[models.scripted]
protocol = "compatible"
model = "scripted"
url = "{url}"
concurrency = {concurrency}
price = {{ input = 1, output = 1 }}
"""


@dataclass
class Figures:
    statuses: list[Status] = field(default_factory=list)
    wall_s: float = 0.0
    accepted_s: float = 0.0
    cpu_s: float = 0.0  # of the daemon and its workers
    daemon_cpu_s: float = 0.0
    model_cpu_s: float = 0.0
    memory_mb: float = 0.0
    daemon_mb: float = 0.0
    requests: int = 0
    in_flight_max: int = 0
    in_flight: list[int] = field(default_factory=list)  # at even steps, once all were accepted
    latencies: dict[str, tuple[list[float], list[float]]] = field(default_factory=dict)  # idle, and under load


class Row(NamedTuple):
    name: str
    value: float
    most: float | None
    detail: str


@contextmanager
def running(*arguments: object, python: Path | str = sys.executable, **options) -> Iterator[subprocess.Popen]:
    # Linux may share the cores out by session, and the daemon's workers each have one.
    with subprocess.Popen([python, "-m", *map(str, arguments)], start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_for(daemon: subprocess.Popen, folder: Path) -> None:
    deadline = time.monotonic() + 120
    while daemon.poll() is None and time.monotonic() < deadline:
        with socket.socket(socket.AF_UNIX) as connection:
            if connection.connect_ex(str(folder / "socket")) == 0:
                return
        time.sleep(0.05)
    raise SystemExit(f"The daemon did not start:\n{(folder / 'log').read_text()}")


def python_of(checkout: Path) -> Path:
    return checkout.absolute() / ".venv/bin/python"


def measure(
    targets: Sequence[Path], spare: Path, folder: Path, options: argparse.Namespace, checkout: Path | None = None
) -> Figures:
    folder.mkdir()
    defects = [{"text": fleet_targets.MARK, "attack_class": "Obvious things"}]
    (folder / "defects").write_bytes(orjson.dumps(defects))
    script = ("--turns", TURNS, "--delay", options.delay, "--defects", folder / "defects")
    # A bare environment, so that no key or proxy of the caller's is used.
    env = {"PATH": os.defpath, "HOME": str(folder)}
    env |= {f"VULNHUNT_{name.upper()}": str(folder / name) for name in ("home", "socket", "config")}
    with running("bench.scripted_model", *script, stdout=subprocess.PIPE) as model, (folder / "log").open("wb") as log:
        url = model.stdout.readline().decode().strip()
        (folder / "config").write_text(_CONFIG.format(url=url, concurrency=options.concurrency))
        other = {"python": python_of(checkout), "cwd": checkout} if checkout else {}
        with running("vulnhunt", "serve", env=env, stderr=log, **other) as daemon:
            wait_for(daemon, folder)
            figures = anyio.run(attend, targets, spare, folder, daemon.pid, options.batch)
            daemon.terminate()
            daemon.wait(90)
        figures.model_cpu_s = cpu_s(model.pid)
        model.terminate()
        served = orjson.loads(model.stdout.readline())
    figures.in_flight_max = served["in_flight_max"]
    figures.requests = verify(figures.statuses, folder)
    return figures


def order(target: Path, model: str) -> Order:
    return Order(target=str(target), model=model, profile="standard", no_sandbox=True)


async def attend(targets: Sequence[Path], spare: Path, folder: Path, pid: int, batch: int) -> Figures:
    figures, run_ids = Figures(), []

    async def weigh() -> None:
        while True:
            figures.memory_mb = max(figures.memory_mb, sum(map(peak_mb, family(pid))))
            await anyio.sleep(0.5)

    async with Client(folder / "socket", patience_s=5) as client, Client(client.socket, patience_s=5) as asker:
        # This gives an idle daemon a status to tell, and keeps the workers' start out of the cost of few audits.
        (first,) = await client.submit(order(spare, "builtin"))
        await client.wait(first.run_id)
        idle, loaded = (Prober(asker, lambda: random.choice(run_ids or [first.run_id])) for _ in range(2))
        with anyio.move_on_after(_IDLE_S):
            await idle.probe()
        start, before = time.monotonic(), (cpu_s(pid), cpu_s(pid, children=False))
        with anyio.fail_after(_PATIENCE_S):
            async with anyio.create_task_group() as gauges:
                gauges.start_soon(weigh)
                gauges.start_soon(loaded.probe)
                for at in range(0, len(targets), batch):
                    accepted = await client.submit(*(order(each, "scripted") for each in targets[at : at + batch]))
                    run_ids += [status.run_id for status in accepted]
                figures.accepted_s = time.monotonic() - start
                while (health := await client.health()).running + health.queued + health.held:
                    figures.in_flight.append(sum(model.in_flight for model in health.models))
                    await anyio.sleep(0.25)
                figures.wall_s = time.monotonic() - start
                gauges.cancel_scope.cancel()
        figures.cpu_s, figures.daemon_cpu_s = cpu_s(pid) - before[0], cpu_s(pid, children=False) - before[1]
        figures.memory_mb = max(figures.memory_mb, sum(map(peak_mb, family(pid))))
        figures.daemon_mb = peak_mb(pid)
        figures.statuses = [await client.status(run_id) for run_id in run_ids]
    figures.latencies = {"Python client": (idle.client_s, loaded.client_s), "bare HTTP": (idle.bare_s, loaded.bare_s)}
    return figures


def verify(statuses: Sequence[Status], folder: Path) -> int:
    """Ends the benchmark unless all the work was done, and done once. Gives the number of turns."""
    faults = [
        line for line in (folder / "log").read_text().splitlines() if '"exception"' in line or "no result" in line
    ]
    for status in statuses:
        if status.run_status != "complete" or status.agents_spent < INVOCATIONS_MIN or not status.leads:
            ending = status.incomplete_reason or status.run_status
            faults.append(f"{status.target}: {ending}, {status.agents_spent} invocations, {status.leads} leads")
    for status in statuses[:: max(1, len(statuses) // _VALIDATED)]:
        faults += check(Path(status.output_dir), folder / "home" / "snapshots").errors
    if faults:
        raise SystemExit("\n".join([f"The fleet did not do its work ({len(faults)} faults):", *faults[:10]]))
    return TURNS * sum(status.agents_spent for status in statuses)


def percentile_99(samples: Sequence[float]) -> float:
    return statistics.quantiles(samples, n=100, method="inclusive")[98]


def describe(figures: Figures) -> None:
    spent, step = [status.agents_spent for status in figures.statuses], len(figures.in_flight) // 20 + 1
    means = (statistics.mean(figures.in_flight[at : at + step]) for at in range(0, len(figures.in_flight), step))
    print(
        f"{len(spent)} audits, all complete, of {min(spent)} to {max(spent)} invocations: {figures.requests:,} turns\n"
        f"Accepted in {figures.accepted_s:.0f} s. Then at most {figures.in_flight_max} requests at a time: "
        f"{' '.join(f'{mean:.0f}' for mean in means)}\n"
        f"CPU: daemon {figures.daemon_cpu_s:.0f} s, workers {figures.cpu_s - figures.daemon_cpu_s:.0f} s, "
        f"scripted model {figures.model_cpu_s:.0f} s; load average {os.getloadavg()[0]:.1f}\n",
        flush=True,
    )


def ratio(name: str, value: float, base: float, unit: str, most: float | None) -> Row:
    return Row(name, value / base, most, f"{value:.3g} {unit} / {base:.3g} {unit}")


def own_rows(figures: Figures, options: argparse.Namespace) -> list[Row]:
    ideal_s = figures.requests * options.delay / options.concurrency
    rows = [
        ratio("wall time / ideal", figures.wall_s, ideal_s, "s", 1.25),
        Row("memory, MB", figures.memory_mb, 600, f"{figures.daemon_mb:.0f} in the daemon, the rest in its workers"),
    ]
    for name, (idle, loaded) in figures.latencies.items():
        row = ratio(f"status p99 / idle, {name}", percentile_99(loaded) * 1e3, statistics.median(idle) * 1e3, "ms", 20)
        rows.append(row._replace(detail=f"{row.detail}; loaded median {statistics.median(loaded) * 1e3:.1f} ms"))
    return rows


def scaling(few: Figures, many: Figures) -> Row:
    name = f"CPU per audit, {len(many.statuses)} / {len(few.statuses)}"
    return ratio(name, many.cpu_s / len(many.statuses), few.cpu_s / len(few.statuses), "s", 1.5)


def comparison(ours: Figures, theirs: Figures) -> list[Row]:
    """The two may spend different numbers of turns on the same targets."""
    per_turn_ms = (each.daemon_cpu_s / each.requests * 1e3 for each in (ours, theirs))
    return [
        ratio("wall time, this / other", ours.wall_s, theirs.wall_s, "s", 1),
        ratio("CPU, this / other", ours.cpu_s, theirs.cpu_s, "s", None),
        ratio("daemon's CPU a turn, this / other", *per_turn_ms, "ms", None),
    ]


def report(rows: Sequence[Row]) -> bool:
    for name, value, most, detail in rows:
        verdict = "" if most is None else f"{'within' if value <= most else 'MISSES'} {most}"
        print(f"{name:34}{value:8.2f}  {verdict:13}{detail}")
    print(flush=True)
    return all(row.most is None or row.value <= row.most for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--audits", type=int, default=500)
    parser.add_argument("--lines", type=int, default=2000, help="the least in a target")
    parser.add_argument("--delay", type=float, default=2.0, help="seconds a turn")
    parser.add_argument("--concurrency", type=int, default=256, help="requests at a time")
    parser.add_argument("--batch", type=int, default=500, help="orders in one request")
    parser.add_argument("--source", type=Path, action="append", help="default: the standard library and site-packages")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another version, installed in its .venv")
    options = parser.parse_args()
    if options.against and not python_of(options.against).exists():
        parser.error(f"there is no {python_of(options.against)}")
    if min(options.audits, options.lines, options.delay, options.concurrency, options.batch) <= 0:
        parser.error("every number must be above 0")
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}", flush=True)
    with tempfile.TemporaryDirectory(prefix="fleet-") as name:
        base, roots = Path(name), options.source or fleet_targets.installed()
        spare, *targets = fleet_targets.cut(roots, base / "targets", options.audits + 1, options.lines)
        first = measure(targets if options.against else targets[::10], spare, base / "first", options, options.against)
        if options.against:
            print(f"The daemon of {options.against}:")
            describe(first)
            report([row._replace(most=None) for row in own_rows(first, options)])
            print("This checkout's:")
        describe(many := measure(targets, spare, base / "many", options))
    rows = own_rows(many, options)
    if options.against:  # with fewer audits the first and last agents weigh more, so only the comparison counts
        rows = [rows[0]._replace(most=None), *rows[1:], *comparison(many, first)]
    else:
        rows.append(scaling(first, many))
    sys.exit(0 if report(rows) else 1)


if __name__ == "__main__":
    main()
