import pytest

from .children import Children
from .world import World


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger.jsonl")


@pytest.fixture
def children():
    with Children() as started:
        yield started
