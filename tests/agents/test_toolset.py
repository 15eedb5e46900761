import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bench.scripted_model import check, confirmation
from sandbox.interface import Execution, File
from tests.agents.single_agent import Recorder, source_of
from vulnhunt.agents.interface import ToolError
from vulnhunt.agents.reader import Reader
from vulnhunt.agents.toolset import Toolset, decode, offered
from vulnhunt.method.contract import submissions
from vulnhunt.method.target.survey import Range
from vulnhunt.models.interface import Call

pytestmark = pytest.mark.anyio


def using(tools, runs=False):
    toolset = Toolset(tools, Reader(tools), runs)

    async def use(name, bytes_max=32_000, **arguments):
        return await toolset.call(Call("1", name, json.dumps(arguments)), bytes_max)

    return use


@pytest.mark.parametrize("path", ["store.py", "./store.py", "/target/store.py"])
async def test_read_file_numbers_the_lines_and_stops_at_the_end(source, path):
    tools = Recorder(source)
    text = await using(tools)("read_file", path=path, first=9, last=500)
    assert text == "== store.py:9-10 of 10\n9| def find(words):\n10|     return Store().find(words)"
    assert tools.served.ranges() == (Range("store.py", 9, 10),)


@settings(max_examples=40)
@given(st.sampled_from(["docs/long.txt", "docs/wide.txt"]), st.integers(1, 3), st.integers(400, 12_000))
async def test_exactly_the_lines_that_are_shown_whole_are_served(source, path, first, bytes_max):
    tools = Recorder(source)
    text = await using(tools)("read_file", bytes_max, path=path, first=first)
    rows = set(text.split("\n"))
    lines = enumerate(await source.lines(path), 1)
    assert all(tools.served.has(path, number) == (f"{number}| {line}" in rows) for number, line in lines)
    assert len(text.encode()) <= bytes_max + 200


async def test_a_very_long_line_is_served_once_every_piece_was_shown(source):
    tools = Recorder(source)
    use = using(tools)
    assert "column=2001" in await use("read_file", 4000, path="docs/wide.txt", first=2)
    assert "column=2001" in await use("read_file", 4000, path="docs/wide.txt", first=2, column=5000)
    assert not tools.served.has("docs/wide.txt", 2)
    await use("read_file", 4000, path="docs/wide.txt", first=2, column=2001)
    assert tools.served.ranges() == (Range("docs/wide.txt", 2, 2),)


async def test_search_names_the_enclosing_definition_and_serves_its_hits(source):
    tools = Recorder(source)
    assert await using(tools)("search", pattern=r"\.find\(") == (
        '== app.py:10-12 notes\n12|     return store.find(request.args["q"])\n'
        "== store.py:9-10 find\n10|     return Store().find(words)"
    )
    assert tools.served.ranges() == (Range("app.py", 12, 12), Range("store.py", 10, 10))


async def test_hits_that_are_cut_or_capped_away_are_not_served(source):
    tools = Recorder(source)
    use = using(tools)
    assert f"2| [characters 2881-3240 of 6006] {'é' * 120}needlex" in await use("search", pattern="needle")
    assert tools.pieces.of("docs/wide.txt", 2) == [(2880, 3240)]
    assert tools.served.ranges() == (Range("docs/wide.txt", 3, 3),)
    text = await use("search", 500, pattern="manual", path="docs/")
    assert "More matches" in text
    assert tools.served.count("docs/long.txt") == text.count("of the manual") < 20


async def test_outline_gives_definitions_callers_and_entry_points_and_serves_nothing(source):
    tools = Recorder(source)
    use = using(tools)
    assert "4-6 class Store\n5-6 function Store.find calls " in await use("outline", path="store.py")
    assert await use("outline") == "app.py:10-12 notes: flask http GET /notes"
    defined, callers = (await use("outline", symbol="Store.find")).split("Called")
    assert "store.py:5-6 function Store.find" in defined and "9-10" not in defined
    assert "app.py:10-12 notes" in callers and "store.py:9-10 find" in callers
    assert tools.served.ranges() == ()


async def test_list_files_says_what_was_left_out_and_folds_a_large_tree(source, tmp_path):
    assert "logo.png (left out: " in await using(Recorder(source))("list_files")
    large = await source_of(tmp_path, {f"{top}/notes/{n}.txt": "a\nb\n" for top in "ab" for n in range(50)})
    folded = await using(Recorder(large))("list_files", 500)
    assert folded == "a/notes/ (50 files, 100 lines)\nb/notes/ (50 files, 100 lines)"


@pytest.mark.parametrize(
    ("name", "arguments", "error"),
    [
        ("read_file", {"path": "stor.py"}, "Did you mean 'store.py'"),
        ("read_file", {"path": "../manifest.json"}, "has no '../manifest.json'"),
        ("read_file", {"path": "docs"}, "is a folder"),
        ("read_file", {"path": "logo.png"}, "left out of the snapshot"),
        ("read_file", {"path": "app.py", "first": 99}, "has lines 1-12"),
        ("read_file", {"path": "app.py", "first": 10**30}, "has lines 1-12"),
        ("read_file", {"path": "app.py", "first": 0}, ">= 1"),
        ("read_file", {"path": "app.py", "column": 999}, "has 14 characters"),
        ("read_file", {"file": "app.py"}, "unknown field `file`"),
        ("search", {"pattern": "("}, "not a regular expression"),
        ("search", {"pattern": "a", "path": ".."}, "has no '..'"),
        ("list_files", {"path": "nowhere"}, "has no 'nowhere'"),
        ("run", {"command": "true"}, "There is no tool 'run'"),
    ],
)
async def test_a_bad_call_gets_its_cause(source, name, arguments, error):
    tools = Recorder(source)
    with pytest.raises(ToolError, match=error):
        await using(tools)(name, **arguments)
    assert tools.served.ranges() == ()


async def test_a_run_shows_its_number_and_both_ends_of_long_output(source):
    class Runner(Recorder):
        async def write_scratch(self, file):
            self.written = file

        async def run(self, command, keep):
            return 4, Execution(ending="timeout", exit_status=None, stdout=b"A" + b"." * 50_000 + b"Z", stderr=b"\xff!")

    tools = Runner(source)
    use = using(tools, runs=True)
    await use("write_scratch", path="/scratch/try.py", content="pass")
    assert tools.written == File("try.py", "pass")
    text = await use("run", command="python3 /scratch/try.py")
    assert text.startswith("Run 4: stopped: timeout.\nstdout:\nA.") and text.endswith(".Z\nstderr:\n?!")
    assert len(text) < 12_200


@pytest.mark.parametrize("name", ["Recon", "Hunt", "Critique", "Validation", "Review"])
def test_every_schema_is_a_valid_closed_object(name):
    for tool in offered(getattr(submissions, name), True):
        schema = json.loads(tool.schema)
        jsonschema.Draft202012Validator.check_schema(schema)
        assert (schema["type"], schema["additionalProperties"]) == ("object", False)
        assert not any(word in tool.schema for word in (b"$ref", b"$defs", b"anyOf", b"oneOf", b"allOf", b'"null"'))
        assert is_typed(schema)


def is_typed(node):
    inner = [*node.get("properties", {}).values(), *([node["items"]] if "items" in node else [])]
    return isinstance(node["type"], str) and all(map(is_typed, inner))


def test_a_trimmed_schema_still_tells_right_from_wrong():
    validator = jsonschema.Draft202012Validator(json.loads(offered(submissions.Validation, True)[-1].schema))
    texts = dict.fromkeys(["command", "benign_input", "hostile_input", "ran_text", "failure_text"], "x")
    confirmed = confirmation([check(["app.py"], "Read.")], texts)
    assert validator.is_valid({"result": confirmed})
    assert not validator.is_valid({"result": confirmed | {"severity": {"overall_severity": "high"}}})
    fields = validator.schema["properties"]["result"]["properties"]
    assert "title" in fields["claim"]["properties"] and "rejected (required)" in fields["reason"]["description"]
    mixed = {"result": confirmed | {"verdict": "needs_validation"}}
    with pytest.raises(ToolError, match="reproduction"):
        decode(Call("1", "submit", json.dumps(mixed)), submissions.Validation)
