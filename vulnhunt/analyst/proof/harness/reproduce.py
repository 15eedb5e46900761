# mypy: ignore-errors
"""Give the input on stdin to the entry point that case.json names, and say what happened at its sink."""

import importlib
import json
import os
import runpy
import sys

from observe import Observer, Unpinned

HERE = os.path.dirname(os.path.abspath(__file__))


def start(job):
    """Start the target and call job(driver, observer), which ends by returning what to print."""
    with open(os.path.join(HERE, "case.json")) as file:
        case = json.load(file)
    # The target's own output is dropped, so that whatever is printed was observed here.
    report = os.fdopen(os.dup(1), "w", errors="backslashreplace")
    for descriptor in (0, 1, 2):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)

    def finish(text):
        print(text, file=report, flush=True)
        os._exit(0)

    observer = Unpinned(case) if "functions" in case else Observer(case)
    observer.effect = importlib.import_module(case["watcher"]).watch(case, observer)
    driver = importlib.import_module(case["driver"]).Driver(case, observer)
    os.chdir(case["folder"] or ".")
    sys.path[:1] = [os.getcwd(), observer.root]
    sys.path.append(os.path.abspath(os.path.dirname(case["module"].replace(".", "/"))))

    def guarded(step, *values):
        try:
            step(*values)
        except BaseException as error:
            finish(json.dumps({"start_error": observer.describe(error)}))

    # The job may run in a thread of its own, where an error would leave the server waiting for ever.
    guarded(driver.run, lambda: guarded(lambda: finish(job(driver, observer))))


def run_program(module):
    """As `python NAME.py` does, or for a module of a package `python -m NAME`."""
    if os.path.isfile(f"{module}.py"):
        return runpy.run_path(os.path.abspath(f"{module}.py"), run_name="__main__")
    return runpy.run_module(module, run_name="__main__", alter_sys=True)


def main():
    request = json.load(sys.stdin)

    def job(driver, observer):
        if observer.case["signed_in"]:
            driver.sign_in()
        effect = observer.attempt(driver, request)
        lines = [observer.outcome]
        if observer.entered:
            lines.append("ENTRY POINT RAN: {file}:{first}".format(**observer.case["entry"]))
        if effect:
            lines.append("BOUNDARY FAILED at {file}:{first}: ".format(**observer.case["sink"]) + effect)
        return "\n".join(lines)

    start(job)


if __name__ == "__main__":
    main()
