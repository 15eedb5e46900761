"""Times a source-only quick audit beside Bandit, and as a target grows: `python -m bench.analyst_speed FOLDER`.

The target is the first 100,000 lines of the Python files under FOLDER, and the larger ones are copies of it side by
side. Time includes starting up, the snapshot, the survey, every agent and the reports.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float  # of the process and its workers
    peak_mib: float  # of the largest of them


def measure(command, base, statuses):
    home = Path(tempfile.mkdtemp(dir=base))
    (home / "config.toml").touch()
    places = {"VULNHUNT_HOME": str(home), "VULNHUNT_CONFIG": str(home / "config.toml")}
    with (home / "output").open("w") as output:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | places)
        _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    cost = Cost(time.perf_counter() - started, usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)
    if process.returncode not in statuses:
        sys.exit(f"{command} ended with {process.returncode}:\n{(home / 'output').read_text()[-2000:]}")
    shutil.rmtree(home)
    return cost


def audit(target, base):
    flags = ["--local", "--no-sandbox", "--profile", "quick", "--model", "builtin"]
    return measure([sys.executable, "-m", "vulnhunt", "audit", target, *flags], base, {0})


def sample(folder, destination, lines_max):
    lines = 0
    for path in sorted(folder.rglob("*.py")):
        if lines >= lines_max:
            break
        copy = destination / folder.name / path.relative_to(folder)
        copy.parent.mkdir(parents=True, exist_ok=True)
        lines += shutil.copyfile(path, copy).read_bytes().count(b"\n")
    return lines


def show(name, lines, cost, against=None, scale=1):
    ratios = [ours / theirs / scale for ours, theirs in zip(cost, against or cost, strict=True)]
    figures = f"{cost.wall_s:8.1f}{cost.cpu_s:8.1f}{cost.peak_mib:10.0f}"
    print(f"{name:10}{lines:11,}{figures}", *(f"{ratio:7.2f}" for ratio in ratios if against), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="Python source, such as an installed django package")
    parser.add_argument("--bandit", default=shutil.which("bandit"), metavar="PROGRAM")
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--copies", type=int, nargs="*", default=[3, 10], help="the larger sizes, as multiples")
    options = parser.parse_args()
    if not options.bandit:
        parser.error("install Bandit, or name it with --bandit")
    with tempfile.TemporaryDirectory() as name:
        base, target = Path(name), Path(name) / "target"
        if (lines := sample(options.folder.resolve(), target / "0", options.lines)) < options.lines:
            parser.error(f"{options.folder} has only {lines:,} lines of Python")
        print(f"{'':10}      lines  wall s   CPU s  peak MiB    wall     CPU  memory")
        theirs = measure([options.bandit, "-q", "-r", target, "-f", "json"], base, {0, 1})
        show("Bandit", lines, theirs)
        ours = audit(target, base)
        show("vulnhunt", lines, ours, theirs)
        print("For each line, against the first audit (1 or less is linear):")
        for copies in sorted(options.copies):
            for copy in range(len(list(target.iterdir())), copies):
                shutil.copytree(target / "0", target / str(copy))
            show("vulnhunt", lines * copies, audit(target, base), ours, copies)


if __name__ == "__main__":
    main()
