import pytest

from tests.cli.conftest import saga_command  # noqa: F401


@pytest.fixture
def url(request, tmp_path):
    """SQLite, since values are compared above the stores. `both_stores` asks for PostgreSQL too."""
    if getattr(request, "param", "sqlite") == "sqlite":
        return f"sqlite:///{tmp_path / 'saga.db'}"
    return request.getfixturevalue("postgres_url")
