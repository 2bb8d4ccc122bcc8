import gc
from contextlib import closing
from functools import cache

import pytest

from saga import _coordinator
from saga.testing._stage import Scratch

from ..frameworks import load
from ..frameworks.airline import Airline


@cache
def airline_for(kind, *, guarded):
    airline = Airline(load(kind), guarded=guarded)
    gc.collect()
    gc.freeze()  # or every full collection would walk all that the framework imported
    return airline


@pytest.fixture(scope="package")
def scratch():
    with closing(Scratch()) as scratch:
        yield scratch


@pytest.fixture(autouse=True)
def few_collections():
    """The frameworks make many short-lived objects."""
    usual = gc.get_threshold()
    gc.set_threshold(50_000)
    yield
    gc.set_threshold(*usual)


@pytest.fixture
def journal(scratch, monkeypatch):
    """The URL of an empty journal. Its first coordinator gets a store that has compiled its statements already."""
    scratch.empty()
    warm, open_store = [scratch.store], _coordinator.open_store
    monkeypatch.setattr(_coordinator, "open_store", lambda url, **it: warm.pop() if warm else open_store(url, **it))
    return scratch.url


@pytest.fixture
def airline(kind, mode, tmp_path, journal):
    with closing(airline_for(kind, guarded=True).open(tmp_path, mode, journal)) as airline:
        yield airline


@pytest.fixture
def bare(kind, mode, tmp_path):
    """The same airline, whose agents run without us."""
    (tmp_path / "bare").mkdir()
    return airline_for(kind, guarded=False).open(tmp_path / "bare", mode)
