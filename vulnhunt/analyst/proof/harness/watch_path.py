# mypy: ignore-errors
"""Fails if the sink reads, writes or removes a file in a folder that has nothing to do with the application."""

import os
import sys
from pathlib import Path

ENDINGS = ("", ".txt", ".html", ".json", ".md", ".log", ".csv", ".xml", ".pdf", ".png", ".jpg")
CONTENT = "a dummy file outside the application"


def watch(case, observer):
    outside = Path(case["outside"])
    outside.mkdir(exist_ok=True)

    def lay_out():
        for each in outside.iterdir():
            each.unlink()
        for ending in ENDINGS:
            (outside / f"vulnhunt{ending}").write_text(CONTENT)

    def on_event(event, values):
        if event in ("open", "os.remove") and isinstance(values[0], (str, bytes, os.PathLike)):
            path = os.fsdecode(values[0])
            folder = os.path.dirname(path)
            # The event comes before the call, so the kernel is asked whether the call can succeed.
            if "vulnhunt" in path and os.path.isdir(folder) and os.path.samefile(folder, outside):
                writes = event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR)
                if (os.path.isfile(path) or (writes and values[2] & os.O_CREAT)) and observer.at_sink():
                    action = "removed" if event != "open" else "opened for writing" if writes else "opened"
                    observer.seen.append(f"the application {action} {os.path.realpath(path)}, outside its folder")

    def effect(response):
        found = next(iter(observer.seen), None)
        lay_out()
        return found

    lay_out()
    sys.addaudithook(on_event)
    return effect
