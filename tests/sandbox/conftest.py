import os

import pytest

from tests.support.registries import serving


@pytest.fixture(scope="session")
def shared_state(tmp_path_factory):
    """One state folder for most tests, so that the host's inventory is taken once."""
    return tmp_path_factory.mktemp("state")


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("docker", "bubblewrap")]
)
def on(request):
    """Each engine in turn."""
    return request.param


@pytest.fixture
def registries(tmp_path, monkeypatch):
    monkeypatch.setenv("npm_config_cache", str(tmp_path / "npm-cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in [name for name in os.environ if name.startswith(("PIP_", "CONDA", "MAMBA"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    with serving() as served:
        yield served
