# mypy: ignore-errors
"""Try start.json a step at a time, `set-up NUMBER` and then `serve`, and write result.json."""

import base64
import contextlib
import io
import json
import os
import re
import sys
import tarfile
from pathlib import Path

from application import HERE, WORK, Application, NotStarted
from client import BEARER, INSTALLER, NO_ANSWER, SIGN_IN, Session, accounts, carrying

FIRST_RUN = re.compile(r"set.?up|install|wizard|first.?run", re.IGNORECASE)
SIGN_UP = re.compile(r"regist|sign.?up|(user|account)s?\W(create|new)", re.IGNORECASE)
USERS = re.compile(r"/(user|account)s/?$", re.IGNORECASE)  # an API takes a new one by a POST to the list
OWN = re.compile(r"/(me|user|profile|account|whoami)/?$", re.IGNORECASE)
HEADERS = (BEARER, "Authorization: Token", "Authorization: JWT", "Authorization", "X-Access-Token", "X-Auth-Token")
TOKEN = re.compile(r"\W(token|jwt|session|auth(enticate)?)s?/?$", re.IGNORECASE)
ASIDE = re.compile(r"admin|test|refresh|verify|reset|recover|oauth|callback|[<{(]|/:", re.IGNORECASE)
OURS = re.compile(r"trial|bundle\.json|\.application|\.tmp|\.cache|\.s\.PGSQL.*")
STATE_CHARS_MAX, CHANGED_BYTES_MAX = 100_000, 32 << 20
PAGES_MAX = 10


def packed(application):
    """What the set-up commands made. Empty if that is too much, or if they removed anything."""
    root, began = application.root, (WORK / "began").stat().st_ctime_ns
    if root == Path("/target") or application.has("redis") or any(missing(root)):
        return ""
    tops = [each for top in ("/scratch", "/tmp") for each in Path(top).iterdir() if not OURS.fullmatch(each.name)]
    changed = [each for top in tops for each in (top, *top.rglob("*")) if each.lstat().st_ctime_ns >= began]
    if application.has("postgresql"):
        application.run(f"pg_dumpall -f {WORK}/dump.sql")
        changed.append(WORK / "dump.sql")
    if sum(each.lstat().st_size for each in changed) > CHANGED_BYTES_MAX:
        return ""
    content = io.BytesIO()
    with tarfile.open(fileobj=content, mode="w:xz", preset=2) as archive:
        for each in changed:
            archive.add(each, os.path.relpath(each, "/"), recursive=False)
    text = base64.encodebytes(content.getvalue()).decode()
    return text if len(text) <= STATE_CHARS_MAX else ""


def missing(root):
    return (not os.path.lexists(root / each.relative_to("/target")) for each in Path("/target").rglob("*"))


def serve(application, result):
    start = application.start
    if start.get("setup"):
        result["state"] = packed(application)
    address = application.launch({})
    told = Session(address, start).ask({"routes": True})
    result["routes"] = told.get("routes")
    if told.get("host", "localhost") != "localhost":
        start.setdefault("host", told["host"])
    Session(address, start).install()
    with contextlib.suppress(*NO_ANSWER):
        front = Session(address, start).page("/", INSTALLER)
        if FIRST_RUN.search(front.path) and front.has_password and "forms" not in start:
            Session(address, {**start, "forms": [{"path": front.path}]}).install()
            start["forms"] = [{"path": front.path}]
    try:
        method, response = "GET", Session(address, start).send({"method": "GET", "path": "/"})
    except NO_ANSWER:  # a bare handler drops the connection when it fails
        method, response = "OPTIONS", Session(address, start).send({"method": "OPTIONS", "path": "/"})
    result["answer"] = f"{method} / answered {response.status}"

    routes = told.get("routes") or json.loads((HERE / "routes.json").read_text())
    paths = {route for _, _, route, methods in routes if (not methods or "POST" in methods) and not ASIDE.search(route)}

    def first(*patterns):
        found = (
            path for each in patterns for path in sorted(paths, key=lambda path: (len(path), path)) if each.search(path)
        )
        return next(found, "")

    if not told.get("makes_accounts") and not start.get("accounts"):
        start.setdefault("sign_up", first(SIGN_UP) or (first(SIGN_IN, TOKEN) and first(USERS)))
    if start.get("accounts") or start.get("sign_up"):
        start.setdefault("sign_in", first(SIGN_IN, TOKEN))
    result["accounts"] = 0
    for account in accounts(start)[:2]:
        with contextlib.suppress(*NO_ANSWER):
            session = Session(address, start)
            result["accounts"] += session.enter(account)
    with contextlib.suppress(*NO_ANSWER):
        if session.access_token and not start.get("token_header"):
            header = token_header(Session(address, start), session.access_token, routes)
            start["token_header"] = "" if header == BEARER else header


def token_header(visitor, token, routes):
    """The first in which the token opens a page that is closed to a visitor."""

    def status(path, headers):
        return visitor.send({"method": "GET", "path": path, "headers": headers}).status

    pages = {route for _, _, route, methods in routes if (not methods or "GET" in methods) and not ASIDE.search(route)}
    likely = sorted((path for path in pages if "out" not in path), key=lambda path: (not OWN.search(path), path))
    closed = (path for path in likely[:PAGES_MAX] if status(path, {}) in (401, 403))
    return next((each for path in closed for each in HEADERS if status(path, carrying(token, each)) < 300), BEARER)


def main():
    application, result = Application(), {}
    if not (WORK / "began").exists():
        (WORK / "began").touch()
    (WORK / "output").write_text("")
    try:
        application.start_services()
        if sys.argv[1] == "serve":
            serve(application, result)
        else:
            application.run(application.start["setup"][int(sys.argv[2])])
            application.stop_services()
    except NotStarted as error:
        result["error"] = str(error)
    except NO_ANSWER as error:
        result["error"] = f"it listened, but a request failed: {error}"
    text = json.dumps({**result, "start": application.start, "output": application.output()}, separators=(",", ":"))
    (HERE / "result.json").write_text(text)


main()
