# mypy: ignore-errors
"""Fails if the sink evaluates the input far enough to call sys.audit("vulnhunt"), a call that does nothing."""

import sys


def watch(case, observer):
    def on_event(event, values):
        if event == "vulnhunt" and observer.at_sink():
            observer.seen.append("the input made the process call a Python function of its choosing (sys.audit)")

    sys.addaudithook(on_event)
    return lambda response: next(iter(observer.seen), None)
