import functools
import os
import shutil
import socket

import pytest
from hypothesis import HealthCheck, settings

from sandbox.bubblewrap import cgroups
from sandbox.interface import SandboxError
from tests.support import chromium
from tests.support.postgres import database_url, either_store, postgres  # noqa: F401

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# No test may reach a real model or a real installation.
for name in list(os.environ):
    if name.startswith(("ANTHROPIC_", "OPENAI_", "OPENROUTER_", "VULNHUNT_", "PG", "CREDENTIALS_DIRECTORY")):
        del os.environ[name]


@functools.cache
def engine_answers():
    host = os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock"
    with socket.socket(socket.AF_UNIX) as connection:
        return host.startswith("unix://") and connection.connect_ex(host.removeprefix("unix://")) == 0


@functools.cache
def bubblewrap_lacks():
    try:
        cgroups.parents()
    except SandboxError as error:
        return str(error)
    return None if shutil.which("bwrap") else "bubblewrap is not installed"


def pytest_collection_modifyitems(config, items):
    if "optional" not in config.option.markexpr:
        items[:] = [item for item in items if not item.get_closest_marker("optional")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("docker") and not engine_answers():
        pytest.skip("no Docker engine answers")
    if item.get_closest_marker("bubblewrap") and (reason := bubblewrap_lacks()):
        pytest.skip(reason)
    for program in (name for marker in item.iter_markers("needs") for name in marker.args):
        if not shutil.which(program):
            pytest.skip(f"{program} is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and os.environ.get("CI") and engine_answers():
        report.outcome = "failed"
        report.longrepr = f"nothing may be skipped in CI: {report.longrepr[2]}"
    return report


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture(autouse=True)
def home(tmp_path_factory, monkeypatch):
    """An installation of the test's own: state folder, socket and an empty configuration."""
    base = tmp_path_factory.mktemp("vh")
    (base / "config.toml").touch()
    # Named, so that no audit turns to bubblewrap unasked where Docker is absent.
    monkeypatch.setenv("DOCKER_HOST", os.environ.get("DOCKER_HOST") or "unix:///var/run/docker.sock")
    monkeypatch.setenv("VULNHUNT_HOME", str(base / "home"))
    monkeypatch.setenv("VULNHUNT_SOCKET", str(base / "s"))
    monkeypatch.setenv("VULNHUNT_CONFIG", str(base / "config.toml"))
    return base / "home"


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    if not chromium.find():
        pytest.skip("Chromium is not installed")
    with chromium.started(tmp_path_factory.mktemp("chromium")) as tab:
        yield tab
