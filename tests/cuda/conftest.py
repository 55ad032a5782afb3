import pytest

from tests.support import card, devices


@pytest.fixture(autouse=True)
def segments_in_proportion(monkeypatch):
    """Smaller images keep the simulated device quick, and its segments shrink with them."""
    if devices.name() == 'simulated':
        monkeypatch.setattr('tests.support.simulated_cuda.memory.unit', card.mib(1))
