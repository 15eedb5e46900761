# mypy: ignore-errors
"""For each request, call `module:function` with its "arguments", or run the program `module` with its "argv"."""

import asyncio
import contextlib
import importlib
import inspect
import io
import json
import os
import runpy
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer


def call(function, arguments):
    """Any other argument that it needs is "1"."""
    required = {
        name: "1"
        for name, each in inspect.signature(function).parameters.items()
        if each.default is each.empty and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    return function(**{**required, **arguments})


def call_function(request):
    result = call(FUNCTION, request["arguments"])
    if inspect.iscoroutine(result):
        asyncio.run(result)
    elif inspect.isgenerator(result):
        next(result, None)
    return "The function returned"


def run_program(request):
    """As `python NAME.py` does, or for a module of a package `python -m NAME`."""
    sys.argv, sys.stdin = [MODULE, *request["argv"]], io.StringIO(request.get("stdin", ""))
    with contextlib.suppress(SystemExit):
        if os.path.isfile(f"{MODULE}.py"):
            runpy.run_path(os.path.abspath(f"{MODULE}.py"), run_name="__main__")
        else:
            runpy.run_module(MODULE, run_name="__main__", alter_sys=True)
    return "The program ended"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            outcome = call_function(request) if SYMBOL else run_program(request)
        except (Exception, SystemExit) as error:
            outcome = f"No answer: {type(error).__name__}: {error}"[:300]
        self.send_response(200)
        self.end_headers()
        self.wfile.write(outcome.encode(errors="backslashreplace"))


MODULE, _, SYMBOL = sys.argv.pop().partition(":")
sys.path.append(os.path.abspath(os.path.dirname(MODULE.replace(".", "/"))))
if SYMBOL:
    FUNCTION = importlib.import_module(MODULE)
    for name in SYMBOL.replace(".__init__", "").split("."):
        is_method = inspect.isclass(FUNCTION) and inspect.isfunction(inspect.getattr_static(FUNCTION, name))
        FUNCTION = getattr(call(FUNCTION, {}) if is_method else FUNCTION, name)
HTTPServer(("127.0.0.1", 0), Handler).serve_forever()
