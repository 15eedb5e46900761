"""The documented gate on a real repository: its own last commits should pass, and changes that add a defect must not.

    python -m bench.gate REPOSITORY [--commits 20] [--patches FOLDER] [--harmless FOLDER] [--project FILE]

Each change is judged by `audit --diff BASE..HEAD --fail-on high`, after an audit of its base. A commit is first tried
with no earlier run, which is stricter and takes half the time. Patches, and those that are `--harmless`, are applied to
HEAD one at a time. Exits 1 if a patch passes, or more than a tenth of the commits do not.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.diff import git


class Gate:
    def __init__(self, repository: Path, work: Path, project: Path | None) -> None:
        self.root, self._work = work / "target", work
        self._flags = ["--project", str(project.absolute())] if project else []
        git(work, "clone", "--quiet", "--shared", str(repository.absolute()), "target")
        (work / "config.toml").touch()

    def audit(self, home: str, *flags: str) -> subprocess.CompletedProcess[str]:
        places = {"VULNHUNT_HOME": f"{self._work}/{home}", "VULNHUNT_CONFIG": f"{self._work}/config.toml"}
        command = [sys.executable, "-m", "vulnhunt", "audit", str(self.root), "--local", *self._flags, *flags]
        return subprocess.run(command, env=os.environ | places, capture_output=True, text=True)

    def judge(self, home: str, base: str, head: str) -> tuple[int, str]:
        """The exit code, and what the gate said."""
        done = self.audit(home, "--diff", f"{base}..{head}", "--fail-on", "high")
        return done.returncode, done.stderr.rpartition("\n--fail-on high")[2].strip()

    def commit_passes(self, commit: str) -> bool:
        code, said = self.judge(commit, f"{commit}^", commit)
        if code:
            self.audit(commit, "--ref", f"{commit}^")
            code, said = self.judge(commit, f"{commit}^", commit)
        shutil.rmtree(self._work / commit, ignore_errors=True)
        print(f"commit {commit}: exit {code}{f', {said}' * bool(code)}", flush=True)
        return code == 0

    def judge_patch(self, patch: Path) -> int:
        git(self.root, "apply", "--index", str(patch.absolute()))
        git(self.root, "commit", "--quiet", "--message", patch.name)
        code, said = self.judge("patches", "HEAD^", "HEAD")
        git(self.root, "reset", "--quiet", "--hard", "HEAD^")
        print(f"{patch.name}: exit {code}, {said}", flush=True)
        return code


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("repository", type=Path)
    parser.add_argument("--commits", type=int, default=20)
    parser.add_argument("--patches", type=Path)
    parser.add_argument("--harmless", type=Path)
    parser.add_argument("--project", type=Path)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        gate = Gate(arguments.repository, Path(work), arguments.project)
        listing = ["git", "log", "--first-parent", "--format=%h", f"-{arguments.commits}"]
        commits = subprocess.run(listing, cwd=gate.root, check=True, capture_output=True, text=True).stdout.split()
        passed = sum(map(gate.commit_passes, commits))
        patches, harmless = (
            sorted(folder.glob("*.patch")) if folder else [] for folder in (arguments.patches, arguments.harmless)
        )
        if patches or harmless:
            gate.audit("patches")
        stopped = sum(gate.judge_patch(each) in (1, 4) for each in patches)
        let_through = sum(gate.judge_patch(each) == 0 for each in harmless)
    print(f"{passed} of {len(commits)} commits passed. {stopped} of {len(patches)} patches were stopped.")
    print(f"{let_through} of {len(harmless)} harmless patches passed.")
    sys.exit(stopped < len(patches) or passed < 0.9 * len(commits))


if __name__ == "__main__":
    main()
