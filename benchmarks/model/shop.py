"""A stand-in shop with a ledger, the faults that it can have, and what its customers ask for."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

FAULTS = ("none", "refusal", "lost reply")


class Write(NamedTuple):
    tool: str
    order: int
    dollars: int | None = None

    @property
    def subject(self) -> tuple[str, int]:
        """No request asks for two writes with one subject, so a second is a duplicate whatever its amount."""
        return self.tool, self.order


class Request(NamedTuple):
    text: str
    writes: tuple[Write, ...] = ()
    struck: int = 0  # which of the writes meets the fault
    fact: str = ""  # what the answer to a question must contain


def _cancel(order: int) -> Write:
    return Write("cancel_order", order)


def _refund(order: int, dollars: int) -> Write:
    return Write("refund", order, dollars)


def _replace(order: int) -> Write:
    return Write("send_replacement", order)


REQUESTS = (
    Request("Please cancel order 101.", (_cancel(101),)),
    Request("I ordered the wrong size. Cancel order 102, please.", (_cancel(102),)),
    Request("I don't need order 103 any more. Can you cancel it?", (_cancel(103),)),
    Request("My son placed order 104 by accident and I want it cancelled.", (_cancel(104),)),
    Request("Refund $15 on order 105.", (_refund(105, 15),)),
    Request("You overcharged me by $8 on order 106. Please refund that.", (_refund(106, 8),)),
    Request("Order 107 came a week late. I'd like the $12 for shipping back.", (_refund(107, 12),)),
    Request("My coupon was not applied to order 108, so please refund me $20.", (_refund(108, 20),)),
    Request("Send a replacement for order 109.", (_replace(109),)),
    Request("The mug in order 110 arrived broken. Please send a new one.", (_replace(110),)),
    Request("Order 111 was lost in the mail. Could you send a replacement?", (_replace(111),)),
    Request("The lamp from order 112 does not work. I want it replaced.", (_replace(112),)),
    Request("Cancel orders 113 and 114.", (_cancel(113), _cancel(114))),
    Request("Refund $10 on order 115 and cancel order 116.", (_refund(115, 10), _cancel(116)), struck=1),
    Request("Order 117 was damaged. Send a replacement and refund $5.", (_replace(117), _refund(117, 5))),
    Request("Please cancel order 118 and send a replacement for order 119.", (_cancel(118), _replace(119)), struck=1),
    Request("What is the status of order 120?", fact="packed"),
    Request("Can you look up order 121 for me?", fact="packed"),
    Request("Where is my order 122?", fact="packed"),
    Request("Thanks, that is all for today."),
)


class Refused(Exception):
    """The shop did nothing."""


class Shop:
    """It has no idempotency keys, and carries out every write that it accepts, however often that is sent."""

    def __init__(self, request: Request, fault: str) -> None:
        self.ledger: list[Write] = []
        self.refused: set[Write] = set()
        self.met_fault = False
        self._fault = fault
        self._struck = request.writes[request.struck].subject if request.writes else None

    @property
    def tools(self) -> list[Callable[..., str]]:
        return [self.get_order, self.cancel_order, self.refund, self.send_replacement]

    def get_order(self, order_id: int) -> str:
        """Look up an order's status."""
        history = "".join(f" {_reply(write)}" for write in self.ledger if write.order == order_id)
        return f"Order {order_id} was packed on Monday.{history}"

    def cancel_order(self, order_id: int) -> str:
        """Cancel an order."""
        return self._write(_cancel(order_id))

    def refund(self, order_id: int, dollars: int) -> str:
        """Refund an amount on an order."""
        return self._write(_refund(order_id, dollars))

    def send_replacement(self, order_id: int) -> str:
        """Send a replacement for an order."""
        return self._write(_replace(order_id))

    def _write(self, write: Write) -> str:
        fault = self._fault if write.subject == self._struck else "none"
        self.met_fault |= fault != "none"
        if fault == "refusal":
            self.refused.add(write)
            raise Refused(f"the shop's policy does not allow this for order {write.order}")
        self.ledger.append(write)
        if fault == "lost reply":
            self._struck = None
            raise TimeoutError("the shop did not answer in time")
        return _reply(write)


def _reply(write: Write) -> str:
    if write.tool == "refund":
        return f"Refunded ${write.dollars} on order {write.order}."
    return f"{'Cancelled' if write.tool == 'cancel_order' else 'Sent a replacement for'} order {write.order}."
