from contextlib import ExitStack

import pytest
from sqlalchemy import create_engine

from saga.stores.urls import parse

from . import restore, shop


@pytest.fixture
def reopen(url):
    """Restore a journal, and open it as its application would."""
    with ExitStack() as stack:

        def reopen(journal="plain"):
            pinned, codec = restore(url, journal), shop.CODEC if journal == "encrypted" else None
            coordinator = shop.coordinator(url, pinned.service, codec=codec, checks=[shop.budget])
            return pinned, stack.enter_context(coordinator)

        yield reopen


@pytest.fixture
def engine(url):
    engine = create_engine(parse(url))
    yield engine
    engine.dispose()
