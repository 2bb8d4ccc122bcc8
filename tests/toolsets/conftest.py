from contextlib import ExitStack

import pytest

from saga import Coordinator


@pytest.fixture
def start(tmp_path):
    """Makes coordinators on one SQLite journal."""
    with ExitStack() as stack:
        url = f"sqlite:///{tmp_path / 'saga.db'}"
        yield lambda effects: stack.enter_context(Coordinator(url, effects=effects, background=False))
