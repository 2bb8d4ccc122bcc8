"""What the tests of checks, labels, approvals and profiles share."""

import asyncio
import inspect
import os
import signal
from contextlib import AsyncExitStack

import pytest

both_callers = pytest.mark.parametrize("caller", ["sync", "async"])


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def play(caller, saga, plan):
    """Run `async def plan(call)` in the saga's block, as a sync or an async caller."""

    async def main():
        async with AsyncExitStack() as stack:
            s = stack.enter_context(saga) if caller == "sync" else await stack.enter_async_context(saga)

            async def call(*args):
                found = (s.call if caller == "sync" else s.acall)(*args)
                return await found if inspect.isawaitable(found) else found

            return await plan(call)

    return asyncio.run(main())
