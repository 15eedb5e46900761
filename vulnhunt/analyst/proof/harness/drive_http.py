# mypy: ignore-errors
"""Start the application, wait until it listens on loopback, and be its client."""

import contextlib
import http.client
import json
import os
import socket
import sys
import threading
import time
from html.parser import HTMLParser
from urllib.parse import quote, urlencode

import serve

ACCOUNT = {"name": "dummy", "email": "dummy@example.com", "password": "Only-4-this-Trial!"}


class Driver:
    timeout_s = 40  # a first request may load much of the application, on a busy machine

    def __init__(self, case, observer):
        self.case, self.observer = case, observer
        self.cookies = {}
        self.address = None

    def run(self, job):
        # Tracing slows start-up, so this thread is followed only from when it opens a port.
        sys.addaudithook(lambda event, _: event == "socket.bind" and sys.settrace(self.observer.on_call))
        others = listeners()

        def client():
            sys.settrace(None)
            while not listeners() - others:
                time.sleep(0.02)
            host, port = min(listeners() - others)
            self.address = ({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port)
            job()

        thread = threading.Thread(target=client)
        thread.start()
        namespace = serve.launch(self.case)
        if not listeners() - others:
            serve.serve(self.case, namespace)
        thread.join()

    def send(self, request):
        headers = {"Host": serve.host_name(), **request.get("headers", {})}
        form = request.get("form")
        if "form_page" in request:
            form = {**self.fields(request["form_page"]), **(form or {})}
        body = request.get("body")
        if "files" in request:
            headers["Content-Type"], body = "multipart/form-data; boundary=part", multipart(form, request["files"])
        elif "json" in request:
            headers["Content-Type"], body = "application/json", json.dumps(request["json"])
        elif form is not None:
            headers["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(form)
        if cookies := {**self.cookies, **request.get("cookies", {})}:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        query = "?" + urlencode(request["query"], quote_via=quote) if request.get("query") else ""
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=self.timeout_s)) as connection:
            connection.request(request["method"], request["path"] + query, body and body.encode(), headers)
            response = connection.getresponse()
            response.text = response.read(1 << 22).decode(errors="replace")
        return f"{request['method']} {request['path']} answered {response.status}", response

    def fields(self, path):
        """The fields of a page's forms, filled in as a visitor would. Keeps the cookies that come with it."""
        parser = FormFields()
        parser.feed(self.visit({"method": "GET", "path": path}).text)
        return parser.fields

    def visit(self, request):
        _, response = self.send(request)
        for cookie in response.headers.get_all("Set-Cookie", ()):
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name] = value
        return response

    def sign_in(self):
        """As a new account with no privileges."""
        if self.case["framework"] == "django":
            self.cookies.update(serve.django_session(ACCOUNT))
        for path in self.case["account_pages"]:
            with contextlib.suppress(OSError, http.client.HTTPException):
                form = self.fields(path) or {"username": ACCOUNT["name"], "password": ACCOUNT["password"]}
                self.visit({"method": "POST", "path": path, "form": form})


class FormFields(HTMLParser):
    def __init__(self):
        super().__init__()
        self.fields = {}

    def handle_starttag(self, tag, attributes):
        field = dict(attributes)
        if tag in ("input", "textarea") and field.get("name"):
            label = f"{field['name']} {field.get('type')}".lower()
            typed = ACCOUNT["password" if "pass" in label else "email" if "mail" in label else "name"]
            self.fields[field["name"]] = (field.get("value") or "") if "hidden" in label else typed


def multipart(form, files):
    parts = [(f'name="{name}"', value) for name, value in (form or {}).items()]
    parts += [(f'name="{name}"; filename="{file["name"]}"', file["content"]) for name, file in files.items()]
    body = "".join(f"--part\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in parts)
    return body + "--part--\r\n"


def listeners():
    """The addresses on which this process accepts TCP connections."""
    found = set()
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            if os.readlink(f"/proc/self/fd/{descriptor}").startswith("socket:"):
                with socket.socket(fileno=os.dup(int(descriptor))) as each:
                    if each.family != socket.AF_UNIX and each.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN):
                        found.add(each.getsockname()[:2])
    return found
