"""A request handler's calls on a scope leave its event loop free."""

import asyncio
import threading

from saga import Rejected
from tests.settling.world import raises, states


def test_amending_a_plan_writes_nothing_on_the_loops_thread(make, world, monkeypatch):
    mail, ship, hold = world.tool("mail"), world.tool("ship", stageable=False), world.tool("hold", undo=True)
    world.before["ship"] = raises(Rejected("no stock"))
    coordinator, writers = make(world.effects), set()
    store = type(coordinator._runtime.store)
    write = store.write
    monkeypatch.setattr(store, "write", lambda *args: writers.add(threading.current_thread()) or write(*args))

    async def handler():
        async with coordinator.saga("s") as s:
            await s.awithdraw(await s.acall(mail))
            async with s.branch("b") as branch:
                await s.acall(hold)
            await branch.adiscard()
            assert world.ledger == ["hold", "undo hold"]
            await s.ainvoke("ship", {})
            await s.aproceed_without(ship)
        return s.receipt

    receipt = asyncio.run(handler())
    assert receipt.state == "committed"
    assert states(receipt) == {"mail": "discarded", "hold": "compensated", "ship": "failed"}
    assert writers and threading.current_thread() not in writers
