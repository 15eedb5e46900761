"""Scores a model setting on a local copy of RealVuln: `python -m bench.detection BENCHMARK [-- AUDIT FLAGS]`.

BENCHMARK is a checkout of kolega-ai/Real-Vuln-Benchmark at cf263ea, with each target cloned at its pinned commit into
`repos/NAME`. An alert counts if it names a label's file and one of its accepted CWEs, within ten lines of it. Each
label counts once, and every other alert is a false one. Each place of a record is an alert, and the row `with notes`
adds the hardening notes to the findings and leads.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import uuid
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote

from bench.detection_baseline import Alert, Spend, single_agent

TUNING_SET = [f"realvuln-{name}" for name in "dsvpwa flask-xss pygoat pythonssti vfapi vulnpy vulpy".split()]  # noqa: SIM905
LINES_APART_MAX = 10


@dataclass
class Score:
    counts: Counter = field(default_factory=Counter)
    spend: Spend = field(default_factory=Spend)

    def add(self, alerts, labels, spend):
        self.counts += matched(alerts, labels)
        self.spend = Spend(self.spend.tokens + spend.tokens, self.spend.usd + spend.usd)

    def figures(self):
        true, false, missed = (self.counts[key] for key in ("true", "false", "missed"))
        return {
            "true": true,
            "false": false,
            "missed": missed,
            "recall": true / (true + missed or 1),
            "precision": true / (true + false or 1),
            "f2": 100 * 5 * true / (5 * true + 4 * missed + false or 1),
            "tokens": self.spend.tokens,
            "usd": self.spend.usd,
        }


def matched(alerts, labels):
    """A label may also be a trap: code that looks unsafe and is not. An alert goes to a real defect first."""
    counts, unused = Counter(), [label for label in labels if label["is_vulnerable"]]
    for alert in alerts:
        label = next((label for label in unused if fits(alert, label)), None)
        counts["true" if label else "false"] += 1
        if label:
            unused.remove(label)
    counts["missed"] = len(unused)
    return counts


def fits(alert, label):
    first, last = label["location"].get("start_line"), label["location"].get("end_line")
    near = first is None or first - LINES_APART_MAX <= alert.line <= (last or first) + LINES_APART_MAX
    return near and alert.file == label["file"].removeprefix("./") and f"CWE-{alert.cwe}" in label["acceptable_cwes"]


def audit(target, folder, flags):
    """The alerts of one real audit by verdict, and what it spent. A fresh identity keeps earlier runs out of it."""
    command = [sys.executable, "-m", "vulnhunt", "audit", str(target), "--json", "--local", "--out", str(folder)]
    ran = subprocess.run([*command, "--repo-id", f"bench-{uuid.uuid4()}", *flags], capture_output=True, text=True)
    if not ran.stdout.strip():
        sys.exit(f"The audit of {target} gave no result:\n{ran.stderr[-2000:]}")
    [status] = json.loads(ran.stdout)
    if status["run_status"] != "complete":
        print(f"{target.name}: incomplete ({status['incomplete_reason']}); scored as it stands", file=sys.stderr)
    alerts = {"confirmed": [], "needs_validation": [], "hardening": []}
    for result in json.loads((folder / "findings.sarif").read_text())["runs"][0]["results"]:
        facts = result["properties"]
        cwe = int(facts["cwe"].removeprefix("CWE-"))
        for place in (each["physicalLocation"] for each in (*result["locations"], *result["relatedLocations"])):
            alert = Alert(unquote(place["artifactLocation"]["uri"]), place["region"]["startLine"], cwe)
            alerts.get(facts["verdict"], []).append(alert)
    return *alerts.values(), Spend(status["tokens"], status["cost_usd"])


def bandit(program, target):
    ran = subprocess.run([program, "-q", "-r", ".", "-f", "json"], cwd=target, capture_output=True, text=True)
    return [
        Alert(each["filename"].removeprefix("./"), each["line_number"], each["issue_cwe"].get("id", 0))
        for each in json.loads(ran.stdout[ran.stdout.index("{") :])["results"]
    ]


def labels_of(benchmark, name):
    target, path = benchmark / "repos" / name, benchmark / "ground-truth" / name / "ground-truth.json"
    if not path.is_file():
        sys.exit(f"{path} does not exist. Give a checkout of the benchmark, and names from its ground-truth folder.")
    truth = json.loads(path.read_text())
    head = subprocess.run(["git", "-C", target, "rev-parse", "HEAD"], capture_output=True, text=True).stdout.strip()
    if head != truth["commit_sha"]:
        sys.exit(f"Clone {truth['repo_url']} into {target}, and check out {truth['commit_sha']}.")
    return truth["findings"]


def parse(arguments):
    own, flags = arguments, []
    if "--" in arguments:
        own, flags = arguments[: arguments.index("--")], arguments[arguments.index("--") + 1 :]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("benchmark", type=Path)
    parser.add_argument("--targets", nargs="+", default=TUNING_SET, metavar="NAME", help="default: the tuning set")
    parser.add_argument("--model", default="builtin", metavar="SPEC")
    parser.add_argument("--model-url", metavar="URL")
    parser.add_argument("--baseline", action="store_true", help="also give one agent what each audit spent")
    parser.add_argument("--rounds", type=int, metavar="N", help="the most contexts for that agent")
    parser.add_argument("--bandit", metavar="PROGRAM", help="also score this Bandit executable")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the run folders here")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args(own)
    if options.baseline and options.model == "builtin":
        parser.error("--baseline needs a --model")
    return options, [
        "--model",
        options.model,
        *(["--model-url", options.model_url] if options.model_url else []),
        *flags,
    ]


def main(arguments):
    options, flags = parse(arguments)
    labelled, scores = {name: labels_of(options.benchmark, name) for name in options.targets}, {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, labels in labelled.items():
            target = options.benchmark / "repos" / name
            confirmed, leads, notes, spend = audit(target, (options.keep or Path(scratch)) / name, flags)
            print(f"{name}: {len(confirmed)} confirmed, {len(leads)} leads, {len(notes)} notes", file=sys.stderr)
            rows = {"confirmed": (confirmed, spend), "confirmed and leads": (confirmed + leads, spend)}
            rows["with notes"] = confirmed + leads + notes, spend
            if options.baseline:
                rows["single agent"] = single_agent(target, options.model, options.model_url, spend, options.rounds)
            if options.bandit:
                rows["Bandit"] = bandit(options.bandit, target), Spend()
            for row, (alerts, spent) in rows.items():
                scores.setdefault(row, Score()).add(alerts, labels, spent)
    figures = {row: score.figures() for row, score in scores.items()}
    if options.json:
        print(json.dumps(figures, indent=2))
        return
    print(f"{'':20}  true  false  missed  recall  precision     F2       tokens      USD")
    for row, each in figures.items():
        line = "{true:6}{false:7}{missed:8}{recall:8.2f}{precision:11.2f}{f2:7.1f}{tokens:13,}{usd:9.2f}"
        print(f"{row:20}{line.format(**each)}")


if __name__ == "__main__":
    main(sys.argv[1:])
