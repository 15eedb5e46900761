"""How many flows the built-in analyst confirms, and how fast: `python -m bench.confirmation TARGET...`.

Run `vulnhunt sandbox build` on each target first. A flow is counted if it starts at an HTTP entry point, and the
analyst has a reproduction for its kind of sink. With `--against`, another version audits each target too, in turn with
this one. It exits with 1 if under 70% are confirmed, or if this version takes over half the other's time.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

import anyio

from vulnhunt.analyst.analysis import analyse
from vulnhunt.analyst.proof.markers import markers
from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot

CONFIRMED_MIN, TIME_MAX = 0.7, 0.5


async def flows(target, folder):
    await take_snapshot(str(target), folder)
    leads = (await analyse(await open_source(folder))).leads
    served = (each for each in leads if each.sink and each.entry_point and each.entry_point.kind == "http")
    return [each for each in served if each.sink.kind in markers()]


def audit(program, target, folder, home=None):
    """Its records, and the seconds that it took. A fresh identity keeps earlier runs out of it."""
    command = [*program, "audit", str(target), "--local", "--out", str(folder), "--repo-id", f"bench-{uuid.uuid4()}"]
    env = {**os.environ, **({"VULNHUNT_HOME": str(home)} if home else {})}
    began = time.monotonic()
    ran = subprocess.run(command, env=env, capture_output=True, text=True)
    if not (folder / "findings.json").exists():
        sys.exit(f"{program[0]} gave no result for {target}:\n{ran.stderr[-2000:]}")
    return json.loads((folder / "findings.json").read_text()), time.monotonic() - began


def why_not(flow, records):
    """Empty if it is confirmed."""
    cause = flow.root_cause
    own = [each for each in records if each["title"] == flow.title and (cause.file, cause.line) in places(each)]
    if any(each["verdict"] == "confirmed" for each in own):
        return ""
    return next((blocker for each in own for blocker in each.get("blockers", ())), "It has no record of its own.")


def places(record):
    return [(each["file"], each["line"]) for each in record["evidence"][:1]]


def confirmed(records):
    return sum(each["verdict"] == "confirmed" for each in records)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", type=Path, metavar="TARGET")
    parser.add_argument("--against", metavar="PROGRAM", help="another version's `vulnhunt`")
    parser.add_argument("--against-home", type=Path, metavar="DIR", help="its VULNHUNT_HOME, with its toolchains")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders here")
    options = parser.parse_args()
    if options.against and not options.against_home:
        parser.error("--against needs --against-home, since an earlier version may refuse this one's state folder")
    proved = runnable = ours_s = theirs_s = 0
    with tempfile.TemporaryDirectory() as scratch:
        for number, target in enumerate(options.targets):
            folder = (options.keep or Path(scratch)) / target.resolve().name
            records, seconds = audit([sys.executable, "-m", "vulnhunt"], target, folder)
            found = anyio.run(flows, target, Path(scratch, f"snapshot-{number}"))
            missed = [(each, why) for each in found if (why := why_not(each, records))]
            proved, runnable, ours_s = proved + len(found) - len(missed), runnable + len(found), ours_s + seconds
            print(f"{folder.name}: {len(found) - len(missed)} of {len(found)} flows; ", end="")
            print(f"{confirmed(records)} confirmed in {seconds:.1f} s", flush=True)
            for each, why in missed:
                print(f"  {each.root_cause.file}:{each.root_cause.line} {each.sink.kind}: {why}")
            if options.against:
                theirs, seconds = audit([options.against], target, Path(f"{folder}-other"), options.against_home)
                theirs_s += seconds
                print(f"  the other version: {confirmed(theirs)} confirmed in {seconds:.1f} s", flush=True)
                if 2 * confirmed(theirs) <= confirmed(records):  # an application that does not start costs no time
                    sys.exit("The other version proved too little for the times to be compared. Check its toolchain.")
    print(f"Confirmed: {proved} of {runnable} flows ({proved / (runnable or 1):.0%}). Load: {os.getloadavg()[1]:.1f}")
    if theirs_s:
        print(f"Time: {ours_s / theirs_s:.2f} of the other version's")
    return int(proved < CONFIRMED_MIN * runnable or ours_s > TIME_MAX * (theirs_s or float("inf")))


if __name__ == "__main__":
    sys.exit(main())
