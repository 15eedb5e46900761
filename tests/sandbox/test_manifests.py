import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sandbox import manifests
from sandbox.build import asked, node, requirements
from tests.support.sandboxing import write_tree


def python_wants(folder, files):
    found = manifests.read(write_tree(folder, files))
    wants = requirements.gather(found, (), notes := list(found.skipped))
    return [[str(want.requirement) for want in each] for each in (wants.required, wants.locked)], notes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_requirements_as_editors_save_them(tmp_path, encoding, newline):
    text = "# café\n\nFlask == 1.1.2  # web\n\tpyyaml==5.1 \\\n  --hash=sha256:aa \\\n  --hash=sha256:bb\nsix"
    found = python_wants(tmp_path, {"requirements.txt": text.replace("\n", newline).encode(encoding)})
    assert found == ([["Flask==1.1.2", "pyyaml==5.1", "six"], []], [])


def test_includes_are_followed_inside_the_target_and_addresses_never(tmp_path):
    (tmp_path / "outside.txt").write_text("stolen")
    lines = [
        *("--index-url https://index.invalid/simple", "--extra-index-url=https://x.invalid", "-f ./wheels", "-e ."),
        *("-r deps/base.txt", "-c pins.txt", "-r ../outside.txt", "-r link.txt", "-r https://x.invalid/r.txt"),
        *("-e git+https://user:hunter2@x.invalid/a.git#egg=forked", "direct @ https://x.invalid/d.whl"),
        *("https://user:hunter2@x.invalid/e.zip", "conda=1.2=py37_0", "what is this"),
    ]
    files = {
        "requirements.txt": "\n".join(lines),
        "deps/base.txt": "-r ../requirements.txt\nbase",
        "pins.txt": "pin==1",
    }
    (write_tree(tmp_path / "target", {}) / "link.txt").symlink_to("../outside.txt")
    wants, notes = python_wants(tmp_path / "target", files)
    assert wants == [["conda==1.2", "base"], ["pin==1"]]
    assert len(notes) == 8
    assert "--with forked" in str(notes)
    assert "hunter2" not in str(notes)


@pytest.mark.parametrize(
    ("path", "text", "required", "locked"),
    [
        ("app/requirements/prod.txt", "a[x]>=1", ["a[x]>=1"], []),
        ("pyproject.toml", "[project]\ndependencies = ['a>=1', 'b']", ["a>=1", "b"], []),
        (
            "pyproject.toml",
            "[tool.poetry.dependencies]\npython='^3'\na='^1.2'\nb='^0.3.1'\nc={version='~2.1', extras=['x']}\nd='4.0'\n"
            "e={version='*', optional=true}",
            ["a<2,>=1.2", "b<0.4,>=0.3.1", "c[x]<2.2,>=2.1", "d==4.0"],
            [],
        ),
        ("Pipfile", "[packages]\na='*'\nb={version='==2'}\n[dev-packages]\nc='*'", ["a", "b==2"], []),
        ("Pipfile.lock", '{"default": {"a": {"version": "==1"}}}', ["a==1"], []),
        ("setup.cfg", "[options]\ninstall_requires =\n  a>=1\n  b", ["a>=1", "b"], []),
        ("setup.py", "NEEDS = ['a', 'b<2']\nraise SystemExit\nsetup(install_requires=NEEDS)", ["a", "b<2"], []),
        ("poetry.lock", "[[package]]\nname='a'\nversion='1.5'", [], ["a==1.5"]),
        ("uv.lock", "[[package]]\nname='me'\nversion='1'\nsource={editable='.'}", [], []),
    ],
)
def test_each_kind_of_python_manifest(tmp_path, path, text, required, locked):
    assert python_wants(tmp_path, {path: text}) == ([required, locked], [])


@pytest.mark.parametrize(
    ("lock", "text"),
    [
        (
            "package-lock.json",
            '{"packages": {"node_modules/a": {"version": "1.2.0"}, "node_modules/@s/b": {"version": "2.0.0"}}}',
        ),
        (
            "package-lock.json",
            '{"dependencies": {"a": {"version": "1.2.0", "dependencies": {"@s/b": {"version": "2.0.0"}}}}}',
        ),
        ("yarn.lock", 'a@^1.0.0:\n  version "1.2.0"\n\n"@s/b@^2", "@s/b@2.0.0":\n  version "2.0.0"\n'),
    ],
)
def test_node_manifests_give_names_and_versions_only(tmp_path, lock, text):
    elsewhere = {
        "g": "user/repo",
        "h": "https://x.invalid/h.tgz",
        "f": "file:..",
        "d": "..",
        "t": "t.tgz",
        "--flag": "1",
    }
    package = json.dumps({"dependencies": {"a": "^1.0.0", **elsewhere}, "devDependencies": {"z": "1"}})
    wants = node.gather(manifests.read(write_tree(tmp_path, {"package.json": package, lock: text})), {}, notes := [])
    assert (wants.ranges, wants.locked) == ({"a": "^1.0.0"}, {"a": "1.2.0", "@s/b": "2.0.0"})
    assert len(notes) == len(elsewhere)


def test_the_hash_follows_the_manifests_and_nothing_else(tmp_path):
    def digest(files):
        return manifests.read(write_tree(tmp_path, files)).digest

    bare, other = digest({"a.py": ""}), digest({"b.py": ""})
    first = digest({"requirements.txt": "-r more.txt", "more.txt": "a"})
    installed = {"env/pyvenv.cfg": "", "env/requirements.txt": "x", "node_modules/a/package.json": "{}", "c.py": ""}
    assert digest(installed) == first
    assert len({bare, other, first, digest({"more.txt": "b"})}) == 4


keys = st.sampled_from(
    ["dependencies", "packages", "default", "version", "extras", "markers", "name", "node_modules/a", "a"]
)
shapes = st.recursive(
    st.none() | st.integers() | st.text("^~<=*.1a ,|", max_size=6),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3),
)


@given(st.sampled_from(sorted({*manifests._NAMED, "requirements.txt"})), shapes.map(json.dumps) | st.text())
@pytest.mark.slow
def test_no_manifest_ends_the_build(name, text):
    found = manifests.Manifests({name: text}, frozenset(), (), "", {})
    asked.exact(found, "node"), asked.node_majors(found), list(asked.python_ranges(found))
    assert all(want.requirement.url is None for want in requirements.gather(found, (), []).required)
    assert not any("/" in wanted for wanted in node.gather(found, {}, []).ranges.values())


@pytest.mark.parametrize(
    ("language", "files", "versions"),
    [
        ("python", {"runtime.txt": "python-3.7.4", ".python-version": "# ours\n3.12.1\n3.9"}, ["3.12", "3.7"]),
        (
            "python",
            {".tool-versions": "ruby 3.2.0\npython 3.10.4", "Pipfile": 'python_version = "3.9"'},
            ["3.10", "3.9"],
        ),
        ("python", {"docker/Dockerfile.prod": "ARG V=3.9\nFROM python:3.8 AS a\nfrom x.io/python:${V}-slim"}, ["3.9"]),
        ("python", {"Dockerfile": "FROM python:3\n# FROM python:3.6", ".python-version": "my-env"}, []),
        ("python", {"requirements.txt": "", "lab/requirements.txt": "", "lab/Dockerfile": "FROM python:3.9"}, []),
        ("python", {"api/requirements.txt": "", "api/Dockerfile": "FROM python:3.9"}, ["3.9"]),
        ("node", {".nvmrc": "lts/hydrogen", "Dockerfile": "FROM --platform=x node:20.1-alpine"}, ["18", "20"]),
        ("node", {".node-version": "v16.3.0", "package.json": '{"volta": {"node": "14.1.0"}}'}, ["16", "14"]),
    ],
)
def test_versions_that_are_named(tmp_path, language, files, versions):
    found = manifests.read(write_tree(tmp_path, files))
    assert [each.version for each in asked.exact(found, language)] == versions


@pytest.mark.parametrize(
    ("path", "text", "minors"),
    [
        ("pyproject.toml", '[project]\nrequires-python = ">=3.9, <3.11"', [9, 10]),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "~3.10"', [10]),
        ("pyproject.toml", '[tool.poetry.dependencies]\npython = "3.9"', [9]),
        ("setup.py", "setup(python_requires='~=3.11')", [11, 12]),
        ("setup.cfg", "[options]\npython_requires = >=3.12", [12]),
    ],
)
def test_ranges_of_python(tmp_path, path, text, minors):
    ((wanted, _),) = asked.python_ranges(manifests.read(write_tree(tmp_path, {path: text})))
    assert [minor for minor in range(6, 13) if f"3.{minor}.5" in wanted] == minors


@pytest.mark.parametrize(
    ("engines", "majors"),
    [("^14.2 || 18.x", [14, 18]), (">=16.1 <18.0.0", [16, 17]), ("12 - 14", [12, 13, 14]), (">18 <20.5", [19, 20])],
)
def test_ranges_of_node(tmp_path, engines, majors):
    found = manifests.read(write_tree(tmp_path, {"package.json": f'{{"engines": {{"node": "{engines}"}}}}'}))
    assert asked.node_majors(found) == (majors, "package.json")


@pytest.mark.parametrize(
    ("files", "packages", "services"),
    [
        ({}, ["asyncpg", "django-redis"], {"postgresql": "", "redis": ""}),
        ({"docker-compose.yml": "  image: 'postgis/postgis:16-3.4'\n  # image: redis"}, ["pg"], {"postgresql": "16"}),
        ({"compose.yaml": "  image: redis\n  image: postgrest/postgrest:v9"}, ["pgpy", "fakeredis"], {"redis": ""}),
        ({"site/settings.py": "E = 'django.db.backends.postgresql'"}, [], {"postgresql": ""}),
        ({".env.example": "CACHE=redis://cache\n#DB=postgres://db"}, [], {"redis": ""}),
    ],
)
def test_services_that_are_needed(tmp_path, files, packages, services):
    found = asked.services(manifests.read(write_tree(tmp_path, files)), packages)
    assert {name: each.version for name, each in found.items()} == services
