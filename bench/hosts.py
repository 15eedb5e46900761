"""What several daemons gain, and what PostgreSQL costs: `python -m bench.hosts`.

The same audits run four times: on one daemon with SQLite and with PostgreSQL, for processor time; and with few seats at
the model, on one daemon and on three, for their rate. It needs PostgreSQL's server, and exits with 1 if a target is
missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import msgspec
import orjson

from bench import fleet, fleet_targets
from bench.fleet_gauges import cpu_s
from bench.hosts_daemon import Daemon, until
from bench.postgres_server import Cluster
from vulnhunt.reports.checking import check
from vulnhunt.store.rows import Status

GAIN_MIN, CPU_MAX = 2.7, 1.5
_IDLE_S = 10.0
_SETTINGS = "fsync = on\nshared_buffers = 128MB\nshared_preload_libraries = 'pg_stat_statements'"
_CONFIG = """\
[models.scripted]
protocol = "compatible"
model = "scripted"
url = "{url}"
concurrency = {seats}
price = {{ input = 1, output = 1 }}
"""
_COUNTS = """SELECT
    (SELECT sum(calls) FROM pg_stat_statements WHERE dbid = (SELECT oid FROM pg_database WHERE datname = '{0}')),
    (SELECT txid_snapshot_xmax(txid_current_snapshot())),
    pg_current_wal_insert_lsn() - '0/0', pg_database_size('{0}')"""


@dataclass
class Used:
    seconds: float
    daemons_cpu_s: float  # with their workers
    server_cpu_s: float = 0
    statements: float = 0
    commits: float = 0  # of transactions that wrote
    log_bytes: float = 0
    stored_bytes: float = 0

    def since(self, before: "Used", each_of: float) -> "Used":
        return Used(
            *((now - then) / each_of for now, then in zip(vars(self).values(), vars(before).values(), strict=True))
        )


def measure(
    targets: Sequence[Path], folder: Path, cluster: Cluster | None, count: int, seats: int, delay_s: float
) -> tuple[Used, Used]:
    """What one audit used, and what one idle daemon used in a second. The first target only starts the workers."""
    folder.mkdir()
    (folder / "defects").write_bytes(orjson.dumps([{"text": fleet_targets.MARK, "attack_class": "Obvious things"}]))
    script = ("--turns", fleet.TURNS, "--delay", delay_s, "--defects", folder / "defects")
    url = cluster.new_database() if cluster else ""
    with fleet.running("bench.scripted_model", *script, stdout=subprocess.PIPE) as model, ExitStack() as opened:
        config = _CONFIG.format(url=model.stdout.readline().decode().strip(), seats=seats)
        daemons = [opened.enter_context(Daemon(folder / f"host-{number}", config, url)) for number in range(count)]
        first = daemons[0]

        def used() -> Used:
            own = time.monotonic(), sum(cpu_s(each.process.pid) for each in daemons)
            if cluster is None:
                return Used(*own)
            (counts,) = cluster.sql(_COUNTS.format(url.rpartition("/")[2]))
            return Used(*own, cpu_s(cluster.process.pid), *map(float, counts))

        def audit(folders: Sequence[Path], model: str) -> list[str]:
            orders = [msgspec.to_builtins(fleet.order(each, model)) for each in folders]
            run_ids = [each["run_id"] for each in first.ask("/v1/audits", orders)]
            until(lambda: not first.ask("/v1/audits?run_status=in_progress&limit=1"), "the audits end", 3600, 0.25)
            return run_ids

        for each in daemons:
            each.wait_until_ready()
        audit(targets[:1] * count, "builtin")
        rested = used()
        time.sleep(_IDLE_S)
        start = used()
        idle = start.since(rested, (start.seconds - rested.seconds) * count)
        run_ids = audit(targets[1:], "scripted")
        figures = used().since(start, len(run_ids))
        _verify([msgspec.convert(first.ask(f"/v1/audits/{run_id}"), Status) for run_id in run_ids], daemons)
    return figures, idle


def _verify(statuses: Sequence[Status], daemons: Sequence[Daemon]) -> None:
    faults = [line for each in daemons for line in each.crashes()]
    for status in statuses:
        if status.run_status != "complete" or status.agents_spent < fleet.INVOCATIONS_MIN or not status.leads:
            faults.append(f"{status.target}: {status.incomplete_reason}, {status.agents_spent} invocations")
        faults += check(folder := Path(status.output_dir), folder.parents[2] / "snapshots").errors
    if faults:
        raise SystemExit("\n".join([f"The daemons did not do their work ({len(faults)} faults):", *faults[:10]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--audits", type=int, default=30)
    parser.add_argument("--lines", type=int, default=2000, help="the least in a target")
    parser.add_argument("--delay", type=float, default=1.0, help="seconds a turn")
    parser.add_argument("--seats", type=int, default=4, help="requests at a time from one daemon, for the rates")
    parser.add_argument("--cpu-only", action="store_true", help="leave out the rates, which take most of the time")
    options = parser.parse_args()
    if min(options.audits, options.lines, options.delay, options.seats) <= 0:
        parser.error("every number must be above 0")
    print(f"{len(os.sched_getaffinity(0))} cores, load average {os.getloadavg()[0]:.1f}", flush=True)
    with tempfile.TemporaryDirectory(prefix="hosts-") as name, Cluster(_SETTINGS) as cluster:
        cluster.sql("CREATE EXTENSION pg_stat_statements")
        base = Path(name)
        targets = fleet_targets.cut(fleet_targets.installed(), base / "targets", options.audits + 1, options.lines)
        alone, _ = measure(targets, base / "sqlite", None, 1, 64, options.delay)
        shared, idle = measure(targets, base / "postgres", cluster, 1, 64, options.delay)
        cost = (shared.daemons_cpu_s + shared.server_cpu_s) / alone.daemons_cpu_s
        print(
            f"CPU per audit, PostgreSQL / SQLite {cost:5.2f}  {'within' if cost <= CPU_MAX else 'MISSES'} {CPU_MAX}  "
            f"({shared.daemons_cpu_s:.3f} s in the daemon + {shared.server_cpu_s:.3f} s in the server) / "
            f"{alone.daemons_cpu_s:.3f} s\n"
            f"An audit costs the database {shared.statements:.0f} statements, {shared.commits:.0f} commits, "
            f"{shared.log_bytes / 1e3:.0f} kB of write-ahead log and {shared.stored_bytes / 1e3:.0f} kB of disk.\n"
            f"An idle daemon costs it {idle.statements:.1f} statements, {idle.commits:.1f} commits and "
            f"{idle.server_cpu_s * 1e3:.1f} ms of CPU a second.",
            flush=True,
        )
        gain = GAIN_MIN
        if not options.cpu_only:
            one, three = (measure(targets, base / f"{n}", cluster, n, options.seats, options.delay)[0] for n in (1, 3))
            gain = one.seconds / three.seconds
            print(
                f"rate, three daemons / one {gain:14.2f}  {'within' if gain >= GAIN_MIN else 'MISSES'} {GAIN_MIN}  "
                f"{3600 / three.seconds:.0f} / {3600 / one.seconds:.0f} audits an hour\n"
                f"At that pace few writes share a commit, and an audit costs {three.statements:.0f} statements, "
                f"{three.commits:.0f} commits and {three.server_cpu_s:.3f} s of the server's CPU. "
                f"Load average {os.getloadavg()[0]:.1f}."
            )
    sys.exit(0 if cost <= CPU_MAX and gain >= GAIN_MIN else 1)


if __name__ == "__main__":
    main()
