# mypy: ignore-errors
"""Serve `module` or `module:name` as its framework's server would."""

import importlib
import inspect
import os
import sys

ADDRESS = {"host": "127.0.0.1", "port": 8000}
FACTORIES = ("create_app", "make_app", "get_app", "init_app", "build_app", "create_application", "get_application")
KINDS = ("Flask", "Starlette", "Application")


def classes(value):
    return {each.__name__ for each in (value if inspect.isclass(value) else type(value)).__mro__}


def application(module, name):
    """By the names that servers look for first, as those hold it with any middleware around it."""
    if name:
        return eval(name, vars(module))
    namespace = vars(module)
    for name in ("application", "app"):
        if namespace.get(name) is not None and not inspect.ismodule(namespace[name]):
            return namespace[name]
    for value in list(namespace.values()):
        if not inspect.isclass(value) and classes(value).intersection(KINDS):
            return value
    for name in FACTORIES:
        if callable(namespace.get(name)):
            return namespace[name](*[[]] * ("argv" in inspect.signature(namespace[name]).parameters))  # as aiohttp's
    raise LookupError("the module has no application and no function that makes one")


def serve(found):
    package = type(found).__module__.partition(".")[0]
    if inspect.isclass(found) and "BaseHTTPRequestHandler" in classes(found):
        from http.server import HTTPServer

        HTTPServer(tuple(ADDRESS.values()), found).serve_forever()
    elif package == "aiohttp" or inspect.iscoroutine(found):
        from aiohttp import web

        web.run_app(found, **ADDRESS)
    elif "ReversibleRouter" in classes(found):  # Tornado's
        import asyncio

        async def listen():
            found.listen(ADDRESS["port"], ADDRESS["host"])
            await asyncio.Event().wait()

        asyncio.run(listen())
    elif inspect.iscoroutinefunction(found) or inspect.iscoroutinefunction(type(found).__call__):
        import uvicorn

        uvicorn.run(found, **ADDRESS)
    elif "werkzeug" in sys.modules:
        from werkzeug.serving import run_simple

        run_simple(*ADDRESS.values(), found, threaded=True)
    else:
        from wsgiref.simple_server import make_server

        make_server(*ADDRESS.values(), found).serve_forever()


if __name__ == "__main__":
    module, _, name = sys.argv.pop().partition(":")
    sys.path.append(os.path.abspath(os.path.dirname(module.replace(".", "/"))))
    serve(application(importlib.import_module(module), name))
