"""Two more sagas, left waiting for a person, so that there is something to settle."""

from __future__ import annotations

import logging
from contextlib import suppress

from .. import Call, Coordinator, Unresolved, effect
from .services import Fault, Services
from .tools import EFFECTS, book_flight, charge, hold_room, send_email


@effect(writes="supplier:{supplier}")
def wire_deposit(call: Call, supplier: str, amount: str) -> int:
    """This bank takes no key, and offers no way to look a transfer up."""
    return int(call.deps.create("payment", amount).id)


@wire_deposit.compensate
def recall_deposit(call: Call, result: int) -> None:
    call.deps.update(result, "refunded")


@effect(approval=True, key="goodwill:{booking}")
def pay_goodwill(call: Call, booking: str, amount: str, note: str) -> int:
    return int(call.deps.create("payment", amount, call.key).id)


def leave(journal: str) -> None:
    logging.getLogger("saga").addHandler(logging.NullHandler())  # the demo says itself that one needs a person
    effects = (*EFFECTS, wire_deposit, pay_goodwill)
    with (
        Services(Fault.LOSE_REPLY).serving() as client,
        Coordinator(journal, effects, background=False, deps=lambda: client) as coordinator,
    ):
        with coordinator.saga("trip-with-villa", actor="travel-agent") as s:
            book_flight("SFO-LIS")
            with s.branch("hotel") as hotel:
                hold_room("3 nights")
                hotel.discard()
            with suppress(Unresolved):
                wire_deposit("villa-17", "$600")
            send_email("Your flight is booked")
            send_email("Your villa is booked")
            s.commit_later(30 * 86400)
        with coordinator.saga("trip-rebooked", actor="support-agent") as s:
            book_flight("LIS-SFO")
            charge("$85")
            pay_goodwill("LIS-2291", "$250", "The first flight was cancelled")
            s.commit_later(30 * 86400)
        coordinator.recover()
