# mypy: ignore-errors
"""Fails if a process that the sink started has a shell work out 6*7 and write the result to a file."""

import os
import sys
import time
from pathlib import Path

STARTS = {"os.system", "subprocess.Popen", "os.posix_spawn", "os.spawn"}


def watch(case, observer):
    result = Path(case["outside"], "vulnhunt-result")
    result.parent.mkdir(exist_ok=True)
    running = []  # the command with the marker that started last, and whether the sink started it

    def settle():
        """Credit the result to that command, before another can write it."""
        while running:
            command, from_sink = running.pop()
            deadline = time.monotonic() + 0.5
            while has_running_child() and time.monotonic() < deadline:  # the target need not wait for it
                time.sleep(0.01)
            if from_sink and result.exists() and result.read_text().startswith("42"):
                observer.seen.append("a shell ran the input as a command: " + command[:400])
            result.unlink(missing_ok=True)

    def on_event(event, values):
        if event in STARTS:
            command = values[0] if event == "os.system" else values[1]
            if isinstance(command, (list, tuple)):
                command = " ".join(map(os.fsdecode, command))
            if result.name in str(command):
                settle()
                running.append((os.fsdecode(command), observer.at_sink()))
                if running[-1][1]:
                    observer.note([command])

    def effect(response):
        settle()
        return next(iter(observer.seen), None)

    sys.addaudithook(on_event)
    return effect


def has_running_child():
    try:
        return os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT) is None
    except ChildProcessError:
        return False
