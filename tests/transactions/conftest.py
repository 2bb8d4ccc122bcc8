import pytest

from tests.settling.children import Children
from tests.settling.world import World

from .shop import Shop


@pytest.fixture
def shop(url):
    with Shop(url).created() as shop:
        yield shop


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger")


@pytest.fixture
def children():
    with Children() as children:
        yield children
