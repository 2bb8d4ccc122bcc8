"""A toolset as people write them, which knows nothing of sagas and keeps a ledger."""

import asyncio
import functools
import tomllib
from contextlib import suppress

from saga import as_effects


class Shop:
    def __init__(self, reply=dict):
        self.ledger, self.reads, self.refunds, self.faults, self.reply = [], [], {}, [], reply
        self.addresses = {"7": "Elm Street"}

    def _fault(self, when):
        if self.faults and self.faults[0][0] == when:
            fault = self.faults.pop(0)[1]
            if isinstance(fault, Exception):
                raise fault
            return fault

    def get_order(self, order_id: str):
        """Look up an order."""
        self.reads.append(order_id)
        if order_id not in self.addresses:
            raise ValueError("No such order")
        return self._fault("read") or self.reply({"id": order_id, "address": self.addresses[order_id]})

    def find_refund(self, order_id: str):
        """Look up an order's refund."""
        self.reads.append(order_id)
        if fault := self._fault("read"):
            return fault
        return self.reply({"id": self.refunds[order_id]}) if order_id in self.refunds else None

    def refund(self, order_id: str, cents: int = 100):
        """Refund an order."""
        if fault := self._fault("before"):
            return fault
        self.ledger.append(("refund", order_id, cents))
        self.refunds[order_id] = 40 + len(self.ledger)
        return self._fault("after") or self.reply({"id": self.refunds[order_id]})

    def void(self, refund_id: int):
        """Take back a refund."""
        if fault := self._fault("void"):
            return fault
        self.ledger.append(("void", refund_id))
        return "Voided"

    def set_address(self, order_id: str, address: str):
        """Change an order's address."""
        self.ledger.append(("set_address", order_id, address))
        self.addresses[order_id] = address
        return "Changed"

    def tools(self, awaited=()):
        tools = [self.get_order, self.find_refund, self.refund, self.void, self.set_address]
        return [as_async(tool) if tool.__name__ in awaited else tool for tool in tools]

    def effects(self, toml, awaited=(), **options):
        return as_effects(self.tools(awaited), reads=["get_*", "find_*"], contracts=tomllib.loads(toml), **options)


def as_async(tool):
    @functools.wraps(tool)
    async def awaited(*args, **kwargs):
        await asyncio.sleep(0.001)
        return tool(*args, **kwargs)

    return awaited


class Stop(Exception):
    pass


def aborted(coordinator, name, **arguments):
    """The receipt of a saga that makes one call and then changes its mind."""
    with suppress(Stop), coordinator.saga() as s:
        s.invoke(name, arguments)
        raise Stop
    return s.receipt
