"""How much of a `standard` audit's input a prompt cache can serve, and how often hunters are handed the source.

    python -m bench.tokens [FOLDER]

Bytes are counted at the scripted server, over the Messages protocol, whose cache boundaries are explicit. The share
that repeats depends mostly on how many turns an agent takes, so the audit is run at several. Exits 1 on a miss.
"""

import argparse
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import orjson

from bench.model_server import Answer, ModelServer, PromptCache, Request
from bench.scripted_model import Auditor, Defect, View

PACKAGES = ("jinja2", "httpx")  # installed with vulnhunt
REPEATED_MIN, NEW_MAX, HANDED_MAX = 0.80, 3.0, 3.0
DELAY_S = 0.2  # before a reply begins, so that agents that start together overlap
DEFECTS = (Defect("exec(", cwe=94), Defect("pickle.load", cwe=502), Defect("marshal.load(", cwe=502))


@dataclass
class Meter:
    """Counts the requests, and the source that hunters are handed."""

    auditor: Auditor
    requests: int = 0
    handed_bytes: int = 0
    new_bytes: int = 0  # that no cache served, before validation
    cache: PromptCache = field(default_factory=PromptCache)

    def __call__(self, request: Request) -> Answer:
        answer = self.auditor(request)
        if not request.is_preflight:
            self.requests += 1
        view = View(request)
        if view.role in ("recon", "hunter", "critic"):
            self.new_bytes = self.cache.input_bytes - self.cache.repeated_bytes
        if view.role == "hunter" and answer.calls[0].name == "submit":
            self.handed_bytes += sum(len(text.encode()) + 1 for _, _, text in view.source_lines())
        return answer


def installed_source(folder: Path) -> Path:
    for name in PACKAGES:
        origin = Path(importlib.util.find_spec(name).origin).parent
        shutil.copytree(origin, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    return folder


def audit(target: Path, work: Path, turns: int) -> tuple[Meter, Path]:
    meter = Meter(Auditor(turns=turns, delay_s=DELAY_S, defects=DEFECTS))
    work.mkdir()
    (work / "config.toml").touch()
    environment = {name: os.environ[name] for name in ("PATH", "HOME") if name in os.environ}
    environment |= {"VULNHUNT_HOME": str(work / "home"), "VULNHUNT_CONFIG": str(work / "config.toml")}
    with ModelServer(meter, record=False, cache=meter.cache) as server:
        command = [sys.executable, "-m", "vulnhunt", "audit", str(target), "--out", str(work / "run"), "--no-sandbox"]
        command += ["--model", "anthropic:scripted", "--model-url", server.url, "--budget", "1000"]
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    if done.returncode != 0:
        sys.exit(f"The audit did not complete:\n{done.stdout}{done.stderr}")
    return meter, work / "run"


def in_scope(target: Path, run: Path) -> list[bytes]:
    ledger = orjson.loads((run / "coverage-ledger.json").read_bytes())
    examined = (unit for unit in ledger if unit["status"] in ("covered", "candidate"))
    return [(target / path).read_bytes() for path in {path for unit in examined for path in unit["starting_paths"]}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, help=f"by default, the installed {' and '.join(PACKAGES)}")
    parser.add_argument("--turns", type=int, nargs="+", default=[1, 3, 6], help="the targets apply to the last")
    options = parser.parse_args()
    print("The last three columns are multiples of the source.")
    print("turns  agents  requests  input MB  repeated  new before validation  new in all  handed to hunters")
    with tempfile.TemporaryDirectory() as scratch:
        target = options.folder or installed_source(Path(scratch, "target"))
        for number, turns in enumerate(options.turns):
            meter, run = audit(target, Path(scratch, str(number)), turns)
            files = in_scope(target, run)
            size = sum(map(len, files))
            agents = orjson.loads((run / "run-metadata.json").read_bytes())["agents_spent"]
            repeated, handed = meter.cache.repeated_bytes / meter.cache.input_bytes, meter.handed_bytes / size
            fresh, in_all = meter.new_bytes / size, (meter.cache.input_bytes - meter.cache.repeated_bytes) / size
            print(
                f"{turns:5}  {agents:6}  {meter.requests:8}  {meter.cache.input_bytes / 1e6:8.2f}  {repeated:8.1%}  "
                f"{fresh:20.2f}x  {in_all:9.2f}x  {handed:16.2f}x"
            )
    lines = sum(each.count(b"\n") for each in files)
    print(f"In scope: {len(files)} files, {lines:,} lines, {size:,} bytes.")
    met = repeated >= REPEATED_MIN and fresh <= NEW_MAX and handed <= HANDED_MAX
    targets = (
        f"at least {REPEATED_MIN:.0%} repeated, at most {NEW_MAX:g}x new before validation and {HANDED_MAX:g}x handed"
    )
    print(f"At {turns} turns, {targets}: {'met' if met else 'MISSED'}.")
    sys.exit(not met)


if __name__ == "__main__":
    main()
