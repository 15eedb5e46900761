"""Scores the analyst on real CVEs, beside Semgrep: `python -m bench.cves CLONES CACHE [--part aside]`.

CLONES holds a clone of each repository of `cves.jsonl`, at `OWNER/NAME`. CACHE keeps the checkouts and Semgrep's
results. A CVE is found if a result of its kind has a place, or a step of its trace, within five lines of a label.
Semgrep gives no trace without an account, so the column "without steps" is the one that compares like with like. A CVE
is gone if the results that found it are missing after the fix. Hardening notes do not count. Semgrep's results are
those of the case's language, and the analyst's are all that it reports.

The Node cases and their places come from the OpenSSF CVE Benchmark (ossf-cve-benchmark/ossf-cve-benchmark, MIT): its
even-numbered CVEs. The Python cases come from the PyPA's advisory database (pypa/advisory-database, CC BY 4.0): those
whose CVE number ends in 0, 2 or 3. They are model-labelled, by rule: the kind is from the advisory's words, and the
places are the functions that the fix changed. An advisory that names only a release's commit is left out, since that
does not show the place. A third of each list, chosen by a hash of the id, is not for tuning.
"""

import argparse
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

LINES_APART_MAX = 5
KINDS = {
    "command": {74, 77, 78, 88},
    "code": {74, 94, 95, 96, 706, 1336},
    "sql": {89, 90, 643, 943},
    "path": {22, 23, 36, 73, 706},
    "prototype": {471, 915, 1321},
    "xss": {74, 79, 80, 116},
    "redirect": {601},
    "ssrf": {918, 939},
    "deserialisation": {502},
    "xml": {611, 776},
    "regex": {400, 730, 1333},
}
RULE_FOLDERS = {"python": ("python",), "javascript": ("javascript", "typescript")}


class Case(NamedTuple):
    id: str
    language: str
    kinds: list[str]
    repository: str
    before: str
    after: str
    places: list[list]  # file, first line, last line

    @property
    def part(self):
        return "tuning" if int(hashlib.sha256(self.id.encode()).hexdigest(), 16) % 3 else "aside"


class Result(NamedTuple):
    cwes: list[int]
    places: list[list]  # file, line
    steps: Sequence[list] = ()


def cases():
    return [Case(**json.loads(line)) for line in Path(__file__).with_suffix(".jsonl").read_text().splitlines()]


def matching(case, results, *, steps=True):
    """The places at which results of the case's kind meet its labels."""
    return {
        (file, line)
        for result in of_kind(case, results)
        for file, line in [*result.places, *(result.steps if steps else ())]
        for labelled, first, last in case.places
        if file == labelled and first - LINES_APART_MAX <= line <= last + LINES_APART_MAX
    }


def of_kind(case, results):
    return [each for each in results if any(KINDS[kind] & set(each.cwes) for kind in case.kinds)]


def is_gone(case, before, after):
    """A fix moves lines, so results are counted: those that matched must be missing from the labelled files."""
    files = {file for file, _, _ in case.places}
    earlier, later = (
        [each for each in of_kind(case, results) if any(file in files for file, _ in (*each.places, *each.steps))]
        for results in (before, after)
    )
    return len(later) <= sum(not matching(case, [each]) for each in earlier)


def checkout(case, version, clones, cache):
    folder, clone = cache / version / case.id, clones / case.repository
    if not folder.is_dir():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as scratch:
            (tree := Path(scratch) / "tree").mkdir()
            git = ["git", "-C", clone, "--work-tree", tree]
            environment = os.environ | {"GIT_INDEX_FILE": f"{scratch}/index"}
            if subprocess.run([*git, "read-tree", getattr(case, version)], env=environment).returncode:
                sys.exit(f"Clone {case.repository} into {clone}, with the commit {getattr(case, version)}.")
            # A partial clone lacks some large files, which git names as it goes on.
            subprocess.run([*git, "checkout-index", "--all"], env=environment, check=False)
            tree.rename(folder)
    return folder


def analyst(target):
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / "config.toml").touch()
        places = {"VULNHUNT_HOME": scratch, "VULNHUNT_CONFIG": f"{scratch}/config.toml"}
        flags = ["--local", "--no-sandbox", "--profile", "quick", "--model", "builtin", "--out", f"{scratch}/run"]
        command = [sys.executable, "-m", "vulnhunt", "audit", target, *flags]
        ran = subprocess.run(command, env=os.environ | places, capture_output=True, text=True)
        if not (sarif := Path(scratch) / "run" / "findings.sarif").is_file():
            sys.exit(f"The audit of {target} gave no result:\n{ran.stderr[-2000:]}")
        return from_sarif(json.loads(sarif.read_text()))


def from_sarif(log):
    found = []
    for result in (each for each in log["runs"][0]["results"] if each["properties"]["verdict"] != "hardening"):
        threads = [thread for flow in result.get("codeFlows", ()) for thread in flow["threadFlows"]]
        steps = [step["location"] for thread in threads for step in thread["locations"]]
        places = lines_of([*result["locations"], *result.get("relatedLocations", ())])
        found.append(Result([int(result["properties"]["cwe"].removeprefix("CWE-"))], places, lines_of(steps)))
    return found


def lines_of(locations):
    places = (each["physicalLocation"] for each in locations)
    return [[unquote(each["artifactLocation"]["uri"]), each["region"]["startLine"]] for each in places]


def semgrep(program, rules, chosen, cache):
    """Its results for each case. It loads its rules slowly, so one run serves all the cases of a language."""
    (kept := cache / "semgrep").mkdir(exist_ok=True)
    for language, folders in RULE_FOLDERS.items():
        wanted = [each.id for each in chosen if each.language == language and not (kept / each.id).is_file()]
        if not wanted:
            continue
        files = sorted(path for folder in folders for path in (rules / folder).rglob("*.y*ml"))
        configs = [f"--config={path}" for path in files if re.search(r"category: *security", path.read_text())]
        flags = ["--metrics=off", "--disable-version-check", "--no-git-ignore", "--jobs=1"]
        flags.append("--timeout=60")  # for a rule on a file: its own 5 seconds would cost it results on a busy machine
        command = [program, "scan", "--json", "--quiet", *flags, *configs, *wanted]
        ran = subprocess.run(command, cwd=cache / "before", capture_output=True, text=True)
        report = json.loads(ran.stdout or "{}")
        if not report.get("paths", {}).get("scanned"):
            sys.exit(f"Semgrep scanned nothing:\n{(ran.stderr or ran.stdout)[-2000:]}")
        print(f"Semgrep reported {len(report['errors'])} errors on the {language} cases.", file=sys.stderr)
        for name in wanted:
            own = [each for each in report["results"] if each["path"].startswith(f"{name}/")]
            (kept / name).write_text(json.dumps([from_semgrep(each) for each in own]))
    return {each.id: [Result(*one) for one in json.loads((kept / each.id).read_text())] for each in chosen}


def from_semgrep(result):
    file, extra = result["path"].partition("/")[2], result["extra"]
    lines = range(result["start"]["line"], result["end"]["line"] + 1)
    cwes = re.findall(r"CWE-(\d+)", str(extra["metadata"].get("cwe", "")))
    return Result([int(each) for each in cwes], [[file, line] for line in lines])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clones", type=Path)
    parser.add_argument("cache", type=Path)
    parser.add_argument("--part", choices=("tuning", "aside"), default="tuning")
    parser.add_argument("--semgrep", nargs=2, type=Path, metavar=("PROGRAM", "RULES"), help="RULES: semgrep-rules")
    parser.add_argument("--prepare", action="store_true", help="only fill the cache, and show no result")
    options = parser.parse_args()
    chosen, clones, cache = (
        [each for each in cases() if each.part == options.part],
        options.clones.absolute(),
        options.cache.absolute(),
    )
    targets = {case.id: checkout(case, "before", clones, cache) for case in chosen}
    theirs = semgrep(*(each.absolute() for each in options.semgrep), chosen, cache) if options.semgrep else {}
    if options.prepare:
        return
    rows = {}
    for case in chosen:
        ours = analyst(targets[case.id])
        found, direct = bool(matching(case, ours)), bool(matching(case, ours, steps=False))
        gone = found and is_gone(case, ours, analyst(checkout(case, "after", clones, cache)))
        counts = {"CVEs": 1, "found": found, "without steps": direct, "gone": gone, "results": len(ours)}
        if theirs:
            counts |= {"Semgrep found": bool(matching(case, theirs[case.id])), "its results": len(theirs[case.id])}
        print(case.id, case.repository, *case.kinds, counts, file=sys.stderr, flush=True)
        for row in (f"{case.language} {case.kinds[0]}", case.language, "~all"):
            rows.setdefault(row, Counter()).update({name: int(count) for name, count in counts.items()})
    print(f"{'':28}", *(f"{name:>14}" for name in rows["~all"]))
    for row, counts in sorted(rows.items()):
        print(f"{row.lstrip('~'):28}", *(f"{count:14}" for count in counts.values()))


if __name__ == "__main__":
    main()
