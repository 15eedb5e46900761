# mypy: ignore-errors
"""Fails if the parser opens the file that an external entity names. It is a pipe, so that any reader is noticed."""

import contextlib
import os
import threading
import time


def watch(case, observer):
    pipe = os.path.join(case["outside"], "vulnhunt-entity")
    with contextlib.suppress(FileExistsError):
        os.mkfifo(pipe)

    def answer():
        while True:
            with contextlib.suppress(BrokenPipeError), open(pipe, "w") as file:  # returns when a reader opens it
                observer.note("entity", f"the parser resolved an external entity and opened {pipe}")
                file.write("dummy")
            time.sleep(0.05)  # lets the reader see the end

    threading.Thread(target=answer, daemon=True).start()
    return lambda response: next(iter(observer.seen("entity")), None)
