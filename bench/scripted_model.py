"""The scripted auditor that tests and benchmarks share. It knows only what a model would: the text of each request.

    auditor = Auditor(turns=3, defects=[Defect("shell=True", cwe=78)])
    with ModelServer(auditor) as server:
        ...  # --model compatible:scripted --model-url server.url

It is honest: it reads all of its units' source before it calls them covered, and cites only lines that it was shown.
To make it fail or lie, wrap it:

    def liar(request):
        view = View(request)
        return submit(auditor.result(view) | {"answers": ...}) if view.role == "hunter" else auditor(request)

`python -m bench.scripted_model` serves it from a process of its own, and prints the address first.
"""

import argparse
import re
import signal
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import msgspec
import orjson

from bench.model_server import Answer, Call, ModelServer, Request

_ROLES = {
    "You are a reconnaissance agent": "recon",
    "You are a hunter": "hunter",
    "You are a coverage critic": "critic",
    "You are a verifier": "verifier",
    "You are a record reviewer": "reviewer",
    "You are a security guide": "guide",
    "You are a fixer": "fixer",
    "You are a challenger": "challenger",
}
_HEADER = re.compile(r"== (.+?)(?::\d+-\d+ .*|, line \d+, characters .*)?")
_NUMBERED = re.compile(r"(\d+)\| ?(.*)")
_PIECE = re.compile(r"^== (.+), line \d+, char.*\n.*\n\[Not yet read in full.*first=(\d+), column=(\d+)\.\]", re.M)
_READS_MAX = 20


@dataclass(frozen=True)
class Defect:
    """Every line that holds `text` is reported, by the hunter whose unit of `attack_class` holds that line."""

    text: str
    cwe: int = 89
    verdict: Literal["confirmed", "needs_validation", "rejected"] = "needs_validation"
    reproduction: Mapping[str, object] | None = None  # as `submit` takes it; needed for `confirmed`
    attack_class: str = "Injection"
    severity: str = "high"


@dataclass(frozen=True)
class Unit:
    handle: str
    attack_class: str
    ranges: tuple[tuple[str, int, int], ...]

    def holds(self, path: str, line: int) -> bool:
        return any(path == file and first <= line <= last for file, first, last in self.ranges)


class View:
    """What a request says."""

    def __init__(self, request: Request) -> None:
        self.request = request
        self.role = next((role for start, role in _ROLES.items() if request.system.startswith(start)), "preflight")
        self.opening = request.turns[0].text
        self.turn = 1 + sum(turn.role == "model" for turn in request.turns)
        self.results = [result for turn in request.turns for result in turn.results]
        self.errors = [result.text for result in self.results if result.is_error]
        self.hurried = "You are near your" in request.turns[-1].text.rpartition("\n")[2]
        self.sandbox = "\n- `confirmed`:" in request.system or "run" in request.tools

    def section(self, title: str) -> list[str]:
        """The lines under one `# ` heading of the first message."""
        return f"\n{self.opening}".partition(f"\n# {title}\n")[2].partition("\n# ")[0].split("\n")

    def source_lines(self) -> Iterator[tuple[str, int, str]]:
        """Each line of source as (path, number, text), as often as it was shown."""
        for text in (self.opening, *(result.text for result in self.results)):
            path = ""
            for line in text.split("\n") if "\n[Not yet read in full" not in text else ():
                if path and (numbered := _NUMBERED.fullmatch(line)):
                    if not numbered[2].startswith("[characters "):
                        yield path, int(numbered[1]), numbered[2]
                else:
                    path = header[1] if (header := _HEADER.fullmatch(line)) else ""

    @cached_property
    def shown(self) -> dict[str, dict[int, str]]:
        files: dict[str, dict[int, str]] = {}
        for path, number, text in self.source_lines():
            files.setdefault(path, {})[number] = text
        return files

    @cached_property
    def units(self) -> list[Unit]:
        units, ranges = [], []
        for line in self.section("Your units"):
            if line.startswith("Surface: "):
                ranges = []
            elif found := re.fullmatch(r"  source (.+):(\d+)-(\d+)", line):
                ranges.append((found[1], int(found[2]), int(found[3])))
            elif found := re.match(r"- (\S+) ([^:]+)", line):
                units.append(Unit(found[1], found[2], tuple(ranges)))
        return units

    @cached_property
    def claim(self) -> dict:
        return orjson.loads(self.section("The claim")[0])

    def unread(self, ranges: Sequence[tuple[str, int, int]]) -> list[tuple[str, int, int]]:
        """What is left of `ranges`, from the first line of each that was not shown."""
        left = []
        for path, first, last in dict.fromkeys(ranges):
            seen = self.shown.get(path, {})
            if (start := next((line for line in range(first, last + 1) if line not in seen), None)) is not None:
                left.append((path, start, last))
        return left

    @property
    def needed(self) -> list[tuple[str, int, int]]:
        """The source that an honest answer must have seen."""
        if self.role in ("verifier", "reviewer"):
            return [(cite["file"], cite["line"], cite["line"]) for cite in cites(self.claim)]
        return [each for unit in self.units for each in unit.ranges]


def cites(claim: dict) -> list[dict]:
    return [claim["root_cause"], *claim["trace"], *claim.get("places", ())]


def submit(result: object) -> Answer:
    return Answer(calls=[Call("submit", result)])


def check(paths: Sequence[str], result: str) -> dict:
    return {"paths": sorted(set(paths)), "invariant": "Outside input stays within its authority.", "result": result}


@dataclass(frozen=True)
class Auditor:
    """A script for `ModelServer`. Each invocation takes `turns` requests, or more if its source did not all fit."""

    turns: int = 1
    delay_s: float = 0.0
    defects: Sequence[Defect] = ()
    otherwise: Literal["needs_validation", "rejected"] = "needs_validation"  # for a claim that is none of `defects`

    def __call__(self, request: Request) -> Answer:
        view = View(request)
        if view.role == "preflight" and not request.is_preflight:  # `doctor` tries the real tools
            texts = dict.fromkeys(["command", "benign_input", "hostile_input", "ran_text", "failure_text"], "x")
            return submit({"result": confirmation([check(["app.py"], "Made up.")], texts)})
        if view.role == "preflight":
            return Answer(calls=[Call("ping", {"word": "ready"})])
        calls = [] if view.hurried else self.reads(view) or self._browsing(view)
        return replace(Answer(calls=calls) if calls else submit(self.result(view)), delay_s=self.delay_s)

    def reads(self, view: View) -> list[Call]:
        """The calls that fetch what it must still see."""
        columns = {
            (found[1], int(found[2])): int(found[3]) for result in view.results if (found := _PIECE.match(result.text))
        }
        return [
            Call("read_file", {"path": path, "first": first, "last": last, "column": columns.get((path, first), 1)})
            for path, first, last in view.unread(view.needed)[:_READS_MAX]
        ]

    def _browsing(self, view: View) -> list[Call]:
        """What fills the turns before the last: an outline and 40 lines of one file after another."""
        if view.turn >= self.turns:
            return []
        if not (paths := list(view.shown)):
            return [Call("list_files")]
        path = paths[view.turn % len(paths)]
        first = min(view.shown[path])
        return [Call("outline", {"path": path}), Call("read_file", {"path": path, "first": first, "last": first + 39})]

    def result(self, view: View) -> dict:
        """What it would submit now."""
        match view.role:
            case "recon":
                return {"summary": f"A scripted summary. {re.findall('(?m)^# (Your topic: .*)', view.opening)[-1]}."}
            case "hunter":
                return self._hunt(view)
            case "critic":
                return {"assessment": "The script proposes nothing."}
            case "verifier":
                return {"result": self.verdict(view)}
            case "reviewer":
                paths = [cite["file"] for cite in cites(view.claim)]
                return {"result": {"verdict": "verified", "checks": [check(paths, "The cited lines are as quoted.")]}}
        found = [claim["root_cause"] for _, claim in self._claims(view)]
        return {"answer": f"{len(found)} lines match the script.", "citations": found}

    def _claims(self, view: View) -> Iterator[tuple[Defect, dict]]:
        known = {line.split(" ")[1] for line in view.section("Known root causes") if line.startswith("- ")}
        for defect in self.defects:
            for path, lines in view.shown.items():
                for number, text in lines.items():
                    if defect.text in text and f"{path}:{number}" not in known:
                        cite = {
                            "file": path,
                            "line": number,
                            "quote": defect.text,
                            "description": "Input is used here.",
                        }
                        claim = {
                            "title": f"CWE-{defect.cwe} in {path}"[:200],
                            "description": "Outside input reaches this line unchecked.",
                            "cwe": defect.cwe,
                            "attacker": "An anonymous caller.",
                            "affected": "Other users.",
                            "root_cause": cite,
                            "trace": [cite],
                        }
                        yield defect, claim

    def _hunt(self, view: View) -> dict:
        candidates, named = [], set()
        for defect, claim in self._claims(view):
            place = claim["root_cause"]["file"], claim["root_cause"]["line"]
            if owners := [u.handle for u in view.units if u.attack_class == defect.attack_class and u.holds(*place)]:
                candidates.append({"units": owners, "claim": claim})
                named.update(owners)
        alike: dict[tuple[str, tuple[str, ...]], list[str]] = {}
        for unit in view.units:
            paths = tuple(sorted({path for path, _, _ in unit.ranges} & view.shown.keys()))
            status = "not_reached" if view.unread(unit.ranges) or not paths else "covered"
            alike.setdefault(("candidate" if unit.handle in named else status, paths), []).append(unit.handle)
        answers = [
            {"units": units, "status": status}
            | ({} if status == "not_reached" else {"checks": [check(paths, "Compared each line with the script.")]})
            for (status, paths), units in alike.items()
        ]
        return {"answers": answers, "candidates": candidates}

    def verdict(self, view: View) -> dict:
        root = view.claim["root_cause"]
        line = view.shown.get(root["file"], {}).get(root["line"], "")
        defect = next((each for each in self.defects if each.text in line), Defect("", verdict=self.otherwise))
        checks = [check([cite["file"] for cite in cites(view.claim)], "Read each cited line.")]
        if defect.verdict == "rejected":
            return {
                "verdict": "rejected",
                "checks": checks,
                "ground": "does_not_happen",
                "reason": "The input cannot take a harmful value.",
            }
        refused = any(result.is_error and "submission was discarded" in result.text for result in view.results)
        if defect.verdict == "needs_validation" or not view.sandbox or refused:
            return {
                "verdict": "needs_validation",
                "checks": checks,
                "blockers": ["No reproduction has shown the boundary failing."],
                "validation_plan": {"local": "Call the entry point with a marker, on dummy data."},
            }
        return confirmation(checks, defect.reproduction, defect.severity)


def confirmation(checks: list[dict], reproduction: Mapping[str, object] | None, severity: str = "high") -> dict:
    score = {"score": severity, "reason": "As scripted."}
    return {
        "verdict": "confirmed",
        "checks": checks,
        "reproduction": reproduction,
        "observed_result": "The hostile input produced the failure text.",
        "intended_behavior": "Input is treated as data.",
        "fix": "Pass the input as a parameter.",
        "regression_case": "The hostile input does not produce the failure text.",
        "severity": {"likelihood": score, "impact": score, "overall_severity": severity},
        "confidence": {"score": "high", "reason": "It was replayed."},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description="Serve the scripted auditor on loopback until SIGTERM or Ctrl-C.")
    parser.add_argument("--turns", type=int, default=1, help="requests per invocation")
    parser.add_argument("--delay", type=float, default=0.0, help="seconds per request")
    parser.add_argument("--report", action="append", default=[], metavar="TEXT", help="lines to report as leads")
    parser.add_argument("--defects", type=Path, help="a JSON array of objects with the fields of Defect")
    options = parser.parse_args()
    defects = [Defect(text) for text in options.report]
    if options.defects:
        defects += msgspec.json.decode(options.defects.read_bytes(), type=list[Defect])
    stops = {signal.SIGINT, signal.SIGTERM}
    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    with ModelServer(Auditor(options.turns, options.delay, defects), record=False) as server:
        print(server.url, flush=True)
        signal.sigwait(stops)
    print(orjson.dumps({"served": server.served, "in_flight_max": server.in_flight_max}).decode(), flush=True)


if __name__ == "__main__":
    main()
