import time

import pytest


@pytest.fixture(autouse=True)
def plain_surroundings(monkeypatch):
    """Colour, and the same clock faces everywhere."""
    monkeypatch.delenv("NO_COLOR", raising=False)
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield
    monkeypatch.undo()
    time.tzset()
