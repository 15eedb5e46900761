# mypy: ignore-errors
"""Read what happened during one request, so that an effect counts only if the reported sink caused it.

Each event is a line of JSON. The observers in the application's processes say which lines ran, and when the sink was
at work. Whatever else is noted in between, by them, by a watcher or by PostgreSQL, is the sink's doing.
"""

import importlib
import json
import os
import re

from application import EVENTS
from client import NO_ANSWER, next_turn

MARKER = "vulnhunt"
# PostgreSQL logs a statement's duration only once it has run.
STATEMENT = re.compile(r"postgresql LOG:  duration: \S+ ms  (?:statement|execute [^:]*): (.*)", re.DOTALL)


class Observer:
    def __init__(self, case):
        self.case = case
        self.anywhere = "functions" in case  # the source has changed, so an effect counts whichever line caused it
        os.makedirs(case["outside"], exist_ok=True)
        self.effect = importlib.import_module(case["watcher"]).watch(case, self)

    def note(self, *event):
        with EVENTS.open("a") as file:
            file.write(json.dumps(event) + "\n")

    def attempt(self, session, request):
        """What the marker did at the sink, if anything."""
        next_turn()
        os.truncate(EVENTS, 0)
        try:
            if self.case["calls"]:
                self.response = session.send({"method": "POST", "path": "/", "json": request})
                self.outcome = self.response.text
            else:
                self.response = session.send(request)
                self.outcome = f"{request['method']} {request['path']} answered {self.response.status}"
        except NO_ANSWER as error:
            self.response, self.outcome = None, f"No answer: {type(error).__name__}: {error}"
        self.read([text for text in strings(request) if MARKER in text])
        effect = self.effect(self.response)
        if self.broken:
            self.outcome += "; the target is broken: " + self.error["text"]
        # Several root causes can share a sink.
        on_course = self.entered and (not self.case["root_cause"] or tuple(self.case["root_cause"]) in self.lines)
        return effect if on_course or self.anywhere else None

    def read(self, sent):
        self.entered = self.reached = self.broken = False
        self.lines, self.error = set(), None
        self.handed = []  # texts with the marker that the sink passed on
        self.notes = []  # (kind, value, whether it was the sink's doing)
        at_sink = False
        for line in re.split(r"\n(?!\t)", EVENTS.read_text(errors="replace")):
            kind, value = parsed(line)
            if kind == "at_sink":
                at_sink = value
            elif kind == "line":
                self.lines.add(tuple(value))
            elif kind in ("entered", "reached"):
                setattr(self, kind, True)
            elif kind == "holds":  # a request for a route or a parameter that has been renamed shows nothing
                self.entered |= not sent or any(value and value in text for text in sent)
            elif kind in ("error", "broken"):
                self.error, self.broken = self.error or value, self.broken or kind == "broken"
            elif kind == "handed":
                self.handed.append(value)
            elif kind:
                self.notes.append((kind, value, at_sink or self.anywhere))
                if at_sink and kind in ("sql", "command") and MARKER in value:
                    self.handed.append(value)

    def seen(self, kind):
        return [value for each, value, at_sink in self.notes if each == kind and at_sink]


def parsed(line):
    if statement := STATEMENT.match(line):
        return "sql", statement[1].replace("\n\t", "\n")
    try:
        kind, value = json.loads(line)
    except (TypeError, ValueError):
        return None, None
    return kind, value


def strings(value):
    if isinstance(value, str):
        return [value]
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [text for each in parts for text in strings(each)]
