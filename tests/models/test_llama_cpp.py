"""Whole audits against a real server and a model that cannot audit. docs/models.md says how to set them up."""

import os
import shutil
import socket
import subprocess
import time

import httpx
import pytest

from tests.models.audits import finish, start, table, target

pytestmark = [pytest.mark.optional, pytest.mark.timeout(1800)]


@pytest.fixture(scope="module")
def llama_url(tmp_path_factory):
    weights, program = os.environ.get("SMOLLM_GGUF"), shutil.which("llama-server")
    assert weights and program, "set SMOLLM_GGUF and put llama-server on the path: see docs/models.md"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [program, "-m", weights, "--host", "127.0.0.1", "--port", str(port), "--jinja", "--seed", "1"]
    command += ["--ctx-size", "8192", "--parallel", "1", "--threads", "1", "--device", "none"]
    command += ["--log-file", tmp_path_factory.mktemp("llama") / "server.log"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, "llama-server did not start"
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.kill()


def is_ready(port):
    try:
        return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
    except httpx.TransportError:
        return False


def test_an_incompetent_model_gets_past_preflight_and_claims_nothing(protocol, llama_url, tmp_path):
    settings = "context_tokens = 8192", "output_tokens = 24", "concurrency = 1", "[agents]", "turns = 2"
    models = {"smol": table(protocol, llama_url, *settings)}
    code, (run,) = finish(start(tmp_path, [target(tmp_path, "app")], models, "--budget", "7"), timeout_s=1700)
    print(run.ending, run.metadata["incomplete_detail"], run.metadata["spending"], run.statuses)
    assert (code, run.ending[0]) == (4, "incomplete")
    assert run.ending[1] not in ("model_unavailable", "internal_error")
    assert sum(usage["output_tokens"] for usage in run.usages) > 0
    assert not any(usage["estimated"] for usage in run.usages)
    assert (run.findings, run.statuses, run.metadata["coverage_clean"]) == ([], {"deferred"}, False)
