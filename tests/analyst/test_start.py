"""Drafting and mending a way to start, from source and from errors. Nothing is run."""

import tomllib

import msgspec
import pytest

from sandbox.interface import Toolchain
from tests.support.analyst_tools import source_of
from vulnhunt.analyst.start.drafts import Drafter
from vulnhunt.analyst.start.finding import applications
from vulnhunt.analyst.start.mending import Mender, missing_package
from vulnhunt.analyst.start.variables import SECRET, examples_in, invented
from vulnhunt.cli.start_toml import start_toml
from vulnhunt.errors import InputError
from vulnhunt.formats.start import Account, Form, Start
from vulnhunt.method.target.masking import Masker
from vulnhunt.service.projects import parse_project

pytestmark = pytest.mark.anyio

ROUTE = "\n@app.get('/')\ndef home():\n    return ''\n"
FILES = {
    "shop/Procfile": "web: gunicorn --bind 0.0.0.0:$PORT 'store:build()' --workers 4\n",
    "shop/migrations/alembic.ini": "",
    "shop/store/__init__.py": "from flask import Flask\napp = Flask(__name__)\n" + ROUTE,
    "api/alembic.ini": "",
    "api/app/__init__.py": "",
    "api/app/main.py": "from fastapi import FastAPI\napp = FastAPI()\n" + ROUTE,
    "api/app/settings.py": "import os\nUPLOADS = os.getenv('UPLOADS', '/var/lib/api/uploads')\n",
    "api/local.example.py": "",
    "api/.env.example": "DATABASE_URL=postgresql+asyncpg://u:p@db/api\nDEBUG=1\nAUTH_ENABLED=false\nTITLE='An API'\n",
    "site/manage.py": "DJANGO_SETTINGS_MODULE = 'settings'\nexecute_from_command_line()\n",
    "site/docker/start.sh": "python3 manage.py loaddata roles.json\npython3 manage.py createsuperuser\n",
    "site/blog/wsgi.py": "DJANGO_SETTINGS_MODULE = 'settings'\n",
    "site/blog/urls.py": "from django.urls import path\ndef home(request):\n    pass\nurlpatterns = [path('', home)]\n",
    "web/package.json": '{\n"scripts": {\n"start": "nodemon ./bin/serve",\n"test": "node test.js"}}',
    "web/bin/serve": "require('../app')",
    "web/app.js": "const app = require('express')();\napp.get('/', (req, res) => res.end());\napp.listen(80);\n",
}
TOOLCHAIN = Toolchain(name="test", tools=(("postgres", "17"),), left_out=("from-git: left out",))


@pytest.fixture(scope="module")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="module")
async def source(tmp_path_factory):
    return await source_of(tmp_path_factory.mktemp("start"), FILES)


@pytest.fixture(scope="module")
async def mender(source):
    return Mender(source, TOOLCHAIN, await examples_in(source, Masker()))


async def first_drafts(source, given=None):
    drafter = Drafter(source, given)
    found = await applications(drafter, source.survey.entry_points)
    return {name: (await drafter.drafts(entries[0]))[0] for name, entries in found.items()}


async def test_each_application_is_drafted_from_what_its_repository_says(source):
    assert await first_drafts(source) == {
        "shop/store/__init__.py": Start(
            folder="shop", app="store:build()", setup=("FLASK_APP='store:build()' python -m flask db upgrade",)
        ),
        "api/app/main.py": Start(folder="api", app="app.main", setup=("python -m alembic upgrade head",)),
        "site/manage.py": Start(
            folder="site",
            command="python manage.py runserver --noreload",
            setup=("python manage.py migrate --run-syncdb --noinput", "python manage.py loaddata roles.json"),
        ),
        "web/app.js": Start(folder="web", command="node ./bin/serve"),
    }


async def test_the_project_file_wins_within_its_folder_and_the_rest_is_worked_out(source):
    plain = await first_drafts(source)
    found = await first_drafts(source, Start(folder="api", command="./run", env={"A": "b"}))
    del plain["api/app/main.py"]
    assert found == plain | {
        "[start]": Start(folder="api", command="./run", env={"A": "b"}, setup=("python -m alembic upgrade head",))
    }


@pytest.mark.parametrize(
    ("output", "change"),
    [
        ("KeyError: 'APP_SECRET_KEY'", {"env": {"APP_SECRET_KEY": SECRET}}),
        ("ImproperlyConfigured: Set the TITLE environment variable", {"env": {"TITLE": "An API"}}),
        ("Error: SMTP_HOST is not set", {"env": {"SMTP_HOST": "127.0.0.1"}}),
        (
            "2 validation errors for Settings\ndatabase_url\n  Field required\nDEBUG\n  Field required",
            {
                "env": {"DATABASE_URL": "postgresql+asyncpg://postgres:dummy@127.0.0.1:5432/postgres", "DEBUG": ""},
                "services": ("postgresql",),
            },
        ),
        ('connection to server at "127.0.0.1", port 5432 failed: Connection refused', {"services": ("postgresql",)}),
        ('FATAL:  database "shop" does not exist', {"setup": ("createdb -- shop",)}),
        ("FileNotFoundError: [Errno 2] No such file or directory: 'api/logs/a.log'", {"setup": ("mkdir -p -- logs",)}),
        ("SQLite is opening 'var/a.db'\nOperationalError: unable to open database", {"setup": ("mkdir -p -- var",)}),
        ("ModuleNotFoundError: No module named 'local'", {"setup": ("cp -- local.example.py local.py",)}),
        ("ModuleNotFoundError: No module named 'from_git'", {"absent": ("from_git",)}),
        ("OSError: Read-only file system: '/var/lib/api'", {"env": {"UPLOADS": "/scratch/data/var/lib/api/uploads"}}),
    ],
)
async def test_an_error_is_mended_once(mender, output, change):
    mended = mender.mended(Start(folder="api", app="app.main"), output)
    assert mended == Start(folder="api", app="app.main", **change)
    assert mender.mended(mended, output) is None


@pytest.mark.parametrize(
    ("output", "advice"),
    [
        ("KeyError: 'AUTH_ENABLED'", "AUTH_ENABLED"),
        ("Error 111 connecting to localhost:6379. Connection refused.", "redis"),
        ("ModuleNotFoundError: No module named 'yaml'", "--with"),
        ("    raise Error('OTHER_KEY is required')\nZeroDivisionError", "[start]"),
    ],
)
async def test_what_cannot_be_mended_gets_advice(mender, output, advice):
    assert mender.mended(Start(app="app"), output) is None
    assert advice in mender.advice(Start(app="app"), output)


@pytest.mark.parametrize("example", ["", "0", "false", "1", "true", "none"])
def test_no_variable_that_is_made_up_switches_a_control_off(example):
    def value(name):
        return invented(name, {name: example}, postgresql=False)

    for name in ("DEBUG", "DISABLE_AUTH", "SKIP_CSRF", "NO_LOGIN", "ALLOW_ANONYMOUS", "TESTING", "INSECURE_COOKIES"):
        assert value(name) == ""
    for name in ("AUTH_ENABLED", "REQUIRE_LOGIN", "VERIFY_TLS", "AUTH_MODE", "CSRF", "USE_SANITIZER"):
        assert value(name) == (example if example in ("1", "true") else None)
    assert (value("APP_ENV"), value("ALLOWED_HOSTS"), value("AUTH_SECRET")) == ("production", "localhost", SECRET)


def test_a_missing_package_is_named_in_either_language():
    assert missing_package("No module named 'a.b'") == "a"
    assert missing_package("Error: Cannot find module '@scope/name'") == "@scope/name"
    assert missing_package("Error: Cannot find module './own'") == ""


def test_a_way_to_start_is_written_as_the_project_file_reads_it():
    start = Start(
        command='echo "a\\b"\n\x1b[2J\x7f\U0001f600\u202e',
        env={"A": ""},
        port=1,
        forms=(Form(path="/a", fields={"a b": "'"}),),
        accounts=(Account(name="a", password="b"),),
    )
    text = start_toml(start)
    assert all(line.isprintable() for line in text.split("\n"))
    assert msgspec.convert(tomllib.loads(text)["start"], Start) == parse_project(text.encode(), "a").start == start


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ('folder = "../up"', "folder"),
        ('command = "a"\napp = "b"', "not both"),
        ('app = "a; b"', "app"),
        ('services = ["mysql"]', "services"),
        ('env = { "A B" = "" }', "A B"),
        ('command = "a\\u0000"', "NUL"),
        ('sign_in = "login"', "login"),
        ('token_header = "A: b\\nC: d"', "token_header"),
        ("port = 70000", "port"),
        ('setup = [""]', "setup"),
        ('comand = "a"', "comand"),
        (f'command = "{"a" * 30_000}"', "bytes"),
    ],
    ids=lambda each: each[:20],
)
def test_a_mistake_under_start_is_named(line, named):
    with pytest.raises(InputError, match=named):
        parse_project(f"[start]\n{line}\n".encode(), "a")
