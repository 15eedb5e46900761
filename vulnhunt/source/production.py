"""Which files are production code by their use, though their folder, name or looks say test or vendored.

It runs on every file as the snapshot is taken, so it reads imports and routes by pattern. Doubt means `code`.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from anyio.from_thread import check_cancelled
from msgspec import Struct
from msgspec.structs import replace

from vulnhunt.method.grouping import grouped
from vulnhunt.method.target.lines import Lines
from vulnhunt.method.target.survey import Diff, Manifest, Range, TargetFile
from vulnhunt.source.imports import Location, Package
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.purposes import TEST_FOLDER, is_code
from vulnhunt.source.text import read_text

_QUOTED = r"""['"`](?P<module>[^'"`\s]{1,300})['"`]"""
_IMPORTS = {
    "python": re.compile(  # it begins with a choice of characters, which is several times quicker to search for
        r"""[\n:;'"](?:(?<!['"])[ \t]*+"""
        r"(?:from[ \t]+(?P<module>[\w.]+)[ \t]+)?import\b[ \t]*"
        r"(?P<names>\((?:[^()#]|#.*+){0,9000}+\)|(?:\\\n|[^\n#;])*)"
        r"""|(?<=['"])(?P<named>\.*[A-Za-z_]\w*+(?:\.\w++)+)(?::\w+)?['"])"""
    ),
    "script": re.compile(rf"(?:from|import|require)\s*+\(?\s*+{_QUOTED}"),
    "go": re.compile(rf"^[ \t]*(?:import[ \t]+)?(?:[\w.]+[ \t]+)?{_QUOTED}[ \t]*(?://.*)?$", re.M),
    "": re.compile(rf"\b(?:require|include|load)\w*\b[^'\"\n]{{0,40}}{_QUOTED}"),  # by path, as PHP and Ruby do
}
_VERBS = "get|post|put|patch|delete|all|route|api_route|websocket"
# Each begins with a fixed character, which makes it quick on a bundle of megabytes.
_ROUTES = tuple(
    map(
        re.compile,
        (
            rf"\n(?:[ \t]*@[\w.]+\.(?:{_VERBS})\(|urlpatterns\b|[ \t]+def do_(?:GET|POST)\(|@Controller\()",
            rf"""\.(?:{_VERBS}|use)\(\s*['"`]/[^\n]{{0,200}}?\(\s*_?(?:req|request|ctx)\b""",
            rf"""\.(?:(?<=\bapp\.)|(?<=\brouter\.)|(?<=\bserver\.)|(?<=\bfastify\.))(?:{_VERBS})\(\s*['"`]/""",
            r"\.(?:add_url_rule|HandleFunc|createServer)\(",
        ),
    )
)
_ROUTE_HEAD = re.compile(rf"^[ \t]*@[\w.]+\.(?:{_VERBS})\(.*\n(?:.*\n){{0,8}}?[ \t]*(?:async )?def ", re.M)
_TESTS = re.compile(
    r"^(?:import|from) (?:pytest|unittest|django\.test|nose|[\w.]+\.testing)\b|^[ \t]*(?:async )?def test\w*\("
    r"""|^[ \t]*(?:await )?(?:describe|it|test|suite)(?:\.\w+)*\(\s*['"`]|^func (?:Test|Benchmark|Fuzz|Example)"""
    r"""|(?:from|require\()\s*['"](?:vitest|mocha|chai|ava|tape?|supertest|msw|node:test|@jest/|@playwright/)""",
    re.M,
)
_SERVED_BY_PATH = re.compile(
    r"(?:^|/)(?:(?:pages|server)/api/.*|app/(?:.*/)?(?:route|page)|routes/(?:.*/)?\+(?:page\.)?server)\.[cm]?[jt]sx?$"
)
_ROUTES_FOLDER = re.compile(r"(?:^|/)(?:routes|routers|controllers|views|handlers|api)/")
_TEST_TOOLING = re.compile(
    r"(?:^|/)(?:(?:jest|vitest|playwright|cypress|karma)\.[\w.-]+|(?:run_?tests|noxfile|conftest|[^/]*\.stories)\.\w+)$"
)
_SAMPLES = re.compile(r"(?:^|/)(?:_*fixtures_*|testdata|__mocks__)/|_test\.go$")
# A bundler's output, in which small pieces import the large ones.
_BUILT = re.compile(r"(?:^|/)(?:static|public|assets|dist|build)/.*[.-](?=[\w-]{0,7}[\dA-Z])[\w-]{8}\.m?js$")
_INSTALLED = re.compile(r"(?:^|/)(?:node_modules|bower_components|site-packages)/")
_NAMED_BY_FOLDER = ("__init__", "index")


class _Import(Struct, frozen=True):
    path: str
    lines: Range
    is_sure: bool  # else a string only reads like the name of a module


def by_use(manifest: Manifest, location: Location) -> Manifest:
    """Call it from a worker thread of anyio. What a diff's change brings into production counts as changed."""
    files = {file.path: file for file in manifest.files if not file.skipped and file.lines}
    doubted = {path for path, file in files.items() if file.purpose in ("test", "vendored")}
    if not doubted:
        return manifest
    usage = _Usage(files, doubted, location)
    code = (path for path, file in files.items() if file.purpose == "code")
    own = [path for path in code if not _TEST_TOOLING.search(path) and not _BUILT.search(path)]
    starts = [*usage.serving(), *usage.compiled_with(own)]
    imported = [each for path in own for each in usage.imports(path)]
    used = usage.closure([*starts, *usage.admitted(imported)])
    promoted = tuple(replace(file, purpose="code") if file.path in used else file for file in manifest.files)
    if diff := manifest.diff:
        changed = Lines(diff.changed)
        imported += (each for path in used for each in usage.imports(path))
        new = usage.admitted(each for each in imported if changed.touches(each.lines))
        diff = _widened(diff, (files[path] for path in usage.closure([*new, *filter(changed.count, used)])))
    return replace(manifest, files=promoted, diff=diff)


def _widened(diff: Diff, files: Iterable[TargetFile]) -> Diff:
    more = Lines(diff.changed).lacks(Range(file.path, 1, file.lines) for file in files)
    return replace(diff, changed=tuple(sorted((*diff.changed, *more))), moved=tuple(sorted((*diff.moved, *more))))


def _names(path: str) -> list[str]:
    """The words by which an import can name a file."""
    *folders, name = path.split("/")
    stem = name.partition(".")[0]
    return [stem, *folders[-1:]] if stem in _NAMED_BY_FOLDER or name.endswith(".go") else [stem]


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\s./,()\\]+", text))


class _Usage:
    def __init__(self, files: Mapping[str, TargetFile], doubted: set[str], location: Location) -> None:
        self._files, self._location = files, location
        code = (path for path in files if files[path].purpose == "code" or is_code(path))
        by_front_end = grouped((self._front_end(path), path) for path in code)
        self._doubted = {path for paths in by_front_end.values() for path in paths} & doubted
        self._resolvers = {
            name: LANGUAGES[files[paths[0]].language].front_end.imports(paths, location)
            for name, paths in by_front_end.items()
            if name
        }
        self._words = {word for path in self._doubted for word in _names(path)}
        self._found: dict[str, list[_Import]] = {}

    def _front_end(self, path: str) -> str:
        language = LANGUAGES.get(self._files[path].language)
        return language.front_end_name if language else ""

    def _text(self, path: str) -> str:
        check_cancelled()
        return read_text(self._location.root / path)

    def _defines_routes(self, path: str) -> bool:
        text = f"\n{self._text(path)}"
        return any(pattern.search(text) for pattern in _ROUTES)

    def _holds_tests(self, path: str) -> bool:
        return bool(_TESTS.search(_ROUTE_HEAD.sub("", self._text(path))))

    def serving(self) -> Iterator[str]:
        """Those that define routes and hold no tests, unless they are what tests use to serve their own."""
        unsure = []
        for path in sorted(self._doubted):
            folder = TEST_FOLDER.search(path)
            above = path[: folder.end(1)] if folder else path
            is_served = bool((served := _SERVED_BY_PATH.search(path)) and served.start() < len(above) - 1)
            if _INSTALLED.search(path) or not (is_served or self._defines_routes(path)):
                continue
            if self._holds_tests(path) and not (is_served and re.search(r"/route\.\w+$", path)):
                continue
            if is_served or self._files[path].purpose == "vendored" or _ROUTES_FOLDER.search(above):
                yield path
            elif not _SAMPLES.search(path):
                unsure.append(path)
        if unsure:
            tests = (path for path in self._doubted if self._files[path].purpose == "test")
            starts = (path for path in tests if "settings" in path or self._holds_tests(path))
            of_tests = self.closure([*starts, *filter(_TEST_TOOLING.search, self._files)], of_tests=True)
            yield from (path for path in unsure if path not in of_tests)

    def compiled_with(self, own: Iterable[str]) -> Iterator[str]:
        """A generated file of Go is part of its folder's package, with no import."""
        packages = {posixpath.dirname(path) for path in own if path.endswith(".go")}
        go = (path for path in self._doubted if path.endswith(".go") and not path.endswith("_test.go"))
        return (path for path in go if posixpath.dirname(path) in packages)

    def closure(self, paths: Iterable[str], of_tests: bool = False) -> set[str]:
        found = set(paths)
        pending = list(found)
        while pending:
            imports = self.imports(pending.pop())
            pending += (new := {*((each.path for each in imports) if of_tests else self.admitted(imports))} - found)
            found |= new
        return found

    def admitted(self, imports: Iterable[_Import]) -> Iterator[str]:
        return (each.path for each in imports if each.is_sure or not self._holds_tests(each.path))

    def imports(self, path: str) -> list[_Import]:
        """Only of the files in doubt."""
        if path not in self._found:
            text, found, line, at = f"\n{self._text(path)}", list[_Import](), 0, 0
            sets_path = "sys.path" in text
            for match in _IMPORTS[self._front_end(path)].finditer(text):
                said = match.groupdict("")
                words = _words(" ".join(said.values()))
                may_be_alias = self._front_end(path) == "script" and not said["module"].startswith((".", "@/"))
                if self._words.isdisjoint(words) and path not in self._doubted and not may_be_alias:
                    continue
                start = match.start() + match[0].startswith("\n")
                if "named" in said and "TEST_RUNNER" in text[max(0, start - 40) : start]:
                    continue
                line, at = line + text.count("\n", at, start), start
                lines = Range(path, line, line + text.count("\n", start, match.end()))
                for target in self._doubted.intersection(self._resolved(path, said, sets_path)):
                    found += [] if target.endswith("_test.go") else [_Import(target, lines, not said.get("named"))]
            self._found[path] = found
        return self._found[path]

    def _resolved(self, path: str, said: Mapping[str, str], sets_path: bool) -> Iterator[str]:
        front_end, module = self._front_end(path), said["module"]
        if not front_end:
            stems = (posixpath.normpath(f"{folder}/{module}").lstrip("/") for folder in (posixpath.dirname(path), ""))
            yield from (stem + ending for stem in stems for ending in ("", posixpath.splitext(path)[1]))
            return
        names = [module]
        if front_end == "python":
            taken = re.findall(r"([\w.]+)(?:\s+as\s+\w+)?", re.sub("#.*", "", said["names"]) or said["named"])
            start = module if module.endswith(".") or not module else f"{module}."
            wholes = [module, *(start + name for name in taken)]
            # Importing a module runs the packages above it.
            names = [whole[: end.end()] for whole in wholes for end in re.finditer(r"\w+|^\.+$", whole)]
        for name in dict.fromkeys(names):
            package = self._resolvers[front_end].find(name, path) or Package(())
            for each in package.files:
                # A name that only a test's folder has is more likely a library's, of which that is a mock.
                folder = TEST_FOLDER.search(each)
                is_far = folder and not (sets_path or path.startswith(each[: folder.end()]))
                is_mock = is_far and folder and folder[2] not in _words(name)
                if not (package.library and (is_mock or _INSTALLED.search(each))):
                    yield each
