# mypy: ignore-errors
"""Be the application's visitor: send requests, fill in forms, sign up and sign in."""

import contextlib
import http.client
import json
import re
from html.parser import HTMLParser
from urllib.parse import quote, unquote, urlencode, urljoin, urlsplit

from application import WORK

PASSWORD = "Only-4-this-Trial!"
DUMMIES = [{"name": name, "password": PASSWORD} for name in ("dummy", "other")]
INSTALLER = {"name": "installer", "email": "installer@example.com", "password": PASSWORD}
NO_ANSWER = (OSError, ValueError, http.client.HTTPException)
SIGN_IN = re.compile(r"log.?[io]n|sign.?in", re.IGNORECASE)
TOKEN_NAME = re.compile(r"[cx]srf|nonce|^_?(authenticity_)?token$", re.IGNORECASE)
TOKEN_IN_SCRIPT = re.compile(r"""[cx]srf\w*["']?\s*[:=]\s*["']([\w.=+/-]{16,})["']""", re.IGNORECASE)
BEARER = "Authorization: Bearer"
TOKEN_HEADERS = ("X-CSRFToken", "X-CSRF-Token", "CSRF-Token", "X-XSRF-TOKEN")


class Session:
    timeout_s = 40  # a first request may load much of the application, on a busy machine

    def __init__(self, address, start):
        self.address, self.start = address, start
        self.cookies, self.headers = {}, {"Host": start.get("host") or "localhost"}
        self.token, self.token_before, self.token_fields = "", "", set()  # against cross-site requests
        self.access_token = ""

    def send(self, request):
        headers, form, body = {}, request.get("form"), request.get("body")
        if "form_page" in request:
            fields = self.page(request["form_page"], accounts(self.start)[0]).fields
            for path in filter(None, (self.start.get("sign_in"), "/")):
                if not self.token:
                    self.page(path, INSTALLER)
            self.token = self.token or self.token_before
            form = {**dict.fromkeys(self.token_fields, self.token), **fields, **(form or {})}
            headers = dict.fromkeys(TOKEN_HEADERS if self.token else (), self.token)
        headers = {**self.headers, **headers, **request.get("headers", {})}
        if "files" in request:
            headers["Content-Type"], body = "multipart/form-data; boundary=part", multipart(form, request["files"])
        elif "json" in request:
            headers["Content-Type"], body = "application/json", json.dumps(request["json"])
        elif form is not None and body is None:
            headers["Content-Type"], body = "application/x-www-form-urlencoded", urlencode(form)
        if cookies := {**self.cookies, **request.get("cookies", {})}:
            headers["Cookie"] = "; ".join(f"{name}={value}" for name, value in cookies.items())
        query = "?" + urlencode(request["query"], quote_via=quote) if request.get("query") else ""
        with contextlib.closing(http.client.HTTPConnection(*self.address, timeout=self.timeout_s)) as connection:
            connection.request(request["method"], request["path"] + query, body and body.encode(), headers)
            response = connection.getresponse()
            response.text = response.read(1 << 22).decode(errors="replace")
        response.location = urlsplit(urljoin(request["path"], response.getheader("Location", ""))).path
        response.redirects = response.status // 100 == 3 and bool(response.getheader("Location"))
        return response

    def visit(self, request):
        """Keeps the cookies that come with the answer."""
        response = self.send(request)
        for cookie in response.headers.get_all("Set-Cookie", ()):
            name, _, value = cookie.partition(";")[0].partition("=")
            self.cookies[name] = value
            if TOKEN_NAME.search(name) and name.lower() != "token":
                self.token = self.token or unquote(value)
        return response

    def page(self, path, account):
        for _ in range(4):
            response = self.visit({"method": "GET", "path": path})
            if not response.redirects:
                break
            path = response.location
        page = Page(response, path, account)
        self.token, self.token_fields = page.token or self.token, self.token_fields | page.token_fields
        return page

    def submit(self, path, account, fields=()):
        page = self.page(path, account)
        form = {**dict.fromkeys(self.token_fields, self.token), **page.fields, **dict(fields)}
        return self.visit({"method": "POST", "path": page.action if page.path == path else path, "form": form})

    def ask(self, question):
        """Put a question to the observer inside, which answers it when a request comes. See vulnhunt_frameworks.py."""
        (WORK / "answer").write_text("{}")
        (WORK / "question").write_text(json.dumps(question))
        next_turn()
        with contextlib.suppress(*NO_ANSWER):
            self.send({"method": "GET", "path": "/vulnhunt-question"})
        return json.loads((WORK / "answer").read_text())

    def install(self):
        """Send the forms that the application needs once."""
        for form in self.start.get("forms", ()):
            response = self.submit(form["path"], INSTALLER, form.get("fields", {}))
            if response.status >= 400:
                raise ValueError(f"the form {form['path']} answered {response.status}")

    def enter(self, account):
        """Whether it worked."""
        if not self.start.get("accounts") and not self.start.get("sign_up"):
            made = self.ask({"account": account})
            self.cookies.update(made.get("cookies", {}))
            self.headers.update(made.get("headers", {}))
            return "cookies" in made
        if self.start.get("sign_up"):
            next((each for each in self.offers(self.start["sign_up"], account) if each.status < 400), None)
        if not self.start.get("sign_in"):
            return bool(self.cookies or self.access_token)
        for response in self.offers(self.start["sign_in"], account):
            refused = SIGN_IN.search(response.location) if response.redirects else Page(response).has_password
            if response.status < 400 and not refused and (self.cookies or self.access_token):
                self.token, self.token_before = "", self.token  # signing in often changes it
                return True
        return False

    def offers(self, path, account):
        """Send the account in each way that the page might take it, and keep any token that comes back."""
        name, email, password = account["name"], account["email"], account["password"]
        page = self.page(path, account)
        for identity in (name, email):
            fields = {"name": name, "email": email, **dict.fromkeys(("username", "user", "login"), identity)}
            fields.update(dict.fromkeys(("password", "password2", "confirm_password", "confirmPassword"), password))
            for kind in ("page",) if page.has_password else ("json", "form", "nested"):
                if kind == "page":
                    response = self.submit(path, {**account, "name": identity})
                elif kind == "nested":
                    response = self.visit({"method": "POST", "path": path, "json": {"user": fields}})
                else:
                    response = self.visit({"method": "POST", "path": path, kind: fields})
                    if more := missing_fields(response):
                        more = {field: dummy_for(field, account) for _, field in more}
                        response = self.visit({"method": "POST", "path": path, kind: {**more, **fields}})
                with contextlib.suppress(ValueError):
                    if token := response.status < 400 and bearer_token(json.loads(response.text)):
                        self.access_token = token
                        self.headers.update(carrying(token, self.start.get("token_header") or BEARER))
                yield response


def accounts(start):
    given = start.get("accounts") or DUMMIES
    return [{"email": each["name"] if "@" in each["name"] else f"{each['name']}@example.com", **each} for each in given]


def carrying(token, header):
    name, _, scheme = header.partition(": ")
    return {name: f"{scheme} {token}".lstrip()}


def next_turn():
    """Tell the observers that a new request is coming."""
    with (WORK / "turn").open("a") as file:
        file.write(".")


def dummy_for(label, account):
    label = label.lower()
    return account["password" if re.search("pass|pwd", label) else "email" if "mail" in label else "name"]


def missing_fields(response):
    """The (place, name) of each that FastAPI says is missing."""
    try:
        problems = json.loads(response.text)["detail"] if response.status == 422 else ()
        return [tuple(each["loc"]) for each in problems if "missing" in each["type"] and len(each["loc"]) == 2]
    except (AttributeError, LookupError, TypeError, ValueError):
        return []


def bearer_token(answer):
    for name, value in answer.items() if isinstance(answer, dict) else ():
        if isinstance(value, str) and re.fullmatch(r"(access|auth|id)?_?token|access|jwt", name, re.IGNORECASE):
            return value.rpartition(" ")[2]
        if token := bearer_token(value):
            return token
    return None


class Page(HTMLParser):
    """Its form with a password, or else all its forms, filled in as a visitor would."""

    def __init__(self, response, path="", account=INSTALLER):
        super().__init__()
        self.path, self.account, self.status = path, account, response.status
        self.forms, self.select = [{"action": path, "fields": {}}], None
        script = TOKEN_IN_SCRIPT.search(response.text)
        self.token, self.token_fields = script[1] if script else "", set()
        self.feed(response.text)
        main = next((each for each in self.forms if "has_password" in each), None)
        self.has_password, self.action = bool(main), main["action"] if main else path
        self.fields = {
            name: value for each in ([main] if main else self.forms) for name, value in each["fields"].items()
        }

    def handle_starttag(self, tag, attributes):
        field = {name: value or "" for name, value in attributes}
        name, kind, value = field.get("name"), field.get("type", "text").lower(), field.get("value", "")
        form = self.forms[-1]
        if tag == "form":
            self.forms.append({"action": urlsplit(urljoin(self.path, field.get("action", ""))).path, "fields": {}})
        elif tag == "select":
            self.select = name
        elif tag == "option" and self.select and ("selected" in field or self.select not in form["fields"]):
            form["fields"][self.select] = value
        elif tag == "meta" and TOKEN_NAME.search(name or "") and "param" not in name:
            self.token = field.get("content", "")
        elif tag not in ("input", "textarea") or not name or kind in ("file", "button", "reset"):
            pass
        elif kind in ("radio", "checkbox"):
            if "checked" in field or "required" in field or (kind == "radio" and name not in form["fields"]):
                form["fields"][name] = value or "on"
        elif kind == "hidden" or (value and kind != "password"):
            form["fields"][name] = value
            if kind == "hidden" and TOKEN_NAME.search(name):
                self.token = value
                self.token_fields.add(name)
        else:
            plain = kind in ("text", "email", "password", "search") and not re.search("site|url", name)
            if self.account is INSTALLER and "required" not in field:  # a dummy would be a bad setting
                plain = plain and re.search("name|user|login|mail|pass|title", f"{name} {kind}", re.IGNORECASE)
            needed = "1" if "required" in field else ""
            form["fields"][name] = dummy_for(f"{name} {kind}", self.account) if plain else needed
            if kind == "password":
                form["has_password"] = True


def multipart(form, files):
    parts = [(f'name="{name}"', value) for name, value in (form or {}).items()]
    parts += [(f'name="{name}"; filename="{file["name"]}"', file["content"]) for name, file in files.items()]
    body = "".join(f"--part\r\nContent-Disposition: form-data; {head}\r\n\r\n{text}\r\n" for head, text in parts)
    return body + "--part--\r\n"
