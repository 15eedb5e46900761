import pytest

from tests.source.targets import commit, write
from vulnhunt.source.imports import GoImports, Location, PythonImports, ScriptImports
from vulnhunt.source.snapshot import take_snapshot

# (the target's folder, its files with the importer first, what is imported, the file that it is)
PYTHON = {
    "a neighbour": ("r", "a/run.py a/db.py db.py", "db", "a/db.py"),
    "a package before a module": ("r", "run.py db.py db/__init__.py", "db", "db/__init__.py"),
    "the path before a package's own folder": ("r", "p/a.py p/__init__.py p/db.py db.py", "db", "db.py"),
    "a script in a package": ("r", "p/a.py p/__init__.py p/db.py", "db", "p/db.py"),
    "never itself": ("r", "p/celery.py p/__init__.py", "celery", None),
    "its own package": ("r", "p/__init__.py", "p", "p/__init__.py"),
    "from inside src": ("r", "src/p/a.py src/p/__init__.py src/p/b.py", "p.b", "src/p/b.py"),
    "from beside src": ("r", "b/bin/a.py a/src/p/x.py b/src/p/x.py", "p.x", "b/src/p/x.py"),
    "a namespace": ("r", "run.py ns/inner/a.py", "ns.inner.a", "ns/inner/a.py"),
    "the target": ("x/shop", "a.py __init__.py b.py", "shop.b", "b.py"),
    "the target's front": ("x/shop", "a.py __init__.py", "shop", "__init__.py"),
    "a stray __init__": ("x/shop", "a.py __init__.py shop/__init__.py", "shop", "shop/__init__.py"),
    "the target as a namespace": ("x/shop", "api/a.py b.py", "shop.b", "b.py"),
    "the target in a package": ("shop/api", "a.py __init__.py b.py", "shop.api.b", "b.py"),
    "outside the target": ("shop/api", "a.py __init__.py b.py", "shop.other.c", None),
    "the target under another name": ("x/work", "a.py __init__.py b.py", "shop.b", "b.py"),
    "a package named as the target": ("x/shop", "bin/a.py api/shop/__init__.py", "shop", "api/shop/__init__.py"),
    "a package named as its project": ("r", "a.py shop/shop/__init__.py", "shop", "shop/shop/__init__.py"),
    "its own project first": ("r", "b/app/v.py a/app/db.py b/app/db.py", "app.db", "b/app/db.py"),
    "the nearest other project": ("r", "y/one/a.py x/two/lib/db.py y/two/lib/db.py", "lib.db", "y/two/lib/db.py"),
    "nothing in another package": ("r", "a.py p/__init__.py p/redis.py", "redis", None),
    "a library, not its adapter": ("r", "p/a.py p/__init__.py p/flask.py", "flask", None),
    "a library, not a like name": ("r", "a.py __init__.py path.py", "os.path", None),
    "a library that is shadowed": ("r", "a.py profile/__init__.py", "profile", "profile/__init__.py"),
    "one dot": ("r", "p/a.py p/b.py", ".b", "p/b.py"),
    "dots alone": ("r", "p/q/a.py p/__init__.py", "..", "p/__init__.py"),
    "dots to the target": ("r", "p/a.py b.py", "..b", "b.py"),
    "dots out and in": ("x/api", "a.py b.py", "..api.b", "b.py"),
    "too many dots": ("", "p/a.py b.py", "....b", None),
    "a hidden folder": ("r", ".ci/a.py .ci/b.py", ".b", ".ci/b.py"),
}
SCRIPTS = {
    "an ending left out": ("r", "a.js b.mts", "./b", "b.mts"),
    "the ending written": ("r", "a.js b.js b.ts", "./b.ts", "b.ts"),
    "the ending once compiled": ("r", "a.ts b.tsx", "./b.js", "b.tsx"),
    "a module's ending once compiled": ("r", "a.ts b.mts", "./b.mjs", "b.mts"),
    "a dot in the name": ("r", "a.ts user.service.ts user.ts", "./user.service", "user.service.ts"),
    "an index": ("r", "a.js b/index.jsx", "./b", "b/index.jsx"),
    "a file before a folder": ("r", "a.js b/index.js b.js", "./b", "b.js"),
    "a slash means the folder": ("r", "a.js b/index.js b.js", "./b/", "b/index.js"),
    "dots mean the folder": ("r", "b/c/a.js b/index.js b.js", "..", "b/index.js"),
    "the target's index": ("", "b/a.js index.js", "../", "index.js"),
    "data": ("r", "a.js b.js", "./b.json", None),
    "outside the target": ("x/web", "a.js b.js", "../b", None),
    "an alias, in its own project": ("r", "w/pages/a.ts src/db.ts w/src/db.ts", "@/db", "w/src/db.ts"),
    "an alias with no src": ("r", "pages/a.ts lib/db.ts", "~/lib/db", "lib/db.ts"),
    "from the project's root": ("r", "src/x/a.ts src/db.ts", "src/db", "src/db.ts"),
    "from above the target": ("r/src", "x/a.ts db.ts", "src/db", "db.ts"),
    "a package, not a like name": ("r", "a.js express.js", "express", None),
}


def cases(kind, table):
    return [pytest.param(kind, *row, id=f"{kind.__name__}: {name}") for name, row in table.items()]


@pytest.mark.parametrize(
    ("kind", "folder", "paths", "name", "expected"), cases(PythonImports, PYTHON) + cases(ScriptImports, SCRIPTS)
)
def test_an_import_names_the_file_that_would_be_loaded(tmp_path, kind, folder, paths, name, expected):
    found = kind(paths.split(), Location(tmp_path, folder)).find(name, paths.split()[0])
    assert (found and found.files) == (expected and (expected,))


def test_a_namespace_has_the_modules_of_all_its_projects(tmp_path):
    imports = PythonImports(["a/acme/web.py", "b/acme/db.py"], Location(tmp_path, "r"))
    acme = imports.find("acme", "a/acme/web.py")
    assert imports.submodule(acme, "db").files == ("b/acme/db.py",)
    assert list(imports.modules_in(acme)) == ["db", "web"]


def test_only_a_guess_names_the_library_that_may_be_meant(tmp_path):
    imports = PythonImports(["a.py", "db.py", "tools/redis/client.py"], Location(tmp_path, "r"))
    assert imports.find("db", "a.py").library == ""
    assert imports.submodule(imports.find("redis", "a.py"), "client").library == "redis.client"


def test_a_go_import_is_all_files_of_a_folder_in_the_module_that_it_names(tmp_path):
    write(tmp_path, {"go.mod": "module host.invalid/app/v2\n", "kit/go.mod": '// A kit\nmodule "host.invalid/kit"\n'})
    imports = GoImports(["main.go", "api/a.go", "api/b.go", "kit/api/c.go"], Location(tmp_path, "x/r"))
    assert imports.find("host.invalid/app/v2/api", "main.go").files == ("api/a.go", "api/b.go")
    assert imports.find("host.invalid/app/v2", "api/a.go").files == ("main.go",)
    assert imports.find("host.invalid/kit/api", "main.go").files == ("kit/api/c.go",)
    assert imports.find("host.invalid/other/api", "main.go") is None


def test_a_part_of_a_go_module_is_known_by_its_folders(tmp_path):
    imports = GoImports(["web/a.go", "http/b.go"], Location(tmp_path, "app/internal"))
    assert imports.find("host.invalid/app/internal/http", "web/a.go").files == ("http/b.go",)
    assert imports.find("net/http", "web/a.go") is None


@pytest.mark.anyio
async def test_the_manifest_has_the_name_of_a_folder_or_an_address(tmp_path):
    commit(shop := tmp_path / "team/shop", {"api/a.py": ""})
    for number, (target, end) in enumerate(((f"{shop}/api/", "/team/shop/api"), (f"file://{shop}", "/team/shop"))):
        assert (await take_snapshot(target, tmp_path / str(number))).folder.endswith(end)
