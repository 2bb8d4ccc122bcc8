"""After a restart, an identical call is a repeat if and only if its client was not told how the first one ended."""

import asyncio
import signal
import subprocess
import sys

import pytest

from saga._internal import runtime_of
from tests.mcp.harness import CHARGE, in_loop, text, through, until
from tests.mcp.test_command import call, states

DIES_BEFORE_REPLYING = """
import os, signal, sys
from saga._cli import app
from saga.mcp import _replies

_replies.done = lambda *args, **kwargs: os.kill(os.getpid(), signal.SIGKILL)
app(["mcp", sys.argv[1]])
"""


def crash(config):
    command = [sys.executable, "-c", DIES_BEFORE_REPLYING, str(config)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        call(process, "charge", cents=900)
        assert process.wait() == -signal.SIGKILL and process.stdout.read() == ""


async def charge(client):
    result = await client.call_tool("charge", {"cents": 900})
    return result.structured_content["id"], "repeats" in text(result)


@in_loop
async def test_a_call_that_committed_before_a_crash_is_not_sent_again(shop, url):
    config = shop.file(CHARGE, top=f"database = '{url}'")
    crash(config)
    async with through(config), through(config) as client:  # a start with no call forgets nothing
        assert await charge(client) == ("charge-1", True)
    for n in (2, 3):
        async with through(config) as client:
            assert await charge(client) == (f"charge-{n}", False)
    assert len(shop.did("charge")) == 3


@in_loop
async def test_only_one_of_two_gateways_repeats_the_answer(shop):
    crash(config := shop.file(CHARGE))
    async with through(config) as second:
        async with through(config) as first:
            assert await charge(first) == ("charge-1", True)
        assert await charge(second) == ("charge-2", False)


@pytest.mark.parametrize("why", ["long ago", "an earlier release"])
@in_loop
async def test_a_call_with_no_mark_is_not_always_remembered(shop, monkeypatch, why):
    from saga.mcp import _calls, _untold

    config = shop.file(CHARGE)
    with monkeypatch.context() as patch:
        patch.setattr(_untold.Untold, "told", lambda *_: None)
        if why == "an earlier release":
            patch.setattr(_calls, "MARKS_DELIVERY", "something else")
        async with through(config) as client:
            await charge(client)
    if why == "long ago":
        monkeypatch.setattr(_untold, "_REMEMBER", 0.0)
    async with through(config) as client:
        assert await charge(client) == ("charge-2", False)


@in_loop
async def test_a_client_that_left_is_remembered_over_a_restart(shop):
    shop.set("fault", "hang")
    async with through(shop.file()) as client:
        first = asyncio.create_task(charge(client))
        await until(lambda: shop.did("charge"))
        first.cancel()
        await asyncio.wait([first])
        await client.list_tools()
        shop.set("go")
        await until(lambda: states(shop) == ["committed"])
    async with through(shop.file()) as client:
        assert await charge(client) == ("charge-1", True)


@in_loop
async def test_a_mark_is_removed_with_its_saga(shop, url, make):
    async with through(shop.file(CHARGE, top=f"database = '{url}'")) as client:
        await charge(client)
    coordinator = make()

    def marks():
        with runtime_of(coordinator).store.connection() as connection:
            return connection.exec_driver_sql("SELECT count(*) FROM saga_keys").scalar()

    assert marks() == 1
    coordinator.prune(0, keep_ids=0)
    assert marks() == 0
