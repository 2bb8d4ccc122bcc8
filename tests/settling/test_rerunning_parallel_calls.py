"""Calls made side by side are recorded in any state when their process dies. The same plan must still run again."""

import asyncio
import os
import signal

import pytest

from saga import Coordinator, Diverged, effect
from saga._engine.dispatch import admission

from .children import Children


def declare(sent):
    @effect(idempotent=True, stageable=False, key="coupon:{code}")
    async def redeem(code: str) -> None:
        sent.append(code)

    @effect(idempotent=True, stageable=False)
    async def charge() -> None:
        sent.append("charge")

    return redeem, charge


async def order(coordinator, redeem, charge, code):
    async with coordinator.saga("order"):
        await asyncio.gather(redeem(code), charge())


def die_while_taking_the_business_key(url):
    effects = declare([])
    coordinator = Coordinator(url, effects, lease=1, background=False)

    def die(*_):
        while "confirmed" not in [op.state for op in coordinator.receipt("order").operations]:
            pass
        os.kill(os.getpid(), signal.SIGKILL)

    def as_if_contended(*_):
        yield from ()

    admission._take_if_free, coordinator._runtime.store.take_key = as_if_contended, die
    asyncio.run(order(coordinator, *effects, "A"))


def test_a_call_that_died_waiting_for_its_turn_may_be_repeated_but_not_changed(url, make):
    with Children() as children:
        assert children.run(die_while_taking_the_business_key, url) == -signal.SIGKILL
    effects = declare(sent := [])
    coordinator = make(effects)

    with pytest.raises(Diverged), coordinator.saga("order") as s:
        s.call(effects[0], "B")
    assert sent == []

    asyncio.run(order(coordinator, *effects, "A"))
    assert (sent, coordinator.receipt("order").state) == (["A"], "committed")
