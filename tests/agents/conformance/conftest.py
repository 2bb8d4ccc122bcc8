import pytest

from ..frameworks import load
from ..frameworks.airline import Airline


@pytest.fixture
def airline(kind, mode, tmp_path):
    airline = Airline(load(kind), tmp_path, mode)
    yield airline
    airline.close()


@pytest.fixture
def bare(kind, mode, tmp_path):
    """The same airline, whose agents run without us."""
    (tmp_path / "bare").mkdir()
    return Airline(load(kind), tmp_path / "bare", mode, guarded=False)
