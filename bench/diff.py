"""The tokens of a --diff run after a one-file change, as a share of a full run's.

    python -m bench.diff [FOLDER] [--change FILE ...]

All runs are `standard`, and talk to the scripted auditor, whose server counts the tokens, cached or not. Each diff
knows of the full run alone.
A change edits a line in every tenth function of one file. By default it is made in three files in turn: the
median by size, the upper quartile and the largest. Exits 1 if one misses the target.
"""

import argparse
import ast
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import orjson

from bench.model_server import ModelServer
from bench.scripted_model import Auditor
from bench.tokens import DEFECTS, installed_source

SHARE_MAX = 0.04


def git(root: Path, *arguments: str) -> None:
    identity = ("-c", "user.name=Bench", "-c", "user.email=bench@example.invalid", "-c", "commit.gpgsign=false")
    subprocess.run(["git", *identity, *arguments], cwd=root, check=True, capture_output=True)


def change(path: Path) -> int:
    """Gives how many functions were edited."""
    lines = path.read_text().split("\n")
    nodes = ast.walk(ast.parse("\n".join(lines)))
    ends = sorted(node.end_lineno for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef))
    for end in ends[::10]:
        lines[end - 1] += "  # changed"
    path.write_text("\n".join(lines))
    return len(ends[::10])


def audit(target: Path, turns: int, home: Path, *flags: str) -> dict[str, int]:
    """Input and output tokens by role."""
    with tempfile.TemporaryDirectory() as work, ModelServer(Auditor(turns, defects=DEFECTS), record=False) as server:
        Path(work, "config.toml").touch()
        environment = {
            "VULNHUNT_HOME": str(home),
            "VULNHUNT_CONFIG": f"{work}/config.toml",
            "PATH": os.environ["PATH"],
        }
        command = [sys.executable, "-m", "vulnhunt", "audit", str(target), "--out", f"{work}/run", "--no-sandbox"]
        command += ["--model", "compatible:scripted", "--model-url", server.url, "--budget", "1000", *flags]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        if done.returncode != 0:
            sys.exit(f"The audit did not complete:\n{done.stdout}{done.stderr}")
        spending = orjson.loads(Path(work, "run", "run-metadata.json").read_bytes())["spending"]
    return {each["role"]: each["usage"]["input_tokens"] + each["usage"]["output_tokens"] for each in spending}


def row(name: str, tokens: dict[str, int], full: int) -> None:
    roles = "".join(f"{tokens.get(role, 0):10,}" for role in ("recon", "hunter", "critic"))
    print(f"{name:48}{roles}{sum(tokens.values()):11,}{sum(tokens.values()) / full:8.1%}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", nargs="?", type=Path, help="by default, the source that bench.tokens audits")
    parser.add_argument("--change", nargs="+", type=Path, metavar="FILE", help="Python files, from the root")
    parser.add_argument("--turns", type=int, default=3, help="requests per invocation")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch, "target")
        if options.folder:
            shutil.copytree(options.folder, root, symlinks=True, ignore=shutil.ignore_patterns(".git"))
        else:
            installed_source(root)
        for command in (["init"], ["add", "--all"], ["commit", "--message=Base"]):
            git(root, *command)
        lines = {path.relative_to(root): path.read_bytes().count(b"\n") for path in sorted(root.rglob("*.py"))}
        by_size = sorted(lines, key=lines.get)
        print(f"{len(lines)} Python files, {sum(lines.values()):,} lines; {options.turns} turns an agent.")
        print(f"{'run':48}{'recon':>10}{'hunters':>10}{'critics':>10}{'all':>11}{'share':>8}")
        full = audit(root, options.turns, home := Path(scratch, "home"))
        row("full", full, whole := sum(full.values()))
        worst = 0
        chosen = options.change or [by_size[len(lines) // 2], by_size[len(lines) * 3 // 4], by_size[-1]]
        for number, path in enumerate(chosen):
            edits = change(root / path)
            tokens = audit(
                root, options.turns, shutil.copytree(home, Path(scratch, f"home-{number}")), "--diff", "HEAD"
            )
            row(f"{path} ({lines[path]:,} lines, {edits} edited)", tokens, whole)
            worst = max(worst, sum(tokens.values()))
            git(root, "checkout", "--", str(path))
    print(f"At most {SHARE_MAX:.0%} of a full run's tokens: {'met' if worst <= SHARE_MAX * whole else 'MISSED'}.")
    sys.exit(worst > SHARE_MAX * whole)


if __name__ == "__main__":
    main()
