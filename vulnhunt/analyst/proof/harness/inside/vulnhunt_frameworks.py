# mypy: ignore-errors
"""What only a running framework can do: list its routes, and in Django make an ordinary account."""

import contextlib
import json
import os
import sys
import threading
import traceback

# The method through which each request passes, by the end of its file's name.
FILES = {
    "django/core/handlers/base.py": "django",
    "flask/app.py": "flask",
    "quart/app.py": "flask",
    "aiohttp/web_app.py": "aiohttp",
    "starlette/applications.py": "starlette",
    "fastapi/applications.py": "starlette",
}
HANDLERS = {"get_response", "get_response_async", "wsgi_app", "__call__", "_handle"}
ROUTES_MAX = 2000
UNPATCHED = {"werkzeug.serving": "run_simple", "uvicorn.config": "Config"}


def turn_off_reloaders():
    """They would start the application twice, and Flask's debugger needs shared memory."""
    for name in [name for name in UNPATCHED if UNPATCHED[name] in getattr(sys.modules.get(name), "__dict__", ())]:
        found = getattr(sys.modules[name], UNPATCHED.pop(name))
        if name == "uvicorn.config":
            found.__init__ = with_options(found.__init__, reload=False, workers=None)
        else:
            sys.modules[name].run_simple = with_options(found, use_reloader=False, use_debugger=False)


def with_options(function, **fixed):
    import functools

    return functools.wraps(function)(lambda *values, **options: function(*values, **{**options, **fixed}))


def answer(frame, work, relative):
    """If this frame is a framework's handler of requests, and the client has left a question."""
    framework = next((name for end, name in FILES.items() if frame.f_code.co_filename.endswith(end)), None)
    if not framework or not os.path.exists(f"{work}/question"):
        return
    with open(f"{work}/question") as file:
        question = json.load(file)
    os.unlink(f"{work}/question")
    application, told = frame.f_locals["self"], {}

    def find():
        sys.settrace(None)
        try:
            if "routes" in question:
                found = globals()[f"{framework}_routes"](application, "")
                named = ((*place(handler, relative), route, sorted(methods or ())) for handler, route, methods in found)
                told["routes"] = [each for each in named if each[0]][:ROUTES_MAX]
            if framework == "django":
                told.update(django_facts(question.get("account")))
        except Exception:
            traceback.print_exc()

    thread = threading.Thread(target=find)  # Django refuses queries in the thread of an event loop
    thread.start()
    thread.join()
    with open(f"{work}/answer", "w") as file:
        json.dump(told, file)


def place(handler, relative):
    handler = getattr(handler, "view_class", None) or getattr(handler, "cls", None) or handler
    file = getattr(sys.modules.get(getattr(handler, "__module__", None)), "__file__", None)
    name = getattr(handler, "__name__", "")
    if not name.isidentifier() and hasattr(handler, "__code__"):  # a handler that is made in a loop may be renamed
        name = handler.__code__.co_name
    return file and relative(file), name


def flask_routes(application, prefix):
    for rule in application.url_map.iter_rules():
        yield application.view_functions.get(rule.endpoint), prefix + rule.rule, rule.methods


def aiohttp_routes(application, prefix):
    for route in application.router.routes():
        yield route.handler, prefix + route.resource.canonical, {route.method} - {"*"}


def starlette_routes(router, prefix):
    for route in getattr(router, "routes", ()):
        # FastAPI may keep an included router whole, and say what its routes come to.
        for each in route.effective_route_contexts() if hasattr(route, "effective_route_contexts") else [route]:
            path = prefix + getattr(each, "path", "")
            if hasattr(each, "endpoint"):
                yield each.endpoint, path, getattr(each, "methods", None)
            yield from starlette_routes(each, path)


def django_routes(resolver, prefix):
    from django.urls import get_resolver

    for each in getattr(resolver, "url_patterns", None) if prefix else get_resolver().url_patterns:
        route = (prefix or "/") + str(each.pattern).lstrip("^")
        if hasattr(each, "url_patterns"):
            yield from django_routes(each, route)
        else:
            yield each.callback, route.rstrip("$"), None


def django_facts(account):
    from django.apps import apps
    from django.conf import settings

    hosts = [each.lstrip(".") for each in settings.ALLOWED_HOSTS]
    facts = {"host": "localhost" if not hosts or {"*", "localhost"} & set(hosts) else hosts[0]}
    facts["makes_accounts"] = apps.is_installed("django.contrib.auth")
    return {**facts, **django_account(account)} if account and facts["makes_accounts"] else facts


def django_account(account):
    """A new row in the table of users, with a session and any token that the application would give it."""
    from importlib import import_module

    from django.apps import apps
    from django.conf import settings
    from django.contrib import auth
    from django.http import HttpRequest

    model = auth.get_user_model()
    name = {model.USERNAME_FIELD: account["email" if "mail" in model.USERNAME_FIELD else "name"]}
    user = model._default_manager.filter(**name).first()
    if user is None:
        user = dummy_row(model, account, name)
        user.set_unusable_password()
        user.save()
    made = {"cookies": {}, "headers": {}}
    with contextlib.suppress(Exception):  # an API may have no sessions
        request = HttpRequest()
        request.session = import_module(settings.SESSION_ENGINE).SessionStore()
        backends = [each for each in settings.AUTHENTICATION_BACKENDS if hasattr(auth.load_backend(each), "get_user")]
        auth.login(request, user, next((each for each in backends if auth.load_backend(each).get_user(user.pk)), None))
        request.session.save()
        made["cookies"][settings.SESSION_COOKIE_NAME] = request.session.session_key
    schemes = str(getattr(settings, "REST_FRAMEWORK", {}).get("DEFAULT_AUTHENTICATION_CLASSES"))
    if "rest_framework_simplejwt" in schemes:
        token = import_module("rest_framework_simplejwt.tokens").AccessToken.for_user(user)
        made["headers"]["Authorization"] = f"Bearer {token}"
    elif apps.is_installed("rest_framework.authtoken"):
        token, _ = apps.get_model("authtoken.Token").objects.get_or_create(user=user)
        made["headers"]["Authorization"] = f"Token {token.key}"
    return made if made["cookies"] or made["headers"] else {}


def dummy_row(model, account, given):
    """Only what the table insists on is filled in. A role or a group that it insists on is a new and empty one."""
    row = model(**given)
    for field in model._meta.concrete_fields:
        if field.null or field.has_default() or field.primary_key or field.name in given:
            continue
        if field.is_relation:
            other = dummy_row(field.related_model, account, {})
            other.save()
            setattr(row, field.name, other)
        elif field.empty_strings_allowed and (not field.blank or "mail" in field.name) and not field.choices:
            setattr(row, field.name, account["email" if "mail" in field.name else "name"])
    return row
