# mypy: ignore-errors
"""Call a public function with "arguments", or run a program with "argv"."""

import asyncio
import contextlib
import importlib
import inspect
import io
import sys

from reproduce import run_program


class Driver:
    def __init__(self, case, observer):
        self.case, self.observer = case, observer

    def run(self, job):
        if not self.case["as_main"]:
            self.function = importlib.import_module(self.case["module"])
            for name in self.case["entry"]["symbol"].replace(".__init__", "").split("."):
                owner = self.function
                method = inspect.isclass(owner) and inspect.isfunction(inspect.getattr_static(owner, name))
                self.function = getattr(call(owner, {}) if method else owner, name)
        sys.settrace(self.observer.on_call)
        job()

    def send(self, request):
        if self.case["as_main"]:
            sys.argv = [self.case["module"], *request["argv"]]
            sys.stdin = io.StringIO(request.get("stdin", ""))
            with contextlib.suppress(SystemExit):
                run_program(self.case["module"])
            return "The program ended", None
        result = call(self.function, request["arguments"])
        if inspect.iscoroutine(result):
            asyncio.run(result)
        elif inspect.isgenerator(result):
            next(result, None)
        return "The function returned", None


def call(function, arguments):
    """Any other argument that it needs is "1"."""
    required = {
        name: "1"
        for name, each in inspect.signature(function).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return function(**{**required, **arguments})
