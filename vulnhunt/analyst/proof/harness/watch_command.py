# mypy: ignore-errors
"""Fails if a process that the sink started has a shell work out 6*7 and write the result to a file."""

import os

from inside.vulnhunt_effects import RESULT, settle


def watch(case, observer):
    def effect(response):
        notes = list(observer.notes)
        settle(os.path.join(case["outside"], RESULT), lambda *note: notes.append((*note, False)))
        from_sink = None  # the command with the marker that started last, if the sink started it
        for kind, value, at_sink in notes:
            if kind == "command" and RESULT in value:
                from_sink = at_sink and value
            elif kind == "result" and from_sink and value.startswith("42"):
                return "a shell ran the input as a command: " + from_sink[:400]
        return None

    return effect
