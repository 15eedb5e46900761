"""Real snapshots, the real survey and the real analyst, with workers that get killed and files that get damaged."""

import contextlib
import functools
import shutil
import tempfile
from pathlib import Path
from unittest import mock

import anyio

from vulnhunt.source import worker
from vulnhunt.source.snapshot import take_snapshot

VIEWS = """\
from flask import Flask, request

import store

app = Flask(__name__)


@app.get("/search")
def search():
    return {"rows": store.search(request.args["q"])}
"""
STORE = """\
import sqlite3

db = sqlite3.connect("notes.db")


def search(words):
    return db.execute(%s).fetchall()
"""
HARMLESS = {
    "views.py": VIEWS,
    "store.py": STORE % '"SELECT text FROM notes WHERE text = ?", (words,)',
    "tools/clock.py": "def later(hours):\n    return hours + 1\n",
}
TARGETS = {
    "harmless": HARMLESS,
    "across files": HARMLESS | {"store.py": STORE % "f\"SELECT text FROM notes WHERE text = '{words}'\""},
    "in a handler": HARMLESS | {"views.py": "import os\n" + VIEWS.replace("store.search(", "os.system(")},
    "with no rules": HARMLESS | {"ping.php": "<?php system($_GET['host']);\n"},
}


@functools.cache
def original(kind):
    """A snapshot to copy, and its manifest. The folder is removed when the process ends."""
    kept = tempfile.TemporaryDirectory(prefix="vulnhunt-simulation-")
    for path, text in TARGETS[kind].items():
        Path(kept.name, "app", path).parent.mkdir(parents=True, exist_ok=True)
        Path(kept.name, "app", path).write_text(text)
    return kept, anyio.run(take_snapshot, f"{kept.name}/app", Path(kept.name, "snapshot"))


def copy_snapshot(kind, folder):
    shutil.copytree(Path(original(kind)[0].name, "snapshot"), folder)


def damage(folder, dice):
    """One file of a snapshot or of what is cached beside it, as a power cut or a bad disk leaves it."""
    paths = sorted(each for each in folder.rglob("*") if each.is_file())
    (path,) = dice.choices(paths, [3 if each.name in ("views.py", "store.py") else 1 for each in paths])
    content = path.read_bytes()
    at = dice.randrange(len(content) or 1)
    flipped = content[:at] + bytes(byte ^ 1 for byte in content[at : at + 1]) + content[at + 1 :]
    if (left := dice.choice([None, bytes(len(content)), b"", content[:at], flipped, flipped])) is None:
        path.unlink()
    else:
        path.write_bytes(left)


class Workers:
    """They work in this thread, so that the seed decides all. A `victim` kills each one that touches it."""

    def __init__(self, dice, kill_rate):
        self._dice, self._kill_rate = dice, kill_rate
        self._victim = kill_rate and dice.choice([None, None, "views.py", "store.py"])
        self.killed = 0

    @contextlib.contextmanager
    def in_place(self):
        async def here(function, *args, **_):
            await anyio.lowlevel.checkpoint()
            return function(*args)

        with mock.patch.object(worker, "_try", self._try), mock.patch.object(anyio.to_thread, "run_sync", here):
            yield

    async def _try(self, function, calls, timeout_s):
        await anyio.sleep(self._dice.uniform(0, 0.5))
        outcomes = []
        for call in calls:
            if self._dice.random() < self._kill_rate or (self._victim and self._victim in repr(call[0])):
                self.killed += 1
                return [*outcomes, worker._CRASHED]
            try:
                outcomes.append(("returned", function(*call)))
            except Exception as error:
                outcomes.append(("raised", error))
        return outcomes
