import pytest

from tests.settling.world import World


@pytest.fixture
def url(tmp_path):
    """Nothing here depends on the store."""
    return f"sqlite:///{tmp_path / 'saga.db'}"


@pytest.fixture
def world(tmp_path):
    return World(tmp_path / "ledger")
