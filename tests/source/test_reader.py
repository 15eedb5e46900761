import pytest

from tests.source import failing
from tests.source.targets import source_of, write
from vulnhunt.method.target.survey import Range
from vulnhunt.source import reader
from vulnhunt.source.interface import Hit, SourceError
from vulnhunt.source.languages import LANGUAGES
from vulnhunt.source.reader import open_source
from vulnhunt.source.surveying import whole

pytestmark = pytest.mark.anyio
ROUTE = "from flask import Flask\napp = Flask('a')\n@app.get('/')\ndef index(): pass\n"


async def test_any_encoding_and_line_ending_has_true_line_numbers(tmp_path):
    text = "# caf\xe9 \x85\n\x0c\ndef greet():\n    password = 'hunter22'\n"
    files = {
        f"{name}.py": text.encode(name) for name in ("utf-8", "utf-8-sig", "latin-1", "utf-16", "utf-16-be", "utf-32")
    }
    files |= {"crlf.py": text.replace("\n", "\r\n").encode(), "cr.py": text.replace("\n", "\r").encode()}
    source = await source_of(tmp_path, files)
    for path in files:
        assert await source.lines(path) == tuple(text.split("\n")[:-1])
        assert source.files[path].lines == 4
        assert [symbol.range for symbol in source.symbols(path)] == [Range(path, 3, 4)]
    assert [secret.line for secret in source.survey.secrets] == [4] * len(files)
    assert [hit.line for hit in await source.search(r"\):$", "", 100)] == [3] * len(files)


async def test_a_change_during_the_run_has_no_effect_and_the_survey_is_taken_once(tmp_path, monkeypatch):
    source = await source_of(tmp_path, {"a.py": "def before(): pass\n"})
    write(source.root.parent.parent / "target", {"a.py": "def after(): pass\n"})
    monkeypatch.setattr(reader, "take_survey", None)
    again = await open_source(source.root.parent)
    assert await again.lines("a.py") == ("def before(): pass",)
    assert again.survey == source.survey
    assert [symbol.name for symbol in again.symbols("a.py")] == ["before"]


async def test_what_cannot_be_served_says_why(tmp_path, monkeypatch):
    source = await source_of(tmp_path, {"src/app.py": "a" * 50 + "!\nb\nb\n", "src2/c.py": "b", "x.bin": b"\0\0\0\0"})
    for path, said in (("../manifest.json", "no file"), ("x.bin", "binary"), ("src/ap.py", "mean 'src/app.py'")):
        with pytest.raises(SourceError, match=said):
            await source.lines(path)
    assert await source.search("^b", "src/", 10) == (Hit("src/app.py", 2, "b"), Hit("src/app.py", 3, "b"))
    assert len(await source.search("b", "", 1)) == 1
    monkeypatch.setattr(reader, "SEARCH_TIMEOUT_S", 0.5)
    for pattern, under, said in (("(", "", "not a regular"), ("a", "sr", "no file"), ("(a+)+$", "", "took longer")):
        with pytest.raises(SourceError, match=said):
            await source.search(pattern, under, 10)


async def test_cached_lines_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CACHE_BYTES_MAX", 20_000)
    source = await source_of(tmp_path, {f"{number}.txt": f"{number}\n" * 100 for number in range(10)})
    for number in range(10):
        assert await source.lines(f"{number}.txt") == (str(number),) * 100
    assert 0 < reader.line_cache.size_bytes <= 20_000


@pytest.mark.slow
async def test_a_pathological_file_costs_only_itself_and_is_reported(tmp_path, monkeypatch):
    monkeypatch.setattr(whole, "symbols_of", failing.symbols_of)
    monkeypatch.setattr(whole, "link", failing.link)
    files = {"app.py": ROUTE, "crash.py": "password = 'hunter22'\n", "unlinkable.py": ROUTE}
    files |= {"broken.py": "def fine(): pass\ndef (:\n", "deep.py": f"{ROUTE}x = {'[' * 3000}{']' * 3000}\n"}
    source = await source_of(tmp_path, files | {"lib.min.js": "function a(){}"})
    assert [path for path, _ in source.survey.unparsed] == ["broken.py", "crash.py", "deep.py", "unlinkable.py"]
    assert "line 2" in source.survey.unparsed[0][1]
    assert [entry.range.path for entry in source.survey.entry_points] == ["app.py", "deep.py"]
    assert [symbol.name for symbol in source.symbols("broken.py")] == ["fine"]
    assert [secret.path for secret in source.survey.secrets] == ["crash.py"]
    assert await source.lines("lib.min.js") == ("function a(){}",)


# Each defines `run`, inside `Job` where the language has such a thing, and `run` calls `save`.
SAMPLES = {
    "py": "class Job:\n  def run(self): db.save(1)",
    "js": "class Job { run = () => db.save(1) }",
    "ts": "export abstract class Job { async run(a: number) { db?.save<number>(a) } }",
    "tsx": "class Job { run() { return <p>{db.save(1)}</p> } }",
    "go": "package a\nfunc (j *Job[T]) run() { db.save(1) }",
    "java": "class Job { void run() { db.save(1); } }",
    "kt": "class Job {\n fun run() { db.save(1) }\n}",
    "scala": "object Job { def run(): Unit = db.save(1) }",
    "c": "static char *run(int a) { return db->save(a); }",
    "cpp": "int &Job::run(int a) { return db::save(a); }",
    "cs": "class Job { void run() { db.save(1); } }",
    "rs": "impl Work for Job { fn run(&self) { db::save(1); } }",
    "rb": "class Job\n def run\n  db.save(1)\n end\nend",
    "php": "<html><?php class Job { function run() { $db->save(1); } }",
    "swift": "class Job {\n func run() { db.save(1) }\n}",
    "sh": "run() { save 1; }",
    "lua": "function Job:run() db.save(1) end",
    "ex": "defmodule Job do\n def run(a) do\n  Db.save(a)\n end\nend",
    "hs": "run :: Int -> Int\nrun a = save a",
    "sol": "contract Job { function run() public { db.save(1); } }",
    "dart": "class Job { void run() { db.save(1); } }",
}


async def test_every_language_has_symbols_and_calls(tmp_path):
    source = await source_of(tmp_path, {f"a.{suffix}": f"{text}\n" for suffix, text in SAMPLES.items()})
    assert {file.language for file in source.files.values()} == {name for name in LANGUAGES if LANGUAGES[name].grammar}
    assert source.survey.unparsed == ()
    found = {
        suffix: [(s.name, s.calls) for s in source.symbols(f"a.{suffix}") if s.kind == "function"] for suffix in SAMPLES
    }
    assert found == {suffix: [("Job.run" if "Job" in text else "run", ("save",))] for suffix, text in SAMPLES.items()}


async def test_a_function_calls_its_decorators_and_dependencies(tmp_path):
    text = "@app.get('/')\n@staff  # only\n# and\n@limit(3)\ndef view(user=Depends(auth.caller)): save()\n"
    [view] = (await source_of(tmp_path, {"a.py": text})).symbols("a.py")
    assert (view.range.first, set(view.calls)) == (1, {"staff", "limit", "Depends", "caller", "save"})
