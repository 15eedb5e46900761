# mypy: ignore-errors
"""Follow a Python application as it runs, and write the events that observe.py reads. None of its code is replaced."""

import contextlib
import dis
import functools
import gc
import json
import os
import sys
import threading
import types

import vulnhunt_effects
import vulnhunt_frameworks

MARKER = "vulnhunt"
WORK = os.environ["VULNHUNT_WORK"]
SUSPENDS = {"YIELD_VALUE", "YIELD_FROM", "RESUME"}
COROUTINE = 0x80
STARTING_OBJECTS_MAX = 500_000
MISTAKES = (NameError, ImportError, AttributeError, TypeError, SyntaxError)
ENDINGS = (StopIteration, StopAsyncIteration, GeneratorExit)


def begin():
    with open(f"{WORK}/case.json") as file:
        case = json.load(file)
    observer = (Unpinned if "functions" in case else Pinned if "sink" in case else Observer)(case)
    threading.settrace(observer.on_call)
    usual = gc.get_threshold()
    gc.set_threshold(STARTING_OBJECTS_MAX)  # nearly all that imports make is kept, so looking for garbage is wasted

    def on_event(event, values):
        # Tracing slows start-up, so this thread is followed only from when it opens a port. urllib3 tries ::1.
        if event == "socket.bind" and values[1][:2] != ("::1", 0):
            if gc.get_threshold()[0] == STARTING_OBJECTS_MAX:
                gc.freeze()
                gc.set_threshold(*usual)
            sys.settrace(observer.on_call)
        elif event == "import":
            vulnhunt_frameworks.turn_off_reloaders()

    sys.addaudithook(on_event)
    vulnhunt_effects.watch(case, observer.note)


class Observer:
    def __init__(self, case):
        self.case, self.root = case, case["root"]
        self.events = os.open(f"{WORK}/events", os.O_WRONLY | os.O_APPEND)
        self.relative = functools.lru_cache(None)(self.relative)
        self.turn = None
        self.forget()

    def note(self, kind, value=None):
        with contextlib.suppress(OSError):
            os.write(self.events, json.dumps([kind, value]).encode() + b"\n")

    def note_once(self, kind, value=None):
        if (kind, value) not in self.noted:
            self.noted.add((kind, value))
            self.note(kind, value)

    def forget(self):
        self.noted = set()

    def catch_up(self):
        if (turn := os.stat(f"{WORK}/turn").st_size) != self.turn:
            self.turn = turn
            self.forget()

    def on_call(self, frame, event, argument):
        code = frame.f_code
        if code.co_name in vulnhunt_frameworks.HANDLERS:
            vulnhunt_frameworks.answer(frame, WORK, self.relative)
        return self.follow(frame, self.relative(code.co_filename))

    def follow(self, frame, file):
        return None

    def relative(self, path):
        """The target's name for one of its Python files, else None."""
        path = os.path.realpath(path)
        return os.path.relpath(path, self.root) if path.startswith(self.root + "/") and path.endswith(".py") else None

    def describe(self, error):
        text = f"{type(error).__name__}: {error}".replace(self.root + "/", "")[:300]
        while error is not None and not isinstance(error, ModuleNotFoundError):
            error = error.__cause__
        return {"text": text, "missing": error and error.name}


class Pinned(Observer):
    def __init__(self, case):
        super().__init__(case)
        self.libraries = set()  # files whose calls matter only once the sink has been at work
        self.traced = {case["entry"]["file"], case["sink"]["file"], *(file for file, _ in case["steps"])}

    def forget(self):
        super().forget()
        self.at_sink = False
        self.active = set()  # frames that stand at the sink
        self.made = {}  # what the sink made of the marker, such as a query or a template that is evaluated later
        self.using = set()  # frames of libraries that were given one of those
        self.earlier = []  # the frames of generators that were there before the sink ran
        self.aside = set()  # the target's own frames that were called meanwhile

    def update(self):
        at_sink = bool(self.active or self.using) and not self.aside
        if at_sink != self.at_sink:
            self.at_sink = at_sink
            self.note("at_sink", at_sink)

    def on_call(self, frame, event, argument):
        """Nearly every call is a library's, far from the sink, and must cost little."""
        path = frame.f_code.co_filename
        if path in self.libraries:
            return self.follow(frame, None) if self.active or self.using or self.made else None
        if not self.relative(path) and not path.endswith(tuple(vulnhunt_frameworks.FILES)):
            self.libraries.add(path)
        return super().on_call(frame, event, argument)

    def follow(self, frame, file):
        if file:
            if file in self.traced:
                self.catch_up()
            if frame in self.active:
                self.aside.clear()  # it is resumed, by its callers
            elif self.active or self.using:
                self.aside.add(frame)
            self.update()
            return self.on_step if file in self.traced else self.on_callee if frame in self.aside else None
        if frame.f_back in self.active and self.hand(list(frame.f_locals.values())):
            return self.on_callee
        if self.made and not self.using and any(id(each) in self.made for each in (frame, *frame.f_locals.values())):
            self.using.add(frame)
            self.update()
        return self.on_callee if frame in self.using else None

    def on_step(self, frame, event, argument):
        place = (self.relative(frame.f_code.co_filename), frame.f_lineno or 0)
        if event == "line":
            self.note_once("line", place)
            # Defining a function runs its first lines too, which is not a call.
            is_call = frame.f_code.co_name != "<module>" or self.case["entry"]["symbol"] in ("__main__", "(module)")
            if is_call and holds(self.case["entry"], *place):
                self.note_once("entered")
            if frame in self.active:  # a generator runs nothing when it is made, so only now can it be seen
                made = (each for each in generators_in(frame) if each not in self.earlier)
                self.made.update((id(each), each) for each in made if self.hand(list(each.f_locals.values())))
            self.active.discard(frame)
            if frame not in self.aside:
                self.using.clear()
            if holds(self.case["sink"], *place):
                self.note_once("reached")
                self.earlier = generators_in(frame)
                self.active.add(frame)
                self.aside.clear()
        elif event == "exception" and not issubclass(argument[0], ENDINGS):
            self.note("error", self.describe(argument[1]))
        elif event == "return":
            self.aside.discard(frame)
            if frame in self.active:
                self.hand([argument])
                if not is_suspended(frame):
                    self.active.discard(frame)
        self.update()
        return self.on_step

    def on_callee(self, frame, event, argument):
        if event == "return":
            made = frame.f_locals.get("self") if frame.f_code.co_name == "__init__" else argument
            # A cursor goes on to run other statements.
            if frame not in self.aside and type(made).__module__ != "builtins" and not hasattr(type(made), "fetchone"):
                self.made[id(made)] = made
            self.aside.discard(frame)
            if not (frame.f_code.co_flags & COROUTINE and is_suspended(frame)):
                self.using.discard(frame)
            self.update()
        return self.on_callee

    def hand(self, values):
        texts = [text for text in texts_in(values, 4) if MARKER in text]
        for text in texts:
            at = text.index(MARKER)
            self.note_once("handed", text[max(0, at - 2000) : at + 20_000])
        return bool(texts)


class Unpinned(Observer):
    """For source that has changed since: no line is relied on, and the functions of the trace are known by name."""

    def is_traced(self, frame):
        return frame and frame.f_code.co_name in self.case["functions"] and self.relative(frame.f_code.co_filename)

    def follow(self, frame, file):
        if self.is_traced(frame):
            self.catch_up()
        return self.on_step if self.is_traced(frame) or self.is_traced(frame.f_back) else None

    def on_step(self, frame, event, argument):
        values = [argument, *(frame.f_locals.values() if self.is_traced(frame) else ())]
        for text in ("", *(text for value in values for text in texts_in(value, 0) if MARKER in text)):
            self.note_once("holds", text[:2000])
        if event == "exception" and self.is_traced(frame) and issubclass(argument[0], MISTAKES):
            self.note("broken", self.describe(argument[1]))
        return self.on_step


def holds(lines, file, line):
    return file == lines["file"] and lines["first"] <= line <= lines["last"]


def generators_in(frame):
    values = list(frame.f_locals.values())
    return [each.gi_frame for each in values if type(each) is types.GeneratorType and each.gi_frame]


def is_suspended(frame):
    last, *following = (dis.opname[each] for each in frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 4 : 2])
    # Before Python 3.11, a frame that awaits is set back by one instruction, so that it will repeat the wait.
    return last in SUSPENDS or following == ["YIELD_FROM"]


def texts_in(value, depth):
    if issubclass(type(value), str):
        yield str.__str__(value)
    elif type(value) is bytes:
        yield value.decode("latin-1")
    elif depth and type(value) in (list, tuple, dict):
        for each in list(value.values() if type(value) is dict else value):
            yield from texts_in(each, depth - 1)
