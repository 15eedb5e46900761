# mypy: ignore-errors
"""Note what a Python process does with the marker: the statements, commands, files and calls that watchers judge."""

import contextlib
import glob
import os
import sys
import time

STARTS = {"os.system", "subprocess.Popen", "os.posix_spawn", "os.spawn"}
RESULT = "vulnhunt-result"


def watch(case, note):
    def on_event(event, values):
        if event == "vulnhunt":
            note("code", "Python function of its choosing (sys.audit)")
        elif event in STARTS:
            command = values[0] if event == "os.system" else values[1]
            command = " ".join(map(os.fsdecode, command if isinstance(command, (list, tuple)) else [command]))
            if RESULT in command:
                settle(os.path.join(case["outside"], RESULT), note)
            if "vulnhunt" in command:
                note("command", command)
        elif event in ("open", "os.remove") and isinstance(values[0], (str, bytes, os.PathLike)):
            path = os.fsdecode(values[0])
            folder = os.path.dirname(path)
            # The event comes before the call, so the kernel is asked whether the call can succeed.
            if "vulnhunt" in path and os.path.isdir(folder) and os.path.samefile(folder, case["outside"]):
                writes = event == "open" and values[2] & (os.O_WRONLY | os.O_RDWR)
                if os.path.isfile(path) or (writes and values[2] & os.O_CREAT):
                    action = "removed" if event != "open" else "opened for writing" if writes else "opened"
                    note("path", f"{action} {os.path.realpath(path)}")

    if case.get("watcher") == "watch_sql":
        watch_sqlite(note)
    elif "watcher" in case:
        sys.addaudithook(on_event)


def settle(result, note):
    """Credit a result to the command before this one, which the application need not have waited for."""
    deadline = time.monotonic() + 0.5
    while is_running() and time.monotonic() < deadline:
        time.sleep(0.01)
    with contextlib.suppress(OSError):
        with open(result) as file:
            note("result", file.read(10))
        os.unlink(result)


def is_running():
    for path in glob.glob("/proc/[0-9]*/cmdline"):
        with contextlib.suppress(OSError), open(path, "rb") as file:
            if RESULT.encode() in file.read():
                return True
    return False


def watch_sqlite(note):
    import sqlite3

    connect = sqlite3.connect

    def traced_connect(*values, factory=sqlite3.Connection, **options):
        class Connection(factory):
            def set_trace_callback(self, callback):
                def on_statement(statement):
                    if "vulnhunt" in statement:
                        note("sql", statement)
                    return callback and callback(statement)

                super().set_trace_callback(on_statement)

        connection = connect(*values, factory=Connection, **options)
        connection.set_trace_callback(None)
        return connection

    sqlite3.connect = sqlite3.dbapi2.connect = traced_connect
