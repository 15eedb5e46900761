"""How an application is started in the sandbox, and what came of trying it."""

import re
from collections.abc import Iterator
from typing import Literal, TypeAlias

from msgspec import Struct, json

from vulnhunt.formats.terms import is_path, one_line

PROJECT = "[start]"  # stands for the application whose command the project file gives
STARTING_FOLDER = r"start-\d+/"  # in a model's reproduction, these hold our files and none of its own
BYTES_MAX, STEPS_MAX = 20_000, 20

Service: TypeAlias = Literal["postgresql", "redis"]


class _Plain(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    pass


class Form(_Plain, frozen=True, kw_only=True):
    """A page whose form is filled in and sent. Fields that are not given keep their values, or get dummy ones."""

    path: str
    fields: dict[str, str] = {}


class Account(_Plain, frozen=True, kw_only=True):
    name: str
    password: str
    email: str = ""


class Start(_Plain, frozen=True, kw_only=True):
    """Also the project file's `[start]`, where whatever is left out is worked out. Commands are for `sh`."""

    folder: str = ""  # where the commands run, from the target's root
    services: tuple[Service, ...] = ()
    env: dict[str, str] = {}
    absent: tuple[str, ...] = ()  # Python packages that may be imported, but end the process if they are used
    setup: tuple[str, ...] = ()
    command: str = ""  # it serves until it is killed
    app: str = ""  # instead of a command: `module` or `module:name`, which is run on its framework's server
    port: int = 0  # needed only if it listens on several
    host: str = ""  # the Host header, if `localhost` is refused
    forms: tuple[Form, ...] = ()  # sent in one session once it listens, as whoever installs it would
    sign_up: str = ""  # paths
    sign_in: str = ""
    token_header: str = ""  # how a token from signing in is sent, if not as `Authorization: Bearer`
    accounts: tuple[Account, ...] = ()  # ordinary ones; by default two dummies


class Route(Struct, frozen=True, array_like=True):
    """What the running application says that it serves."""

    file: str
    name: str  # of the handler's function or class
    route: str
    methods: tuple[str, ...] = ()


class Startup(Struct, frozen=True, kw_only=True):
    """The way to start one application that came furthest."""

    application: str  # the file that makes it
    start: Start
    origin: Literal["repository", "project", "model"] = "repository"
    basis: str = ""  # a digest of the drafts that it began from; a later run with the same ones begins here
    invented: tuple[str, ...] = ()  # the variables that the project file did not give
    answer: str = ""  # to a real request; empty if it did not start
    accounts: int = 0  # how many could sign in
    error: str = ""  # why it did not start
    missing: str = ""  # the package that it lacked
    advice: str = ""
    output: str = ""  # the end of what it printed
    routes: tuple[Route, ...] = ()
    state: str = ""  # what `setup` left, packed; empty if it must be run each time

    @property
    def name(self) -> str:
        return "The application" if self.application == PROJECT else one_line(self.application)

    @property
    def summary(self) -> str:
        return f"{self.name} starts: {self.answer}" if self.answer else f"{self.name} did not start: {self.error[:300]}"


def problems(start: Start) -> Iterator[str]:
    """What is wrong with one that a person or a model wrote."""
    if len(text := json.encode(start)) > BYTES_MAX or len(start.setup) + len(start.forms) > STEPS_MAX:
        yield f"may have {BYTES_MAX:,} bytes, and {STEPS_MAX} set-up commands and forms."
    if re.search(rb"(?<!\\)(\\\\)*\\u0000", text):
        yield "holds a NUL character."
    if start.folder and not is_path(start.folder):
        yield f"folder must be a plain path from the target's root, such as 'backend', not {start.folder[:100]!r}."
    if start.command and start.app:
        yield "takes `command` or `app`, not both."
    if start.app and not re.fullmatch(r"[\w.-]+(:[\w.]+(\(\))?)?", start.app):
        yield f"app must be like 'shop.main', 'shop.main:app' or 'shop:create_app()', not {start.app[:100]!r}."
    if start.token_header and not re.fullmatch(r"[\w-]+(: [!-~]+)?", start.token_header, re.ASCII):
        yield f"token_header must be like 'Authorization: Token' or 'X-Api-Key', not {start.token_header[:100]!r}."
    if not all(each.strip() for each in start.setup):
        yield "setup holds an empty command."
    if not 0 <= start.port < 65536:
        yield f"port must be from 1 to 65535, not {start.port}."
    for name in (*start.env, *start.absent):
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            yield f"has {name[:100]!r} where the name of a variable or a module belongs."
    for path in (*filter(None, (start.sign_up, start.sign_in)), *(form.path for form in start.forms)):
        if not re.fullmatch(r"/[!-~]*", path):
            yield f"has {path[:100]!r} where a path such as '/login' belongs."
