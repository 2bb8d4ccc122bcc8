import threading

import pytest


@pytest.fixture
def back(make):
    """Set when a hung service answers again, which is at the latest before the coordinators close."""
    event = threading.Event()
    yield event
    event.set()
