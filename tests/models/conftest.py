import pytest

from bench.model_server import PROTOCOLS


@pytest.fixture(params=PROTOCOLS)
def protocol(request):
    return request.param


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr("vulnhunt.models.limiter.BACKOFF_S", 0.005)
