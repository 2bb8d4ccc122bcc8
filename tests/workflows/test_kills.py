"""SIGKILL before and after every request and every journal write, judged by a ledger that outlives the process."""

import asyncio
import os
import signal
from itertools import count

import pytest

from saga import Coordinator, workflow
from tests.settling.world import recovered

LEASE = 1
MEANS = {"key": {"idempotent": True}, "probe": {"probe": True}}


def trip(world, means):
    terms = MEANS[means]
    quote, charge = world.tool("quote", read_only=True), world.tool("charge", undo=terms, **terms)
    hotel = world.tool("hotel", undo=terms, confirm=terms, key="hotel:{data}", writes="room:{data}", **terms)
    wire, mail = world.tool("wire", **terms), world.tool("mail", open_world=True, **terms)

    def plain(who: str):
        charge(quote().value)
        hotel(who)
        mail(wire(who).ref("id"))

    async def awaiting(who: str):
        await asyncio.to_thread(plain, who)

    return workflow(plain if means == "key" else awaiting, name="trip")


def killed_at(url, world, means, nth, enqueued):
    """It exits by itself if it has fewer boundaries."""
    flow, passed = trip(world, means), count()

    def boundary(*_):
        if next(passed) == nth:
            os.kill(os.getpid(), signal.SIGKILL)

    for name in ("charge", "hotel", "wire", "confirm hotel", "mail"):
        world.before[name] = world.after[name] = boundary
    coordinator = Coordinator(url, world.effects, workflows=[flow], lease=LEASE, background=False)
    store, write = coordinator._runtime.store, coordinator._runtime.store.write

    def watched(*args, **kwargs):
        boundary()
        written = write(*args, **kwargs)
        boundary()
        return written

    store.write = watched
    if enqueued:
        with store.engine.begin() as connection:
            coordinator.saga(f"s{nth}").enqueue(connection, flow, f"s{nth}")
        runtime = coordinator._runtime
        claim = store.claim
        runtime.claim_due = lambda *_: [it for it in [claim(f"s{nth}", LEASE)] if it and it.state != "committed"]
        coordinator.recover()
    else:
        coordinator.saga(f"s{nth}").run(flow, f"s{nth}")


@pytest.mark.parametrize(("means", "enqueued"), [("key", False), ("probe", True)])
def test_killed_at_every_boundary_it_commits_with_each_effect_once(make, url, world, children, means, enqueued):
    kills = next(nth for nth in count() if children.run(killed_at, url, world, means, nth, enqueued) != -signal.SIGKILL)
    assert kills >= 20
    flow = trip(world, means)
    coordinator = make(world.effects, workflows=[flow])
    for nth in range(0 if enqueued else 1, kills + 1):  # before its first write, a run has not begun
        receipt = recovered(coordinator, f"s{nth}", "committed")
        writes = [name for name in world.of(f"s{nth}") if name != "quote"]
        assert (nth, writes, receipt.needs_attention) == (
            nth,
            ["charge", "hotel", "wire", "confirm hotel", "mail"],
            False,
        )
