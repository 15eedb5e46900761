"""Nothing that a target or a model says is printed as a command for a CI runner."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.model_server import ModelServer
from bench.scripted_model import Auditor, Defect, View, submit
from tests.support.repositories import SINK, STORE, vulnhunt
from vulnhunt.cli.console import inert

NAME = "##vso[task.complete]##[error]x.py"
PARTS = ("#", "##", "[", "vso[", ":", "::", "\n", "\r", " ", "\u3000", "\\", "a")


def commands_in(text):
    lines = re.split("[\r\n]", text)
    return [line for line in lines if "##[" in line or "##vso[" in line or line.lstrip().startswith("::")]


@given(st.lists(st.sampled_from(PARTS)).map("".join))
def test_no_text_holds_a_command_afterwards_and_json_means_the_same(text):
    assert commands_in(inert(text)) == []
    assert json.loads(inert(json.dumps([text], indent=1))) == [text]


def test_other_text_is_unchanged():
    assert inert(text := "## Heading\nstd::string a[1] # [b]\n") == text


@pytest.mark.slow
def test_no_command_prints_one(tmp_path):
    (target := tmp_path / "target").mkdir()
    (target / NAME).write_text(STORE)
    honest = Auditor(defects=[Defect(SINK)])

    def script(request):
        if (view := View(request)).role != "verifier":
            return honest(request)
        return submit({"result": honest.verdict(view) | {"fix": "::error::wrapped " * 20}})

    with ModelServer(script) as server:
        flags = ("--model", "compatible:m", "--model-url", server.url, "--no-sandbox", "--fail-on", "lead", "--json")
        audit = vulnhunt("audit", target, *flags)
    (run,) = audit.json
    assert [each["file"] for each in run["leads_by_priority"]] == [NAME] and ":error::wrapped" in audit.err
    others = (
        ("compare", run["run_id"], run["run_id"]),
        ("status", run["run_id"]),
        ("validate", NAME),
        ("plan", 1, NAME),
    )
    for done in (audit, *(vulnhunt(*each) for each in others)):
        assert "task.complete" in done.out + done.err and commands_in(f"{done.out}\n{done.err}") == []
