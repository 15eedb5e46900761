"""Scores the analyst's leads on production repositories: `python -m bench.noise FOLDER`.

FOLDER holds a checkout of each repository of `noise.toml`, under its name and at its commit. A lead is worth a ticket
if the label of one of its places says so. One with no label counts as noise, and is listed so that it can be read.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import tomllib
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

from bench.detection import audit

LABELS = Path(__file__).with_suffix(".toml")


def leads_in(run):
    """Each lead's priority and its places, as `path:line CWE`."""
    for result in json.loads((run / "findings.sarif").read_text())["runs"][0]["results"]:
        facts = result["properties"]
        if facts["verdict"] == "needs_validation":
            where = (each["physicalLocation"] for each in (*result["locations"], *result.get("relatedLocations", ())))
            lines = (f"{unquote(each['artifactLocation']['uri'])}:{each['region']['startLine']}" for each in where)
            yield facts.get("priority"), [f"{line} {facts['cwe']}" for line in lines]


def score(leads, labels):
    """The counts, the leads that have no label, and the true labels that have no lead."""
    counts, unlabelled, worth = Counter(), [], labels.get("worth", {})
    for priority, places in leads:
        is_true, is_first = any(place in worth for place in places), priority == "P1"
        counts.update({"leads": 1, "worth": is_true, "P1": is_first, "P1 worth": is_first and is_true})
        if not is_true and not any(place in labels.get("noise", {}) for place in places):
            unlabelled.append(places[0])
    return counts, unlabelled, sorted(worth.keys() - {place for _, places in leads for place in places})


def main(arguments):
    known = tomllib.loads(LABELS.read_text())
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    tuned = [name for name, each in known.items() if not each.get("later")]
    parser.add_argument("--targets", nargs="+", default=tuned, choices=known, help="default: the tuning set")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders here, and score any that it has")
    options, total = parser.parse_args(arguments), Counter()
    print(f"{'':20}  leads  worth     P1  worth")
    with tempfile.TemporaryDirectory() as scratch:
        for name in options.targets:
            target, run, labels = options.folder / name, (options.keep or Path(scratch)) / name, known[name]
            head = subprocess.run(["git", "-C", target, "rev-parse", "HEAD"], capture_output=True, text=True).stdout
            if head.strip() != labels["commit"]:
                sys.exit(f"Clone {labels['repository']} from GitHub into {target}, and check out {labels['commit']}.")
            if not run.exists():
                audit(target, run, ["--model", "builtin", "--no-sandbox"])
            counts, unlabelled, lost = score(list(leads_in(run)), labels)
            total.update(counts)
            show(name, counts)
            for what, places in (("no label", unlabelled), ("true, and not reported", lost)):
                print(*(f"    {what}: {place}\n" for place in places), sep="", end="", flush=True)
    show("all", total)


def show(name, counts):
    print(f"{name:20}" + "".join(f"{counts[key]:7}" for key in ("leads", "worth", "P1", "P1 worth")))


if __name__ == "__main__":
    main(sys.argv[1:])
