"""Real builds, from a package index and an npm registry on loopback."""

import json
import shutil
import ssl
import subprocess
import tomllib
from pathlib import Path

import pytest

from sandbox import host, toolchains
from sandbox.build import pip_settings, programs
from sandbox.build.confined import Confined
from sandbox.build.toolchain import BadRequest, build
from sandbox.interface import SandboxError, Toolchain
from sandbox.settings import Settings
from tests.support.registries import serving
from tests.support.sandboxing import write_tree

pytestmark = pytest.mark.slow

HOSTS = subprocess.check_output([host.python(), "--version"], text=True).split()[1]
MINOR = int(HOSTS.split(".")[1])
# A build backend that needs no setuptools. It makes a wheel that records where it ran.
BACKEND = """
import os, socket, zipfile, listed_need

def get_requires_for_build_wheel(config_settings=None):
    return ["later-need"]

def build_wheel(folder, config_settings=None, metadata_directory=None):
    import later_need
    print("noise")
    seen = (os.environ["HOME"], [name for _, name in socket.if_nameindex()], os.path.exists(OUTSIDE))
    with zipfile.ZipFile(f"{folder}/{NAME}-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr(f"{NAME}.py", f"SEEN = {seen!r}")
        fields = f"Metadata-Version: 2.1\\nName: {NAME}\\nVersion: 1.0"
        about = f"{NAME}-1.0.dist-info"
        wheel.writestr(f"{about}/METADATA", f"{fields}\\nRequires-Dist: below")
        wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any")
        wheel.writestr(f"{about}/RECORD", "")
    return f"{NAME}-1.0-py3-none-any.whl"
"""


@pytest.fixture
def built(tmp_path, registries, request, monkeypatch):
    """Only a test that is marked `docker` has a sandbox."""

    def refuse(*_, **__):
        raise SandboxError("there is no sandbox")

    if not request.node.get_closest_marker("docker"):
        monkeypatch.setattr(Confined, "prepare", refuse)
        monkeypatch.setattr(Confined, "run", refuse)

    def make(files, *extra, **options):
        shutil.rmtree(tmp_path / "target", ignore_errors=True)
        settings = Settings(
            package_index=registries.index, npm_registry=registries.npm, conda_channel=registries.channel
        )
        make.last = build(tmp_path / "state", settings, write_tree(tmp_path / "target", files), extra=extra, **options)
        toolchain = make.last.toolchain
        assert toolchains.name_for(tmp_path / "state", str(tmp_path / "target")) == toolchain.name
        # Old pins call for an old Python. Where the channel has none, that note is beside the point of a test.
        notes = (note for note in toolchain.left_out if not (note.startswith("python:") and "its pins" in note))
        return dict(toolchain.packages), {note.partition(":")[0]: note for note in notes}

    return make


def test_an_old_project_gets_what_can_be_had_and_is_told_the_rest(built, registries, tmp_path):
    marker = f"open({str(tmp_path / 'ran')!r}, 'w')"
    registries.wheel(
        "web", "1.0", ["markup", "winonly; sys_platform == 'win32'", "opt; extra == 'x'"], uploaded="2019-06-01"
    )
    registries.wheel(
        "markup", "1.0", uploaded="2019-01-01", files={"markup.py": marker, "hook.pth": f"import os; {marker}"}
    )
    registries.wheel("markup", "3.0", uploaded="2024-01-01")
    registries.wheel("opt", "1.0")
    registries.wheel("native", "5.1", tag="cp27-cp27m-manylinux1_x86_64")
    for version in ("4.0", "6.0", "7.0"):
        registries.wheel("native", version)
    registries.sdist("source-only", "1.0", {"setup.py": marker})
    registries.wheel("psycopg2-binary", "2.9")
    registries.wheel("tampered", "1.0", sha256="0" * 64)
    registries.wheel("escaping", "1.0", files={"first.py": "", "../../../../../../escaped.py": ""})
    wanted = "web[x]==1.0 native==5.1 source-only psycopg2==2.9 tampered escaping absent".replace(" ", "\n")
    packages, notes = built({"requirements.txt": f"--index-url {registries.url}/theirs\n{wanted}"})
    assert packages == {
        "web": "1.0",
        "markup": "1.0",
        "opt": "1.0",
        "native": "6.0",
        "psycopg2-binary": "2.9",
        "escaping": "1.0",
    }
    assert notes.keys() == {"native", "source-only", "psycopg2", "tampered", "absent", "postgresql"}
    assert "gave 6.0, not ==5.1 as requirements.txt asks" in notes["native"]
    assert not [path for path in tmp_path.rglob("*") if path.name in ("ran", "escaped.py")]
    assert not [path for path in registries.requested if "theirs" in path]


def test_on_request_a_pure_source_archive_is_unpacked_and_not_run(built, registries, tmp_path):
    for name, more in (("pure", {}), ("compiled", {"src/compiled/fast.c": ""})):
        files = {
            "setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')",
            f"src/{name}/__init__.py": "",
            f"src/{name}.egg-info/top_level.txt": name,
            f"src/{name}.egg-info/requires.txt": "needed\n\n[docs]\nunneeded\n[:python_version < '3']\nunneeded",
        }
        registries.sdist(name, "1.0", files | more)
        registries.wheel(name, "9.0")
    registries.wheel("needed", "1.0")
    packages, notes = built({"requirements.txt": "pure==1.0\ncompiled==1.0"}, unpack_sources=True)
    assert (packages, notes.keys()) == ({"pure": "1.0", "needed": "1.0", "compiled": "9.0"}, {"pure", "compiled"})
    assert list(tmp_path.rglob("site-packages/pure/__init__.py"))
    assert not (tmp_path / "ran").exists()


def test_wishes_that_disagree_are_settled_by_rank(built, registries):
    for version in ("1.0", "2.0", "3.0"):
        registries.wheel("base", version)
        registries.wheel("locked", version)
        registries.wheel("forced", version)
        registries.wheel("plugin", version, [f"base>={version}"])
    files = {
        "requirements.txt": "base==2.0\nplugin\nlocked\nforced==1.0",
        "poetry.lock": "[[package]]\nname='locked'\nversion='1.0'\n[[package]]\nname='unused'\nversion='1.0'",
        "lab/requirements.txt": "base==3.0",
        "lint_requirements.txt": "locked==3.0",
    }
    packages, notes = built(files, "forced==3.0")
    assert packages == {"base": "2.0", "plugin": "2.0", "locked": "1.0", "forced": "3.0"}
    assert notes.keys() == {"base", "forced", "locked"}


def test_what_an_old_wheel_needs_is_never_dropped_in_silence(built, registries, tmp_path):
    write_tree(tmp_path / "local", {"setup.py": f"open({str(tmp_path / 'ran')!r}, 'w')"})
    addresses = [f"linked @ {registries.url}/theirs/linked-1.0.tar.gz", f"local @ {(tmp_path / 'local').as_uri()}"]
    registries.wheel("old", "1.0", ["starred (>=7.*)", *addresses])
    registries.wheel("starred", "7.1")
    registries.wheel("vague", "1.0", ["odd (>dev)"])
    packages, notes = built({"requirements.txt": "old\nvague"})
    assert (packages.keys(), notes.keys()) == ({"old", "starred", "vague"}, {"linked", "local", "odd"})
    assert not (tmp_path / "ran").exists()
    assert not [path for path in registries.requested if "theirs" in path]


def test_a_twin_with_wheels_also_stands_in_for_what_a_package_needs(built, registries):
    registries.wheel("hosting", "1.0", ["psycopg2>=2"])
    registries.sdist("psycopg2", "2.9", {"setup.py": ""})
    registries.wheel("psycopg2-binary", "2.9")
    packages, notes = built({}, "hosting")
    assert (packages.keys(), notes.keys()) == ({"hosting", "psycopg2-binary"}, {"psycopg2"})


def test_wheels_are_chosen_for_the_sandboxs_interpreter(built, registries):
    ask = "import sys; print('cp%d%d' % sys.version_info[:2])"
    tag = subprocess.check_output([host.python(), "-c", ask], text=True).strip()
    registries.wheel("native", "1.0", tag=f"{tag}-none-any")
    registries.wheel("native", "2.0", tag="cp399-none-any")
    assert built({"app.py": ""}, "native") == ({"native": "1.0"}, {})


@pytest.mark.parametrize("name", ["a", pytest.param("npm:a", marks=pytest.mark.needs("npm"))])
def test_a_registry_in_trouble_is_an_error_and_not_an_empty_toolchain(built, registries, tmp_path, name):
    registries.status = 503
    with pytest.raises(SandboxError, match="nothing was built"):
        built({}, name)
    assert [path.name for path in (tmp_path / "state").rglob("*")] == ["owners"]


@pytest.mark.needs("npm")
def test_one_language_is_built_when_the_others_source_is_down(built, registries):
    registries.wheel("a", "1.0")
    with serving() as down:
        down.status, registries.npm = 401, down.npm
        packages, notes = built({}, "a", "npm:b")
    assert (packages, notes.keys()) == ({"a": "1.0"}, {"all node packages"})


@pytest.mark.parametrize("extra", [(), ("https://x.invalid/a.whl",), ("npm:user/repo",), ("--pre",)])
def test_a_build_of_nothing_or_of_an_address_is_refused(built, extra):
    with pytest.raises(BadRequest):
        built({"app.py": ""}, *extra)


@pytest.mark.needs("npm")
def test_node_follows_the_lock_with_scripts_off_and_no_address_from_the_target(built, registries, tmp_path):
    scripts = {"postinstall": f"touch {tmp_path}/ran"}
    for version in ("1.0.0", "1.1.0"):
        registries.module("top", version, dependencies={"inner": "^1.0.0"})
        registries.module("inner", version, scripts=scripts)
    theirs = {"version": "1.0.0", "resolved": f"{registries.url}/theirs.tgz"}
    files = {
        "package.json": json.dumps({"dependencies": {"top": "^1.0.0"}, "scripts": scripts}),
        "package-lock.json": json.dumps({"packages": {"node_modules/top": theirs, "node_modules/inner": theirs}}),
        ".npmrc": f"registry={registries.url}/theirs/\nignore-scripts=false",
    }
    packages, notes = built(files)
    assert (packages, list(notes)) == ({"top": "1.0.0", "inner": "1.0.0"}, ["inner"])
    assert not (tmp_path / "ran").exists()
    assert not [path for path in registries.requested if "theirs" in path]


@pytest.mark.needs("npm")
def test_node_goes_on_past_what_it_cannot_get(built, registries):
    registries.module("moved-on", "2.0.0")
    registries.module("smuggler", "1.0.0", dependencies={"cargo": f"{registries.npm}moved-on/-/moved-on-2.0.0.tgz"})
    wanted = {"absent": "1", "smuggler": "1", "moved-on": "^1.0.0"}
    packages, notes = built({"package.json": json.dumps({"dependencies": wanted})})
    assert (packages, notes.keys()) == ({"moved-on": "2.0.0"}, wanted.keys())
    assert "outside the registry" in notes["smuggler"]


@pytest.mark.needs("npm")
def test_npms_global_settings_are_followed(built, registries, tmp_path, monkeypatch):
    registries.module("private", "1.0.0")
    write_tree(tmp_path / "npm", {"etc/npmrc": f"registry={registries.npm}"})
    monkeypatch.setenv("npm_config_prefix", str(tmp_path / "npm"))
    monkeypatch.setenv("npm_config_userconfig", str(tmp_path / "absent"))
    registries.npm = None
    assert built({}, "npm:private") == ({"private": "1.0.0"}, {})


def test_a_package_goes_back_to_fit_a_pin_and_pins_that_conflict_are_both_kept(built, registries):
    for version in ("1.0", "2.0"):
        registries.wheel("frame", version)
        registries.wheel("rest", version, [f"frame>={version}"])
        registries.wheel("shared", version)
        registries.wheel(f"uses{version[0]}", "1.0", [f"shared=={version}"])
    registries.wheel("admin", "1.0", ["frame<2", "rest"])
    assert built({"requirements.txt": "admin"}) == ({"admin": "1.0", "frame": "1.0", "rest": "1.0"}, {})
    packages, notes = built({"requirements.txt": "frame==1.0\nrest==2.0\nuses1\nuses2"})
    assert (packages.keys(), notes.keys()) == ({"frame", "rest", "shared", "uses1", "uses2"}, {"frame", "shared"})
    assert (packages["frame"], packages["rest"]) == ("1.0", "2.0")


@pytest.mark.docker
def test_a_package_with_no_wheel_is_built_in_the_sandbox_and_the_imports_are_tried(built, registries, tmp_path):
    for name in ("listed-need", "later-need", "below"):
        registries.wheel(name, "1.0")
    system = "[build-system]\nrequires = ['listed-need']\nbuild-backend = 'backend'\nbackend-path = ['.']"
    for name, makes in (("sourced", "sourced"), ("impostor", "below")):
        backend = f"NAME, OUTSIDE = {makes!r}, {str(tmp_path)!r}\n{BACKEND}"
        registries.sdist(name, "1.0", {"pyproject.toml": system, "backend.py": backend})
    registries.wheel("top", "1.0", ["sourced"])
    files = {
        "requirements.txt": "top\nimpostor",
        "app.py": "import sourced, shop.own, absent\nfrom below import gone\ntry:\n import optional\nexcept: pass",
        "shop/own.py": "print 'old'",
        "tests/test_app.py": "import pytest_plugin",
    }
    packages, notes = built(files)
    assert (packages.keys(), notes.keys()) == ({"top", "sourced", "below"}, {"impostor"})
    (module,) = (tmp_path / "state" / "toolchains").rglob("sourced.py")
    assert module.read_text() == "SEEN = ('/scratch', ['lo'], False)"
    assert list(module.parent.glob("__pycache__/sourced.*.pyc"))
    errors = {each.name: each.error and each.error.partition(":")[0] for each in built.last.imports}
    assert errors == {
        "sourced": None,
        "absent": "ModuleNotFoundError",
        "below": "ImportError",
        "shop/own.py": "SyntaxError",
    }


@pytest.mark.parametrize(
    ("files", "minor"),
    [
        ({"requirements.txt": "pure==1.0"}, MINOR),
        ({"requirements.txt": "pure==1.0", "Dockerfile": f"FROM python:3.{MINOR}.99-slim"}, MINOR),
        ({"requirements.txt": "native", ".python-version": "3.8.2"}, 8),
        ({"requirements.txt": "native==1.0"}, 8),
        ({"requirements.txt": "aged==1.0"}, 8),
        ({"requirements.txt": "needs-native==1.0"}, 8),
        ({"requirements.txt": "needs-old-jinja==1.0"}, 8),
        ({"pyproject.toml": f"[project]\nrequires-python = '>3.{MINOR}.99'\ndependencies = ['pure']"}, MINOR + 1),
    ],
)
def test_the_python_that_is_asked_for_or_implied_is_fetched_unless_it_is_the_hosts(built, registries, files, minor):
    for name in ("pure", "setuptools"):
        registries.wheel(name, "1.0", uploaded=f"{2011 + MINOR}-01-01")
    registries.wheel("aged", "1.0", uploaded="2017-06-01")
    registries.wheel("needs-native", "1.0", ["native"])
    registries.wheel("needs-old-jinja", "1.0", ["jinja2<3"])
    registries.wheel("jinja2", "2.11", ["native"])
    registries.wheel("native", "1.0", tag="cp38-none-any")
    registries.wheel("native", "2.0", tag=f"cp3{MINOR}-none-any", uploaded="2024-01-01")
    for each in (8, MINOR + 1):
        registries.runtime("python", f"3.{each}.1", {"python3": ""})
        registries.runtime("python", f"3.{each}.2", {"python3": ""}, build="0_pypy")
    packages, notes = built(files)
    assert (packages.get("native", "1.0"), notes) == ("1.0", {})
    assert dict(built.last.toolchain.tools) == ({} if minor == MINOR else {"python3": f"3.{minor}.1"})
    assert any("conda" in path for path in registries.requested) == (minor != MINOR)


def test_services_are_fetched_with_no_script_run_and_then_shared(built, registries, tmp_path):
    ran = f"touch {tmp_path}/ran"
    programs = dict.fromkeys(("postgres", "initdb", "pg_ctl", "psql", ".postgresql-post-link.sh"), ran)
    for version in ("15.3", "16.1"):
        registries.runtime("postgresql", version, programs)
    registries.runtime("redis-server", "7.2.0", {"redis-server": ran})
    compose = "services:\n  db:\n    image: postgres:15-alpine\n  cache:\n    image: redis:4"
    _, notes = built({"compose.yml": compose, "a.py": ""})
    environment = toolchains.environment(tmp_path / "state", built.last.toolchain.name, host.environment(tmp_path))
    tools, mounted = dict(environment.toolchain.tools), {at: path for path, at in environment.mounts}
    assert (tools["initdb"], tools["redis-server"], notes.keys()) == ("15.3", "7.2.0", {"redis"})
    first = dict(environment.env)["PATH"].split(":")[:2]
    assert {path.name for at in first for path in Path(mounted[at.removesuffix("/bin")]).glob("bin/*")} >= tools.keys()
    assert not (tmp_path / "ran").exists()
    registries.requested.clear()
    built({"b.py": ""}, extra_runtimes=["postgres"])
    assert (registries.requested, len(list((tmp_path / "state" / "runtimes").iterdir()))) == ([], 2)
    shutil.rmtree(tmp_path / "state" / "runtimes")
    assert toolchains.name_for(tmp_path / "state", str(tmp_path / "target")) is None


@pytest.mark.parametrize("runtime", ["cobol", "go=latest", "go=1.2 --x", "python=2.7", "go=9"])
def test_a_runtime_that_cannot_be_had_is_refused(built, runtime):
    with pytest.raises(BadRequest):
        built({"app.py": ""}, extra_runtimes=[runtime])


@pytest.mark.needs("openssl")
def test_the_operators_indexes_mirror_and_certificate_are_used(built, registries, tmp_path, monkeypatch):
    def openssl(name, *more):
        key = ("-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", f"{name}.key")
        argv = ("openssl", "req", "-x509", *key, "-out", f"{name}.pem", "-subj", f"/CN={name}", *more)
        subprocess.run(argv, cwd=tmp_path, check=True, capture_output=True)

    openssl("ca", "-addext", "keyUsage=keyCertSign")
    leaf = ("-addext", "subjectAltName=IP:127.0.0.1", "-addext", "basicConstraints=CA:FALSE")
    openssl("server", "-CA", "ca.pem", "-CAkey", "ca.key", *leaf)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    registries.wheel("public", "1.0")
    registries.wheel("private", "9.0")
    with serving(tls) as own:
        own.wheel("private", "1.0", ["public"])
        own.runtime("php", "8.1.0", {"php": ""})
        settings = {
            "PIP_CONFIG_FILE": f"[global]\nindex_url = {registries.index}\ncert = {tmp_path}/ca.pem\n"
            f"[install]\nextra-index-url = {own.index}",
            "CONDARC": f"channel_alias: {own.url}\nssl_verify: {tmp_path}/ca.pem",
        }
        for variable, text in settings.items():
            (tmp_path / variable).write_text(text)
            monkeypatch.setenv(variable, str(tmp_path / variable))
        registries.index = registries.channel = None
        assert built({}, "private", extra_runtimes=["php"]) == ({"private": "1.0", "public": "1.0"}, {})
    assert built.last.toolchain.tools == (("php", "8.1.0"),)
    assert not [path for path in registries.requested if "private" in path]


def test_pips_variables_come_before_its_files_and_a_broken_file_is_an_error(registries, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_CONFIG_FILE", str(file := tmp_path / "pip.conf"))
    file.write_text(f"[global]\nindex-url = http://127.0.0.1/file\nfind-links = {tmp_path}\n  {tmp_path}/absent")
    monkeypatch.setenv("PIP_INDEX_URL", registries.index)
    found = pip_settings.read(None)
    assert (found.index, found.find_links) == (registries.index, (tmp_path.as_uri(),))
    file.write_text("index-url = no section")
    with pytest.raises(SandboxError, match=r"pip\.conf"):
        pip_settings.read(None)


def test_a_missing_program_is_installed_apart_in_a_version_that_the_extra_allows(registries, tmp_path, monkeypatch):
    extras = tomllib.loads(Path("pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(map(programs.Requirement, extras["toolchains"])) == {programs.UV, programs.RATTLER}
    for version in ("1.0", "2.0"):
        registries.wheel("large-program", version)
    monkeypatch.setenv("PIP_INDEX_URL", registries.index)
    found = programs.installed(wanted := programs.Requirement("large-program<2"), tmp_path)
    assert (found.version, Path(found.locate_file("")).is_relative_to(tmp_path)) == ("1.0", True)
    registries.status = 404
    assert programs.installed(wanted, tmp_path).version == "1.0"


def test_a_toolchain_with_the_first_releases_record_still_opens(tmp_path):
    stored = {"name": "built-0123456789ab", "tools": [], "packages": [["flask", "3.0"]], "left_out": []}
    record = json.dumps({"toolchain": stored, "interpreter": host.python().name})
    write_tree(tmp_path / "toolchains" / stored["name"], {"toolchain.json": record, "python/bin/flask": ""})
    environment = toolchains.environment(tmp_path, stored["name"], host.environment(tmp_path))
    assert environment.toolchain == Toolchain(name=stored["name"], packages=(("flask", "3.0"),))
    assert toolchains.PYTHON_PREFIX in dict(environment.mounts).values()
