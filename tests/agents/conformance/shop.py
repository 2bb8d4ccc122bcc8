"""A small shop whose tools have the kinds of arguments and results that real ones have, and random work for it."""

import zlib
from copy import deepcopy
from enum import Enum
from typing import Literal

from pydantic import BaseModel

from ..frameworks import call, together

ORDERS = ["A-1", "B-2", "C-3"]
TEXTS = ["", "Oslo", "Zürich 東京", '{"looks": "like JSON"}', "[1]", "null", "007", "two\nlines", " padded "]


class Address(BaseModel):
    city: str
    floor: int | None = None


class Line(BaseModel):
    sku: str
    count: int


class Speed(Enum):
    SLOW = "slow"
    FAST = "fast"


class Shop:
    """Each write is answered with a code that depends on all the writes to its order so far."""

    def __init__(self):
        self.writes, self.reads = {order: [] for order in ORDERS}, []
        self.orders = {order: {"id": order, "status": "pending", "refunded": 0.0} for order in ORDERS}

    @property
    def tools(self):
        return [self.get_order, self.find_orders, self.set_address, self.set_lines, self.refund, self.add_note]

    def _write(self, order, inputs, **changes):
        self.writes[order].append(repr(inputs))
        self.orders[order].update(changes)
        return f"CODE-{zlib.crc32(repr((order, self.writes[order])).encode()):08x}"

    def get_order(self, order: str) -> dict:
        """Look an order up."""
        self.reads.append(repr(order))
        return deepcopy(self.orders[order])

    def find_orders(self, status: Literal["pending", "cancelled"], limit: int = 2) -> list[str]:
        """List the orders in a state."""
        self.reads.append(repr((status, limit)))
        return ORDERS[:limit] if status == "pending" else []

    def set_address(self, order: str, address: Address, speed: Speed = Speed.SLOW) -> dict:
        """Change where an order goes."""
        code = self._write(order, (address, speed), city=address.city, speed=speed.value)
        return {**self.orders[order], "code": code}

    def set_lines(self, order: str, lines: list[Line], gift: bool = False) -> str:
        """Change what is in an order."""
        return self._write(order, (lines, gift), items=sum(line.count for line in lines))

    def refund(self, order: str, amount: float, reason: str | None = None) -> list[str]:
        """Refund part of an order."""
        return [order, self._write(order, (amount, reason), refunded=self.orders[order]["refunded"] + amount)]

    def add_note(self, order: str, text: str) -> None:
        """Leave a note on an order."""
        self._write(order, (text,), note=text)


def random_call(random, order):
    def some(**optional):
        return {name: value for name, value in optional.items() if random.random() < 0.5}

    text = random.choice(TEXTS)
    address = {"city": text, **some(floor=random.choice([None, 0, 3]))}
    lines = [{"sku": random.choice(TEXTS), "count": random.randrange(9)} for _ in range(random.randrange(3))]
    return random.choice(
        [
            call("get_order", order=order),
            call("find_orders", status=random.choice(["pending", "cancelled"]), **some(limit=random.randrange(4))),
            call("set_address", order=order, address=address, **some(speed=random.choice(["slow", "fast"]))),
            call("set_lines", order=order, lines=lines, **some(gift=True)),
            call("refund", order=order, amount=random.random() * 50 // 0.25 / 4, **some(reason=text or None)),
            call("add_note", order=order, text=text),
        ]
    )


def random_chat(random):
    """The responses of each turn.

    The calls of one response are about different orders, since a framework alone runs them in no set order. No tool
    is called twice for one order in a turn: a repeat is meant to differ, and has scenarios of its own.
    """
    turns = []
    for _ in range(2):
        responses, made = [], set()
        for _ in range(random.randint(1, 3)):
            calls = []
            for order in random.sample(ORDERS, random.randint(1, 3)):
                while ((step := random_call(random, order)).calls[0][0], order) in made:
                    pass
                made.add((step.calls[0][0], order))
                calls.append(step)
            responses.append(together(*calls))
        turns.append(responses)
    return turns
