import sys
from types import SimpleNamespace

import pytest

from tests.cli.conftest import saga_command  # noqa: F401

from .clinic import Clinic


@pytest.fixture
def clinic():
    return Clinic()


@pytest.fixture
def importable(monkeypatch):
    """Gives a coordinator a name for commands."""

    def name(coordinator):
        monkeypatch.setitem(sys.modules, "the_clinic", SimpleNamespace(coordinator=coordinator))
        return "the_clinic:coordinator"

    return name
