import socket
from contextlib import ExitStack

import pytest

from tests.ready_made.services import aws_environment, localstripe_url, moto_url  # noqa: F401


@pytest.fixture
def url(tmp_path):
    """These effects never see the store, so one kind is enough."""
    return f"sqlite:///{tmp_path / 'saga.db'}"


@pytest.fixture
def enter():
    """Enters a context for the rest of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def closed_port():
    """Ours for the length of the test, and refusing connections."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


@pytest.fixture
def journal(tmp_path):
    """Every byte that the store has written."""
    return lambda: b"".join(path.read_bytes() for path in tmp_path.glob("saga.db*"))
