import threading

import pytest


@pytest.fixture
def url(request, tmp_path):
    """SQLite, unless the test is marked `both_stores`."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return f"sqlite:///{tmp_path / 'saga.db'}"
    return request.getfixturevalue("postgres_url")


@pytest.fixture
def back(make):
    """Set when a hung service answers again, which is at the latest before the coordinators close."""
    event = threading.Event()
    yield event
    event.set()
