import asyncio

import pytest

from .service import Service


@pytest.fixture
def url(request, tmp_path):
    """SQLite, unless the test is marked `both_stores`."""
    if getattr(request, "param", "sqlite") == "postgres":
        return request.getfixturevalue("postgres_url")
    return f"sqlite:///{tmp_path / 'saga.db'}"


@pytest.fixture
def service():
    return Service()


@pytest.fixture(params=["sync caller", "async caller"])
def run(request):
    """`run(saga, plan)` runs `async def plan(call)` in the saga's block: under `with` and no loop, or `async with`."""

    def blocking(saga, plan):
        async def call(*args):
            return saga.call(*args)

        with saga:
            try:
                plan(call).send(None)
            except StopIteration as stop:
                return stop.value
            raise AssertionError("the plan awaited something other than `call`")

    async def awaiting(saga, plan):
        async with saga:
            return await plan(saga.acall)

    return blocking if request.param == "sync caller" else lambda saga, plan: asyncio.run(awaiting(saga, plan))
