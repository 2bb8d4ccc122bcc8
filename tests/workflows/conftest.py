import pytest
from sqlalchemy import create_engine

from tests.settling.conftest import children, world  # noqa: F401


@pytest.fixture
def engine(url):
    """The application's own."""
    engine = create_engine(url.replace("postgresql:", "postgresql+psycopg:"))
    yield engine
    engine.dispose()
