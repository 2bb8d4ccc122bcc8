import pytest

from tests.settling.conftest import children, world

from .shop import Shop

__all__ = ["children", "world"]


@pytest.fixture
def shop(url):
    with Shop(url).created() as shop:
        yield shop
