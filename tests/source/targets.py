"""Folders and git repositories to snapshot."""

import os
import subprocess
import tempfile
import textwrap
from pathlib import Path

from vulnhunt.source.reader import open_source
from vulnhunt.source.snapshot import take_snapshot


def write(root, files):
    root.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else textwrap.dedent(content).encode())
    return root


def git(root, *arguments):
    identity = ("-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "init.defaultBranch=main")
    environment = {"PATH": os.environ["PATH"], "GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_NOSYSTEM": "1"}
    done = subprocess.run(["git", *identity, *arguments], cwd=root, env=environment, check=True, capture_output=True)
    return done.stdout.decode().strip()


def commit(root, files):
    write(root, files)
    if not (root / ".git").exists():
        git(root, "init")
    git(root, "add", "--all")
    git(root, "commit", "--message=Change")
    return git(root, "rev-parse", "HEAD")


def readable(manifest):
    return [file.path for file in manifest.files if not file.skipped]


def skipped(manifest):
    return {file.path: file.skipped for file in manifest.files if file.skipped}


async def source_of(tmp_path, files):
    base = Path(tempfile.mkdtemp(dir=tmp_path))
    await take_snapshot(str(write(base / "target", files)), base / "snapshot")
    return await open_source(base / "snapshot")


async def entries_of(tmp_path, files):
    """Each entry point as `path symbol: METHODS route [guards]`."""
    survey = (await source_of(tmp_path, files)).survey
    assert survey.unparsed == ()
    return [
        " ".join(
            filter(None, (e.range.path, f"{e.symbol}:", ",".join(e.methods), e.route, *(f"[{g}]" for g in e.guards)))
        )
        for e in survey.entry_points
    ]
