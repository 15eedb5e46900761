"""Rules of the source that neither mypy nor the import contracts hold."""

import ast
import graphlib
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("actors", "sandbox", "vulnhunt")


@pytest.fixture(scope="module")
def modules():
    texts = {path: path.read_text() for name in PACKAGES[1:] for path in (ROOT / name).rglob("*.py")}
    return [(path.name, text.split("\n"), list(ast.walk(ast.parse(text)))) for path, text in texts.items()]


def test_no_modules_import_each_other_in_a_circle_but_those_of_the_flow_interpreter():
    graph = grimp.build_graph(*PACKAGES, cache_dir=None)
    imports = {name: graph.find_modules_directly_imported_by(name) for name in graph.modules}
    flow = graph.find_descendants("vulnhunt.analyst.flow")
    # The interpreter counts as one module, so a circle that leaves it and comes back is still found.
    imports["flow"] = {each for name in flow for each in imports.pop(name)} - flow
    imports = {name: {"flow" if each in flow else each for each in used} for name, used in imports.items()}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 200


def test_a_wait_with_no_deadline_is_rare_and_says_why(modules):
    reasons = [
        (name, lines[node.lineno - 2].strip())
        for name, lines, nodes in modules
        for node in nodes
        if isinstance(node, ast.keyword) and node.arg == "timeout_s" and "inf" in ast.unparse(node.value)
    ]
    assert 0 < len(reasons) <= 5
    assert [each for each in reasons if not each[1].startswith("# No deadline: ")] == []


def test_every_actor_matches_all_its_messages_and_answers_through_a_typed_reply(modules):
    matches = 0
    for name, _, nodes in modules:
        for node in nodes:
            if isinstance(node, ast.Match) and "letter.message" in ast.unparse(node.subject):
                matches += 1
                assert ast.unparse(node.cases[-1].body[0]) == "assert_never(message)", name
            if isinstance(node, ast.Attribute) and node.attr in ("answer", "answer_with"):
                assert ast.unparse(node.value) != "letter", name
            if isinstance(node, ast.Call) and ast.unparse(node.func).endswith("inbox.start"):
                assert ast.unparse(node.args[0]) != "letter", name
    assert matches >= 6
