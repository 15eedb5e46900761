# mypy: ignore-errors
"""Start a web application as its own program does, or else as its framework's server would."""

import asyncio
import functools
import importlib
import inspect
import subprocess
import sys

from reproduce import run_program

LOOPBACK = "127.0.0.1"
FACTORIES = ("create_app", "make_app", "get_app", "init_app", "build_app", "create_application", "get_application")


def launch(case):
    """Does not return if the program serves by itself."""
    for script in case["set_up"]:
        subprocess.run([sys.executable, script], timeout=15, check=False)
    # A reloader would serve from another process, where nothing is watching.
    if case["framework"] == "flask":
        import flask

        run = flask.Flask.run
        plain = {"use_reloader": False, "use_debugger": False}  # the debugger needs shared memory
        flask.Flask.run = lambda *values, **options: run(*values, **{**options, **plain})
    elif case["framework"] in ("fastapi", "starlette"):
        import uvicorn

        run = uvicorn.run
        uvicorn.run = lambda *values, **options: run(*values, **{**options, "reload": False, "workers": None})
    sys.argv = [case["module"], *(["version"] if case["framework"] == "django" else [])]
    return run_program(case["module"]) if case["as_main"] else vars(importlib.import_module(case["module"]))


def serve(case, namespace):
    framework = case["framework"]
    if framework == "django":
        from django.core.management import call_command
        from django.core.servers import basehttp
        from django.urls import get_resolver

        get_resolver().url_patterns  # noqa: B018 - imports the views, which would be slow once tracing has begun
        call_command("migrate", run_syncdb=True, interactive=False)
        basehttp.run(LOOPBACK, 0, basehttp.get_internal_wsgi_application(), threading=True)
    elif framework == "flask":
        from werkzeug.serving import run_simple

        run_simple(LOOPBACK, 0, application(namespace, "Flask"), threaded=True)
    elif framework in ("fastapi", "starlette"):
        import uvicorn

        uvicorn.run(application(namespace, "Starlette"), host=LOOPBACK, port=0)
    elif framework == "aiohttp":
        from aiohttp import web

        web.run_app(application(namespace, "Application"), host=LOOPBACK, port=0)
    elif framework == "tornado":
        asyncio.run(serve_tornado(namespace))
    elif framework == "http.server" and not case["as_main"]:
        from http.server import HTTPServer

        handler = namespace[case["entry"]["symbol"].partition(".")[0]]
        HTTPServer((LOOPBACK, 0), handler).serve_forever()
    raise LookupError("the program ended without listening on a port")


async def serve_tornado(namespace):
    application(namespace, "Application").listen(0, LOOPBACK)
    await asyncio.Event().wait()


def application(namespace, class_name):
    """By the names that servers look for first, as those hold it with any middleware around it."""
    for name in ("application", "app"):
        if namespace.get(name) is not None and not inspect.ismodule(namespace[name]):
            return namespace[name]
    for value in namespace.values():
        if class_name in (each.__name__ for each in type(value).__mro__):
            return value
    for name in FACTORIES:
        if callable(namespace.get(name)):
            return namespace[name]()
    raise LookupError("the module has no application and no function that makes one")


@functools.lru_cache(None)
def host_name():
    settings = getattr(sys.modules.get("django.conf"), "settings", None)
    allowed = settings.ALLOWED_HOSTS if settings is not None and settings.configured else ()
    return next((each.lstrip(".") for each in allowed if each != "*"), "localhost")


def django_session(account):
    from django.contrib.auth import get_user_model
    from django.test import Client

    model = get_user_model()
    user = model(**{model.USERNAME_FIELD: account["email" if model.USERNAME_FIELD == "email" else "name"]})
    user.set_unusable_password()
    user.save()
    client = Client()
    client.force_login(user)
    return {name: cookie.value for name, cookie in client.cookies.items()}
