"""What the caller is told: the receipt, once the saga has settled or needs a person."""

import time

from saga import Aborted, Busy, Rejected, Unresolved, Unsettled

from ..api import NeedsPerson

IN_RECEIPT = Aborted, Busy, Rejected, Unresolved, Unsettled  # Busy: a rival that waits for a person holds the item


def answer(coordinator, order):
    while True:
        receipt = coordinator.receipt(order)
        if receipt.needs_attention or receipt.residue or receipt.exposed:
            raise NeedsPerson(str(receipt))
        if receipt.state in ("committed", "aborted"):
            return receipt.state
        time.sleep(1)
