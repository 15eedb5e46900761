# mypy: ignore-errors
"""Python imports this first in each of the application's processes."""

import importlib.machinery
import importlib.util
import os
import sys

HERE = os.path.dirname(os.path.abspath(__file__))


def on_event(event, values):
    if event == "sqlite3.connect" and not os.access(os.path.dirname(str(values[0])) or ".", os.W_OK):
        print(f"SQLite is opening '{values[0]}'", file=sys.stderr)  # its own error does not say


def on_failure(*error):
    """Otherwise a thread that the program has started would keep it alive, and it would be waited for."""
    sys.__excepthook__(*error)
    sys.stderr.flush()
    os._exit(1)


sys.addaudithook(on_event)
hidden = importlib.machinery.PathFinder.find_spec(__name__, [each for each in sys.path if each != HERE])
if hidden:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
sys.excepthook = on_failure

if os.environ.get("VULNHUNT_ABSENT"):
    import vulnhunt_absent

    sys.meta_path.append(vulnhunt_absent.Finder(os.environ["VULNHUNT_ABSENT"].split()))

if "VULNHUNT_WORK" in os.environ:
    import vulnhunt_observe

    vulnhunt_observe.begin()
