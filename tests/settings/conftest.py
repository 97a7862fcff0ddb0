import pytest
from settings.probes import Spy


@pytest.fixture
def spy(monkeypatch):
    return Spy(monkeypatch)
