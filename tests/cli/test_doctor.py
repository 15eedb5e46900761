import os
import shutil
from pathlib import Path

import orjson
import pytest
import typer
from typer.testing import CliRunner

from bench.model_server import PROTOCOLS, Answer, Call, Error, ModelServer, error_of
from bench.scripted_model import Auditor, submit
from vulnhunt.cli.doctor import command
from vulnhunt.errors import InputError

PONG = Answer(calls=[Call("ping", {"word": "ready"})], usage=(100, 10))


def invoke(*arguments):
    app = typer.Typer()
    app.command()(command)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


def doctor(*arguments, sandbox=False):
    result = invoke("--json", "--sandbox" if sandbox else "--no-sandbox", *arguments)
    document = orjson.loads(result.stdout)
    assert result.exit_code == (0 if document["ok"] else 1)
    return document["ok"], {check["name"]: (check["status"], check["detail"]) for check in document["checks"]}


def configure(text):
    Path(os.environ["VULNHUNT_CONFIG"]).write_text(text)


def test_every_model_that_is_named_anywhere_is_tried_once(monkeypatch):
    with ModelServer(lambda request: PONG) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        tables = [
            f'[models.{p}]\nprotocol="{p}"\nmodel="m"\nurl="{server.url}"\nprice={{input=1,output=5}}\n'
            for p in PROTOCOLS
        ]
        configure('model = "openai:default"\nverifier_model = "anthropic"\n' + "".join(tables))
        ok, checks = doctor("--model", "compatible:extra", "--model", "compatible:m", "--model-url", server.url)
    assert ok and sorted(request.model for request in server.requests) == sorted(
        2 * ["default", "extra", "m", "m", "m"]
    )
    assert "100 tokens in, 10 out, $0.000150" in checks["model anthropic (anthropic:m)"][1]
    assert "--max-cost" in checks["model compatible:extra"][1]


@pytest.mark.parametrize(
    ("answer", "status", "said"),
    [
        (Answer("ping(ready)\x1b[2J"), "failed", "did not call the tool"),
        (Answer(calls=[Call("ping", "{oops")]), "failed", "{oops"),
        (error_of("bad_key", "compatible"), "failed", "VULNHUNT_MODEL_KEY"),
        (error_of("no_credit", "compatible"), "failed", "out of credit"),
        (Answer("Wel", fault="stall"), "failed", "--timeout"),
        (Answer(calls=PONG.calls, usage=False), "warning", "no usage"),
    ],
)
def test_what_is_wrong_with_a_model_is_said(answer, status, said):
    timeout = "0.2" if getattr(answer, "fault", None) else "60"
    with ModelServer(lambda request: answer) as server:
        result = invoke("--no-sandbox", "--model", "compatible:m", "--model-url", server.url, "--timeout", timeout)
    (line,) = [line for line in result.stdout.splitlines() if "model compatible:m" in line]
    assert line.startswith(status) and said in line and line.isprintable()
    assert result.exit_code == (status == "failed")


@pytest.mark.parametrize(
    ("answer", "status"),
    [
        (None, "ok"),
        (submit({"result": {}}), "failed"),
        (submit({"result": '{"verdict": "confirmed"}'}), "failed"),
        (Error(400, "unsupported schema"), "failed"),
        (Answer("Done."), "warning"),
    ],
)
def test_an_audits_own_tools_are_tried(answer, status):
    with ModelServer(lambda request: PONG if request.is_preflight else answer or Auditor()(request)) as server:
        _, checks = doctor("--model", "compatible:m", "--model-url", server.url)
    assert checks["model compatible:m"][0] == status
    assert {"read_file", "run", "submit"} <= set(server.requests[1].tools)


@pytest.mark.parametrize(
    ("text", "said"),
    [("modles = 1", "'models'"), ('model = "biultin"', "'builtin'"), ('class_files = ["absent.toml"]', "absent.toml")],
)
def test_a_broken_configuration_is_one_failed_check(text, said):
    configure(text)
    ok, checks = doctor()
    assert (ok, checks["configuration"][0]) == (False, "failed") and said in checks["configuration"][1]
    assert "disk" in checks


@pytest.mark.parametrize("arguments", [("--model", "nobody"), ("--model-url", "http://127.0.0.1:1/v1")])
def test_a_mistake_in_the_flags_is_bad_usage(arguments):
    with pytest.raises(InputError, match="MODEL"):
        doctor(*arguments)


def test_a_state_folder_that_cannot_be_made_fails(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("VULNHUNT_HOME", str(tmp_path / "file" / "home"))
    ok, checks = doctor(sandbox=True)
    assert not ok and "cannot write" in checks["disk"][1]


@pytest.mark.parametrize(("free_mib", "status"), [(50, "failed"), (500, "warning"), (5000, "ok")])
def test_free_space_is_judged(free_mib, status, monkeypatch):
    usage = shutil.disk_usage("/")._replace(free=free_mib << 20)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert doctor()[1]["disk"][0] == status


def test_without_an_engine_the_sandbox_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    ok, checks = doctor(sandbox=True)
    assert not ok and "source-only" in checks["sandbox"][1]


@pytest.mark.docker
def test_with_an_engine_the_sandbox_passes():
    assert doctor(sandbox=True)[1]["sandbox"][0] == "ok"
