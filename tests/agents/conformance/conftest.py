from contextlib import closing

import pytest

from saga import _coordinator
from saga.testing._stage import Scratch

from ..frameworks import load
from ..frameworks.airline import Airline


@pytest.fixture(scope="package")
def scratch():
    with closing(Scratch()) as scratch:
        yield scratch


@pytest.fixture
def journal(scratch, monkeypatch):
    """The URL of an empty journal. Its first coordinator gets a store that has compiled its statements already."""
    scratch.empty()
    warm, open_store = [scratch.store], _coordinator.open_store
    monkeypatch.setattr(_coordinator, "open_store", lambda url, **it: warm.pop() if warm else open_store(url, **it))
    return scratch.url


@pytest.fixture
def airline(kind, mode, tmp_path, journal):
    with closing(Airline(load(kind), tmp_path, mode, url=journal)) as airline:
        yield airline


@pytest.fixture
def bare(kind, mode, tmp_path):
    """The same airline, whose agents run without us."""
    (tmp_path / "bare").mkdir()
    return Airline(load(kind), tmp_path / "bare", mode, guarded=False)
