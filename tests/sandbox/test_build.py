"""Real builds, from a package index and an npm registry on loopback."""

import json
import subprocess

import pytest

from sandbox import host, toolchains
from sandbox.build.confined import Confined
from sandbox.build.toolchain import BadRequest, build
from sandbox.interface import SandboxError
from sandbox.settings import Settings
from tests.support.registries import serving
from tests.support.sandboxing import write_tree


@pytest.fixture
def built(tmp_path, registries, request, monkeypatch):
    """Only a test that is marked `docker` has a sandbox."""

    def refuse(*_, **__):
        raise SandboxError("there is no sandbox")

    if not request.node.get_closest_marker("docker"):
        monkeypatch.setattr(Confined, "run", refuse)

    def make(files, *extra, **options):
        settings = Settings(
            package_index=registries.index, npm_registry=registries.npm, conda_channel=registries.channel
        )
        make.last = build(tmp_path / "state", settings, write_tree(tmp_path / "target", files), extra=extra, **options)
        toolchain = make.last.toolchain
        assert toolchains.name_for(tmp_path / "state", str(tmp_path / "target")) == toolchain.name
        return dict(toolchain.packages), {note.partition(":")[0]: note for note in toolchain.left_out}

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
    }
    packages, notes = built(files, "forced==3.0")
    assert packages == {"base": "2.0", "plugin": "2.0", "locked": "1.0", "forced": "3.0"}
    assert notes.keys() == {"base", "forced"}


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
