from pathlib import Path

import pytest


@pytest.fixture
def tools(monkeypatch):
    """The folder of scripts, importable as it is when one of them is run."""
    folder = Path(__file__).resolve().parents[2] / 'tools'
    monkeypatch.syspath_prepend(folder)
    return folder
