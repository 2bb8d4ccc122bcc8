"""The same scripted plan, carried out bare and inside a saga. Run as a module, it is an agent that can be killed."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from sqlalchemy import URL

from .. import Coordinator, Receipt, Rejected
from .services import Client, Record
from .tools import EFFECTS, book_flight, charge, hold_room, send_email

ROUTE, STAY, PRICE, SUBJECT = "SFO-LIS", "3 nights", "$1,240", "'You are booked'"
_SHORT_LEASE = 1.5  # seconds for which the killed agent's saga stays out of its successor's reach


class PlanDropped(Exception):
    """The traveller changed their mind."""


def bare(client: Client, *, drop: bool = False) -> None:
    """Call the tools directly: try again on an error, and take any reply for success."""

    def create(service: str, what: str) -> Record:
        for _ in range(2):
            with suppress(ConnectionError):
                return client.create(service, what)
        return client.create(service, what)

    with suppress(PlanDropped):
        create("flight", ROUTE)
        room = create("hotel", STAY)
        create("payment", PRICE)
        create("email", SUBJECT)
        if drop:
            raise PlanDropped
        client.update(room.id, "booked")


def journal_in(folder: Path) -> str:
    return URL.create("sqlite", database=str(folder / "saga.db")).render_as_string()


def in_saga(client: Client, folder: Path, id: str, *, drop: bool = False, lease: float = 30) -> Receipt:
    with Coordinator(journal_in(folder), EFFECTS, lease=lease, deps=lambda: client) as coordinator:
        with suppress(PlanDropped, Rejected), coordinator.saga(id, actor="travel-agent"):
            book_flight(ROUTE)
            hold_room(STAY)
            charge(PRICE)
            send_email(SUBJECT)
            if drop:
                raise PlanDropped
        return coordinator.receipt(id)


if __name__ == "__main__":
    agent, port, id = sys.argv[1:]
    if agent == "in_saga":
        in_saga(Client(int(port)), Path.cwd(), id, lease=_SHORT_LEASE)
    else:
        bare(Client(int(port)))
