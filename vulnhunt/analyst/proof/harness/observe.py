# mypy: ignore-errors
"""Follow the target as it runs, so that an effect counts only if the reported sink caused it. Nothing is replaced."""

import dis
import functools
import os
import sys
import threading

MARKER = "vulnhunt"
SUSPENDS = {"YIELD_VALUE", "YIELD_FROM", "RESUME"}
MISTAKES = (NameError, ImportError, AttributeError, TypeError, SyntaxError)


class Observer:
    anywhere = False  # whether an effect counts whichever line caused it

    def __init__(self, case):
        self.case = case
        self.root = os.getcwd()
        self.traced = {case["entry"]["file"], case["sink"]["file"], *(file for file, _ in case["steps"])}
        self.relative = functools.lru_cache(None)(self.relative)
        self.forget()
        threading.settrace(self.on_call)

    def forget(self):
        self.entered = self.reached = False
        self.lines = set()
        self.error = self.response = None
        self.active = set()  # frames that stand at the sink
        self.handed = []  # texts with the marker that the sink passed on
        self.made = {}  # what it made of them, such as a query or a template that is evaluated later
        self.seen = []  # the watcher's notes

    def attempt(self, driver, request):
        """What the marker did at the sink, if anything."""
        self.forget()
        try:
            self.outcome, self.response = driver.send(request)
        except (Exception, SystemExit) as error:
            self.outcome = "No answer: " + self.describe(error)["text"]
        effect = self.effect(self.response)
        # Several root causes can share a sink.
        on_course = self.entered and (not self.case["root_cause"] or tuple(self.case["root_cause"]) in self.lines)
        return effect if on_course or self.anywhere else None

    def at_sink(self):
        """Whether what is happening now is the sink's doing."""
        own = [frame for frame in stack(sys._getframe()) if self.relative(frame.f_code.co_filename)]
        if self.active and (not own or own[0] in self.active):
            return True
        return any(
            id(value) in self.made
            for top in (sys._current_frames().values() if self.made else ())
            for frame in stack(top)
            if not self.relative(frame.f_code.co_filename)
            for value in list(frame.f_locals.values())
        )

    def on_call(self, frame, event, argument):
        if self.relative(frame.f_code.co_filename) in self.traced:
            return self.on_step
        if frame.f_back in self.active and self.note(list(frame.f_locals.values())):
            return self.on_callee
        return None

    def on_step(self, frame, event, argument):
        place = (self.relative(frame.f_code.co_filename), frame.f_lineno or 0)
        if event == "line":
            self.lines.add(place)
            # Defining a function runs its first lines too, which is not a call.
            is_call = frame.f_code.co_name != "<module>" or self.case["entry"]["symbol"] in ("__main__", "(module)")
            self.entered |= is_call and holds(self.case["entry"], *place)
            self.active.discard(frame)
            if holds(self.case["sink"], *place):
                self.reached = True
                self.active.add(frame)
        elif event == "exception" and not issubclass(argument[0], (StopIteration, StopAsyncIteration, GeneratorExit)):
            self.error = self.error or self.describe(argument[1])
        elif event == "return" and frame in self.active:
            self.note([argument])
            if dis.opname[frame.f_code.co_code[frame.f_lasti]] not in SUSPENDS:
                self.active.discard(frame)
        return self.on_step

    def on_callee(self, frame, event, argument):
        made = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else argument
        if event == "return" and type(made).__module__ != "builtins":
            self.made[id(made)] = made
        return self.on_callee

    def note(self, values):
        texts = [text for text in texts_in(values, 4) if MARKER in text]
        self.handed += texts
        return bool(texts)

    def relative(self, path):
        """The target's name for one of its Python files, else None."""
        path = os.path.realpath(path)
        return os.path.relpath(path, self.root) if path.startswith(self.root + "/") and path.endswith(".py") else None

    def describe(self, error):
        text = f"{type(error).__name__}: {error}".replace(self.root + "/", "")[:300]
        while error is not None and not isinstance(error, ModuleNotFoundError):
            error = error.__cause__
        return {"text": text, "missing": error and error.name}


class Unpinned(Observer):
    """For source that has changed since: no line is relied on, and the functions of the trace are known by name."""

    anywhere = True
    sent = ()

    def attempt(self, driver, request):
        self.sent = [text for text in texts_in(request, 4) if MARKER in text]
        self.broke = False
        effect = super().attempt(driver, request)
        if self.broke:
            self.outcome += "; the target is broken: " + self.error["text"]
        return effect

    def at_sink(self):
        return True

    def is_traced(self, frame):
        return frame and frame.f_code.co_name in self.case["functions"] and self.relative(frame.f_code.co_filename)

    def on_call(self, frame, event, argument):
        return self.on_step if self.is_traced(frame) or self.is_traced(frame.f_back) else None

    def on_step(self, frame, event, argument):
        # A request for a route or a parameter that has been renamed enters the handler too, and shows nothing.
        values = [argument, *(frame.f_locals.values() if self.is_traced(frame) else ())]
        texts = [text for value in values for text in texts_in(value, 0) if MARKER in text]
        self.entered |= not self.sent or any(text in sent for text in texts for sent in self.sent)
        if event == "exception" and self.is_traced(frame) and issubclass(argument[0], MISTAKES):
            self.broke, self.error = True, self.describe(argument[1])
        return self.on_step


def holds(lines, file, line):
    return file == lines["file"] and lines["first"] <= line <= lines["last"]


def stack(frame):
    while frame:
        yield frame
        frame = frame.f_back


def texts_in(value, depth):
    if issubclass(type(value), str):
        yield value
    elif type(value) is bytes:
        yield value.decode("latin-1")
    elif depth and type(value) in (list, tuple, dict):
        for each in list(value.values() if type(value) is dict else value):
            yield from texts_in(each, depth - 1)
