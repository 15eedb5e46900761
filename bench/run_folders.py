"""How the time to read and check files grows with their size: `python -m bench.run_folders`."""

import contextlib
import json
import os
import tempfile
import time
from pathlib import Path

from tests.support.folders import write_foreign, write_run
from tests.support.runs import make_run
from vulnhunt.errors import InputError
from vulnhunt.reports.alerts import read_alerts
from vulnhunt.reports.checking import check
from vulnhunt.reports.foreign import read_earlier
from vulnhunt.reports.reading import read_run

UNITS, RECORDS, ALERTS = 2000, 150, 5000


def cpu_seconds(action):
    """The best of three, in processor time, which other load disturbs least."""
    times = []
    for _ in range(3):
        start = time.process_time()
        action()
        times.append(time.process_time() - start)
    return min(times)


def scan(count):
    files = [f"package{number % 50}/module{number}.py" for number in range(count)]
    places = ({"artifactLocation": {"uri": f"file:///ci/{file}"}, "region": {"startLine": 7}} for file in files)
    results = [{"ruleId": "r", "message": {"text": "Look."}, "locations": [{"physicalLocation": at}]} for at in places]
    log = {"version": "2.1.0", "runs": [{"tool": {"driver": {"name": "scanner"}}, "results": results}]}
    return json.dumps(log).encode(), files


def measure(base, scale):
    third = RECORDS * scale // 3
    run = make_run(units=UNITS * scale, confirmed=third, leads=third, rejected=third)
    ours, theirs = write_run(base / f"ours-{scale}", run), write_foreign(base / f"theirs-{scale}", run)
    content, files = scan(ALERTS * scale)
    assert check(ours, base).valid and read_run(ours) == run
    return {
        "read a run": cpu_seconds(lambda: read_run(ours)),
        "validate a run": cpu_seconds(lambda: check(ours, base)),
        "read the skill's run": cpu_seconds(lambda: read_earlier(theirs)),
        "read SARIF": cpu_seconds(lambda: read_alerts(content, "scan", files, "/srv")),
    }


def refuse(folder):
    with contextlib.suppress(InputError):
        read_run(folder)
        raise AssertionError("a file past the limit was read")


def main():
    with tempfile.TemporaryDirectory() as name:
        base = Path(name)
        usual, large = measure(base, 1), measure(base, 10)
        print(f"{UNITS:,} units, {RECORDS} records and {ALERTS:,} alerts, then ten times as many:")
        for task, seconds in usual.items():
            print(f"  {task:22} {seconds:6.2f} s {large[task]:6.2f} s {large[task] / seconds:5.1f}x")
        for file in ("findings.json", "coverage-ledger.json"):
            os.truncate(base / "ours-1" / file, 1 << 40)
        share = cpu_seconds(lambda: refuse(base / "ours-1")) / usual["read a run"]
        print(f"Refusing files of 1 TiB takes {share:.1%} of the time to read the smaller run.")


if __name__ == "__main__":
    main()
